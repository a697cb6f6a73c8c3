"""Reads a script's progress from its tqdm bars."""

import re
from dataclasses import dataclass

_COUNT = r"\d+(?:\.\d+)?[kMGT]?"
_BAR = re.compile(
    rf"(?P<title>.{{0,200}}?)(?:\d+%\|[^|]*\| *(?P<done>{_COUNT})/(?P<total>{_COUNT})"
    rf"|(?P<count>{_COUNT})[A-Za-z]*) \[(?P<elapsed>\d+(?::\d\d)+)(?:<[^,\]]*)?, *"
    rf"(?P<rate>{_COUNT}|\?) ?(?P<unit>[^,\]]*)(?P<postfix>[^\]]*)\]"
)
_FIGURE = re.compile(
    r"([\w/.-]{1,60}(?: loss)?)'?[=:] ?(?:tensor\()?"
    r"([-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf))\b",
    re.IGNORECASE,
)
# The words that scripts put beside "loss" for the whole training loss.
_STEP_WORDS = {"loss", "train", "training", "step", "batch", "current", "total"}
_MEAN_WORDS = {"avg", "avr", "average", "mean", "running", "ema", "epoch"}
_HELD_OUT_WORDS = {"val", "valid", "validation", "eval", "test", "dev", "best"}
_TRAINING = re.compile(r"^(train|epoch|step|iter)", re.IGNORECASE)
_SIDE_WORK = re.compile(
    r"load|fetch|\bmap\b|filter|split|tokeni[sz]|process|prepar|pack|truncat|cach|extract|resolv"
    r"|convert|apply|adding|eval|\bval(id\w*)?\b|\btest|predict|sanity|generat|sampl|sav|writ",
    re.IGNORECASE,
)
CURSOR_UP = "\x1b[A"


@dataclass(frozen=True)
class Bar:
    title: str
    done: int
    total: int | None
    elapsed: int
    rate: float | None
    loss: float | None
    is_side_work: bool

    @property
    def complete(self) -> bool:
        return self.total is not None and self.done >= self.total


def parse_bar(text: str) -> tuple[Bar, int] | None:
    """The bar that `text` starts with, and its length."""
    match = _BAR.match(text)
    if match is None:
        return None
    title, unit = match["title"].strip(" :"), match["unit"]
    rate = None if match["rate"] == "?" else _number(match["rate"])
    nested = text[match.end() :].lstrip().startswith(CURSOR_UP)
    named_otherwise = bool(_SIDE_WORK.search(title)) and not _TRAINING.match(title)
    bar = Bar(
        title=title,
        done=round(_number(match["done"] or match["count"])),
        total=round(_number(match["total"])) if match["total"] else None,
        elapsed=sum(int(n) * 60**i for i, n in enumerate(reversed(match["elapsed"].split(":")))),
        rate=1 / rate if rate and unit.startswith("s/") else rate,
        loss=_loss(match["postfix"]),
        is_side_work=nested or named_otherwise or "B" in unit,
    )
    return bar, match.end()


def is_main(bar: Bar, main: Bar | None) -> bool:
    """Whether `bar` shows the training, given the bar that was last taken for it."""
    if bar.is_side_work:
        return False
    if main is None or (_stem(bar), bar.total) == (_stem(main), main.total):
        return True
    if _TRAINING.match(bar.title) and not _TRAINING.match(main.title):
        return True
    if main.total is not None and not main.complete:
        return False  # it runs inside the main bar
    # Without a telling title, data preparation comes before the training and a last evaluation
    # after it. The training is the one that takes longest.
    return bar.elapsed > main.elapsed


def _loss(postfix: str) -> float | None:
    """The step's loss, or else its mean, or else the only loss of another name."""
    losses = [
        (words, float(value))
        for name, value in _FIGURE.findall(postfix)
        if "loss" in (words := re.findall("[a-z]+", name.lower()))
    ]
    for allowed in (_STEP_WORDS, _STEP_WORDS | _MEAN_WORDS):
        for words, value in losses:
            if allowed.issuperset(words):
                return value
    others = [v for words, v in losses if words[-1] == "loss" and _HELD_OUT_WORDS.isdisjoint(words)]
    return others[0] if len(others) == 1 else None


def _stem(bar: Bar) -> str:
    """`Epoch 2, loss 0.5` and `Epoch 3, loss 0.4` are one bar."""
    return "".join(bar.title.split()[:1]).rstrip("0123456789:/,")


def _number(text: str) -> float:
    scale = 1000 ** ("kMGT".find(text[-1]) + 1)
    return float(text.rstrip("kMGT")) * scale
