"""Scores generated texts in a process of its own, where it cannot take the GIL from training."""

import json
import signal
import subprocess
import sys
from collections.abc import Sequence

_ROUGE = ["rouge1", "rouge2", "rougeL", "rougeLsum"]


def score(predictions: Sequence[str], references: Sequence[str], language: str) -> dict[str, float]:
    """Each from 0 to 100, with its library's default settings."""
    import sacrebleu
    from rouge_score.rouge_scorer import RougeScorer

    pairs = list(zip(references, predictions, strict=True))
    scorer = RougeScorer(_ROUGE)
    rouge = [scorer.score(*pair) for pair in pairs]
    # Chinese has no spaces between its words.
    bleu = sacrebleu.BLEU(tokenize="zh" if language.startswith("zh") else None, force=True)
    return {
        "bleu": bleu.corpus_score(predictions, [references]).score,
        "chrf": sacrebleu.CHRF().corpus_score(predictions, [references]).score,
        **{name: 100 * sum(each[name].fmeasure for each in rouge) / len(pairs) for name in _ROUGE},
        "exactMatch": 100 * sum(a.strip() == b.strip() for a, b in pairs) / len(pairs),
    }


class Scorer:
    """Its process ends when its input closes, and so also when this one is killed."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def __call__(
        self, predictions: list[str], references: list[str], language: str
    ) -> dict[str, float]:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(json.dumps([predictions, references, language]).encode() + b"\n")
        self._process.stdin.flush()
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError(f"The scoring process ended with code {self._process.wait()}")
        return json.loads(answer)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def _serve() -> None:
    score(["warm up"], ["the imports"], "")
    for request in sys.stdin:
        print(json.dumps(score(*json.loads(request))), flush=True)


if __name__ == "__main__":
    # A signal to the whole process group must leave it running for the last checkpoint.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _serve()
