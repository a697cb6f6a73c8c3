"""Keeps the values of Secrets out of logs and reports."""

import os
import re
from functools import cache
from pathlib import Path

from stoker_api.protocol import SECRET_DIR_ENV, SECRET_NAMES_ENV

_SHORTEST = 6  # hiding a Secret's "true" or "443" would garble everything else
_USUAL_NAMES = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_KEY|SECRET_ACCESS_KEY)$")


def redact(text: str) -> str:
    for value in _secret_values():
        text = text.replace(value, "[secret]")
    return text


@cache
def _secret_values() -> list[str]:
    names = os.environ.get(SECRET_NAMES_ENV, "").split(",")
    values = [
        value for name, value in os.environ.items() if name in names or _USUAL_NAMES.search(name)
    ]
    if folder := os.environ.get(SECRET_DIR_ENV):
        files = [path for path in Path(folder).iterdir() if path.is_file()]
        values += [path.read_text(errors="replace") for path in files]
    # Output is redacted line by line, so a key of several lines is too.
    lines = {line.strip() for value in values for line in value.splitlines()}
    return sorted((line for line in lines if len(line) >= _SHORTEST), key=len, reverse=True)
