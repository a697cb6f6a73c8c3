"""What a model family says about itself, for encoding and training alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from stoker_worker.families.text_encoder import TextEncoder
from stoker_worker.weights import Config, Tensors


class Family(ABC):
    """Classes are named, not imported: planning a job must not wait for diffusers."""

    name: ClassVar[str]
    pipeline_prefix: ClassVar[str]  # of the class names in model_index.json
    vae_class: ClassVar[str] = "AutoencoderKL"
    text_classes: ClassVar[tuple[str, ...]]
    denoiser_class: ClassVar[str]
    denoiser_folder: ClassVar[str] = "transformer"

    text_tensors: ClassVar[tuple[str, ...]] = ("text_embedding",)  # cached for each caption
    max_tokens: ClassVar[int] = 512  # of T5
    pads_text: ClassVar[bool] = False  # the denoiser attends to the padding, so it is cached too
    is_video: ClassVar[bool] = False
    fps: ClassVar[float | None] = None  # the rate at which a video model's frames play
    patch: ClassVar[int] = 2  # a latent's height and width are multiples of this

    scheduler: ClassVar[Config]  # for a model that comes without a pipeline
    guidance: ClassVar[float]  # the default of the family's pipeline
    linear_sigmas: ClassVar[bool] = False  # its pipeline spaces the noise levels itself
    lora_loader: ClassVar[str]  # diffusers' reader of the family's LoRA layouts
    lora_targets: ClassVar[tuple[str, ...]] = ("to_q", "to_k", "to_v", "to_out.0")

    @abstractmethod
    def encode_text(self, captions: Sequence[str], encoders: list[TextEncoder]) -> list[Tensors]:
        """`text_tensors` for each caption."""

    @abstractmethod
    def predict(
        self, denoiser: Any, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        """The denoiser's output, shaped like `noisy`. Timesteps are the scheduler's, 0 to 1000.

        `given` holds the batch's `text_tensors`, padded to the longest, and:
        `text_mask`, `guidance`, and `sizes` (the source's height and width, the crop's top and
        left, and the target's height and width). Conditioned models get `condition` and
        `clip_feature`.
        """

    @abstractmethod
    def input_config(self, channels: int, text: Tensors, chosen: Config) -> Config:
        """The entries of a denoiser's config that follow from the data and the `chosen` ones."""

    @abstractmethod
    def pipeline_class(self, denoiser_config: Config) -> str:
        """The stock pipeline that runs such a denoiser."""

    def unconditional(self, empty_caption: Tensors, pipeline_config: Config) -> Tensors:
        """What the pipeline gives the denoiser when there is no negative prompt."""
        return empty_caption

    def embeds_guidance(self, denoiser_config: Config) -> bool:
        """Whether guidance is an input of the denoiser, in place of a second pass."""
        return False

    def default_guidance(self, denoiser_config: Config) -> float:
        return self.guidance

    def comfy_lora(self, layer: str, down: torch.Tensor, up: torch.Tensor) -> Tensors:
        """One layer's LoRA, at a scale of 1, under the keys that ComfyUI looks for."""
        return {
            f"transformer.{layer}.lora_A.weight": down,
            f"transformer.{layer}.lora_B.weight": up,
        }
