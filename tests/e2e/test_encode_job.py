"""Real video through the full-size Wan VAE on two nodes, with a pod deleted on the way."""

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan

from support.checks import relative_error, wait_for
from support.cluster import faults
from support.cluster.namespace import manifest
from support.cluster.workloads import put_made
from support.encoding import ffmpeg, read_rows, reference_latent, tensor
from support.inputs import real_input
from support.pipelines import tiny_pipeline

VIDEOS = ("flower.mp4", "friday.mp4", "nasa_13013.mp4", "flower.webm")
CLIPS_EACH, FRAMES, HEIGHT, WIDTH = 8, 9, 32, 48
RAW = ("-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{WIDTH}x{HEIGHT}")


@pytest.fixture
def clips():
    """Runs of frames from real videos, as ffmpeg decodes them, by file name."""
    found = {}
    for video in VIDEOS:
        raw = ffmpeg(
            *("-i", real_input(f"media/{video}"), "-frames:v", CLIPS_EACH * FRAMES), *RAW, "-"
        )
        runs = np.frombuffer(raw, np.uint8).reshape(CLIPS_EACH, FRAMES, HEIGHT, WIDTH, 3)
        found |= {f"{video.replace('.', '-')}-{n}.mkv": clip for n, clip in enumerate(runs)}
    return found


def write_clips(clips, folder):
    """Without loss, so that the job and the reference start from the same pixels."""
    for name, pixels in clips.items():
        raw = folder / "raw"
        raw.write_bytes(pixels.tobytes())
        ffmpeg(*RAW, "-i", raw, "-c:v", "ffv1", "-pix_fmt", "bgr0", folder / name)
        raw.unlink()
        (folder / name).with_suffix(".txt").write_text(f"a clip named {name}")


def shown_progress(job):
    header, row = job.namespace.kubectl("get", "encjob", job.name).splitlines()
    assert header.split() == [
        "NAME",
        "PHASE",
        "PROGRESS",
        "RATE",
        "ETA",
        "NODES",
        "RESTARTS",
        "AGE",
    ]
    return row[header.index("PROGRESS") : header.index("RATE")].strip()


def test_two_nodes_encode_video_as_diffusers_does_though_a_pod_is_deleted(namespace, clips):
    pipeline = tiny_pipeline("wan")
    torch.manual_seed(0)
    pipeline.vae = AutoencoderKLWan().eval()
    # Each of our own nodes has one stand-in GPU, which puts a pod on each.
    gpus = {"gpusPerNode": 1, "podTemplate": {}} if namespace.cluster.local else {}
    job = namespace.apply(
        manifest(
            "EncodeJob",
            "wan",
            {"nodes": 2, "device": "cpu", **gpus},
            source={"path": put_made(namespace, "clips", lambda to: write_clips(clips, to))},
            model={"path": put_made(namespace, "models/wan", pipeline.save_pretrained)},
            size={"width": WIDTH, "height": HEIGHT},
            video={"frames": FRAMES, "fps": "source"},
            output={"path": "encoded/wan"},
        )
    )

    pods = job.wait_until_working()
    assert pods, "the job ended before both pods had worked"
    assert len({pod["spec"]["nodeName"] for pod in pods}) == 2
    faults.delete_pod(job, pods[1])

    shown = {}

    def finished(status):
        done = status.get("progress", {}).get("done")
        if done not in shown:
            shown[done] = shown_progress(job)
        return status["phase"] == "Succeeded"

    status = job.wait(finished, "success", timeout=600)
    assert set(shown.values()) - {"", "0", "100"}, f"kubectl showed no progress: {shown}"
    assert shown_progress(job) == "100"
    assert status["restarts"] == 1
    assert status["samples"] == {"written": len(clips), "reused": 0, "skipped": 0, "failed": 0}
    namespace.kubectl("wait", "--for=condition=Complete", job.reference, "--timeout=10s")

    rows = read_rows(namespace.data / "encoded/wan")
    assert rows.keys() == clips.keys()
    for name, pixels in clips.items():
        assert relative_error(tensor(rows[name]), reference_latent(pipeline.vae, pixels)) < 1e-4

    job.delete()
    wait_for(lambda: not job.pods(), "the job's pods to go")
