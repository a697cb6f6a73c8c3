"""Refuses a dataset that was encoded for another model, before any of it is trained on."""

from stoker_api.protocol import BadInput
from stoker_worker.models import wan
from stoker_worker.models.part import sketch, sketches_agree
from stoker_worker.train.diffusion.base import Base
from stoker_worker.train.diffusion.data import Source

_PART_NAMES = {"vae": "VAE", "textEncoder": "text encoder", "textEncoder2": "second text encoder"}
# Where a whole Stable Diffusion checkpoint keeps its own encoders.
_INSIDE_CHECKPOINT = {
    "first_stage_model.": "vae",
    "cond_stage_model.transformer.": "textEncoder",
    "conditioner.embedders.0.transformer.": "textEncoder",
}
_TEXT_WIDTHS = ("caption_channels", "text_dim", "joint_attention_dim", "cross_attention_dim")


def require_compatible(base: Base, sources: list[Source]) -> None:
    for source in sources:
        if source.model["family"] != base.family.name:
            raise _mismatch(source, f"for {source.model['family']}", base, f"is {base.family.name}")
        _require_same_encoders(base, source)
        _require_conditioning(base, source)
    _require_inputs(base, sources[0])


def is_conditioned(base: Base) -> bool:
    return base.family.is_video and base.config["in_channels"] != base.encoder.geometry.channels


def _require_same_encoders(base: Base, source: Source) -> None:
    described = source.model["parts"]

    def refuse(field: str, ours: str) -> BadInput:
        theirs = f"with the {_PART_NAMES[field]} {described[field]['name']}"
        return _mismatch(source, theirs, base, f"uses other weights, in {ours}")

    for field, part in base.encoder.parts.by_field.items():
        if not part.matches(described[field]):
            raise refuse(field, part.source.name)
    for prefix, field in _INSIDE_CHECKPOINT.items():
        own = {
            k.removeprefix(prefix): v for k, v in base.checkpoint.items() if k.startswith(prefix)
        }
        if own and not sketches_agree(sketch(own), described[field]["sketch"]):
            raise refuse(field, f"its own {prefix}*")


def _require_conditioning(base: Base, source: Source) -> None:
    if not is_conditioned(base):
        if source.is_paired:
            raise BadInput(
                "DatasetMismatch",
                f"{base.name} takes no condition, so it cannot use the conditionStream of "
                f"{source.name}. Train one of Wan's I2V or Fun-InP models.",
            )
        return
    if source.is_paired:
        return
    needed, held = wan.conditioning_of(base.config), source.model["conditioning"]
    if len(wan.GIVEN_FRAMES[held]) < len(wan.GIVEN_FRAMES[needed]):
        needs = f"needs model.conditioning: {needed}, or a conditionStream"
        raise _mismatch(source, f"with conditioning: {held}", base, needs)
    if base.config["image_dim"] and "imageEncoder" not in source.model["parts"]:
        raise _mismatch(source, "without model.imageEncoder", base, "needs CLIP's features")


def _require_inputs(base: Base, source: Source) -> None:
    expected = dict(base.input_config(base.config))
    if is_conditioned(base):
        expected["in_channels"] = 2 * expected["in_channels"] + wan.MASK_CHANNELS
    for key in ("in_channels", next(key for key in _TEXT_WIDTHS if key in expected)):
        if base.config[key] != expected[key]:
            theirs, ours = f"for {key} {expected[key]}", f"has {base.config[key]}"
            raise _mismatch(source, theirs, base, ours)


def _mismatch(source: Source, theirs: str, base: Base, ours: str) -> BadInput:
    return BadInput(
        "DatasetMismatch",
        f"The dataset {source.name} was encoded {theirs}, but {base.name} {ours}. "
        "Encode it again for this model.",
    )
