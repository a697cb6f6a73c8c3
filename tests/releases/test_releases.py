"""What Stoker 0.1.1 wrote opens whole, and what it got wrong is made again."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from stoker_api.protocol import BadInput
from stoker_worker.dataset import Dataset
from support.commands import manifest, stoker
from support.diffusion import losses, train
from support.encoding import encode, new_process, notes_of, read_rows, tensor

WRONG = ["alpha.webm", "fields.mp4", "p3.png", "sixty-fps.mp4", "ten-bits.mp4"]


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("0.1.1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("jobs.json").read_text())


@pytest.mark.parametrize(("name", "stream", "count"), [("mixed", "", 11), ("pairs", "b", 2)])
def test_a_dataset_opens_whole_and_is_named_as_doubtful(jobs, name, stream, count):
    dataset, rows = Dataset(f"encoded/{name}"), read_rows(f"encoded/{name}", stream)
    examples = dataset.examples(stream)
    assert len(examples) == len(rows) == count
    for example in examples:
        assert dataset.read(example.variants[0])["vae_latent"].equal(tensor(rows[example.id]))
    assert f"encoded/{name} was encoded by Stoker 0.1" in stoker("verify", f"encoded/{name}")
    assert "may hold false colours" in stoker("inspect", f"encoded/{name}")


def test_a_deep_check_names_the_files_with_wrong_colours(jobs):
    text = stoker("verify", "encoded/mixed", "--deep", "--source", "media", code=1)
    named = [line.split()[0] for line in text.splitlines() if "decoded wrongly" in line]
    assert sorted(named) == [f"wrong/{name}" for name in WRONG if name != "sixty-fps.mp4"]


def test_a_rerun_redoes_the_wrong_rows_and_no_others(jobs, tmp_path, passes):
    spec, old = jobs["datasets"]["mixed"], read_rows("encoded/mixed")
    (plan,) = json.loads(stoker("plan", manifest(tmp_path, spec), "-o", "json"))
    assert (plan["encode"], plan["reuse"], plan["ignored"]) == (5, 5, {"masks": 1})
    assert encode(spec) == {"written": 5, "reused": 5}
    assert (passes["clips"], passes["captions"]) == (5, 0)
    assert "false colours" not in stoker("verify", "encoded/mixed", "--deep")

    encode(spec | {"output": {"path": "fresh"}})
    mended, fresh = read_rows("encoded/mixed"), read_rows("fresh")
    assert mended.keys() == fresh.keys() == old.keys() - {"wrong/p3-masklabel.png"}
    for name, row in fresh.items():
        np.testing.assert_allclose(tensor(mended[name]), tensor(row), atol=1e-4)
        if name.startswith("sound"):
            assert mended[name] == old[name]
    assert Dataset("encoded/mixed").descriptor.digest == Dataset("fresh").descriptor.digest
    passes.clear()
    assert encode(spec) == {"reused": 10}
    assert not passes


def test_a_rerun_redoes_only_the_pairs_that_were_out_of_step(jobs):
    starts = [read_rows("encoded/pairs", stream)["wrong"]["start_sec"] for stream in "ab"]
    assert starts == [1.2, 0.2]
    assert encode(jobs["datasets"]["pairs"]) == {"written": 1, "reused": 1}
    assert [read_rows("encoded/pairs", s)["wrong"]["start_sec"] for s in "ab"] == [0.2, 0.2]


@pytest.mark.parametrize(("name", "rerun"), [("t5", False), ("lora", False), ("lora", True)])
def test_a_run_goes_on_as_the_release_would_have(jobs, name, rerun):
    spec, process = jobs["runs"][name], new_process()
    if rerun:
        assert encode(jobs["datasets"]["sound"]) == {"reused": 5}
    (weights,) = Path(f"runs/{name}/model").glob("*.safetensors")
    before = weights.read_bytes()
    train(spec)
    assert weights.read_bytes() == before

    lines = train(spec | {"training": spec["training"] | {"steps": 4}}, process=process)
    expected = losses(jobs["histories of four steps"][name])
    assert losses(lines)[:2] == expected[:2]
    assert losses(lines) == pytest.approx(expected, rel=1e-4)
    assert weights.read_bytes() != before
    assert load_file(weights)
    assert ("may hold false colours" in notes_of(process)) == (name == "lora" and not rerun)


def test_a_finished_run_refuses_another_rate(jobs):
    spec = jobs["runs"]["t5"]
    with pytest.raises(BadInput, match=r"training\.learningRate is 0\.02 \(it was 0\.01"):
        train(spec | {"training": spec["training"] | {"learningRate": 0.02}})
