from collections import Counter

import pytest

from stoker_worker.models.encoder import Encoder
from support.pipelines import save_pipeline, tiny_pipeline


@pytest.fixture(scope="session")
def pixart(tmp_path_factory):
    return save_pipeline("pixart", tmp_path_factory.mktemp("pixart"))


@pytest.fixture(scope="session")
def pixart_vae():
    return tiny_pipeline("pixart").vae


@pytest.fixture(scope="session")
def wan(tmp_path_factory):
    return save_pipeline("wan", tmp_path_factory.mktemp("wan"))


@pytest.fixture
def passes(monkeypatch):
    """Counts the clips and captions that this process encodes, and the models that it loads."""
    counts = Counter()

    def count(method, name, amount):
        real = getattr(Encoder, method)

        def counted(self, *arguments, **options):
            counts[name] += amount(*arguments[:1])
            return real(self, *arguments, **options)

        monkeypatch.setattr(Encoder, method, counted)

    count("encode_pixels", "clips", len)
    count("encode_captions", "captions", len)
    count("load_pixels", "vae loads", lambda: 1)
    count("load_text", "text loads", lambda: 1)
    return counts
