"""An EncodeJob's `model`: the VAE and text encoders, and what they are asked for."""

from typing import Annotated, Literal

from pydantic import Field

from stoker_api.base import Location, Model, Name, Rule

Conditioning = Literal["none", "firstFrame", "firstAndLastFrame"]


class EncoderSpec(Model):
    """The models that encode. Each is a hub id, a folder or a file."""

    rules = (
        Rule(
            "has(self.path) || (has(self.family) && has(self.vae) && has(self.textEncoder))",
            "set path to a diffusers pipeline, or set family, vae and textEncoder",
        ),
        Rule("!has(self.revision) || has(self.path)", "revision needs path"),
    )

    path: Location | None = None
    """A diffusers pipeline. The family and every part not named here are read from it."""
    revision: Name | None = None
    """The branch, tag or commit of `path` on the hub. Defaults to main as the job starts."""
    family: Name | None = None
    """The kind of model that the dataset will train, as the page on models names it. Needed
    without `path`."""
    vae: Location | None = None
    """The VAE: a diffusers model, a pipeline that holds one, or a single file."""
    text_encoder: Location | None = None
    """The text encoder: a transformers model, a pipeline that holds one, or a single file."""
    tokenizer: Location | None = None
    """The text encoder's tokenizer. Defaults to the one that comes with it."""
    text_encoder_2: Location | None = None
    """The second text encoder, for a family that has two."""
    tokenizer_2: Location | None = None
    """The second text encoder's tokenizer. Defaults to the one that comes with it."""
    image_encoder: Location | None = None
    """With `conditioning`: the CLIP vision model, if the model takes its features."""
    conditioning: Conditioning | None = None
    """For image-to-video models: the frames that the model is given. Defaults to what the
    pipeline at `path` takes, and to none without it."""
    max_tokens: Annotated[int, Field(ge=2, le=8192)] | None = None
    """Where a caption is cut. Defaults to where the family's pipeline cuts it. CLIP always cuts at
    its own limit."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The arithmetic. auto is bf16 on GPUs that have it, and fp32 elsewhere. T5 overflows in fp16,
    so text is then encoded as with auto."""
