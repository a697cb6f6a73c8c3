"""The API server itself refuses a bad manifest, and names the field."""

import pytest

from support.cluster.commands import CommandError
from support.cluster.namespace import manifest


def script_job(name="script", **workers):
    return manifest("TrainJob", name, workers, custom={"command": ["python", "train.py"]})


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
    ],
    ids=[
        "mistyped field",
        "misplaced field",
        "negative count",
        "wrong type",
        "long name",
        "missing field",
    ],
)
def test_a_bad_manifest_is_refused_at_apply(installed, job, complaint):
    with pytest.raises(CommandError) as refusal:
        installed.apply(job)
    assert complaint in refusal.value.stderr
