"""Keeps the values of Secrets out of logs and reports."""

import html
import itertools
import json
import os
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from urllib.parse import unquote

from stoker_api.protocol import SECRET_DIR_ENV, SECRET_NAMES_ENV, SECRET_PATHS_ENV

_SHORTEST = 6  # hiding a Secret's "true" or "443" would garble everything else
_USUAL_NAMES = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|CONNECTION_STRING"
    r"|(API|ACCESS|ACCOUNT|MASTER|SAS|ENCRYPTION)_KEY)$"
)
# A Secret may be a whole settings file or address, of which a program shows only the key inside.
_SETTING = re.compile(
    r"""(?:token|secret|password|passwd|key|auth)\w{0,30}["']?(?:[ \t]*[=:][ \t]*|[ \t]+)"""
    r"""(?:"((?:[^"\\\n]|\\.)*)"|'([^'\n]*)'|([^\s&]+))""",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_AZURE_SIGNATURE = re.compile(r"\bsig=([^&;\s]+)")
_NEVER_ESCAPED = re.compile("[A-Za-z0-9]+")
_BACKSLASH = r"(?:\\|%(?:25)?5[Cc])"


def redact(text: str) -> str:
    for secret in _secrets().current():
        text = secret.replace(text, "[secret]")
    return text


class AnySpelling:
    """Finds a text however `repr`, JSON, a URL or HTML has escaped it, once or twice over.

    Libraries disagree on which characters to escape, so each character may take any of its forms.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._anchor = max(_NEVER_ESCAPED.findall(text), key=len, default="")

    def replace(self, text: str, replacement: str) -> str:
        # Nearly every line of a log ends here, without a pattern ever being compiled.
        if self._anchor not in text:
            return text
        return self._pattern.sub(replacement, text)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        parts = []
        for character, run in itertools.groupby(self._text):
            count = len(list(run))
            if character == "\\":  # as one part, or matching could try every way to split the run
                parts.append(f"{_BACKSLASH}{{{count},{4 * count}}}")
            else:
                parts.append(_forms(character) * count)
        return re.compile("".join(parts))


def _forms(character: str) -> str:
    if _NEVER_ESCAPED.match(character):
        return character
    data = character.encode(errors="surrogatepass")
    units = re.findall("....", character.encode("utf-16-be", "surrogatepass").hex())
    slashes = _BACKSLASH + "{1,2}"
    escaped = {
        "".join(f"%(?:25)?{byte:02x}" for byte in data),
        "".join(f"{slashes}x{byte:02x}" for byte in data),
        "".join(f"{slashes}u{unit}" for unit in units),
        f"&#(?:x{ord(character):x}|{ord(character)});",
    }
    if (python := ascii(character)[1:-1]).startswith("\\"):
        escaped.add(slashes + python[1:])
    if (entity := html.escape(character)) != character:
        escaped.add(entity)
    if character == " ":
        escaped.add(r"\+|%2b")
    form = f"(?:(?i:{'|'.join(sorted(escaped))})|{re.escape(character)})"
    return f"{_BACKSLASH}{{0,3}}{form}" if character in "\"'/" else form


class _Secrets:
    """The kubelet renews mounted files under a running pod. Their old values stay hidden too."""

    def __init__(self) -> None:
        paths = [os.environ.get(SECRET_DIR_ENV), *os.environ.get(SECRET_PATHS_ENV, "").split(":")]
        self._paths = [Path(path) for path in paths if path]
        self._versions: dict[Path, int] = {}
        self._known: dict[str, AnySpelling] = {}
        self._longest_first: list[AnySpelling] = []
        self._lock = threading.Lock()
        names = os.environ.get(SECRET_NAMES_ENV, "").split(",")
        self._learn([v for k, v in os.environ.items() if k in names or _USUAL_NAMES.search(k)])

    def current(self) -> list[AnySpelling]:
        with self._lock:
            for path in self._paths:
                with suppress(OSError):
                    if (version := path.stat().st_mtime_ns) != self._versions.get(path):
                        self._versions[path] = version
                        self._learn(list(_contents(path)))
            return self._longest_first

    def _learn(self, values: list[str]) -> None:
        parts = {part for value in values for part in _parts(value)}
        self._known |= {part: AnySpelling(part) for part in parts - self._known.keys()}
        self._longest_first = [self._known[k] for k in sorted(self._known, key=len, reverse=True)]


@cache
def _secrets() -> _Secrets:
    return _Secrets()


def _contents(path: Path) -> Iterator[str]:
    for file in filter(os.path.isfile, [path, *path.rglob("*")]):
        with suppress(OSError):  # what we may not read, the job's processes may not either
            yield file.read_text(encoding="utf-8", errors="replace")


def _parts(value: str) -> Iterator[str]:
    texts = [value, *map(unquote, _URL_PASSWORD.findall(value) + _AZURE_SIGNATURE.findall(value))]
    for quoted, *plain in _SETTING.findall(value):
        texts += [quoted, *plain]
        with suppress(ValueError):
            texts.append(json.loads(f'"{quoted}"'))
    # Output is redacted line by line, so a key of several lines is too.
    lines = (line.strip() for text in texts for line in text.splitlines())
    return (line for line in lines if len(line) >= _SHORTEST)
