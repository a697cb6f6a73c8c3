"""A LoKr does elsewhere what it did in training."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from stoker_api.protocol import BadInput
from stoker_api.train import TrainJobSpec
from stoker_worker.families import all_families
from stoker_worker.train.preflight import preflight
from support.checks import relative_error
from support.diffusion import losses, train
from support.families import CASES
from support.workers import run_job

PROMPT = {"text": "A pier", "steps": 2, "seed": 5}
QUICKLY = {"steps": 2, "learningRate": 0.05}
LOKR = {"kind": "lokr", "rank": 1, "alpha": 3}  # a scale that a careless reader would lose
FILE, COMFY_FILE = "pytorch_lora_weights.safetensors", "comfyui/lora.safetensors"


def changes(tensors):
    """What each layer's weight gains, by the rules of ComfyUI's LoKr loader."""
    found = {}
    for layer in {key.rpartition(".")[0] for key in tensors}:
        sides, scale = [], 1
        for side in (f"{layer}.lokr_w1", f"{layer}.lokr_w2"):
            if side in tensors:
                sides.append(tensors[side].flatten(1))
                continue
            sides.append(tensors[f"{side}_a"] @ tensors[f"{side}_b"])
            rank = len(tensors[f"{side}_b"])
            scale = tensors.get(f"{layer}.alpha", rank) / rank
        found[layer] = torch.einsum("ab,cd->acbd", *sides).flatten(2).flatten(0, 1) * scale
    return found


def denoisers(pipeline, model):
    """Each with the folder of its export."""
    if (model / "high").exists():
        return [(pipeline.transformer, model / "high"), (pipeline.transformer_2, model / "low")]
    return [(getattr(pipeline, "unet", None) or pipeline.transformer, model)]


def merged(case, model):
    """A stock pipeline, with the changes of the ComfyUI file added to its weights. They are found
    under the keys that a LoRA of the same layer has."""
    pipeline, family = case.pipeline(), all_families()[case.family]({}, {})
    for denoiser, folder in denoisers(pipeline, model):
        left = changes(load_file(folder / COMFY_FILE))
        for name, layer in denoiser.named_modules():
            if not hasattr(layer, "weight"):
                continue
            key = next(iter(family.comfy_lora({name: (torch.ones(2, 2),) * 2})))
            if (change := left.pop(key.rpartition(".lora_")[0], None)) is not None:
                layer.weight.data += change.view_as(layer.weight)
        assert not left
    return pipeline


# Each way of naming layers, with convolutions and experts.
@pytest.mark.parametrize("kind", ["sd", "wan-a14b", "flux3"])
def test_exports_draw_what_training_drew_and_are_read_back(kind, studies, sampled, tmp_path):
    study, case, model = studies(kind), CASES[kind], tmp_path / "run/model"
    lokr = LOKR | ({"targetModules": ["to_q", "conv1", "conv_shortcut"]} if kind == "sd" else {})

    train(study.train_spec(model.parent, QUICKLY, PROMPT, lora=lokr))

    assert relative_error(study.drawn_by(case.pipeline(), PROMPT), sampled[0]) > 1e-3
    assert relative_error(study.drawn_by(merged(case, model), PROMPT), sampled[0]) < 2e-5
    for denoiser, folder in denoisers(pipeline := case.pipeline(), model):
        peft.PeftModel.from_pretrained(denoiser, folder / "peft")
    assert relative_error(study.drawn_by(pipeline, PROMPT), sampled[0]) < 2e-5

    plain = {file.relative_to(model): load_file(file) for file in model.rglob(FILE)}
    for file in plain:
        (model / file.parent / COMFY_FILE).replace(model / file)
    train(study.train_spec(tmp_path / "again", {"learningRate": 0}, lora={"startFrom": str(model)}))
    for file, tensors in plain.items():
        torch.testing.assert_close(load_file(tmp_path / "again/model" / file), tensors)


def test_diffusers_loads_one_whose_larger_matrix_is_whole(studies, sampled, tmp_path):
    study = studies("z-image")
    lokr = {"kind": "lokr", "factor": 2, "rank": 4096, "alpha": 8192}
    train(study.train_spec(tmp_path, QUICKLY, PROMPT, lora=lokr))

    shapes = {
        k.rpartition(".")[2]: v.shape for k, v in load_file(tmp_path / "model" / FILE).items()
    }
    assert shapes.keys() == {"lokr_w1", "lokr_w2"} and shapes["lokr_w1"] == (2, 2)
    (loaded := study.case.pipeline()).load_lora_weights(str(tmp_path / "model"))
    for pipeline in (loaded, merged(study.case, tmp_path / "model")):
        assert relative_error(study.drawn_by(pipeline, PROMPT), sampled[0]) < 2e-5


@pytest.mark.parametrize("rows", [2, 3])
def test_flux3_has_shift_before_scale_in_comfyui(rows):
    lokr = {"lokr_w1": torch.randn(rows, 2), "lokr_w2": torch.randn(4, 5)}
    (change,) = changes(
        all_families()["flux3"]({}, {}).comfy_lora({"norm_out.linear": lokr})
    ).values()
    scale, shift = torch.kron(*lokr.values()).chunk(2)
    torch.testing.assert_close(change, torch.cat([shift, scale]))


def test_it_trains_beside_a_helper_on_fp8_and_under_fsdp(studies, sampled, tmp_path):
    study = studies("qwen-image")
    helper = {"rank": 2, "targetModules": ["to_q", "img_mlp.net.2"]}
    train(study.train_spec(tmp_path / "helper", QUICKLY, lora=helper))

    def spec(name, prompt=None, parallelism="ddp", **fields):
        fields = {"lora": LOKR, "helperLora": str(tmp_path / "helper/model")} | fields
        training = QUICKLY | {"steps": 3, "parallelism": parallelism}
        return study.train_spec(tmp_path / name, training, prompt, **fields)

    helped = losses(train(spec("helped", PROMPT)))

    drawn = study.drawn_by(merged(study.case, tmp_path / "helped/model"), PROMPT)
    assert relative_error(drawn, sampled[-1]) < 2e-5
    as_start = spec("lora", lora={"startFrom": str(tmp_path / "helper/model")}, helperLora=None)
    assert helped[0] == pytest.approx(losses(train(as_start))[0], rel=1e-6)
    in_fp8 = losses(train(spec("fp8", base={"precision": "fp8", "offload": True})))
    assert in_fp8 != helped and in_fp8 == pytest.approx(helped, rel=0.05)
    run_job("TrainJob", spec("fsdp", parallelism="fsdp"), tmp_path, ranks=2)
    sharded, whole = (load_file(tmp_path / name / "model" / FILE) for name in ("fsdp", "helped"))
    torch.testing.assert_close(sharded, whole, atol=1e-3, rtol=1e-3)


def test_start_from_reads_lycoris_and_plan_refuses_what_does_not_fit(studies, tmp_path):
    study, file = studies("qwen-image"), tmp_path / "lokr.safetensors"
    width = study.case.pipeline().transformer.inner_dim // 2
    shapes = {"w1_a": (2, 1), "w1_b": (1, 2), "w2_a": (width, 1), "w2_b": (1, width)}
    key = "lycoris_transformer_blocks_0_attn_to_q"
    given = {f"{key}.lokr_{part}": torch.randn(shape) for part, shape in shapes.items()}
    given[f"{key}.alpha"] = torch.tensor(0.25)

    def spec(**lora):
        return study.train_spec(tmp_path / "run", {"learningRate": 0}, lora={"kind": "lokr"} | lora)

    def plan(tensors=None, **lora):
        if tensors:
            save_file(tensors, file)
            lora["startFrom"] = str(file)
        return preflight(TrainJobSpec.model_validate(spec(**lora)), {})

    assert plan()["model"].startswith("a LoKr of")
    assert "no layer's name ends so" in plan(targetModules=["to_z"])["refusal"]
    assert "neither a linear layer" in plan(targetModules=["attn"])["refusal"]
    assert "is no LoKr" in plan({"a.lora_A.weight": torch.ones(1, 1)})["refusal"]
    assert "no layer for qkv" in plan(given | {"qkv.lokr_w1": torch.ones(2, 2)})["refusal"]
    assert "dora_scale" in plan(given | {f"{key}.dora_scale": torch.ones(2)})["refusal"]
    assert "has the shape" in plan(given | {f"{key}.lokr_w2_a": torch.ones(99, 1)})["refusal"]
    assert plan(given)["refusal"] is None

    train(spec(startFrom=str(file)))
    (change,) = changes(load_file(tmp_path / "run/model" / FILE)).values()
    torch.testing.assert_close(change, changes(given)[key])
    with pytest.raises(BadInput, match=r"only lora\.startFrom takes"):
        train(study.train_spec(tmp_path / "helped", lora={}, helperLora=str(file)))
