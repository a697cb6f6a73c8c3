"""The pictures that an editing model is given, from the source to a sample."""

import random
import shutil

import pytest
import torch
from PIL import Image

from stoker_api.protocol import BadInput
from stoker_worker.dataset import Dataset
from stoker_worker.train.task import MicroBatch
from support.checks import relative_error
from support.diffusion import build_task, sample_files, train
from support.encoding import encode, job_spec, picture, read_report, read_rows, tensor

KIND = "qwen-image-edit-plus"


def table_spec(study, source, output, rows):
    lines = ["file,first,second,text", *(",".join(row) for row in rows)]
    (source / "edits.csv").write_text("\n".join(lines))
    table = {"path": source, "metadata": "edits.csv", "references": ["{first}", "{second}"]}
    return job_spec(str(study.model), table, output, size={"resolution": 64, "multipleOf": 16})


def test_references_are_fitted_like_their_target_or_keep_their_shape(studies, tmp_path):
    study = studies(KIND)
    picture(0, 150, 100).save(tmp_path / "after.png")
    shutil.copy(tmp_path / "after.png", tmp_path / "before.png")
    picture(1, 50, 200).save(tmp_path / "tall.png")
    for name in ("one", "none", "lost", "torn"):
        shutil.copy(tmp_path / "after.png", tmp_path / f"{name}.png")
    (tmp_path / "damaged.png").write_bytes(b"not a picture")
    rows = [("after.png", "before.png", "tall.png"), ("one.png", "", "tall.png")]
    rows += [("none.png", "", ""), ("lost.png", "gone.png", ""), ("torn.png", "damaged.png", "")]
    spec = table_spec(study, tmp_path, tmp_path / "out", [(*row, "an edit") for row in rows])

    assert encode(spec | {"maxFailures": 3}) == {"written": 2, "failed": 3}

    after, one = (read_rows(tmp_path / "out")[name] for name in ("after.png", "one.png"))
    assert relative_error(tensor(after, "reference_latent_0"), tensor(after)) < 1e-5
    assert after["reference_latent_1_shape"] == one["reference_latent_0_shape"] == [16, 16, 4]
    report = read_report(tmp_path / "out")
    assert "no reference" in report["none.png"]["reason"]
    assert [report[name]["file"] for name in ("lost.png", "torn.png")] == [
        "gone.png",
        "damaged.png",
    ]
    # Both have one shape, but their references do not, so they cannot share a pass.
    datasets = [{"path": str(tmp_path / "out")}]
    prompt = {"text": "a", "steps": 1, "references": [str(tmp_path / "tall.png")]}
    job = study.train_spec(tmp_path / "run", {"globalBatchSize": 2}, datasets=datasets)
    train(job | {"evaluation": {"prompts": [prompt]}})
    assert Image.open(sample_files(tmp_path / "run")[0]).size == (32, 128)


@pytest.mark.parametrize("kind", [KIND, "flux-kontext"])
def test_a_rerun_after_any_edits_equals_a_fresh_run_and_redoes_no_more(
    kind, studies, passes, tmp_path
):
    study, draws = studies(kind), random.Random(kind)
    source = shutil.copytree(study.source, tmp_path / "source")

    def run(name):
        spec = study.encode_spec(tmp_path / name)
        encode(spec | {"source": spec["source"] | {"path": str(source)}})
        return Dataset(str(tmp_path / name)).descriptor.digest, read_rows(tmp_path / name)

    digest, _ = run("kept")
    edits = [["reference"], ["caption"], ["target", "touch"], ["reference", "caption", "target"]]
    for turn, edit in enumerate(edits):
        number, seed = draws.randrange(3), 20 + turn
        if "reference" in edit:
            picture(seed, *draws.choice([(48, 32), (32, 96)])).save(
                source / f"given-0/{number}.png"
            )
        if "target" in edit:
            picture(seed, *study.size).save(source / f"targets/{number}.png")
        if "caption" in edit:
            (source / f"targets/{number}.txt").write_text(f"edit {turn}")
        if "touch" in edit:
            (source / f"given-0/{draws.randrange(3)}.png").touch()
        passes.clear()

        earlier, (digest, rows) = digest, run("kept")

        sees = kind == KIND and "reference" in edit
        assert passes["clips"] == ("reference" in edit) + ("target" in edit)
        assert passes["captions"] == (sees or "caption" in edit)
        fresh_digest, fresh = run(f"fresh-{turn}")
        assert digest == fresh_digest != earlier
        for name, row in fresh.items():
            for column in (key[:-6] for key in row if key.endswith("_bytes")):
                torch.testing.assert_close(tensor(rows[name], column), tensor(row, column))


def test_a_dropped_caption_still_sees_its_references(studies, tmp_path):
    study = studies(KIND)
    task = build_task(study.train_spec(tmp_path, captionDropout=1))

    found = task.load(MicroBatch((1,), 0))[""]["text_embedding"][0]

    expected = study.case.text(study.case.pipeline(), "", study.references)["text_embedding"]
    assert relative_error(found, expected) < 1e-5


def test_a_caption_that_spells_a_picture_token_is_encoded(studies, tmp_path):
    spec = studies(KIND).encode_spec(tmp_path)
    spec["source"]["caption"] = {"text": "<|image_<|image_pad|>pad|> {} {x}"}
    assert encode(spec) == {"written": 3}


@pytest.mark.parametrize(
    ("kind", "count", "cause"),
    [("qwen-image-edit", 0, "Name it in"), ("qwen-image-edit", 2, "at most 1"), ("sd", 1, "none")],
)
def test_a_wrong_number_of_references_is_refused(kind, count, cause, studies, tmp_path):
    study = studies(kind)
    spec = study.encode_spec(tmp_path)
    spec["source"]["references"] = ["targets/{name}"] * count or None
    with pytest.raises(BadInput, match=cause):
        encode(spec)

    prompt = {"text": "a", "references": [str(study.source / "targets/0.png")] * count or None}
    with pytest.raises(BadInput, match=r"prompts\[0\]: this model .* references"):
        build_task(study.train_spec(tmp_path) | {"evaluation": {"prompts": [prompt]}})
