from stoker_api.protocol import Outcome
from stoker_operator.metrics import Metrics
from stoker_operator.observation import key_of
from support.control_world import World, make_job

LABELS = {"job_namespace": "team", "job_kind": "TrainJob", "job_name": "job"}


def test_goodput_counts_only_the_work_that_a_checkpoint_kept():
    world, metrics = World(make_job(workers={"gpusPerNode": 8})), Metrics()

    def after(seconds, **figures):
        world.now += seconds
        if figures:
            world.show(**figures)
        world.run()
        metrics.record(key_of(world.job), world.observe(), world.status, world.now)

    def value(name, **labels):
        return metrics.registry.get_sample_value(name, labels or LABELS)

    after(0)
    after(10, done=1)  # loading
    after(100, done=11, checkpoint_step=11)
    after(50, done=16, checkpoint_step=11)  # lost below
    world.report(world.members[0], Outcome.CRASHED)
    after(0)
    after(4, done=12, checkpoint_step=11)
    after(36, done=20, checkpoint_step=11)
    world.report(world.members[0], Outcome.SUCCEEDED)
    after(0)

    assert value("stoker_job_held_seconds_total") == 8 * 200
    assert value("stoker_job_goodput_ratio") == 136 / 200
    assert value("stoker_job_restarts_total", **LABELS, cause="Crashed") == 1
    assert value("stoker_recovery_seconds_sum", job_kind="TrainJob") == 4
    assert value("stoker_jobs", job_kind="TrainJob", phase="Succeeded") == 1

    metrics.forget(key_of(world.job))
    assert value("stoker_job_held_seconds_total") is None
