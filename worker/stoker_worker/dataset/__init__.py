"""The encoded format, in both directions. docs/dataset-format.md specifies it."""

from stoker_worker.dataset.descriptor import Descriptor
from stoker_worker.dataset.reader import Dataset, Example, Variant

__all__ = ["Dataset", "Descriptor", "Example", "Variant"]
