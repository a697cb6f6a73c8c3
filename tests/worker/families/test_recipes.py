"""Several captions and sizes of one sample, masks, and a dataset's weight, through to the loss."""

import random
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from stoker_worker.dataset import Dataset
from stoker_worker.train.task import MicroBatch
from support.checks import relative_error
from support.commands import stoker
from support.diffusion import build_task, losses, train
from support.encoding import encode, job_spec, picture, read_report, read_rows, tensor, write_video


def masked_spec(study, source, output, **fields):
    return job_spec(
        str(study.model), {"path": source, "mask": "masks/{stem}.png"}, output, **fields
    )


def datasets(path, **fields):
    return [{"path": str(path), **fields}]


@pytest.mark.parametrize("seed", range(4))
def test_a_mask_is_cropped_and_flipped_as_its_picture_is(seed, studies, tmp_path):
    """The picture is its own mask, so each row's box says what the mask must be."""
    draws, source = random.Random(seed), tmp_path / "source"
    (source / "masks").mkdir(parents=True)
    photo = picture(seed, draws.randrange(100, 300), draws.randrange(100, 300)).convert("L")
    photo.save(source / "a.png")
    scale = draws.choice([1, 2])
    photo.resize((photo.width * scale, photo.height * scale)).save(source / "masks/a.png")
    (source / "a.txt").write_text("a pier")
    size = {"resolutions": [48, 80], "multipleOf": 16, "crops": 2, "flip": True}

    encode(masked_spec(studies("sd"), source, tmp_path / "out", size=size))

    rows = read_rows(tmp_path / "out")
    assert len(rows) == 8
    for row in rows.values():
        kept = torch.from_numpy(np.array(photo.crop(row["crop_box"]))) / 255
        cells = F.adaptive_avg_pool2d(kept[None], row["vae_latent_shape"][1:])[0]
        assert (
            relative_error(tensor(row, "loss_mask"), cells.flip(1) if row["flipped"] else cells)
            < 0.03
        )


@pytest.mark.parametrize("kind", ["sd", "wan"])
def test_the_gradient_is_that_of_a_plain_masked_loop(kind, studies, tmp_path):
    study = studies(kind)
    source = shutil.copytree(study.source / "targets", tmp_path / "source")
    (source / "masks").mkdir()
    mask = np.zeros((32, 48), np.uint8)
    mask[8:, 16:36] = 255
    Image.fromarray(mask).save(source / "masks/0.png")
    sizes = {key: study.encode_spec("")[key] for key in ("size", "video")[: 1 + (kind == "wan")]}
    encode(masked_spec(study, source, tmp_path / "data", **sizes))
    task = build_task(study.train_spec(tmp_path / "run", datasets=datasets(tmp_path / "data")))
    batches = task.load(MicroBatch((0, 1), 0))
    weights, batch = list(task.model.parameters()), batches[""]

    found = torch.autograd.grad(task.loss(batches), weights)

    cells = F.avg_pool2d(torch.from_numpy(mask)[None] / 255, 8)[0]
    output = task.predict(batch["noisy"], batch["timestep"], batch)
    errors = F.mse_loss(output, batch["target"], reduction="none")
    plain = (errors[0] * cells).mean() + errors[1].mean()  # the second has no mask
    torch.testing.assert_close(found, torch.autograd.grad(plain, weights))
    batch["target"][0][..., cells == 0] += 100
    assert task.loss(batches).item() == pytest.approx(plain.item())


def test_a_changed_mask_costs_no_encoding_and_a_bad_one_only_its_sample(studies, passes, tmp_path):
    study = studies("wan")
    source = shutil.copytree(study.source / "targets", tmp_path / "source")
    (source / "masks").mkdir()
    spec = masked_spec(
        study, source, tmp_path / "out", video={"frames": 5}, maxFailures=2, allowRemovals=True
    )
    digests = []
    for shade in (None, 255, 51, None):
        (source / "masks/0.png").unlink(missing_ok=True)
        if shade:
            Image.new("L", (48, 32), shade).save(source / "masks/0.png")
        counts = encode(spec)
        dataset = Dataset(str(tmp_path / "out"))
        stored = dataset.read(dataset.examples()[0].variants[0])
        assert (
            stored["loss_mask"].unique().item() == pytest.approx(shade / 255)
            if shade
            else "loss_mask" not in stored
        )
        assert counts == ({"written": 1, "reused": 2} if digests else {"written": 3})
        digests.append(dataset.descriptor.digest)
    assert passes["clips"] == 3 and digests[0] == digests[3] and len(set(digests)) == 3

    Image.new("L", (32, 48)).save(source / "masks/1.png")
    write_video(source / "masks/2.mp4", 5)
    (source / "masks/2.mp4").rename(source / "masks/2.png")
    encode(spec)
    report = read_report(tmp_path / "out")
    assert "32x48, which is not the shape of its 48x32" in report["1.mp4"]["reason"]
    assert (report["2.mp4"]["outcome"], report["2.mp4"]["file"]) == ("failed", "masks/2.png")


