"""What only LTX-2 has: an audio stream that is not trained, frame rates, and connectors."""

import pytest
import torch
from safetensors.torch import load_file

from stoker_api.encoder import EncoderSpec
from stoker_api.lora import Lora
from stoker_api.protocol import BadInput
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.families import all_families
from stoker_worker.weights.hub import Hub
from stoker_worker.weights.lora import add_lora
from support.checks import relative_error
from support.diffusion import build_task, train
from support.families import CASES
from support.families.ltx2 import original_connectors
from support.originals import comfy_language_model, in_file, original_ltx2_vae, prefixed, seeded
from support.pipelines import save_tensors
from support.workers import run_job

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
LORA = "pytorch_lora_weights.safetensors"


def family():
    return all_families()["ltx2"]({}, {})


def whole_checkpoint(case, pipeline, folder):
    tensors = {
        **prefixed("model.diffusion_model.", case.in_single_file(pipeline.transformer)),
        **original_connectors(pipeline.connectors),
        **prefixed("vae.", original_ltx2_vae(pipeline.vae)),
        **pipeline.audio_vae.state_dict(prefix="audio_vae."),
        **pipeline.vocoder.state_dict(prefix="vocoder."),
    }
    return save_tensors(tensors, folder / "whole.safetensors")


def stock_video(denoiser, noisy, timesteps, text, fps):
    """Beside five tokens of random audio."""
    config, (rows, _, frames, height, width) = denoiser.config, noisy.shape
    audio_width = text.shape[-1] if config.use_prompt_embeddings else 8
    video, _ = denoiser(
        noisy.flatten(2).mT,
        torch.randn(rows, 5, 128),
        text,
        torch.randn(rows, 3, audio_width),
        timesteps,
        sigma=timesteps,
        **{"num_frames": frames, "height": height, "width": width, "audio_num_frames": 5},
        fps=fps,
        isolate_modalities=True,
        return_dict=False,
    )
    return video.mT.reshape(noisy.shape)


@torch.no_grad()
def test_each_clip_of_a_batch_has_its_own_rate():
    denoiser, rates = seeded(CASES["ltx2"].denoiser), [24.0, 10.0]
    noisy, text = torch.randn(2, 128, 3, 2, 2), torch.randn(2, 4, 16)
    timesteps = torch.tensor([300.0, 800.0])
    expected = [stock_video(denoiser, noisy, timesteps, text, rate) for rate in rates]

    family().adjust(denoiser)
    given = {"text_embedding": text, "fps": torch.tensor(rates)}
    found = family().predict(denoiser, noisy, timesteps, given)

    for row in (0, 1):
        assert relative_error(found[row], expected[row][row]) < 1e-5
        assert relative_error(found[row], expected[1 - row][row]) > 1e-4


@pytest.mark.parametrize(
    ("kind", "start"), [("ltx2", "checkpoint"), ("ltx2.5", "pipeline"), ("ltx2", "fsdp")]
)
def test_whole_training_changes_just_what_the_video_depends_on(kind, start, studies, tmp_path):
    study, case = studies(kind), CASES[kind]
    pipeline, training = case.pipeline(), {"learningRate": 0.01, "weightDecay": 0.5}
    model = whole_checkpoint(case, pipeline, tmp_path) if start == "checkpoint" else study.model
    spec = study.train_spec(tmp_path / "run", training, model=str(model))

    if start == "fsdp":
        spec["training"]["parallelism"] = "fsdp"
        run_job("TrainJob", spec, tmp_path, ranks=2)
    else:
        train(spec)

    denoiser, after = pipeline.transformer, load_file(tmp_path / "run/model" / WEIGHTS)
    text = case.text(pipeline, "", ())["text_embedding"].detach()[None]
    noisy = torch.randn(1, 128, 2, 2, 2)
    stock_video(denoiser, noisy, torch.tensor([500.0]), text, 24).square().sum().backward()
    before = dict(denoiser.named_parameters())
    assert after.keys() == before.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name, each in before.items() if each.grad is not None}


def test_a_new_lora_leaves_out_the_audio_layers(studies, tmp_path):
    train(studies("ltx2").train_spec(tmp_path, lora={"targetModules": ["to_q"]}))

    assert {key.split(".")[3] for key in load_file(tmp_path / "model" / LORA)} == {"attn1", "attn2"}


def test_a_lora_of_only_audio_layers_is_refused(studies, tmp_path):
    spec = studies("ltx2").train_spec(tmp_path, lora={"targetModules": ["audio_attn1.to_q"]})

    with pytest.raises(BadInput, match="only layers that ltx2 does not train"):
        build_task(spec)


