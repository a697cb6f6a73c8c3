"""`stoker plan` refuses a TrainJob's model before anything is encoded."""

import json
import re
import shutil

import pytest
import yaml

from stoker_api.base import API_VERSION
from support.commands import stoker
from support.pipelines import save_pipeline, save_tensors
from support.seq2seq import save_model


def plan(folder, training, encoding=None, code=0):
    specs = {"EncodeJob": encoding, "TrainJob": training}
    jobs = [
        {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": "job"}, "spec": spec}
        for kind, spec in specs.items()
        if spec
    ]
    (folder / "jobs.yaml").write_text(yaml.safe_dump_all(jobs))
    found = json.loads(stoker("plan", folder / "jobs.yaml", "-o", "json", code=code))[-1]
    text = " ".join(stoker("plan", folder / "jobs.yaml", code=code).split())
    assert (found["refusal"] or found["model"] or found["unchecked"][-1]) in text
    assert not (folder / "data").exists() and not (folder / "run").exists()
    return found


def edited(file, **entries):
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("pipeline", "is a ChromaPipeline, which no family covers"),
        ("class", "is a SD3Transformer2DModel"),
        ("quantised", "quantised with bitsandbytes"),
        ("gguf", "quantised with GGUF"),
        ("file", "not a checkpoint of FluxTransformer2DModel"),
        ("family", "was encoded for flux, but .* is sd"),
        ("encoders", "uses other weights"),
        ("targets", "names to_z"),
        ("prompt", "multiples of 16"),
    ],
)
def test_a_model_that_cannot_train_is_refused(fault, cause, studies, tmp_path):
    study = studies("flux")
    model = shutil.copytree(study.model, tmp_path / "model")
    spec = study.train_spec(
        tmp_path / "run", model=str(model), datasets=[{"encodeJob": "job"}], lora={}
    )
    diffusion, config = spec["diffusion"], model / "transformer/config.json"
    if fault == "pipeline":
        edited(model / "model_index.json", _class_name="ChromaPipeline")
    elif fault == "class":
        edited(config, _class_name="SD3Transformer2DModel")
    elif fault == "quantised":
        edited(config, quantization_config={"quant_method": "bitsandbytes"})
    elif fault == "gguf":
        diffusion["model"] = shutil.copy(config, str(tmp_path / "flux-Q4.gguf"))
    elif fault == "file":
        other = studies("pixart").case.pipeline().transformer.state_dict()
        diffusion["model"] = save_tensors(other, tmp_path / "other.safetensors")
    elif fault in ("family", "encoders"):
        diffusion["model"] = save_pipeline("sd" if fault == "family" else "flux", tmp_path / "b", 1)
    elif fault == "targets":
        diffusion["lora"] = {"targetModules": ["to_z"]}
    else:
        spec["evaluation"] = {"prompts": [{"text": "a", "width": 40}]}

    found = plan(tmp_path, spec, study.encode_spec(tmp_path / "data"), code=1)

    assert re.search(cause, found["refusal"])


def test_a_sound_job_is_described_wherever_its_dataset_is(studies, tmp_path):
    study = studies("wan-a14b")
    size = sum(each.numel() for each in study.case.pipeline().transformer.parameters())
    trains = f"a LoRA of a wan denoiser of {size:,} parameters, for high and for low noise"
    for dataset, encoding, unchecked in [
        ({"path": str(study.dataset)}, None, 0),
        ({"path": str(tmp_path / "data")}, study.encode_spec(tmp_path / "data"), 0),
        ({"encodeJob": "elsewhere"}, None, 1),
    ]:
        found = plan(
            tmp_path, study.train_spec(tmp_path / "run", lora={}, datasets=[dataset]), encoding
        )
        assert (found["model"], len(found["unchecked"])) == (trains, unchecked)


def test_a_seq2seq_jobs_model_is_checked(studies, tmp_path):
    def spec(model):
        data = {"model": str(model), "train": "pairs.csv"}
        return {"seq2seq": data, "output": {"path": str(tmp_path / "run")}}

    assert "t5 model" in plan(tmp_path, spec(save_model(tmp_path / "t5")))["model"]
    assert plan(tmp_path, spec(studies("sd").model / "text_encoder"), code=1)["refusal"]
