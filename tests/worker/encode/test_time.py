"""Clips show the right moments. Each frame carries its own timestamp in its picture."""

import random
from collections import defaultdict

import numpy as np
import pytest

from stoker_worker.diffusion.encoder import Encoder
from support.encode_faults import before
from support.encoding import encode, job_spec, read_report, read_rows
from support.media import read_clock, write_clock

RATES = [10, 12, 15, 16, 24, 25, 30000 / 1001, 30, 50, 60]
WAN_RATE = 16


@pytest.fixture
def run(wan, tmp_path, monkeypatch):
    """Runs a job, and returns the frames' times of every clip that it encodes, by their label."""
    seen = defaultdict(list)

    def record(batch):
        for label, times in map(read_clock, batch.numpy()):
            seen[label].append(times)

    before(Encoder, "encode_pixels", record, monkeypatch.setattr)

    def run(video, paired=False):
        seen.clear()
        source = {"path": tmp_path / "in", "caption": {"text": "a clock"}}
        if paired:
            streams = {"a": "{path}", "b": "b/{name}"}
            source |= {"include": ["a/*"], "streams": streams, "id": "{stem}"}
        encode(job_spec(wan, source, tmp_path / "out", video=video))
        return {label: sorted(times, key=tuple) for label, times in seen.items()}

    return run


@pytest.mark.parametrize("seed", range(12))
def test_paired_streams_show_the_same_moments(run, tmp_path, seed):
    dice, window = random.Random(seed), ["head", "center", "uniform", "chunk"][seed % 4]
    fps = None if window == "uniform" else [None, "source", dice.choice([8, 12.5, 24])][seed // 4]
    lengths = dice.choice([{"frames": 9}, {"frameBuckets": [5, 13]}])
    video = {"window": window, "fps": fps, "short": "repeatLast", **lengths}
    samples = []
    for number in range(6):
        rates, suffix = dice.choices(RATES, k=2), dice.choice(["mp4", "mkv", "avi", "ts"])
        spans = [dice.uniform(0.3, 2.5) for _ in rates]
        for side, stream in enumerate("ab"):
            path = tmp_path / f"in/{stream}/{number}.{suffix}"
            write_clock(path, spans[side], rates[side], 2 * number + side)
        samples.append((min(rates), max(rates), min(spans)))
    seen = run(video, paired=True)
    rows = [read_rows(tmp_path / "out", stream) for stream in "ab"]
    for name, row in rows[0].items():
        for column in ("fps", "start_sec", "pixel_frames"):
            assert row[column] == rows[1][name][column]
    for number, (slowest, fastest, seconds) in enumerate(samples):
        first, second = (np.concatenate(seen[2 * number + side]) for side in (0, 1))
        # Each shows its nearest frame. Only a rate above its own makes the slower one round too.
        rounding = 0.5 / fastest + (
            1 / slowest if fps not in (None, "source") and fps > slowest else 0
        )
        ending = first >= seconds - 1.5 / slowest  # where a stream has no later frame to round to
        assert np.abs(first - second)[~ending].max(initial=0) <= rounding + 0.003
        assert np.abs(first - second).max() <= 1 / slowest
        assert max(first.max(), second.max()) <= seconds + 1 / slowest
        if window == "center":
            assert (first[0] + first[-1]) / 2 == pytest.approx(seconds / 2, abs=2 / min(slowest, 8))


@pytest.mark.parametrize("window", ["head", "center", "chunk"])
def test_no_clip_plays_slower_than_it_was_filmed(run, tmp_path, window):
    dice = random.Random(window)
    for label, rate in enumerate(RATES):
        suffix = dice.choice(["mp4", "mkv", "avi", "ts"])
        write_clock(tmp_path / f"in/{label}.{suffix}", 2, rate, label)
    seen = run({"frames": 17, "window": window})
    stated = {
        int(name.split(".")[0]): row["fps"] for name, row in read_rows(tmp_path / "out").items()
    }
    for label, rate in enumerate(RATES):
        kept = min(rate, WAN_RATE)
        assert stated[label] == pytest.approx(kept, rel=0.001)
        for times in seen[label]:
            assert np.abs(times - times[0] - np.arange(17) / kept).max() <= 1 / rate + 0.002
            assert np.diff(times).min() > 0

    again = run({"frames": 17, "window": window, "fps": "source"})
    assert sorted(again) == [label for label, rate in enumerate(RATES) if rate > WAN_RATE]
    for label, (times, *_) in again.items():
        assert np.diff(times) == pytest.approx(1 / RATES[label], abs=0.002)


def test_the_shorter_stream_is_the_one_named(run, tmp_path):
    for name, seconds in {"a/0": 2, "b/0": 2, "a/1": 2, "b/1": 0.2}.items():
        write_clock(tmp_path / f"in/{name}.mp4", seconds, 10, 0)
    run({"frames": 9}, paired=True)
    assert read_report(tmp_path / "out")["1"]["file"] == "b/1.mp4"


def test_a_change_to_one_stream_moves_the_others_window(run, tmp_path):
    video = {"frames": 5, "window": "center"}
    for label, stream in enumerate("ab"):
        write_clock(tmp_path / f"in/{stream}/0.mp4", 2.5, 10, label)
    assert [times[0][0] for times in run(video, paired=True).values()] == [1.0, 1.0]
    write_clock(tmp_path / "in/b/0.mp4", 1.5, 10, 1)
    assert [times[0][0] for times in run(video, paired=True).values()] == [0.5, 0.5]
    write_clock(tmp_path / "in/b/0.mp4", 1.5, 10, 2)
    assert list(run(video, paired=True)) == [2]
