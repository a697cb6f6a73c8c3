"""Every family, by name."""

from stoker_worker.families.family import Family
from stoker_worker.families.flux import Flux
from stoker_worker.families.pixart import PixArt
from stoker_worker.families.sd import StableDiffusion
from stoker_worker.families.sdxl import StableDiffusionXL
from stoker_worker.families.wan import Wan

FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (Wan(), PixArt(), StableDiffusion(), StableDiffusionXL(), Flux())
}


def family_of(pipeline_class: str) -> Family | None:
    alike = (each for each in FAMILIES.values() if pipeline_class.startswith(each.pipeline_prefix))
    return next(alike, None)
