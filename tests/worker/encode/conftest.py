import pytest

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
