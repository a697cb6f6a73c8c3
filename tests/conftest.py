import os
import shutil
import uuid
from collections import Counter

import pytest
from hypothesis import settings

from support.azure import azure_variables, azurite
from support.gcs import google_variables, stand_in_gcs
from support.hub_dataset import TOKEN, stand_in_hub
from support.s3 import BUCKET, s3_server, stand_in_s3

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# No test may reach a real account or a metadata address. Each client gets keys, so that it never
# looks for any. Should a test remove them, the metadata service's own address is loopback too.
# The fixtures below name servers that answer.
_NOWHERE = "127.0.0.1:1"
for name in [name for name in os.environ if name.startswith(("AWS_", "AZUR", "GOOGLE_", "GCE_"))]:
    del os.environ[name]
os.environ.update(
    AWS_ENDPOINT_URL=f"http://{_NOWHERE}",
    AWS_ACCESS_KEY_ID="none",
    AWS_SECRET_ACCESS_KEY="none",
    AWS_METADATA_ENDPOINT=f"http://{_NOWHERE}",
    AWS_EC2_METADATA_DISABLED="true",
    **azure_variables(f"http://{_NOWHERE}"),
    AZURE_MSI_ENDPOINT=f"http://{_NOWHERE}",
    IDENTITY_ENDPOINT=f"http://{_NOWHERE}",
    **google_variables(f"http://{_NOWHERE}"),
    GCE_METADATA_HOST=_NOWHERE,
    GCE_METADATA_IP=_NOWHERE,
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


@pytest.fixture(scope="session")
def azurite_variables(tmp_path_factory):
    if not shutil.which("azurite-blob"):
        pytest.skip("needs Azurite's `azurite-blob` on PATH")
    with azurite(tmp_path_factory.mktemp("azurite")) as variables:
        yield variables


@pytest.fixture
def az(azurite_variables, monkeypatch):
    """A new, empty az:// prefix on Azurite."""
    for name, value in azurite_variables.items():
        monkeypatch.setenv(name, value)
    return f"az://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def google(monkeypatch):
    with stand_in_gcs() as server:
        for name, value in server.variables.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def gs(google):
    """An empty gs:// prefix on a stand-in for Google's server."""
    return f"gs://{BUCKET}/data"


@pytest.fixture
def dataset_hub(monkeypatch):
    """A stand-in for the hub's datasets, which this process and its children use."""
    from huggingface_hub import constants

    with stand_in_hub() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_IMPLICIT_TOKEN"):
            monkeypatch.setattr(constants, name, False)
            monkeypatch.setenv(name, "0")
        yield hub


@pytest.fixture(params=["disk", "s3", "gs", "az"])
def location(request, tmp_path):
    """A new, empty folder on each kind of storage."""
    is_disk = request.param == "disk"
    return str(tmp_path / "store") if is_disk else request.getfixturevalue(request.param)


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
