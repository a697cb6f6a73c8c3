"""Imports what loading the models would import, once for all of a node's processes and restarts."""

from diffusers import AutoencoderKL, AutoencoderKLWan  # noqa: F401
from transformers import (  # noqa: F401
    AutoTokenizer,
    CLIPTextModel,
    T5EncoderModel,
    T5Tokenizer,
    UMT5EncoderModel,
)
