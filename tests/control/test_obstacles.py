import asyncio
from types import SimpleNamespace

from stoker_operator.kube.obstacles import Obstacles
from stoker_operator.observation import Pod, State
from support.control_world import make_job


def test_the_event_that_names_the_image_is_shown_and_not_the_bare_code_after_it():
    events = [
        {"reason": "ErrImageNeverPull", "message": 'Container image "absent:1" is not present'},
        {"reason": "Failed", "message": "Error: ErrImageNeverPull"},
    ]

    async def request(*_, **__):
        return {"items": events}

    entry = SimpleNamespace(uid="uid", created=0, pod=Pod("job-1", "uid", "", State.STARTING))
    obstacles = Obstacles(SimpleNamespace(request=request))
    (problem,), _ = asyncio.run(obstacles.find(make_job(), [entry]))

    assert (problem.reason, "absent:1" in problem.message) == ("ErrImageNeverPull", True)
