"""Finds a text however `repr`, JSON, a URL or HTML has escaped it, once or twice over.

Libraries disagree on which characters to escape, so each character may take any of its forms.
"""

import html
import itertools
import re
from functools import cached_property

_NEVER_ESCAPED = re.compile("[A-Za-z0-9]+")
_BACKSLASH = r"(?:\\|%(?:25)?5[Cc])"


class AnySpelling:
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
