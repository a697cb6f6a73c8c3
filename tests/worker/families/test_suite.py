"""The checks that every family passes, on tiny models of the real classes."""

import re

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from stoker_api.encoder import EncoderSpec
from stoker_worker.dataset import Dataset
from stoker_worker.diffusion.denoisers import blocks_of
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.diffusion.references import without_caption
from stoker_worker.families import all_families
from stoker_worker.weights.hub import Hub
from support.checks import relative_error
from support.diffusion import history, sample_files, train
from support.families import CASES
from support.family_jobs import Study
from support.workers import run_job

every_kind = pytest.mark.parametrize("kind", CASES)
ODD_CAPTIONS = ["A Lighthouse at dusk ", "", "cafÃ©  &amp;amp;\ttea {0}", "long " * 130]
PROMPT = {"text": "A pier", "steps": 4, "seed": 5}


def encoder_of(study):
    return Encoder(EncoderSpec(path=str(study.model)), Hub())


def test_every_family_has_a_case():
    assert {case.family for case in CASES.values() if case.parameters} == set(all_families())


@every_kind
@torch.no_grad()
def test_cached_tensors_equal_the_pipelines(kind, studies):
    study, case = studies(kind), CASES[kind]
    encoder, pipeline = encoder_of(study), case.pipeline()
    pictures = [torch.from_numpy(np.array(each))[None] for each in study.references]

    encoded = encoder.encode_captions(ODD_CAPTIONS, references=pictures)

    assert encoder.family.name == case.family
    for caption, found in zip(ODD_CAPTIONS, encoded, strict=True):
        expected = case.text(pipeline, caption, study.references)
        assert set(expected) == set(encoder.text_names)
        shapes = encoder.family.text_shapes([each.config for each in encoder.components.text], 1)
        for name, tensor in expected.items():
            assert relative_error(found[name], tensor) < 1e-5
            assert tensor.shape[1:] == shapes[name][1:]
        for name, tensor in without_caption(found).items():
            assert relative_error(tensor, case.text(pipeline, "", study.references)[name]) < 1e-5
    dataset = Dataset(str(study.dataset))
    stored = dataset.read(dataset.examples()[0].variants[0])
    assert relative_error(stored["vae_latent"], study.latent_of(pipeline.vae)) < 1e-4


@every_kind
def test_the_sampler_ends_where_the_pipeline_does(kind, studies, sampled, tmp_path):
    study = studies(kind)

    train(study.train_spec(tmp_path, {"learningRate": 0}, PROMPT, lora={}))

    assert relative_error(sampled[0], study.drawn_by(study.case.pipeline(), PROMPT)) < 1e-4
    (file,) = sample_files(tmp_path)
    assert file.suffix == (".mp4" if study.frames else ".png")


def learning_study(case, folder):
    """One picture of one token, so that a tiny denoiser needs no sense of place to learn it.

    The VAE is scaled so that the latent is certain, and well above the noise. Such a denoiser
    takes thousands of steps to learn to take the noise away, but only dozens to learn the picture.
    """
    pipeline, frames = case.pipeline(), case.frames if case.given_frames else 1
    options = {"captions": [""], "size": (case.token,) * 2, "frames": frames}
    probe = Study(case, folder / "probe", pipeline, **options)
    statistics, latent = encoder_of(probe).normalisation, probe.latent_of(pipeline.vae)
    mean, layer = statistics.undo(latent * 0), case.last_layer(pipeline.vae).requires_grad_(False)
    gain = 8 * (statistics.undo(latent * 0 + 1) - mean).mean() / latent.square().mean().sqrt()
    layer.weight.mul_(gain)
    layer.bias.mul_(gain)
    layer.weight[len(latent) :], layer.bias[len(latent) :] = 0, -20
    return Study(case, folder, pipeline, **options), pipeline


