"""Paths and ids such as "generated/{id}.mp4"."""

import posixpath
import re
from collections.abc import Mapping

from stoker_api.protocol import BadInput

_FIELD = re.compile(r"\{([^{}]+)\}")
FILE_FIELDS = ("path", "dir", "name", "stem")
_FIELD_PATTERNS = {
    "{dir}/": "(?:.+/)?",  # the top of the source has no folder
    "{dir}": ".+",
    "{path}": ".+",
    "{name}": "[^/]+",
    "{stem}": "[^/]+",
}


class Template:
    """Not `str.format`: a column's name may hold spaces, dots and colons."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._pieces = _FIELD.split(text)
        self.fields = self._pieces[1::2]
        if any(brace in piece for piece in self._pieces[::2] for brace in "{}"):
            raise BadInput("InvalidTemplate", f"The braces in the template {text} do not pair up.")

    def fill(self, values: Mapping[str, str]) -> str:
        pieces = self._pieces.copy()
        pieces[1::2] = [values[field] for field in self.fields]
        return "".join(pieces)

    def is_given(self, values: Mapping[str, str]) -> bool:
        """False if one of its cells is blank."""
        return all(values[field].strip() for field in self.fields)

    def as_pattern(self) -> re.Pattern[str] | None:
        """Every path that it can give. None if a table's column decides that."""
        if not set(self.fields) <= set(FILE_FIELDS):
            return None
        pattern = re.escape(posixpath.normpath(self.text.replace("\\", "/")))
        for field, anything in _FIELD_PATTERNS.items():
            pattern = pattern.replace(re.escape(field), anything)
        return re.compile(pattern, re.IGNORECASE)


def file_fields(path: str) -> dict[str, str]:
    folder, name = posixpath.split(path)
    return {"path": path, "dir": folder or ".", "name": name, "stem": posixpath.splitext(name)[0]}