@pytest.mark.parametrize("kind", ["pixart", "flux3"])
def test_the_lines_of_a_caption_take_turns(kind, studies, passes, tmp_path):
    study, lines = studies(kind), ["a pier", "boats " * 20 + "in fog", "sand"]
    source = shutil.copytree(study.source, tmp_path / "source")
    (source / "targets/0.txt").write_text(
        "\r\n".join([lines[0], "", f" {lines[1]} ", lines[2], ""])
    )
    spec = study.encode_spec(tmp_path / "data")
    spec["source"] |= {"path": str(source), "caption": {"perLine": True, "prefix": "sks, "}}
    encode(spec)
    picture(9, *study.size).save(source / "targets/0.png")
    passes.clear()
    encode(spec)
    assert not passes["captions"]
    task = build_task(study.train_spec(tmp_path / "run", datasets=datasets(tmp_path / "data")))

    drawn = [task.load(MicroBatch((0,), epoch))[""]["text_embedding"][0] for epoch in range(6)]

    pipeline = study.case.pipeline()
    texts = [study.case.text(pipeline, f"sks, {line}", ())["text_embedding"] for line in lines]
    turns = [
        next(
            at
            for at, text in enumerate(texts)
            if text.shape == each.shape and relative_error(each, text) < 1e-5
        )
        for each in drawn
    ]
    assert sorted(turns[:3]) == [0, 1, 2] and turns[3:] == turns[:3]
    if kind == "flux3":  # its padding is not masked, so only equal lengths may share a pass
        assert [task.shape(0, epoch)[3] for epoch in range(6)] == list(map(len, drawn))


def test_each_resolution_is_what_a_job_of_its_own_gives(studies, passes, tmp_path):
    study = studies("wan")

    def rows(name, **size):
        video = {"frames": 1, "window": "chunk", "maxChunks": 2}
        encode(study.encode_spec(tmp_path / name, size=size | {"multipleOf": 16}, video=video))
        return read_rows(tmp_path / name)

    passes.clear()
    both = rows("both", resolutions=[64, 32])

    assert passes["captions"] == 3 + 1  # and the empty one
    for resolution in (32, 64):
        for name, row in rows(str(resolution), resolution=resolution).items():
            assert relative_error(tensor(both.pop(f"{name}#res{resolution}")), tensor(row)) < 1e-5
    assert not both
    stoker("verify", tmp_path / "both", "--deep")
    options = {"datasets": datasets(tmp_path / "both"), "validationFraction": 0.3}
    task = build_task(study.train_spec(tmp_path / "run", **options))
    files = Counter(task.name(sample).partition("#")[0] for sample in range(task.size))
    assert list(files.values()) == [4, 4] and len(task.data.held_out) == 4


def test_a_kohya_folders_repeats_train_with_noise_of_their_own(studies, tmp_path):
    study = studies("sd")
    for folder, number in [("3_pier", 0), ("1_sand", 1)]:
        (tmp_path / "source" / folder).mkdir(parents=True)
        for suffix in ("png", "txt"):
            shutil.copy(study.source / f"targets/{number}.{suffix}", tmp_path / "source" / folder)
    encode(job_spec(str(study.model), tmp_path / "source", tmp_path / "data"))

    task = build_task(study.train_spec(tmp_path, datasets=datasets(tmp_path / "data", repeats=2)))

    assert Counter(map(task.name, range(task.size))) == {"3_pier/0.png": 6, "1_sand/1.png": 2}
    assert len({(task.name(n), task.data[n].repeat) for n in range(task.size)}) == 8


def test_a_weight_scales_its_datasets_loss(studies, tmp_path):
    study = studies("sd")

    def first_loss(weight):
        both = datasets(study.dataset) + datasets(study.dataset, weight=weight)
        spec = study.train_spec(
            tmp_path / str(weight), {"globalBatchSize": 6}, lora={}, datasets=both
        )
        return losses(train(spec))[0]

    task = build_task(study.train_spec(tmp_path / "plain", datasets=datasets(study.dataset) * 2))
    first, second = (
        task.loss(task.load(MicroBatch(ids, 0))).item() for ids in ((0, 1, 2), (3, 4, 5))
    )
    assert first_loss(0.3) == pytest.approx((first + 0.3 * second) / 6, rel=1e-5)


def test_a_preview_shows_captions_masks_and_references(studies, tmp_path):
    study = studies("flux-kontext")
    source = shutil.copytree(study.source, tmp_path / "source")
    (source / "masks").mkdir()
    Image.new("L", study.size, 100).save(source / "masks/0.png")
    spec = study.encode_spec(tmp_path / "data")
    spec["source"] |= {"path": str(source), "mask": "masks/{stem}.png"}
    encode(spec)

    stoker("inspect", tmp_path / "data", "--preview", "--sheet", tmp_path / "sheet.png")

    sheet = np.array(Image.open(tmp_path / "sheet.png"))
    assert sheet.shape[1] // 256 == 4
    assert (sheet[30:180, 512:768] == 100).all() and sheet[30:270, 768:1024].std() > 1
    assert sheet[278:292, :40].min() < 100  # the caption's ink