@every_kind
def test_an_export_makes_the_stock_pipeline_draw_its_picture(kind, tmp_path):
    case, prompt = CASES[kind], PROMPT | {"text": ""}
    study, untrained = learning_study(case, tmp_path)
    training = {"steps": 60, "globalBatchSize": 4, "learningRate": 0.02}
    training |= {"schedule": "cosine", "warmupSteps": 10}
    datasets = [{"path": str(study.dataset), "repeats": 4}]
    options = {"timesteps": {"sampling": "uniform"}, "datasets": datasets} | case.learning

    train(study.train_spec(tmp_path / "run", training, **options))

    picture = study.latent_of(untrained.vae)
    assert relative_error(study.drawn_by(case.load(tmp_path / "run/model"), prompt), picture) < 0.3
    assert relative_error(study.drawn_by(untrained, prompt), picture) > 0.6


@every_kind
def test_a_lora_does_in_diffusers_what_it_did_in_training(kind, studies, sampled, tmp_path):
    study, case, model = studies(kind), CASES[kind], tmp_path / "run/model"
    lora = {"rank": 4, "alpha": 12}  # a scale of 3, which a careless reader would lose

    train(study.train_spec(model.parent, {"steps": 2, "learningRate": 0.03}, PROMPT, lora=lora))

    assert relative_error(study.drawn_by(case.pipeline(), PROMPT), sampled[0]) > 1e-2
    for layout in ("", "comfyui"):
        case.load_lora(pipeline := case.pipeline(), model, layout)
        assert relative_error(study.drawn_by(pipeline, PROMPT), sampled[0]) < 1e-4

    # Stoker reads the ComfyUI file back through diffusers' converter.
    plain = {file.relative_to(model): load_file(file) for file in model.rglob("pytorch_lora*")}
    for file in plain:
        (model / file.parent / "comfyui/lora.safetensors").replace(model / file)
    train(study.train_spec(tmp_path / "again", {"learningRate": 0}, lora={"startFrom": str(model)}))
    for file, tensors in plain.items():
        found = load_file(tmp_path / "again/model" / file)
        assert products(found).keys() == products(tensors).keys()
        torch.testing.assert_close(products(found), products(tensors))


def products(lora):
    """A layout that joins layers may raise their rank, but not change what they add."""
    layers = {key.rpartition(".lora_")[0] for key in lora}
    return {each: lora[f"{each}.lora_B.weight"] @ lora[f"{each}.lora_A.weight"] for each in layers}


@every_kind
def test_every_parallel_mode_trains_as_one_process(kind, studies, tmp_path):
    def figures(name, ranks=1, **training):
        training |= {"steps": 2, "learningRate": 1e-3}
        spec = studies(kind).train_spec(tmp_path / name, training, captionDropout=0.3)
        run_job("TrainJob", spec, tmp_path, ranks=ranks) if ranks > 1 else train(spec)
        return [
            line[figure] for line in history(tmp_path / name) for figure in ("loss", "gradNorm")
        ]

    alone = pytest.approx(figures("alone"), rel=1e-4)
    assert figures("ddp", 2, parallelism="ddp", microBatchSize=1) == alone
    assert figures("fsdp", 2, parallelism="fsdp", gradientCheckpointing=True) == alone


@pytest.mark.parametrize("kind", [kind for kind, case in CASES.items() if case.parameters])
def test_published_sizes_have_their_parameters_blocks_and_targets(kind):
    case = CASES[kind]
    family = all_families()[case.family]
    assert family.published.keys() == case.parameters.keys()
    for size, config in family.published.items():
        with torch.device("meta"):
            model = getattr(diffusers, family.denoiser_class)(**config)

        count = sum(each.numel() for each in model.parameters())
        assert count == pytest.approx(case.parameters[size] * 1e9, rel=2e-3)
        blocks = blocks_of(model, family)
        assert {type(block).__name__ for block in blocks} == set(family.blocks)
        held = sum(each.numel() for block in blocks for each in block.parameters())
        assert held > (0.25 if "unet" in case.denoisers else 0.9) * count
        linear = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
        targets = family.lora_targets
        patterns = (
            [targets] if isinstance(targets, str) else [rf"(.*\.)?{each}" for each in targets]
        )
        for pattern in patterns:
            assert any(re.fullmatch(pattern, name) for name in linear), pattern
