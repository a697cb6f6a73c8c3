"""The API server itself refuses a bad manifest, and names the field."""

import pytest

from support.cluster.commands import CommandError
from support.cluster.namespace import manifest


def script_job(name="script", **workers):
    return manifest("TrainJob", name, workers, custom={"command": ["python", "train.py"]})


def video_job(**video):
    paths = {name: {"path": name} for name in ("source", "model", "output")}
    return manifest("EncodeJob", "clips", video=video, suspend=True, **paths)


def training_job(**training):
    pairs = {"model": "t5", "train": "pairs.csv"}
    return manifest("TrainJob", "t5", seq2seq=pairs, training=training, output={"path": "out"})


@pytest.mark.parametrize(
    ("job", "complaint"),
    [
        (script_job(gpuPerNode=1), 'unknown field "spec.workers.gpuPerNode"'),
        (
            script_job(podTemplate={"nodeSelector": {"gpu": "h100"}}),
            'unknown field "spec.workers.podTemplate.nodeSelector"',
        ),
        (script_job(nodes=-1), "spec.workers.nodes: Invalid value: -1"),
        (script_job(nodes="two"), "spec.workers.nodes: Invalid value"),
        (script_job(name="n" * 48), "metadata.name is too long for the job's pods"),
        (manifest("EncodeJob", "empty"), "spec.source: Required value"),
        *((video_job(fps=fps), "spec.video.fps") for fps in ("fast", 0, True, [16], {"a": 1})),
        (video_job(fps=16, window="uniform"), "so it takes no fps"),
        (training_job(learningRate=3e4), "must be at most 1"),
        (training_job(learningRate=1, weightDecay=2), "must be below 1"),
    ],
    ids=[
        "mistyped field",
        "misplaced field",
        "negative count",
        "wrong type",
        "long name",
        "missing field",
        *(f"frame rate of {kind}" for kind in ("text", "zero", "true", "a list", "an object")),
        "frame rate without use",
        "rate without its minus",
        "weight decay that wipes",
    ],
)
def test_a_bad_manifest_is_refused_at_apply(installed, job, complaint):
    with pytest.raises(CommandError) as refusal:
        installed.apply(job)
    assert complaint in refusal.value.stderr


@pytest.mark.parametrize("fps", ["source", 16, 23.976])
def test_a_frame_rate_is_a_number_or_source_and_cannot_change(namespace, fps):
    namespace.apply(video_job(fps=fps))
    namespace.apply(video_job(fps=fps))
    with pytest.raises(CommandError) as refusal:
        namespace.apply(video_job(fps=12.5))
    assert "cannot be changed" in refusal.value.stderr
