"""The captions that a model wrote, in `<output>/captions/`, where the user may correct them.

A file is only ever created if it is absent, so no rerun and no other worker replaces one.
"""

from functools import cached_property

from stoker_worker.dataset.index import key_of
from stoker_worker.sources.sample import Sample
from stoker_worker.storage import Store

FOLDER = "captions"
_LONGEST_NAME = 200  # bytes; file systems allow 255


class GeneratedCaptions:
    def __init__(self, output: Store) -> None:
        self._output = output

    def stamped(self, sample: Sample) -> Sample:
        """So that a corrected caption makes the sample's rows stale. It lists the folder once."""
        return _with_version(sample, self._versions.get(_key(sample.id)))

    def find(self, sample: Sample) -> str | None:
        """The location of its file, if it has one."""
        key = _key(sample.id)
        return self._output.locate(key) if self._output.exists(key) else None

    def add(self, sample: Sample, caption: str) -> Sample:
        """Returns the sample as the next plan will stamp it. Another worker's caption may win."""
        key = _key(sample.id)
        self._output.create(key, f"{caption}\n".encode())
        entry = self._output.stat(key)
        return _with_version(sample, entry and entry.version)

    @cached_property
    def _versions(self) -> dict[str, str]:
        return {entry.key: entry.version for entry in self._output.list(FOLDER)}


def _with_version(sample: Sample, version: str | None) -> Sample:
    return sample._replace(stamp=key_of(sample.stamp, version)) if version else sample


def _key(sample_id: str) -> str:
    """The id itself, unless it could not be a path inside the folder. A table can make any id."""
    names = sample_id.split("/")
    is_plain = sample_id.isprintable() and all(
        name and not name.startswith(".") and len(name.encode()) <= _LONGEST_NAME for name in names
    )
    return f"{FOLDER}/{sample_id if is_plain and len(sample_id) < 700 else key_of(sample_id)}.txt"
