import functools

import pytest

from stoker_worker.diffusion.encoder import Encoder
from support.families import CASES
from support.family_jobs import Study


@pytest.fixture(scope="session")
def studies(tmp_path_factory):
    """`studies(kind)`, made once. Tests leave it as it is."""
    return functools.cache(lambda kind: Study(CASES[kind], tmp_path_factory.mktemp(kind)))


@pytest.fixture
def sampled(monkeypatch):
    """The raw latents that jobs sample."""
    latents, decode = [], Encoder.decode
    monkeypatch.setattr(Encoder, "decode", lambda self, z: latents.append(z) or decode(self, z))
    return latents
