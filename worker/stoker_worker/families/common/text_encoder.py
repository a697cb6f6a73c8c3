"""A text encoder with its tokenizer, and the ways in which families run one."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from PIL.Image import Image

from stoker_api.protocol import BadInput
from stoker_worker.weights import Config

_SPECIAL_TOKENS = 3  # at most: a start, an end, and a mark for the first word


class TextSlot(NamedTuple):
    """One of the networks that a family's captions go through."""

    class_name: str
    folder: str = "text_encoder"  # in a pipeline
    tokenizer: str | None = "tokenizer"  # its folder; None if it reads another network's output
    # The deepest of `hidden_states` that is read, if that is one from before the final norm. No
    # later layer is loaded. Zero or less counts back from the last layer.
    depth: int | None = None
    processor: str | None = None  # for one that sees pictures: the folder that says how


@dataclass
class TextEncoder:
    model: Any
    tokenizer: Any
    max_tokens: int
    picture_settings: Config = field(default_factory=dict)

    def at_true_length(self, captions: Sequence[str]) -> list[torch.Tensor]:
        """Each caption's last hidden states, [length, width]. The denoiser masks the rest."""
        tokens = self.tokenize(captions)
        return without_padding(self.model(**tokens)[0], tokens)

    def padded(self, captions: Sequence[str], **options: Any) -> Any:
        """The model's output at full length and without a mask, as such denoisers were trained."""
        tokens = self.tokenize(captions, padding="max_length")
        return self.model(input_ids=tokens["input_ids"], **options)

    def tokenize(self, texts: Sequence[str], **options: Any) -> dict[str, torch.Tensor]:
        """`input_ids` and `attention_mask`, on the device. `options` go to the tokenizer."""
        usual = {"padding": "longest", "padding_side": "right", "max_length": self.max_tokens}
        tokens = self.tokenizer(
            list(texts),
            return_attention_mask=True,
            return_tensors="pt",
            **{"truncation": True, **usual, **options},
        )
        return self._on_device({name: tokens[name] for name in ("input_ids", "attention_mask")})

    def hidden_states(self, inputs: dict[str, torch.Tensor]) -> Sequence[torch.Tensor]:
        """Of a decoder-only model. Entry k is the output of k layers."""
        return self.model(**inputs, output_hidden_states=True, use_cache=False).hidden_states

    def joined_states(self, inputs: dict[str, torch.Tensor], layers: Sequence[int]) -> torch.Tensor:
        """These entries of `hidden_states`, one after another along the width."""
        states = self.hidden_states(inputs)
        return torch.cat([states[layer] for layer in layers], dim=-1)

    def chat(self, messages: Sequence[Config], **options: Any) -> str:
        """The text that the tokenizer's chat template makes of them."""
        if not self.tokenizer.chat_template:
            raise BadInput(
                "ModelIncomplete",
                "The tokenizer has no chat template, which this family puts each caption in. Set "
                "model.tokenizer to the one in the model's own pipeline.",
            )
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def with_pictures(
        self, template: str, caption: str, pictures: list[Image]
    ) -> dict[str, torch.Tensor]:
        """A Qwen-VL model's inputs. The template has `{}`, and one picture token for each picture.

        transformers' own processor would do this, but it cannot be built without torchvision.
        """
        token_id = self.model.config.image_token_id
        token = self.tokenizer.convert_ids_to_tokens(token_id)
        seen = dict(self._picture_processor(pictures, return_tensors="pt"))
        counts = seen["image_grid_thw"].prod(dim=1) // self._picture_processor.merge_size**2
        first, *others = template.split(token)
        for count, following in zip(counts.tolist(), others, strict=True):
            first += token * count + following
        while token in caption:  # the model would look for another picture
            caption = caption.replace(token, "")
        tokens = self.tokenize([first.format(self.cut(caption))], truncation=False, max_length=None)
        # Without these the model numbers a picture's tokens in a line, not by row and column.
        kinds = (tokens["input_ids"] == token_id).int()
        return tokens | self._on_device(seen) | {"mm_token_type_ids": kinds}

    def cut(self, caption: str) -> str:
        """To `max_tokens`, for a template whose end must stay."""
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        spans = self.tokenizer(caption, **options).offset_mapping
        return caption[: spans[self.max_tokens][0]] if len(spans) > self.max_tokens else caption

    @cached_property
    def _picture_processor(self) -> Any:
        from transformers import Qwen2VLImageProcessorPil

        vision = self.model.config.vision_config
        sizes = {"patch_size": vision.patch_size, "merge_size": vision.spatial_merge_size}
        return Qwen2VLImageProcessorPil.from_dict({**sizes, **self.picture_settings})

    def _on_device(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {k: v.to(self.model.device, non_blocking=True) for k, v in tensors.items()}


def without_padding(states: torch.Tensor, tokens: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    """Each row of a batch that was padded on the right."""
    lengths = tokens["attention_mask"].sum(dim=1).tolist()
    return [row[:length] for row, length in zip(states, lengths, strict=True)]


class TokenLimit:
    """Tells which captions an encoder cuts, without its weights. Any thread may ask."""

    def __init__(self, limit: int, load_tokenizer: Callable[[], Any]) -> None:
        self._limit, self._load_tokenizer = limit, load_tokenizer
        self._tokenizer: Any = None
        self._lock = threading.Lock()

    def cuts(self, caption: str) -> bool:
        if len(caption.encode()) + _SPECIAL_TOKENS <= self._limit:  # a token has at least one byte
            return False
        with self._lock:
            self._tokenizer = self._tokenizer or self._load_tokenizer()
            return len(self._tokenizer(caption, verbose=False).input_ids) > self._limit
