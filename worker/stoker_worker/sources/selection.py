"""Which of a source's files are samples, and which only go with one."""

import fnmatch
import re
from collections.abc import Callable, Sequence

from stoker_api.encode import Caption, Source
from stoker_worker.media import request as media
from stoker_worker.sources.templates import Template

_MEDIA_SUFFIXES = tuple(media.IMAGE_SUFFIXES | media.VIDEO_SUFFIXES | media.UNSUPPORTED_SUFFIXES)
# OneTrainer keeps a picture's mask and its conditioning image beside it, under these names.
_LABEL = re.compile(r"-(mask|cond)label\.\w+$", re.IGNORECASE)


class Selection:
    def __init__(self, spec: Source) -> None:
        self._patterns = spec.include or ["*"]
        self._include, self.excludes = _matcher(self._patterns), _matcher(spec.exclude or [])
        self._masks = Template(spec.mask).as_pattern() if spec.mask else None

    def takes(self, path: str, shard: str = "") -> bool:
        """A pattern may name a member's shard in place of the member."""
        is_included = self._include(path) or (shard and self._include(shard))
        return bool(is_included) and not self.excludes(path)

    def shards_among(self, paths: Sequence[str]) -> list[str]:
        """A pattern that matches no shard, such as *.jpg, is for the members of all."""
        names_shards = all(any(map(_matcher([each]), paths)) for each in self._patterns)
        included = filter(self._include, paths) if names_shards else paths
        return [path for path in included if not self.excludes(path)]

    def is_mask(self, path: str) -> bool:
        return is_label(path) or bool(self._masks and self._masks.fullmatch(path))

    def is_sample(self, path: str) -> bool:
        return is_media(path) and self.takes(path) and not self.is_mask(path)


def is_media(path: str) -> bool:
    return path.lower().endswith(_MEDIA_SUFFIXES)


def is_label(path: str) -> bool:
    return _LABEL.search(path) is not None


def mask_beside(path: str) -> str:
    return f"{path.rpartition('.')[0]}-masklabel.png"


def sidecar_suffixes(caption: Caption) -> tuple[str, ...]:
    """Of a caption's file beside its media file. The first that exists counts."""
    return (".json",) if caption.key else (".txt", ".caption")


def sidecars_of(path: str, caption: Caption) -> list[str]:
    starts = path.rpartition(".")[0], path
    return [start + suffix for suffix in sidecar_suffixes(caption) for start in starts]


def _matcher(patterns: list[str]) -> Callable[[str], object]:
    """`*` also matches `/`, and letter case does not count."""
    translated = (fnmatch.translate(pattern.replace("**/", "*")) for pattern in patterns)
    return re.compile("|".join(translated) or "(?!)", re.IGNORECASE).match
