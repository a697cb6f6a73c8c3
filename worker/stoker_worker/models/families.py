"""Every family, by name."""

from stoker_worker.models.family import Family
from stoker_worker.models.flux import Flux
from stoker_worker.models.pixart import PixArt
from stoker_worker.models.sd import StableDiffusion
from stoker_worker.models.sdxl import StableDiffusionXL
from stoker_worker.models.wan import Wan

FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (Wan(), PixArt(), StableDiffusion(), StableDiffusionXL(), Flux())
}


def family_of(pipeline_class: str) -> Family | None:
    alike = (each for each in FAMILIES.values() if pipeline_class.startswith(each.pipeline_prefix))
    return next(alike, None)
