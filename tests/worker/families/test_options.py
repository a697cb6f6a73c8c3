"""What holds for any family: noise ranges, helper LoRAs, and the size of text caches."""

import ast
import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import stoker_api
import stoker_worker
from stoker_api.diffusion import DiffusionSpec
from stoker_api.encoder import EncoderSpec
from stoker_worker.dataset import Dataset
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.diffusion.objective import Objective
from stoker_worker.families import all_families
from stoker_worker.weights.hub import Hub
from support.checks import relative_error
from support.diffusion import losses, train
from support.encoding import encode

PROMPT = {"text": "A pier", "steps": 2, "seed": 5}
LORA = "model/pytorch_lora_weights.safetensors"


@given(
    sampling=st.sampled_from(["uniform", "logitNormal"]),
    mean=st.floats(-1, 1),
    shift=st.floats(0.5, 6),
    low=st.floats(0, 0.5),
    width=st.floats(0.3, 0.5),
)
def test_a_range_cuts_the_distribution_and_keeps_its_shape(sampling, mean, shift, low, width):
    timesteps = {
        "sampling": sampling,
        "logitMean": mean,
        "shift": shift,
        "min": low,
        "max": low + width,
    }
    spec = DiffusionSpec.model_validate(
        {"model": "m", "datasets": [{"path": "d"}], "timesteps": timesteps}
    )
    family = all_families()["wan"]({}, {})
    objective, zero = Objective(spec, family, family.scheduler), torch.zeros(1, 1)
    levels = objective.levels_within((0, 1), "")

    found = [objective.noised(zero, zero, q, levels).timestep / 1000 for q in (0.1, 0.5, 0.9)]

    draws = (torch.arange(100_000.0, dtype=torch.float64) + 0.5) / 100_000
    if sampling == "logitNormal":
        draws = (torch.special.ndtri(draws) + mean).sigmoid()
    draws = shift * draws / (1 + (shift - 1) * draws)
    kept = draws[(draws >= low) & (draws <= low + width)].tolist()
    assert found == pytest.approx(
        [kept[math.floor(q * len(kept))] for q in (0.1, 0.5, 0.9)], abs=2e-3
    )


def test_a_helper_lora_is_on_in_training_and_nowhere_else(studies, sampled, tmp_path):
    study, case = studies("qwen-image"), studies("qwen-image").case
    lora = {"rank": 2, "targetModules": ["to_q", "img_mlp.net.2"]}
    train(study.train_spec(tmp_path / "helper", {"steps": 3, "learningRate": 0.1}, lora=lora))
    merged = case.pipeline()
    merged.load_lora_weights(str(tmp_path / "helper/model"))
    merged.fuse_lora()
    merged.unload_lora_weights()
    merged.save_pretrained(tmp_path / "merged")

    def run(name, **fields):
        spec = study.train_spec(
            tmp_path / name, {"steps": 3, "learningRate": 0.02}, PROMPT, lora={}, **fields
        )
        spec["evaluation"]["everySteps"] = 1
        return losses(train(spec))

    helped = run("helped", helperLora=str(tmp_path / "helper/model"))

    case.load_lora(pipeline := case.pipeline(), tmp_path / "helped/model", "")
    assert relative_error(study.drawn_by(pipeline, PROMPT), sampled[-1]) < 1e-4
    assert helped == pytest.approx(run("on-merged", model=str(tmp_path / "merged")), rel=1e-4)
    assert helped != pytest.approx(run("plain"), rel=1e-3)
    assert (
        load_file(tmp_path / "helped" / LORA).keys() == load_file(tmp_path / "plain" / LORA).keys()
    )


def test_text_is_stored_as_it_was_made_unless_fastvideo_or_the_user_needs_float32(
    studies, passes, tmp_path
):
    def stored(kind, name, dtype="auto"):
        spec = studies(kind).encode_spec(tmp_path / name)
        spec["model"]["precision"], spec["output"]["dtype"] = "bf16", dtype
        passes.clear()
        encode(spec)
        dataset = Dataset(str(tmp_path / name))
        tensors = dataset.read(dataset.examples()[0].variants[0])
        assert tensors["vae_latent"].dtype == torch.float32
        return tensors["text_embedding"]

    assert stored("wan", "wan").dtype == torch.float32
    half, whole = stored("flux", "flux"), stored("flux", "flux", "float32")
    assert (half.dtype, whole.dtype, passes["clips"]) == (torch.bfloat16, torch.float32, 0)
    assert relative_error(half, whole) < 0.02
    assert stored("flux", "flux").dtype == torch.float32 and not passes["captions"]


@pytest.mark.parametrize(
    ("kind", "layers"), [("sdxl", 1), ("flux2-klein", 27), ("flux2", 30), ("flux3", 32)]
)
def test_a_text_encoder_has_no_layer_past_the_deepest_that_is_read(kind, layers, studies):
    components = Encoder(EncoderSpec(path=str(studies(kind).model)), Hub()).components

    model = components.load_text(torch.float32, torch.device("cpu"))[0].model

    assert components.text[0].config["num_hidden_layers"] > layers
    assert sum(name.endswith("self_attn") for name, _ in model.named_modules()) == layers


@pytest.mark.parametrize("kind", ["qwen-image-edit", "qwen-image-2.1-references"])
def test_an_editor_that_came_as_parts_is_exported_with_a_processor(kind, studies, tmp_path):
    study, pipeline = studies(kind), studies(kind).case.pipeline()
    pipeline.processor.tokenizer.save_pretrained(tmp_path / "tokenizer")
    parts = {"vae": f"{study.model}/vae", "textEncoder": f"{study.model}/text_encoder"}
    parts |= {"tokenizer": str(tmp_path / "tokenizer"), "family": study.case.family}
    encode(study.encode_spec(tmp_path / "data", model=parts))
    fields = {"model": f"{study.model}/transformer", "datasets": [{"path": str(tmp_path / "data")}]}

    train(study.train_spec(tmp_path / "run", **fields))

    model = tmp_path / "run/model"
    index = json.loads((model / "model_index.json").read_text())
    assert index["processor"] == ["transformers", type(pipeline.processor).__name__]
    pictures = transformers.Qwen2VLImageProcessorPil.from_pretrained(model / "processor")
    assert pictures.patch_size == pipeline.processor.image_processor.patch_size
    tokenizer = transformers.AutoTokenizer.from_pretrained(model / "processor")
    assert tokenizer.get_vocab() == pipeline.processor.tokenizer.get_vocab()


def test_no_code_outside_a_familys_file_names_it():
    families = all_families().values()
    names = {
        name for each in families for name in (each.name, each.denoiser_class, *each.pipelines)
    }
    for package in (stoker_worker, stoker_api):
        for file in Path(package.__file__).parent.rglob("*.py"):
            if file.parent.name != "families":
                nodes = ast.walk(ast.parse(file.read_text()))
                named = {node.value for node in nodes if isinstance(node, ast.Constant)} & names
                assert not named, file
