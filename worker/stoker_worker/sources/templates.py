"""Paths and ids such as "generated/{id}.mp4"."""

import posixpath
import re
from collections.abc import Mapping

from stoker_api.protocol import BadInput

_FIELD = re.compile(r"\{([^{}]+)\}")
FILE_FIELDS = ("path", "dir", "name", "stem")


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


def file_fields(path: str) -> dict[str, str]:
    folder, name = posixpath.split(path)
    return {"path": path, "dir": folder or ".", "name": name, "stem": posixpath.splitext(name)[0]}
