import time

import pytest

from stoker_agent.pod import JobOutline
from stoker_agent.progress import ProgressMonitor, Rate
from stoker_agent.reporting import Reporter
from stoker_api.protocol import Phase


def progress_of(folder, task="seq2seq", stall=None):
    job = JobOutline("team", "TrainJob", "job", "uid", task, 1, False, [], False, stall, 300)
    return ProgressMonitor(job, folder, range(1))


@pytest.mark.parametrize(
    ("phase", "stall", "quiet", "stalled"),
    [
        (Phase.STEP, None, 590, False),
        (Phase.STEP, None, 610, True),
        (Phase.STEP, 5, 10, True),
        (Phase.COMPILE, 5, 3000, False),
        (Phase.SAVE, None, 2000, True),
        (Phase.SAVE, 9000, 8000, False),
    ],
)
def test_each_phase_has_its_own_deadline(tmp_path, phase, stall, quiet, stalled):
    reporter, progress = Reporter(tmp_path / "0.json"), progress_of(tmp_path, stall=stall)
    reporter.phase(phase)
    reporter.flush()
    progress.read()
    assert bool(progress.stall([0], time.monotonic() + quiet)) == stalled


def test_a_script_stalls_only_if_a_timeout_is_set(tmp_path):
    later = time.monotonic() + 10**6
    assert progress_of(tmp_path, "custom").stall([0], later) is None
    assert progress_of(tmp_path, "custom", stall=60).stall([0], later)


def test_the_rate_follows_the_last_minute_and_lapses_when_work_stops():
    rate = Rate()
    for second in range(300):
        rate.add(5000 + min(second, 100) * 10 + max(0, second - 100) * 2, second)
    assert rate.value(300) == pytest.approx(2)
    assert rate.value(400) is None


def test_steps_that_take_minutes_still_have_a_rate():
    rate = Rate()
    for step in range(3):
        rate.add(step, step * 200)
    assert rate.value(590) == 1 / 200
