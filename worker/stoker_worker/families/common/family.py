"""What a model family says about itself, for encoding and training alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Image

from stoker_worker.families.common.text_encoder import TextEncoder, TextSlot
from stoker_worker.weights import Config, Tensors
from stoker_worker.weights.lora import LoraLayers, lora_tensors

Shapes = dict[str, tuple[int, ...]]


class Family(ABC):
    """One is made for each model, from its pipeline's index and its VAE's config.

    Classes are named, not imported: planning a job must not wait for diffusers.
    """

    name: ClassVar[str]  # a manifest's `model.family`
    pipelines: ClassVar[tuple[str, ...]]  # the exact class names that it serves

    # Its components.
    vae_class: ClassVar[str] = "AutoencoderKL"
    vae_settings: ClassVar[Config] = {}  # what a VAE that comes as one file cannot say of itself
    text_slots: tuple[TextSlot, ...]
    text_options: tuple[Any, ...] = ()  # whatever in the pipeline's index changes the cached text
    # If the pipeline has a processor: its preprocessor_config.json, for a model given as parts.
    processor_settings: ClassVar[Config] = {}
    denoiser_class: ClassVar[str]
    denoiser_folder: ClassVar[str] = "transformer"
    text_width: ClassVar[str] = "joint_attention_dim"  # the entry of its config that holds this
    published: ClassVar[dict[str, Config]]  # each size's config, where it is not the class's own

    # What it takes.
    bucket: tuple[int, int] = (1024, 64)  # the default resolution, and the step of the sides
    patch: ClassVar[int] = 2  # a latent's height and width are multiples of this
    packs_tokens: ClassVar[bool] = False  # the denoiser does, so `in_channels` counts a latent's
    is_video: ClassVar[bool] = False
    fps: float | None = None  # the rate at which a video model's frames play
    max_tokens: int = 512
    template_tokens: ClassVar[int] = 0  # how many of `max_tokens` are not left for the caption
    pads_text: ClassVar[bool] = False  # the denoiser attends to the padding, so it is cached too
    masks_text: ClassVar[bool] = True  # if not, a batch holds captions of only one length
    padding_step: ClassVar[int | None] = None  # it is padded to a multiple of this, not in full
    references: ClassVar[range] = range(1)  # how many pictures a sample may be given
    text_sees_references: ClassVar[bool] = False  # see `encode_with_references`
    has_reference_blocks: ClassVar[bool] = False  # which run only for a sample with references
    keeps_first_frame = False  # a given first frame stays clean, in its place in the latent
    is_read_by_fastvideo: ClassVar[bool] = False  # whose loader reads only float32

    # How it trains and samples.
    scheduler: Config  # for a model that comes without a pipeline
    guidance: float  # the default of the family's pipeline
    linear_sigmas: ClassVar[bool] = False  # its pipeline spaces the noise levels itself
    blocks: ClassVar[tuple[str, ...]]  # the classes that are sharded, compiled and recomputed
    compiles: ClassVar[bool] = True
    lora_loader: ClassVar[str]  # diffusers' reader of the family's LoRA layouts
    # The ends of layers' names, or one pattern for the whole name.
    lora_targets: ClassVar[tuple[str, ...] | str] = ("to_q", "to_k", "to_v", "to_out.0")
    # Matches the start of the names of weights that `predict` has no use for. `adjust` must freeze
    # or remove them. An export has them as they were at the start.
    idle_weights: ClassVar[str] = "(?!)"

    # Other ways in which its denoiser is published.
    is_known_by_shapes: ClassVar[bool] = True  # a file's shapes tell which of `published` it is
    former_classes: ClassVar[tuple[str, ...]] = ()  # in the config of a folder that loads as it is
    original_classes: ClassVar[tuple[str, ...]] = ()  # of a folder with a single file's names
    # Replacements in a single file's names, for what diffusers' converter passes over.
    file_names: ClassVar[dict[str, str]] = {}
    # Then, for a part of a name that stands for equal layers joined by rows, those layers' parts.
    fused_layers: ClassVar[dict[str, tuple[str, ...]]] = {}
    unused_tensors: ClassVar[str | None] = None  # matches the names of those that nothing reads

    # For a model with a denoiser for each part of the noise levels.
    has_experts = False  # this pipeline is one
    expert_folders: ClassVar[dict[str, tuple[str, ...]]] = {}  # by name; diffusers' comes first
    expert_file: ClassVar[str] = "(?!)"  # finds an expert's name in its file's, as group 1

    def __init__(self, index: Config, vae_config: Config) -> None:
        self.index = index  # empty for a model that comes as parts

    @abstractmethod
    def text_shapes(self, configs: Sequence[Config], tokens: int) -> Shapes:
        """What is cached for a caption of this length, given each text encoder's config.

        One of them is `text_embedding`, whose first axis counts the tokens.
        """

    @abstractmethod
    def encode_text(self, captions: Sequence[str], encoders: list[TextEncoder]) -> list[Tensors]:
        """The tensors of `text_shapes` for each caption, in the type that made them."""

    def encode_with_references(
        self, caption: str, pictures: list[Image], encoders: list[TextEncoder]
    ) -> Tensors:
        """As `encode_text`. The encoder must be causal and see the pictures before the caption,
        and each tensor must have a row for each token."""
        raise NotImplementedError

    @abstractmethod
    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        """What the scheduler takes, shaped like `noisy`. Timesteps are its own, 0 to 1000.

        `given` holds the batch's text tensors, padded with zeros to the longest, and `guidance`,
        `fps` and `sizes` (the source's height and width, the crop's top and left, and the target's
        height and width). It may also hold:

        text_mask      only if some caption was padded
        next_timestep  only in sampling: where this step ends, which for the last is 0
        reference_<k>  normalised latents, from 0; see `tokens.references_in`
        first_frame    with `keeps_first_frame`; it has been put into `noisy` already
        condition      what `condition` made, and `clip_feature`
        """

    @abstractmethod
    def input_config(self, channels: int, text: Shapes, chosen: Config) -> Config:
        """The entries of a denoiser's config that follow from the data and the `chosen` ones."""

    def text_width_entry(self, denoiser_config: Config) -> str:
        """For a family whose versions state the text's width in different entries."""
        return self.text_width

    def config_from(self, weights: Tensors, like: Config) -> Config:
        """The config of a single file's denoiser, whose `weights` have diffusers' names and no
        values. `like` is tried as the dataset's pipeline, then as each published size."""
        return like

    def pipeline_entries(self, denoiser_config: Config, conditioning: str) -> Config:
        """For an export's index: the stock pipeline that runs such a denoiser, and its options."""
        name = self.index.get("_class_name")
        return {"_class_name": name if name in self.pipelines else self.pipelines[0]}

    def adjust(self, denoiser: Any) -> None:  # noqa: B027
        """Any change that a loaded denoiser needs before it trains."""

    def noise_range(self, expert: str, denoiser_config: Config) -> tuple[float, float]:
        """The levels that an expert serves, after the shift."""
        return 0.0, 1.0

    def conditioning_of(self, denoiser_config: Config) -> str:
        """The frames that a denoiser must be given: a manifest's `model.conditioning`."""
        return "none"

    def condition(self, latent: torch.Tensor, conditioning: str | None) -> torch.Tensor:
        """The channels that go beside a clip's, from a normalised latent [C, T, H, W] of its given
        frames. None stands for a whole clip."""
        raise NotImplementedError

    def feature_shape(self, denoiser_config: Config) -> tuple[int, int] | None:
        """That of `clip_feature`, for a denoiser that takes it."""
        return None

    def unconditional(self, empty_caption: Tensors) -> Tensors:
        """What the pipeline gives the denoiser when there is no negative prompt."""
        return empty_caption

    def embeds_guidance(self, denoiser_config: Config) -> bool:
        """Whether guidance is an input of the denoiser, in place of a second pass."""
        return False

    def default_guidance(self, denoiser_config: Config) -> float:
        return self.guidance

    def is_step_distilled(self, denoiser_config: Config) -> bool:
        """Whether it was taught to sample in few steps, which plain training wears away."""
        return False

    def guide(self, prompted: torch.Tensor, negative: torch.Tensor, scale: float) -> torch.Tensor:
        return negative + scale * (prompted - negative)

    def log_shift(self, scheduler_config: Config, tokens: float, steps: int | None) -> float:
        """For a scheduler whose shift grows with the picture. `steps` is None in training."""
        get = scheduler_config.get
        few, many = get("base_image_seq_len", 256), get("max_image_seq_len", 4096)
        low, high = get("base_shift", 0.5), get("max_shift", 1.15)
        return low + (high - low) * (tokens - few) / (many - few)

    def sigmas(self, steps: int) -> Any:
        """The noise levels before the shift, or None to leave them to the scheduler."""
        return np.linspace(1, 1 / steps, steps) if self.linear_sigmas else None

    def starting_noise(self, shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
        """For one latent, drawn in the pipeline's order so that a seed gives the same picture."""
        return torch.randn(1, *shape, generator=generator)

    def comfy_lora(self, layers: LoraLayers) -> Tensors:
        """At a scale of 1, under the keys that ComfyUI looks for."""
        return lora_tensors("transformer.", layers)
