"""The operator's ear, against agents that misbehave. All of them are servers of the test's own."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from stoker_api.protocol import Assignment
from stoker_operator.observation import Key, Pod, State
from stoker_operator.scrape import Scraper

KEY = Key("TrainJob", "team", "job")
REPORT = {"pod": "job-1", "attempt": 1}
ANSWERS = {
    "good": lambda: web.json_response(REPORT),
    "redirect": lambda: web.Response(status=302, headers={"Location": "/elsewhere"}),
    "huge": lambda: web.json_response(REPORT | {"activity": "x" * 10**6}),
    "another pod's": lambda: web.json_response(REPORT | {"pod": "other-1"}),
    "garbage": lambda: web.Response(text=json.dumps([1])),
}


async def first_sighting(answer):
    paths = []

    async def handle(request):
        paths.append(request.path)
        if request.path == "/metrics":
            return web.Response(text='stoker_progress_done 3\nstoker_samples{outcome="failed"} 1\n')
        return answer() if request.path == "/report" else web.json_response(REPORT)

    application = web.Application()
    application.router.add_get("/{any}", handle)
    heard = asyncio.Event()
    scraper = Scraper(lambda key: heard.set(), 1)
    async with Server(application) as server:
        order = Assignment(1, 0, 1, server.host, 1)
        pods = [Pod("job-1", "uid", "", State.RUNNING, "n", server.host, server.port, order)]
        scraper.follow(KEY, pods, [])
        await heard.wait()
        sighting = scraper.follow(KEY, pods, [])["uid"]
        await scraper.close()
    return sighting, paths


def test_the_leaders_metrics_become_figures():
    sighting, _ = asyncio.run(first_sighting(ANSWERS["good"]))
    assert (sighting.figures.done, sighting.figures.samples) == (3, {"failed": 1})


@pytest.mark.parametrize("fault", list(ANSWERS)[1:])
def test_a_bad_answer_is_no_answer(fault):
    sighting, paths = asyncio.run(first_sighting(ANSWERS[fault]))
    assert (sighting.answering, sighting.report, set(paths)) == (False, None, {"/report"})
