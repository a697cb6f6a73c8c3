"""A vision-language model that describes the samples without a caption, in batches."""

import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker_api.encode import GenerateCaption
from stoker_api.protocol import BadInput, Phase
from stoker_worker.runtime.device import compute_dtype, is_out_of_memory
from stoker_worker.runtime.process import Process
from stoker_worker.weights.hub import Hub
from stoker_worker.weights.loading import load_pretrained
from stoker_worker.weights.location import ModelSource

log = logging.getLogger(__name__)

_PROMPT = "Describe this {} in one or two sentences."
_MOST_AT_ONCE = 32


def captioning_model(options: GenerateCaption, hub: Hub) -> ModelSource:
    """Refuses one that cannot caption, by its config alone."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    source = hub.locate(options.model)
    if (kind := source.json().get("model_type")) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        raise BadInput(
            "ModelInvalid",
            f"{source.name} is a {kind} model, which transformers cannot caption with, and Stoker "
            "runs no model's own code. Set source.caption.generate.model to a vision-language "
            "model such as HuggingFaceTB/SmolVLM-256M-Instruct.",
        )
    return source


class Captioner:
    """Any thread may `describe`. The one that drives the device calls `step`."""

    def __init__(
        self,
        options: GenerateCaption,
        source: ModelSource,
        process: Process,
        wake: Callable[[], None],
    ) -> None:
        self._options, self._source, self._process, self._wake = options, source, process, wake
        self._waiting: list[tuple[np.ndarray, Future[str]]] = []
        self._lock = threading.Lock()
        self._limit, self._closed = _MOST_AT_ONCE, False

    def describe(self, pixels: np.ndarray) -> str:
        """Waits for the caption of uint8 [T, H, W, 3]. A clip shows three of its frames."""
        future: Future[str] = Future()
        frames = pixels[sorted({0, len(pixels) // 2, len(pixels) - 1})]
        with self._lock:
            self._waiting.append((frames, future))
            if self._closed:
                future.cancel()
        self._wake()
        return future.result()

    def step(self) -> bool:
        """False if there was nothing to do."""
        with self._lock:
            batch = self._waiting[: self._limit]
        if not batch:
            return False
        try:
            with self._process.reporter.stage("encode"):
                captions = self._generate([frames for frames, _ in batch])
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if len(batch) == 1:
                message = (
                    f"{self._source.name} does not fit the device. Caption with a smaller one."
                )
                raise BadInput("OutOfMemory", message) from error
            self._limit = len(batch) // 2
            return True
        with self._lock:
            del self._waiting[: len(batch)]
        for (_, future), caption in zip(batch, captions, strict=True):
            future.set_result(caption)
        self._process.reporter.beat()
        return True

    def close(self) -> None:
        """Nobody waits any longer."""
        with self._lock:
            self._closed = True
            for _, future in self._waiting:
                future.cancel()

    @torch.no_grad()
    def _generate(self, samples: list[np.ndarray]) -> list[str]:
        model, processor = self._loaded
        turns = [[{"role": "user", "content": self._question(len(each))}] for each in samples]
        inputs = processor(
            text=processor.apply_chat_template(turns, add_generation_prompt=True),
            images=[list(map(Image.fromarray, each)) for each in samples],
            padding=True,
            return_tensors="pt",
        ).to(model.device, model.dtype)
        tokens = model.generate(**inputs, max_new_tokens=self._options.max_tokens, do_sample=False)
        texts = processor.batch_decode(
            tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True
        )
        return [_whole_sentences(" ".join(text.split())) for text in texts]

    def _question(self, frames: int) -> list[dict[str, str]]:
        prompt = self._options.prompt or _PROMPT.format("video" if frames > 1 else "picture")
        return [*[{"type": "image"}] * frames, {"type": "text", "text": prompt}]

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        from transformers import AutoModelForImageTextToText, AutoProcessor

        source, device, reporter = self._source, self._process.device, self._process.reporter
        log.info("Loading the captioning model")
        reporter.phase(Phase.LOAD, f"Loading {source.name}")
        try:
            processor = AutoProcessor.from_pretrained(
                source.fetch_settings(), trust_remote_code=False
            )
        except (ImportError, ValueError, OSError) as error:
            cause = " ".join(str(error).split())[:300]
            raise BadInput(
                "ModelInvalid", f"{source.name}'s processor cannot be loaded: {cause}"
            ) from error
        processor.tokenizer.padding_side = "left"
        # Tiles of an enlarged picture would cost 17 times as much, and show nothing more.
        if hasattr(processor.image_processor, "do_image_splitting"):
            processor.image_processor.do_image_splitting = False
        model = load_pretrained(AutoModelForImageTextToText, source, compute_dtype(device))
        reporter.phase(Phase.STEP)
        return model.to(device), processor


def _whole_sentences(text: str) -> str:
    """The limit on tokens may have cut the last one short."""
    whole = re.match(r".*[.!?](?=\s|$)", text)
    return whole[0] if whole else text
