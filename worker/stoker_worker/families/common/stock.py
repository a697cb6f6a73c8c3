"""The system prompts and other constants that diffusers keeps in its pipelines."""

import inspect
from functools import cache
from typing import Any


@cache
def stock_pipeline(class_name: str) -> Any:
    """One without any models, to read such attributes from."""
    import diffusers

    pipeline = getattr(diffusers, class_name)
    parameters = inspect.signature(pipeline).parameters.values()
    return pipeline(**{each.name: None for each in parameters if each.default is each.empty})
