"""Strict loading: a weight that is missing, unused or misshapen is an error, and no pickle runs."""

import pickle
import re
import struct
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from stoker_api.protocol import BadInput
from stoker_worker.runtime.device import is_out_of_memory
from stoker_worker.weights import quantisation
from stoker_worker.weights.location import ModelSource


def load_pretrained(
    model_class: Any,
    source: ModelSource,
    dtype: torch.dtype = torch.float32,
    *,
    unused: str | None = None,
    **options: Any,
) -> Any:
    """A transformers or diffusers model from its folder, in evaluation mode.

    `unused` matches the start of the names that the checkpoint may hold beyond the model's own,
    such as the other half of a CLIP. `options` go to `from_pretrained`.
    """
    require_unquantised(source)
    folder = source.fetch_weights()
    _silence_transformers()
    options["variant"] = source.variant
    if model_class.__module__.startswith("diffusers"):
        options["torch_dtype"] = dtype
    else:
        options = {"dtype": dtype, "trust_remote_code": False} | options
    with _explaining_damage(source.name):
        model, found = model_class.from_pretrained(
            folder, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    misshapen = [key if isinstance(key, str) else key[0] for key in found["mismatched_keys"]]
    unexpected = _beyond(found["unexpected_keys"], unused)
    missing = [key for key in found["missing_keys"] if not _is_computed(model, key)]
    _require_fit(model, source.name, missing, unexpected, misshapen)
    return model.eval()


def require_unquantised(folder: ModelSource) -> None:
    if scheme := folder.json().get("quantization_config"):
        raise quantisation.refusal(folder.name, scheme.get("quant_method", "bitsandbytes"))


def load_tokenizer(source: ModelSource, **options: Any) -> Any:
    from transformers import AutoTokenizer

    folder = source.fetch_settings()
    with _explaining_damage(source.name):
        tokenizer = AutoTokenizer.from_pretrained(folder, **{"trust_remote_code": False} | options)
    # Given only a model's config, transformers makes a tokenizer that knows no word.
    files = set(tokenizer.vocab_files_names.values())
    if files and not any(map(source.has, files | {"tokenizer.json"})):
        message = f"{source.name} has no tokenizer: it needs {' or '.join(sorted(files))}."
        raise source.repository.lacks(message)
    # Only a processor reads this file, and most processors cannot be built without torchvision.
    if not tokenizer.chat_template and source.has("chat_template.json"):
        tokenizer.chat_template = source.json("chat_template.json").get("chat_template")
    return tokenizer


def read_tensors(file: Path) -> dict[str, torch.Tensor]:
    """The tensors of a .safetensors, .pth, .ckpt or .bin file, mapped rather than read."""
    if file.suffix.lower() == ".gguf":
        raise quantisation.refusal(str(file), "GGUF")
    with _explaining_damage(str(file)):
        if file.suffix.lower() in (".safetensors", ".sft"):
            return load_file(file)
        saved = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    saved = saved.get("state_dict", saved)
    return {key: value for key, value in saved.items() if isinstance(value, torch.Tensor)}


def load_tensors(
    model: torch.nn.Module,
    tensors: Mapping[str, torch.Tensor],
    name: str,
    *,
    unused: str | None = None,
) -> None:
    """Make these the model's weights, in their own dtype. The model may be on the meta device."""
    wanted = model.state_dict()
    misshapen = [
        key for key in wanted if key in tensors and tensors[key].shape != wanted[key].shape
    ]
    unexpected = _beyond(tensors.keys() - wanted.keys(), unused)
    _require_fit(model, name, wanted.keys() - tensors.keys(), unexpected, misshapen)
    model.load_state_dict({key: tensors[key] for key in wanted}, assign=True)


def first_few(keys: Sequence[str]) -> str:
    return f"{', '.join(keys[:3])}{', ...' if len(keys) > 3 else ''}"


def _is_computed(model: torch.nn.Module, key: str) -> bool:
    """Pegasus is published without its table of sines, which transformers works out."""
    return hasattr(model.get_submodule(key.rpartition(".")[0]), "create_weight")


def _beyond(keys: Iterable[str], unused: str | None) -> list[str]:
    return [key for key in keys if not (unused and re.match(unused, key))]


def _require_fit(
    model: Any,
    name: str,
    missing: Iterable[str],
    unexpected: Iterable[str],
    misshapen: Iterable[str],
) -> None:
    found = {"missing": missing, "unused": unexpected, "of the wrong shape": misshapen}
    faults = [
        f"{len(keys)} {fault} ({first_few(keys)})"
        for fault, each in found.items()
        if (keys := sorted(each))
    ]
    if faults:
        raise BadInput(
            "ModelInvalid",
            f"The weights of {name} do not fit {type(model).__name__}: {'; '.join(faults)}. "
            "Check that it is the right model, and complete.",
        )


@contextmanager
def _explaining_damage(name: str) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise BadInput(
            "ModelInvalid",
            f"{name} is damaged, or holds pickled code, which Stoker never runs. "
            "Use a safetensors copy.",
        ) from error
    except (SafetensorError, ValueError, EOFError, struct.error, RuntimeError, OSError) as error:
        # The libraries raise OSError without an errno for a bad file. With one, storage failed.
        passing = getattr(error, "errno", None) and not isinstance(error, PermissionError)
        if passing or is_out_of_memory(error) or "CUDA" in str(error):
            raise
        cause = " ".join(str(error).split())[:400]
        raise BadInput("ModelInvalid", f"{name} cannot be loaded: {cause}") from error


def _silence_transformers() -> None:
    from transformers.utils import logging

    logging.disable_progress_bar()
    # It lists keys that we check ourselves, and advises a T5 setting that changes nothing.
    logging.set_verbosity_error()
