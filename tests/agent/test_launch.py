from importlib.machinery import PathFinder

import pytest

from stoker_agent.launch import ENTRY_POINT, PRELOAD


@pytest.mark.parametrize("module", sorted({ENTRY_POINT.partition(":")[0]}.union(*PRELOAD.values())))
def test_each_module_that_the_agent_names_exists(module):
    """The forkserver passes over a missing one, and restarts would just be slow."""
    path = None
    for part in module.split("."):
        spec = PathFinder.find_spec(part, path)
        assert spec
        path = spec.submodule_search_locations
