"""Which denoisers a job's `diffusion.model` stands for, and which of them it trains.

Most models have one, whose name is empty. Some have an expert for `high` and one for `low` noise
levels. These come as one pipeline, as the folders of an original release, or as two files.
"""

import re
from typing import NamedTuple

from stoker_api.protocol import BadInput
from stoker_worker.diffusion.components import index_file, read_index
from stoker_worker.families import Family
from stoker_worker.weights import Config
from stoker_worker.weights.hub import Hub
from stoker_worker.weights.location import ModelSource

SINGLE = ""
_OTHER = {"high": "low", "low": "high"}


class Experts(NamedTuple):
    weights: dict[str, ModelSource | None]  # by name, all that could be found
    trained: list[str]
    pipeline_index: Config | None = None  # if they belong to one


def find_experts(
    source: ModelSource | None, chosen: str | None, family: Family, hub: Hub
) -> Experts:
    """`chosen` is `diffusion.expert`."""
    found = _locate(source, chosen, family, hub) if source else None
    if found is None:
        if chosen in _OTHER:
            name = source.name if source else "A model from diffusion.config"
            message = f"{name} has one denoiser for all noise levels: remove diffusion.expert."
            raise BadInput("ConfigInvalid", message)
        inside = source and index_file(source) and source.part(family.denoiser_folder)
        return Experts({SINGLE: inside or source}, [SINGLE])
    assert source
    trained = [*_OTHER] if chosen == "both" else [chosen] if chosen else found.trained
    if missing := [name for name in trained if name not in found.weights]:
        raise BadInput(
            "ModelIncomplete",
            f"diffusion.expert is {chosen}, but the expert for {missing[0]} noise is neither in "
            f"nor beside {source.name}. Put it there under its published name, or remove "
            "diffusion.expert.",
        )
    return found._replace(trained=trained)


def _locate(source: ModelSource, chosen: str | None, family: Family, hub: Hub) -> Experts | None:
    if not family.expert_folders:
        return None
    if whole := _inside(source, family):
        return whole
    if index_file(source):
        return None
    folder = source.parent if source.is_file else source
    if whole := _inside(folder.parent, family):
        paths = {name: each.path for name, each in whole.weights.items() if each}
        for name in (name for name, path in paths.items() if path == folder.path):
            return Experts({**whole.weights, name: source}, [name], whole.pipeline_index)
    return _by_name(source, chosen, family, hub)


def _inside(folder: ModelSource, family: Family) -> Experts | None:
    if folder.is_file:
        return None
    index = read_index(folder) if index_file(folder) else None
    if index is not None and not type(family)(index, {}).has_experts:
        return None
    weights: dict[str, ModelSource | None] = {
        name: folder.part(each)
        for name, (in_pipeline, *original) in family.expert_folders.items()
        for each in ([in_pipeline] if index else original)
        if folder.has(each)
    }
    return Experts(weights, list(weights), index) if weights else None


def _by_name(source: ModelSource, chosen: str | None, family: Family, hub: Hub) -> Experts | None:
    """Outside its pipeline, only its published name or the user can tell that it is an expert."""
    place, at, revision = source.name.partition("@")
    folder, slash, file = place.rstrip("/").rpartition("/")
    match = re.search(family.expert_file, file, re.IGNORECASE)
    if match is None:
        return Experts({chosen: source}, [chosen]) if chosen in _OTHER else None
    name = match[1].lower()
    weights: dict[str, ModelSource | None] = {name: source}
    for spelt in (_OTHER[name], _OTHER[name].title(), _OTHER[name].upper()):
        twin = file[: match.start(1)] + spelt + file[match.end(1) :]
        if source.parent.has(twin):
            weights[_OTHER[name]] = hub.locate(folder + slash + twin + at + revision)
    return Experts(weights, [name])
