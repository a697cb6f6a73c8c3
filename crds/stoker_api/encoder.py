"""An EncodeJob's `model`: the VAE and text encoders, and what they are asked for."""

from typing import Annotated, Literal

from pydantic import Field

from stoker_api.base import Location, Model, Name, Rule

FamilyName = Literal["wan", "pixart", "sd", "sdxl", "flux"]
Conditioning = Literal["none", "firstFrame", "firstAndLastFrame"]


class EncoderSpec(Model):
    """The models that encode. Each is a hub id, a folder or a file."""

    rules = (
        Rule(
            "has(self.path) || (has(self.family) && has(self.vae) && has(self.textEncoder))",
            "set path to a diffusers pipeline, or set family, vae and textEncoder",
        ),
        Rule(
            "has(self.path) || !has(self.family) || !(self.family in ['sdxl', 'flux'])"
            " || has(self.textEncoder2)",
            "sdxl and flux have two text encoders: set textEncoder2",
        ),
        Rule(
            "!has(self.textEncoder2) || !has(self.family) || self.family in ['sdxl', 'flux']",
            "textEncoder2 is only for sdxl and flux",
        ),
        Rule(
            "!has(self.conditioning) || self.conditioning == 'none'"
            " || !has(self.family) || self.family == 'wan'",
            "conditioning is only for wan",
        ),
        Rule("!has(self.revision) || has(self.path)", "revision needs path"),
    )

    path: Location | None = None
    """A diffusers pipeline. The family and every part not named here are read from it."""
    revision: Name | None = None
    """The branch, tag or commit of `path` on the hub. Defaults to main as the job starts."""
    family: FamilyName | None = None
    """The kind of model that the dataset will train. Needed without `path`."""
    vae: Location | None = None
    """The VAE: a diffusers model, a pipeline that holds one, or a file such as Wan2.1_VAE.pth."""
    text_encoder: Location | None = None
    """The text encoder: umT5 for wan (also as Wan's .pth file), T5 for pixart, else CLIP."""
    tokenizer: Location | None = None
    """The text encoder's tokenizer. Defaults to the one that comes with it."""
    text_encoder_2: Location | None = None
    """The second text encoder: the larger CLIP for sdxl, T5 for flux."""
    tokenizer_2: Location | None = None
    """The second text encoder's tokenizer. Defaults to the one that comes with it."""
    image_encoder: Location | None = None
    """For wan with `conditioning`: the CLIP vision model whose features are stored."""
    conditioning: Conditioning | None = None
    """For Wan's I2V and Fun-InP models: the frames that the model is given. Defaults to what the
    pipeline at `path` takes, and to none without it."""
    max_tokens: Annotated[int, Field(ge=2, le=512)] | None = None
    """Where T5 cuts a caption. Defaults to 512 for wan and flux, 120 for PixArt-alpha and 300 for
    other pixart models. CLIP always cuts at its own limit."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The arithmetic. auto is bf16 on GPUs that have it, and fp32 elsewhere. T5 overflows in fp16,
    so text is then encoded as with auto."""
