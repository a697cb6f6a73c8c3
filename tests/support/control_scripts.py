"""Own-script jobs that need no torch, so that their pods start in a moment."""

from support.checks import wait_for
from support.cluster.namespace import manifest

# Counts on from where it stopped, until the file NAME.finish appears. NAME.crash names the last
# attempt in which rank 1 raises, and its peers fail as they would on a broken connection.
COUNTER = """
import os, pathlib, sys, time
from stoker_agent import report
rank, name = int(os.environ["RANK"]), sys.argv[1]
crash, finish, saved = (pathlib.Path(f"{name}.{end}") for end in ("crash", "finish", "step"))
print("world of", os.environ["WORLD_SIZE"])
step = int(saved.read_text() or 0) if saved.exists() else 0
while not finish.exists():
    if crash.exists() and int(crash.read_text() or 0) >= int(os.environ["STOKER_ATTEMPT"]):
        if rank != 1:
            raise RuntimeError("[gloo/transport/tcp/pair.cc] Connection closed by peer")
        time.sleep(0.5)
        raise ZeroDivisionError("the batch is empty")
    step += 1
    report(step, 100000)
    if rank == 0:
        saved.write_text(str(step))
    time.sleep(0.1)
"""


def script_job(name, source=COUNTER, workers=None, **spec):
    return manifest(
        "TrainJob", name, workers, custom={"command": ["python", "-c", source, name]}, **spec
    )


def in_pod(**spec):
    return {"podTemplate": {"spec": spec}}


def tell(job, what, text=""):
    (job.namespace.data / f"{job.name}.{what}").write_text(text)


def working(job, nodes, after_attempt=0):
    """The status, once an attempt on this many nodes has shown progress."""

    def has_begun(status):
        run = status.get("run", {})
        is_new = run.get("attempt", 0) > after_attempt
        return is_new and status["nodes"] == nodes and "rate" in status.get("progress", {})

    return job.wait(has_begun, f"work on {nodes} nodes")


def members(status):
    return [member["pod"] for member in status["run"]["members"]]


def pod_named(job, name):
    return next(pod for pod in job.pods() if pod["metadata"]["name"] == name)


def wait_until_pods_end(job):
    def ended():
        return all(pod["status"]["phase"] in ("Succeeded", "Failed") for pod in job.pods())

    wait_for(ended, "the pods to end")


def says(job, reason, *words):
    def matches(status):
        return status.get("reason") == reason and all(word in status["message"] for word in words)

    return job.wait(matches, f"reason {reason} with {words}", timeout=90)
