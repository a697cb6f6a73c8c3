"""The `lora` section, which the seq2seq and diffusion tasks share."""

from pydantic import Field

from stoker_api.base import Model, Name


class Lora(Model):
    """Train low-rank adapters, and leave the model's own weights as they are."""

    rank: int = Field(16, ge=1, le=4096)
    """The adapters' rank."""
    alpha: float | None = Field(None, gt=0)
    """The adapters are scaled by alpha / rank. By default the rank, for a scale of 1."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapters' input."""
    target_modules: list[Name] | None = Field(None, min_length=1, max_length=256)
    """The layers to adapt, by the end of their names. By default the usual ones for the model."""
