import functools

import pytest

from support.diffusion import Encoded


@pytest.fixture(scope="session")
def encoded(tmp_path_factory):
    """`encoded(kind)`, made once. Tests leave it as it is."""
    return functools.cache(lambda kind: Encoded(kind, tmp_path_factory.mktemp(kind)))
