"""Real tqdm output, cut at random places as a pipe would cut it."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tqdm import tqdm

from stoker_agent.bars import is_main, parse_bar
from stoker_agent.lines import LastWords, Lines


def read(data, size=1 << 16):
    """The lines passed on, and each state of the main bar."""
    lines, mains = [], []

    def on_bar(bar):
        if is_main(bar, mains[-1] if mains else None):
            mains.append(bar)

    stream = Lines(lines.append, on_bar)
    for start in range(0, len(data), size):
        stream.feed(data[start : start + size])
    stream.flush()
    return lines, mains


def drawn(script):
    file = io.StringIO()
    script(lambda count, **options: tqdm(range(count), file=file, mininterval=0, **options), file)
    return file.getvalue().encode()


def trainer(bar, file):
    list(bar(50, desc="Loading weights"))
    list(bar(90, unit="B", unit_scale=True, desc="model.safetensors"))
    list(bar(70, desc="Map (num_proc=4)"))
    for step in bar(6):
        if step == 2:
            list(bar(6, leave=False))
            tqdm.write("{'loss': 0.5}", file=file)
            print("a warning", file=file)
    list(bar(9))
    list(bar(1, desc="Writing model shards"))


@pytest.mark.parametrize("size", [1, 7, 64, 1000])
def test_only_the_training_bar_counts_and_other_text_passes(size):
    lines, mains = read(TRAINER_OUTPUT, size)

    steps = [bar.done for bar in mains]
    assert (steps == sorted(steps), steps[-1], {bar.total for bar in mains}) == (True, 6, {6})
    assert [line for line in lines if line and "%|" not in line] == ["{'loss': 0.5}", "a warning"]
    assert len(lines) < 15


TRAINER_OUTPUT = drawn(trainer)


def test_each_epochs_bar_takes_over_from_an_untitled_one_before():
    def epochs(bar, _):
        list(bar(99))
        for epoch in (1, 2):
            list(bar(4, desc=f"Epoch {epoch}", postfix={"loss": 1 / epoch}))
            list(bar(50, desc="Validation"))

    last = read(drawn(epochs))[1][-1]
    assert (last.title, last.done, last.total, last.loss) == ("Epoch 2", 4, 4, 0.5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" 12%|█▏  | 120/1000 [1:00:05<7:20:00, 30.00s/it]", (120, 1000, 3605, 1 / 30)),
        ("Steps:  50%|#### | 1.50k/3.00k [00:10<00:10, 150it/s, lr=1e-4]", (1500, 3000, 10, 150)),
        ("37it [00:02, 18.50it/s]", (37, None, 2, 18.5)),
        ("  0%|    | 0/10 [00:00<?, ?it/s]", (0, 10, 0, None)),
    ],
)
def test_bars_are_read_in_each_of_tqdms_forms(text, expected):
    bar, _ = parse_bar(text)
    assert (bar.done, bar.total, bar.elapsed, bar.rate) == expected


@given(st.lists(st.binary().map(lambda data: data.translate(None, b"\r\n\x1b"))), st.integers(1, 9))
def test_any_lines_pass_through_whole(given_lines, size):
    lines, _ = read(b"".join(line + b"\n" for line in given_lines), size)
    assert [line.encode(errors="surrogateescape") for line in lines] == given_lines


@pytest.mark.parametrize("size", [1, 2, 100])
def test_windows_line_ends_are_line_ends(size):
    assert read(b"one\r\n\r\ntwo\r\n", size)[0] == ["one", "", "two"]


def test_a_scripts_own_exception_is_kept_over_its_launchers():
    words = LastWords()
    for line in [
        "[rank1]: Traceback (most recent call last):",
        '[rank1]:   File "train.py", line 1, in <module>',
        "[rank1]: KeyError: 'text'",
        "Traceback (most recent call last):",
        '  File "torchrun", line 8, in <module>',
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ",
        "=====",
    ]:
        words.read(line)
    assert words.exceptions == ["KeyError: 'text'"]


@pytest.mark.parametrize(
    ("postfix", "loss"),
    [
        ("lr=1e-7, step_loss=0.25", "0.25"),
        ("avr_loss=0.25", "0.25"),
        ("avg_loss=9, step_loss=0.25", "0.25"),
        ("v_num=0, val_loss=9, train_loss_step=0.25, train_loss_epoch=9", "0.25"),
        ("val/loss=9, train/loss=0.25", "0.25"),
        ("val loss=9, train loss=0.25", "0.25"),
        ("Loss: 2.5e-1", "0.25"),
        ("{'loss': 0.25}", "0.25"),
        ("loss=tensor(0.25, grad_fn=<MeanBackward0>)", "0.25"),
        ("loss_scale=65536, mse_loss=0.25", "0.25"),
        ("loss=nan", "nan"),
        ("step_loss=-inf", "-inf"),
        ("eval/loss=9", "None"),
        ("d_loss=9, g_loss=8", "None"),
    ],
)
def test_the_training_loss_is_read_under_the_names_that_scripts_give_it(postfix, loss):
    bar, _ = parse_bar(f"Epoch 1/5, Steps:  10%|#   | 1/10 [00:05<00:45,  5.00s/it, {postfix}]")
    assert str(bar.loss) == loss