def test_a_continued_lora_keeps_its_audio_layers_and_comfyui_names(studies, tmp_path):
    case = CASES["ltx2.3-i2v"]
    denoiser = case.denoiser()
    linear = [name for name, each in denoiser.named_modules() if isinstance(each, torch.nn.Linear)]
    add_lora(denoiser, Lora(rank=2), linear)
    start = {
        f"diffusion_model.{key.replace('.default', '')}": 0.1 * torch.randn_like(tensor)
        for key, tensor in case.in_single_file(denoiser).items()
        if ".lora_" in key
    }
    lora = {"startFrom": save_tensors(start, tmp_path / "start.safetensors")}

    train(studies(case.kind).train_spec(tmp_path / "run", {"learningRate": 0.01}, lora=lora))

    found = load_file(tmp_path / "run/model/comfyui/lora.safetensors")
    assert found.keys() == start.keys()
    kept = {key for key in start if torch.equal(found[key], start[key])}
    assert kept == {key for key in start if "audio" in key or "av_ca" in key}


@pytest.mark.parametrize("kind", ["ltx2", "ltx2.3-i2v"])
@torch.no_grad()
def test_connectors_load_from_a_whole_checkpoint(kind, tmp_path):
    case = type(CASES[kind])()
    case.gemma_layers = 48  # a file cannot say how many states it takes
    connectors = seeded(case.connectors)
    beside = prefixed("model.diffusion_model.", case.in_single_file(case.denoiser()))
    network = in_file("LTX2TextConnectors", beside | original_connectors(connectors), tmp_path)
    inputs = torch.randn(1, 128, 16 * 49), (torch.arange(128) > 100).long()[None]

    loaded = network.load(torch.float32, torch.device("cpu"))

    torch.testing.assert_close(loaded(*inputs), connectors(*inputs))
    connectors.save_pretrained(tmp_path / "folder")
    folder = type(network)("LTX2TextConnectors", Hub().locate(str(tmp_path / "folder")))
    assert network.matches(folder.describe())


def test_a_denoisers_file_with_part_of_the_connectors_is_checked_by_that_part(studies, tmp_path):
    study, case = studies("ltx2.5"), CASES["ltx2.5"]
    denoiser = prefixed("model.diffusion_model.", case.in_single_file(case.denoiser()))

    def file_with(seed):
        connectors = original_connectors(seeded(case.connectors, seed))
        part = {key: each for key, each in connectors.items() if key.startswith("model.")}
        return save_tensors(denoiser | part, tmp_path / f"{seed}.safetensors")

    build_task(study.train_spec(tmp_path, model=(own := file_with(0))))
    with pytest.raises(BadInput, match=r"second text encoder .* uses other weights"):
        build_task(study.train_spec(tmp_path, model=file_with(1)))
    with pytest.raises(BadInput, match="no text_embedding_projection"):
        Encoder(EncoderSpec(path=str(study.model), text_encoder_2=own), Hub())


def test_a_file_of_gemma_4_is_refused_by_name(tmp_path):
    tensors = comfy_language_model(CASES["ltx2.5"].pipeline().text_encoder)

    with pytest.raises(BadInput, match="it is Gemma 4"):
        in_file("Gemma3ForConditionalGeneration", tensors, tmp_path).describe()


def test_a_gemma_of_another_size_is_refused(studies, tmp_path):
    case = type(CASES["ltx2"])()
    case.gemma_layers = 2
    case.pipeline().text_encoder.save_pretrained(tmp_path)
    spec = EncoderSpec(path=str(studies("ltx2").model), text_encoder=str(tmp_path))

    with pytest.raises(BadInput, match="makes 3 states of width 16, but the connectors take 7"):
        Encoder(spec, Hub())


def test_a_denoiser_of_another_version_is_refused(studies, tmp_path):
    case = CASES["ltx2.3-i2v"]
    file = save_tensors(case.in_single_file(case.denoiser()), tmp_path / "model.safetensors")

    with pytest.raises(BadInput, match=r"for cross_attention_dim 16, but .* has 48"):
        build_task(studies("ltx2").train_spec(tmp_path, model=file))


def test_a_caption_may_be_cut_at_any_length(studies):
    encoder = Encoder(EncoderSpec(path=str(studies("ltx2").model), max_tokens=20), Hub())

    long, longer = encoder.encode_captions(["sand" * 5, "sand" * 9])

    assert len(long["text_embedding"]) == 128
    torch.testing.assert_close(long, longer)


def test_the_training_shift_stops_growing():
    ltx2 = family()

    assert ltx2.log_shift(ltx2.scheduler, 1024, None) == pytest.approx(0.95)
    assert ltx2.log_shift(ltx2.scheduler, 14080, None) == 2.05
    assert ltx2.log_shift(ltx2.scheduler, 7168, 30) == pytest.approx(3.15)
