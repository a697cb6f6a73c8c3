import json
import subprocess
import sys

import pytest
import yaml
from typer.testing import CliRunner

from stoker_api import manifests
from stoker_api.manifests import ManifestError
from stoker_cli.main import app
from support.inputs import real_input

ENCODE = """\
apiVersion: stoker.dev/v1alpha1
kind: EncodeJob
metadata: {name: photos}
spec:
  source: {path: photos}
  model: {path: models/sd}
  size: {width: 64, height: 64}
  output: {path: 2027-01-01}
"""
TRAIN = """\
apiVersion: stoker.dev/v1alpha1
kind: TrainJob
metadata: {name: t5}
spec:
  workers:
    volumes: [{claimName: data, mountPath: /data}]
  seq2seq: {model: t5, train: pairs.jsonl}
  training: {globalBatchSize: 8, steps: 5, learningRate: 1e-4}
  output: {path: run}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, encoding="utf-8", name="job.yaml"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return manifests.load(tmp_path / name, overrides=overrides)

    return load


def test_the_reference_manifests_load_unchanged():
    files = sorted(real_input("manifests").glob("*.yaml"))
    assert len(manifests.load(*files)) == sum(len(manifests.read(file)) for file in files) > 0


def test_scalars_are_read_as_kubectl_reads_them(load):
    encode, train = load(f"{ENCODE}---\n{TRAIN}")
    assert encode.spec.output.path == "2027-01-01"
    assert train.spec.training.learning_rate == 0.0001


@pytest.mark.parametrize("steps", ["10000.0", "1e4"])
def test_a_whole_number_is_a_count_however_it_is_written(load, steps):
    (job,) = load(TRAIN.replace("steps: 5", f"steps: {steps}"))
    assert job.spec.training.steps == 10_000


def test_workers_default_to_one_node_without_a_gpu(load):
    (job,) = load(ENCODE + "  workers:\n")
    assert (job.spec.workers.nodes, job.spec.workers.gpus_per_node) == (1, 0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same_job(load, encoding):
    assert load(ENCODE.replace("\n", "\r\n"), encoding=encoding) == load(ENCODE)


def test_a_json_list_with_other_kinds_gives_its_jobs(load):
    items = [
        {"apiVersion": "v1", "kind": "Secret"},
        yaml.safe_load(ENCODE.replace("2027-01-01", "a")),
    ]
    (job,) = load(
        json.dumps({"apiVersion": "v1", "kind": "List", "items": items}, indent="\t"),
        name="jobs.json",
    )
    assert job.metadata.name == "photos"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("workers.node=2", r"spec.workers.node: unknown field; did you mean nodes\?"),
        ("workers.gpus_per_node=2", "gpus_per_node: unknown field"),
        ("workers.nodes=-1", "spec.workers.nodes: .* greater than or equal to 1"),
        ("workers.nodes=1.5", "spec.workers.nodes: .* integer"),
        ("workers.nodes='2'", "spec.workers.nodes: .* integer"),
        ("workers.volumes[0].hostPath=/x", r"spec.workers.volumes\[0\]: set exactly one"),
        ("workers.volumes[3].hostPath=/x", "out of range"),
        (f"metadata.name={'a' * 48}", "metadata.name is too long"),
        ('custom.command=["\\ud800"]', "not valid YAML"),
        ("workers.nodes", "field.path=value"),
    ],
)
def test_a_refusal_names_the_field(load, override, message):
    with pytest.raises(ManifestError, match=message):
        load(TRAIN, override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no EncodeJob or TrainJob"),
        ("a: [", "not valid YAML"),
        ("a:\n\tb: 1", r"line 2, column 1: '\\tb: 1'"),
        ("- a", "must be an object"),
        (ENCODE.replace("v1alpha1", "v1"), "stoker.dev/v1' is unknown"),
        (ENCODE.replace("EncodeJob", "Encodejob"), "'Encodejob' .* is unknown"),
    ],
)
def test_a_file_that_holds_no_job_is_refused(load, text, message):
    with pytest.raises(ManifestError, match=message):
        load(text)


def test_an_override_reaches_the_jobs_that_have_its_field(load):
    encode, train = load(
        f"{ENCODE}---\n{TRAIN}", "training.steps=9", "spec.workers.nodes=2", "output.path=007"
    )
    assert train.spec.training.steps == 9
    assert {(job.spec.workers.nodes, job.spec.output.path) for job in (encode, train)} == {
        (2, "007")
    }


def test_the_dearest_rule_stays_within_cels_budget_at_the_most_volumes(load):
    volumes = [{"claimName": "data", "mountPath": f"/{number}"} for number in range(64)]
    (job,) = load(TRAIN, f"workers.volumes={json.dumps(volumes)}")
    assert len(job.spec.workers.volumes) == 64
    with pytest.raises(ManifestError, match="mountPath"):
        load(TRAIN, f"workers.volumes={json.dumps(volumes[:63] + volumes[:1])}")


def test_validate_exits_by_the_verdict(tmp_path):
    (tmp_path / "job.yaml").write_text(ENCODE)
    command = ["validate", str(tmp_path / "job.yaml")]
    assert CliRunner().invoke(app, command).output == "EncodeJob photos is valid\n"
    refused = CliRunner().invoke(app, [*command, "--set", "workers.nodes=0"])
    assert refused.exit_code == 1
    assert "spec.workers.nodes" in refused.stderr


def test_the_command_list_imports_nothing_heavy():
    script = "import sys, stoker_cli.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "kopf", "pydantic", "pyarrow", "aiohttp"} & set(modules)


@pytest.mark.parametrize("manifest", [ENCODE, TRAIN], ids=["EncodeJob", "TrainJob"])
def test_an_output_may_be_in_any_cloud_but_not_on_the_hub(load, manifest):
    for path in ("s3://bucket/out", "gs://bucket/out", "az://container/out"):
        assert load(manifest, f"spec.output.path={path}")[0].spec.output.path == path
    with pytest.raises(ManifestError, match=r"output\.path.*cannot be on the hub"):
        load(manifest, "spec.output.path=hf://datasets/owner/data")
