"""What an image-to-video model is given: a clip of only some frames, and CLIP's view."""

from typing import Any

import torch

from stoker_worker.weights import Config
from stoker_worker.weights.network import Network

GIVEN_FRAMES = {"none": [], "firstFrame": [0], "firstAndLastFrame": [0, -1]}
_GREY = 127.5  # zero, once pixels are scaled to [-1, 1]


def only_frames(clips: torch.Tensor, given: list[int]) -> torch.Tensor:
    """[B, T, H, W, 3] with the other frames grey, which takes a floating type."""
    kept = torch.full_like(clips, _GREY, dtype=torch.float16)
    for frame in given:
        kept[:, frame] = clips[:, frame]
    return kept


def feature_shape(part: Network, frames: int) -> tuple[int, int]:
    vision = _vision_config(part)
    tokens = 1 + (vision["image_size"] // vision["patch_size"]) ** 2
    return frames * tokens, vision["hidden_size"]


def image_processor(part: Network, config: Config | None) -> Any:
    from transformers import CLIPImageProcessorPil

    side = _vision_config(part)["image_size"]
    squashed = {"size": {"height": side, "width": side}, "do_center_crop": False}
    return CLIPImageProcessorPil.from_dict(dict(config or squashed))


class FrameFeatures:
    """CLIP's penultimate hidden states."""

    def __init__(
        self, part: Network, processor: Config | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._model: Any = part.load(dtype, device)
        self._processor = image_processor(part, processor)

    def __call__(self, clips: torch.Tensor, given: list[int]) -> torch.Tensor:
        """uint8 [B, T, H, W, 3] to [B, given frames × tokens, width]."""
        frames = list(clips[:, given].flatten(0, 1).cpu().numpy())
        inputs = self._processor(frames, input_data_format="channels_last", return_tensors="pt")
        pixels = inputs.pixel_values.to(self._model.device, self._model.dtype, non_blocking=True)
        states = self._model(pixel_values=pixels, output_hidden_states=True).hidden_states[-2]
        return states.reshape(len(clips), -1, states.shape[-1]).float()


def _vision_config(part: Network) -> Config:
    return part.config.get("vision_config", part.config)  # a whole CLIP nests it
