"""A TrainJob's `diffusion` section, and the prompts that it samples from."""

from typing import Annotated, Literal

from pydantic import Field

from stoker_api.base import FreeForm, Location, Model, Name, Rule
from stoker_api.lora import Lora

Fraction = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
Pixels = Annotated[int, Field(ge=8, le=8192)]
Text = Annotated[str, Field(max_length=8192)]


class DatasetEntry(Model):
    """The output of an EncodeJob."""

    rules = (Rule("has(self.path) != has(self.encodeJob)", "set one of path and encodeJob"),)

    path: Location | None = None
    """The `output.path` of a finished EncodeJob."""
    encode_job: Name | None = None
    """An EncodeJob in this namespace. Training waits for it, holding no GPU."""
    stream: Name | None = None
    """The stream to learn, when the dataset has several."""
    condition_stream: Name | None = None
    """For image-to-video models: the stream that the model is given, whole."""
    repeats: Annotated[int, Field(ge=1, le=10_000)] = 1
    """How many times an epoch trains each sample."""
    weight: Positive | None = None
    """Scales these samples' loss, as for pictures that only preserve what the model knew. Defaults
    to 1."""


class DiffusionLora(Lora):
    """Train a LoRA, and leave the model's own weights as they are."""

    rules = (
        Rule(
            "!has(self.factor) || (has(self.kind) && self.kind == 'lokr')",
            "factor needs kind: lokr",
        ),
    )

    # The default is left out of a run's identity, so that spelling it out changes nothing.
    kind: Literal["lora", "lokr"] | None = Field(None, exclude_if=lambda kind: kind == "lora")
    """`lora`, the default, or `lokr`, which changes a weight by the Kronecker product of a small
    matrix and a larger one of `rank`."""
    factor: int | None = Field(None, ge=2, le=4096)
    """For `lokr`: the most rows and columns of the small matrix. A lower one, such as 8, gives a
    larger file that can learn more. By default the two matrices are about as large."""
    start_from: Location | None = None
    """A LoRA to go on from, in any layout that diffusers reads, or a LoKr. Its kind, layers, ranks
    and scales stand in place of the other fields."""


class FrozenBase(Model):
    """How the frozen model under a LoRA is held."""

    precision: Literal["auto", "fp32", "bf16", "fp8"] = "auto"
    """auto is bf16 on GPUs that have it, and fp32 elsewhere. fp8 stores the blocks in 8 bits, on
    any GPU, and turns gradient checkpointing on."""
    offload: bool = False
    """Keep the frozen blocks in host memory, and copy each layer to the GPU as it is used. It
    turns gradient checkpointing on."""


class Timesteps(Model):
    """How the noise level of each sample is drawn."""

    rules = (
        Rule("!has(self.min) || !has(self.max) || self.min < self.max", "min must be below max"),
    )

    sampling: Literal["auto", "uniform", "logitNormal"] = "auto"
    """auto is logitNormal for flow models, and uniform for the others."""
    logit_mean: float = 0.0
    """The mean of logitNormal, before the sigmoid. Higher means noisier."""
    logit_std: Positive = 1.0
    """The deviation of logitNormal, before the sigmoid."""
    shift: Positive | None = None
    """Moves a level s to shift × s / (1 + (shift - 1) × s). Defaults to the scheduler's own shift,
    which for some models grows with the picture."""
    min: Fraction | None = None
    """The least noise level that is trained, after the shift. 0 is a clean picture."""
    max: Annotated[float, Field(gt=0, le=1)] | None = None
    """The most noise that is trained, after the shift. 1 is pure noise."""


class DiffusionSpec(Model):
    """Train a diffusion model on encoded datasets."""

    rules = (
        Rule("has(self.model) || has(self.config)", "set model, or config to train from scratch"),
        Rule("has(self.model) || !has(self.lora)", "lora needs a model to adapt"),
        Rule("has(self.lora) || !has(self.base)", "base is the frozen model under a lora"),
        Rule("has(self.lora) || !has(self.helperLora)", "helperLora goes with a lora"),
    )

    model: Location | None = None
    """A diffusers pipeline (a hub id or a folder), or one file of denoiser weights. Without a
    pipeline, the family, the VAE and the text encoders are those that encoded the datasets."""
    revision: Name | None = None
    """The branch, tag or commit of `model` on the hub. Defaults to main as the job starts."""
    expert: Literal["both", "high", "low"] | None = None
    """For a model with one denoiser for high noise levels and one for low: which to train.
    Defaults to those that `model` names, so to both for a pipeline."""
    config: FreeForm | None = None
    """The denoiser's config, as in its config.json. Without `model` it is trained from scratch."""
    scheduler: FreeForm | None = None
    """Entries that replace those of the scheduler's config, such as prediction_type or _class_name.
    They set the objective and the sampler."""
    datasets: Annotated[list[DatasetEntry], Field(min_length=1, max_length=64)]
    """What to train on. An epoch trains every sample of every dataset, whatever its shape."""
    validation_fraction: Fraction = 0.0
    """The share of the samples that is held out, for a loss at fixed noise."""
    lora: DiffusionLora | None = None
    """Train a LoRA. Without it the whole denoiser is trained."""
    helper_lora: Location | None = None
    """A frozen LoRA that is on in training, and off in sampling and in the export. It lets a
    distilled model train without losing its distillation."""
    base: FrozenBase | None = None
    """Makes the frozen model smaller."""
    timesteps: Timesteps = Timesteps()
    """How noise levels are drawn."""
    caption_dropout: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The chance that a sample is trained with the empty caption."""
    min_snr_gamma: Positive | None = None
    """Weigh the loss by min-SNR with this limit; 5 is usual."""
    guidance: Annotated[float, Field(ge=0)] = 1.0
    """For models with a guidance input: its value in training."""
    compile: bool = True
    """On GPUs, compile a transformer's blocks: a slower start, for faster steps."""


class Prompt(Model):
    """A picture or video that every evaluation samples, from the same noise."""

    text: Text
    """The caption."""
    negative: Text | None = None
    """What guidance steers away from. Defaults to the empty caption."""
    width: Pixels | None = None
    """In pixels. Defaults to that of the datasets' most common shape."""
    height: Pixels | None = None
    """In pixels. Defaults to that of the datasets' most common shape."""
    frames: Annotated[int, Field(ge=1, le=1025)] | None = None
    """For video: 1, 5, 9 and so on. Defaults to that of the datasets' most common shape."""
    fps: Annotated[int, Field(ge=1, le=240)] | None = None
    """The frame rate of the video. Defaults to the model's own."""
    steps: Annotated[int, Field(ge=1, le=1000)] = 25
    """The number of denoising steps."""
    guidance: Annotated[float, Field(ge=0)] | None = None
    """The guidance scale; 1 turns it off. Defaults to that of the family's pipeline."""
    seed: Annotated[int, Field(ge=0)] | None = None
    """The seed of the noise. Defaults to the prompt's place in the list, from 0."""
    image: Location | None = None
    """For image-to-video models: the first frame, or with `conditionStream` the clip."""
    last_image: Location | None = None
    """For a model trained with firstAndLastFrame: the last frame."""
    references: Annotated[list[Location], Field(min_length=1, max_length=8)] | None = None
    """For editing models: the pictures that the model is given. Without `width` and `height`, the
    result has the shape of the first."""
