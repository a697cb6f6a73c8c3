"""Refuses a dataset and a model that do not go together, before any training."""

from collections.abc import Sequence
from dataclasses import replace

from stoker_api.protocol import BadInput
from stoker_worker.dataset.index import Row
from stoker_worker.diffusion.given_frames import GIVEN_FRAMES
from stoker_worker.diffusion.starting_model import StartingModel
from stoker_worker.diffusion.training_set import Encoding, TrainingSet
from stoker_worker.weights.network import held_inside

_PART_NAMES = {"vae": "VAE", "textEncoder": "text encoder", "textEncoder2": "second text encoder"}
_ENCODE_AGAIN = "Encode it again, with this model's pipeline as model.path."


def require_compatible(base: StartingModel, sources: Sequence[Encoding]) -> None:
    _require_inputs(base, sources[0])  # first, since no encoding cures some of its faults
    for source in sources:
        if source.model["family"] != base.family.name:
            raise _mismatch(source, f"for {source.model['family']}", base, f"is {base.family.name}")
        _require_same_encoders(base, source)
        _require_conditioning(base, source)
    for name in base.trained:
        base.denoisers[name].require_fit()


def is_conditioned(base: StartingModel) -> bool:
    """Whether it takes given frames as extra channels."""
    return base.family.conditioning_of(base.config) != "none"


def _require_same_encoders(base: StartingModel, source: Encoding) -> None:
    """A whole checkpoint's own encoders come before those of the dataset's pipeline."""
    weights = base.denoiser.weights
    for field, part in base.encoder.components.by_field.items():
        if weights and held_inside(part.class_name, weights):
            part = replace(part, source=weights)
        if not source.is_encoded_by(field, part):
            theirs = (
                f"with the {_PART_NAMES.get(field, field)} {source.model['parts'][field]['name']}"
            )
            ours = f"uses other weights, in {part.source.name}"
            raise _mismatch(
                source, theirs, base, ours, _encode_with(f"{field}: {part.source.location}")
            )


def _require_conditioning(base: StartingModel, source: Encoding) -> None:
    if not is_conditioned(base):
        if source.is_paired:
            raise BadInput(
                "DatasetMismatch",
                f"{base.name} takes no condition, so it cannot use the conditionStream of "
                f"{source.name}. Remove that, or train an image-to-video model that takes "
                "its frames as extra channels.",
            )
        return
    if source.is_paired:
        if isinstance(source, TrainingSet):
            _require_like_pairs(source)
        return
    needed, held = base.family.conditioning_of(base.config), source.model["conditioning"]
    if len(GIVEN_FRAMES[held]) < len(GIVEN_FRAMES[needed]):
        needs = f"needs model.conditioning: {needed}, or a conditionStream"
        cure = _encode_with(f"conditioning: {needed}")
        raise _mismatch(source, f"with conditioning: {held}", base, needs, cure)
    if base.family.feature_shape(base.config) and "imageEncoder" not in source.model["parts"]:
        cure = _encode_with("imageEncoder set to this model's CLIP")
        raise _mismatch(source, "without model.imageEncoder", base, "needs CLIP's features", cure)


def _require_like_pairs(source: TrainingSet) -> None:
    """A condition lies beside its sample, latent for latent. A dataset may pair any two files."""
    pairs = zip(source.examples, source.conditions or [], strict=True)
    rows = ((each.id, each.variants[0].row, given.variants[0].row) for each, given in pairs)
    if unlike := [(name, row, given) for name, row, given in rows if row.shape != given.shape]:
        name, row, given = unlike[0]
        raise BadInput(
            "DatasetMismatch",
            f"In {len(unlike)} samples of {source.name}, the conditionStream is not as long as the "
            f"stream: {name} is {_length(row)}, but its condition is {_length(given)}. Give both "
            "streams clips. To animate a still, encode only the clips, with model.conditioning: "
            "firstFrame, and remove conditionStream.",
        )


def _length(row: Row) -> str:
    return f"a clip of {row.frames} frames" if row.frames > 1 else "a still image"


def _require_inputs(base: StartingModel, source: Encoding) -> None:
    config, file = base.config, base.denoiser.file
    channels = base.encoder.input_config({})["in_channels"]
    cells = base.family.patch**2 if base.family.packs_tokens else 1
    in_file = file and file.in_channels and file.in_channels // cells
    taken = {**config, "in_channels": in_file or config["in_channels"]}
    # Some also predict a variance. Some count their output before it is packed into tokens.
    outputs = config.get("out_channels") or config["in_channels"]
    predicts_these = outputs in (channels, 2 * channels, base.encoder.geometry.channels)
    expected = base.encoder.input_config(config if predicts_these else {})
    for key in ("in_channels", base.family.text_width_entry(config)):
        if taken[key] == expected[key]:
            continue
        theirs, ours = f"for {key} {expected[key]}", f"has {taken[key]}"
        if base.denoiser.weights is None:
            raise _mismatch(source, theirs, base, ours, f"Remove {key} from diffusion.config.")
        if key == "in_channels" and taken[key] > channels and predicts_these:
            raise BadInput(
                "ModelInvalid",
                f"{base.name} takes {taken[key]} channels, of which a latent fills {channels}. It "
                "is a model for inpainting, Fill, editing or control, whose other inputs Stoker "
                "cannot make. Train the model that it was made from.",
            )
        raise _mismatch(source, theirs, base, ours)


def _encode_with(setting: str) -> str:
    return f"Encode it again, with model.{setting}."


def _mismatch(
    source: Encoding, theirs: str, base: StartingModel, ours: str, cure: str = _ENCODE_AGAIN
) -> BadInput:
    message = f"The dataset {source.name} was encoded {theirs}, but {base.name} {ours}. {cure}"
    return BadInput("DatasetMismatch", message)
