"""Whatever a file holds, `stoker validate` ends with a short and plain refusal."""

import subprocess
import sys

import pytest

JOB = """\
apiVersion: stoker.dev/v1alpha1
kind: TrainJob
metadata: {name: script}
spec:
  custom: {command: [python, train.py]}
"""
TEMPLATE = JOB + "  workers:\n    podTemplate:\n      spec:\n"


def bomb(repeat):
    levels = [f"        a{n + 1}: &a{n + 1} {repeat([f'*a{n}'] * 10)}\n" for n in range(12)]
    return TEMPLATE + "        a0: &a0 {a: b}\n" + "".join(levels)


FILES = {
    "aliases.yaml": (lambda: bomb(lambda all_: f"[{', '.join(all_)}]"), "too large"),
    "merges.yaml": (lambda: bomb(lambda all_: f"{{<<: [{', '.join(all_)}]}}"), "too large"),
    "circle.yaml": (lambda: TEMPLATE + "        a: &a [*a]\n", "holds itself"),
    "long.yaml": (lambda: JOB + "# a comment\n" * 1_000_000, "too large"),
    "dense.yaml": (lambda: JOB + f"  a: [{'1,' * 1_500_000}]\n", "too large"),
    "dense.json": (lambda: f"[{'1,' * 1_500_000}1]", "too large"),
    "deep.yaml": (lambda: JOB + f"  a: {'[' * 100_000}{']' * 100_000}\n", "nest"),
    "deep.json": (lambda: "[" * 100_000 + "]" * 100_000, "nest"),
    "deepish.json": (lambda: '{"a":' * 500 + "1" + "}" * 500, "nest"),
    "deep-by-alias.yaml": (
        lambda: "- &a0 []\n" + "".join(f"- &a{n + 1} [[[[*a{n}]]]]\n" for n in range(200)),
        "nest",
    ),
    "nulls.yaml": (lambda: "kind: List\nitems: [null, null]\n", "must be an object"),
    "no-items.yaml": (lambda: "kind: List\nitems:\n", "no EncodeJob or TrainJob"),
    "odd-items.yaml": (lambda: "kind: List\nitems: 3\n", "must be an object"),
    "tag.yaml": (lambda: JOB + "  suspend: !!bool perhaps\n", "not valid YAML"),
    "key.yaml": (lambda: JOB + "  !!binary YQ==: 1\n", "TrainJob 'script' is invalid"),
    "number.yaml": (lambda: JOB + f"  backoffLimit: 0x{'f' * 9000}\n", "is invalid"),
    "clock.yaml": (lambda: JOB + f"  backoffLimit: 1{':1' * 1_000_000}\n", "backoffLimit"),
    "many.yaml": (lambda: JOB + "".join(f"  a{n}: 1\n" for n in range(50_000)), "more lines"),
    "wide.yaml": (lambda: JOB + f"  ? {'a' * 1_000_000}\n  : 1\n", "unknown field"),
    "escapes.yaml": (lambda: JOB + '  "\\e]0;a\\a\\nb\\u202e": 1\n', r"\x1b]0;a\x07\nb\u202e"),
}


def validate(*arguments):
    command = [sys.executable, "-m", "stoker_cli", "validate", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr[-500:]
    assert len(result.stderr) < 30_000
    assert result.stderr.replace("\n", "").isprintable()
    return result.stderr


@pytest.mark.parametrize("name", FILES)
def test_a_file(tmp_path, name):
    text, words = FILES[name]
    (tmp_path / name).write_text(text())
    assert words in validate(tmp_path / name)


@pytest.mark.parametrize(
    "override",
    [f"workers={'[' * 5000}{']' * 5000}", f"workers.podTemplate{'.a' * 5000}=1"],
    ids=["value", "field"],
)
def test_an_override_that_is_nested_too_deeply(tmp_path, override):
    (tmp_path / "job.yaml").write_text(JOB)
    assert "nest" in validate(tmp_path / "job.yaml", "--set", override)
