"""One file for each family of models, found by being here. Nothing else names one."""

from functools import cache

from stoker_worker.families.common.family import Family
from stoker_worker.families.common.text_encoder import TextEncoder, TextSlot, TokenLimit
from stoker_worker.runtime.discovery import classes_in

__all__ = ["Family", "TextEncoder", "TextSlot", "TokenLimit", "all_families", "family_of"]


@cache
def all_families() -> dict[str, type[Family]]:
    """By name."""
    return dict(sorted(classes_in(__name__, "name").items()))


def family_of(pipeline_class: str) -> type[Family] | None:
    serving = (each for each in all_families().values() if pipeline_class in each.pipelines)
    return next(serving, None)
