import os
import shutil
import uuid
from collections import Counter

import pytest
from hypothesis import settings

from support.s3 import BUCKET, s3_server, stand_in_s3

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# No test may reach a real account or a metadata address. The `s3` fixture names a real server.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    AWS_ENDPOINT_URL="http://127.0.0.1:1", AWS_ACCESS_KEY_ID="none", AWS_SECRET_ACCESS_KEY="none"
)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def s3_variables(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on PATH")
    with s3_server(tmp_path_factory.mktemp("s3")) as variables:
        yield variables


@pytest.fixture
def s3(s3_variables, monkeypatch):
    """A new, empty s3:// prefix, with the server's address and keys in the environment."""
    for name, value in s3_variables.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def amazon(monkeypatch):
    with stand_in_s3() as server:
        for name, value in server.variables.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture(params=["disk", "s3"])
def location(request, tmp_path):
    """A new, empty folder on each kind of storage."""
    return request.getfixturevalue("s3") if request.param == "s3" else str(tmp_path / "store")


@pytest.fixture
def passes(monkeypatch):
    """Counts the clips and captions that this process encodes, and the models that it loads."""
    from stoker_worker.diffusion.encoder import Encoder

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
