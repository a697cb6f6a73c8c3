"""What the shared suite does not reach in FLUX.2."""

import math

import diffusers
import pytest
import torch
import torch.nn.functional as F
import transformers

from stoker_api.protocol import BadInput
from stoker_worker.families import all_families
from support.checks import relative_error
from support.diffusion import build_task, train
from support.encoding import encode, new_process
from support.families import CASES
from support.family_jobs import Study
from support.originals import comfy_language_model, pruned
from support.pipelines import save_tensors

DEV, KLEIN = CASES["flux2"], CASES["flux2-klein"]
PROMPT = {"text": "A pier", "steps": 4, "seed": 5}


def test_a_dataset_of_another_size_of_qwen3_is_refused(studies, tmp_path):
    study = studies("flux2-klein")
    KLEIN.save(KLEIN.build(width=24), wider := tmp_path / "wider")

    with pytest.raises(BadInput, match=r"with the text encoder .* uses other weights"):
        build_task(study.train_spec(tmp_path / "run", model=str(wider)))
    with pytest.raises(BadInput, match=r"for joint_attention_dim 48, but .* has 72"):
        build_task(study.train_spec(tmp_path / "run", model=str(wider / "transformer")))


def test_an_export_from_a_pruned_mistral_encodes_as_the_whole_one(studies, tmp_path):
    study, whole = studies("flux2"), DEV.pipeline()
    whole.text_encoder = DEV.text_encoder(head_dim=128).eval()  # a file's heads are this wide
    tensors = pruned(comfy_language_model(whole.text_encoder), 30)
    file = save_tensors(tensors, tmp_path / "mistral.safetensors")
    spec = study.encode_spec(tmp_path / "dataset")
    encode(spec | {"model": spec["model"] | {"textEncoder": file}})
    fields = {"model": str(study.model / "transformer"), "datasets": [spec["output"]]}

    train(study.train_spec(tmp_path / "run", **fields))

    folder = tmp_path / "run/model"
    found, expected = (DEV.text(each, "a pier", ()) for each in (DEV.load(folder), whole))
    assert relative_error(found["text_embedding"], expected["text_embedding"]) < 1e-6
    _, report = transformers.Mistral3ForConditionalGeneration.from_pretrained(
        folder / "text_encoder", output_loading_info=True
    )
    assert not any(report.values())


def test_a_tokenizer_without_a_chat_template_is_refused(studies, tmp_path):
    tokenizer = KLEIN.pipeline().tokenizer
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path / "bare")
    spec = studies("flux2-klein").encode_spec(tmp_path / "dataset")

    with pytest.raises(BadInput, match="no chat template"):
        encode(spec | {"model": spec["model"] | {"tokenizer": str(tmp_path / "bare")}})


def test_distilled_klein_samples_unguided_and_stays_distilled(sampled, tmp_path, monkeypatch):
    pipeline, process, notes = KLEIN.build(is_distilled=True), new_process("cpu"), {}
    study = Study(KLEIN, tmp_path, pipeline)
    monkeypatch.setattr(type(process), "note", lambda _, topic, text: notes.update({topic: text}))

    train(study.train_spec(tmp_path / "run", {"learningRate": 0}, PROMPT), process=process)

    assert relative_error(sampled[0], study.drawn_by(pipeline, PROMPT)) < 1e-4
    assert KLEIN.load(tmp_path / "run/model").config.is_distilled
    assert "diffusion.helperLora" in notes["distilled"]


@pytest.mark.parametrize(("side", "shift"), [(256, 1.65), (1024, 3.16), (2048, 6.32)])
def test_the_training_shift_stays_moderate(side, shift):
    family = all_families()["flux2"]({}, {})
    found = family.log_shift(family.scheduler, (side / 16) ** 2, None)
    assert math.exp(found) == pytest.approx(shift, abs=0.01)


def test_every_block_hands_attention_a_gradient_of_one_layout(studies, tmp_path, monkeypatch):
    study, attend, strides = studies("flux2"), F.scaled_dot_product_attention, []

    def watched(*inputs, **options):
        output = attend(*inputs, **options)
        output.register_hook(lambda gradient: strides.append(gradient.stride()))
        return output

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    train(study.train_spec(tmp_path, lora={}))

    assert len(strides) == 3
    assert len(set(strides)) == 1


def test_layers_that_comfyui_knows_only_by_their_original_names_get_those():
    with torch.device("meta"):
        model = diffusers.Flux2Transformer2DModel(num_layers=1, num_single_layers=1)
    names = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    matrices = (torch.zeros(1, 1),) * 2

    keys = all_families()["flux2"]({}, {}).comfy_lora(dict.fromkeys(names, matrices))

    original = {key for key in keys if key.startswith("diffusion_model.") and "lora_A" in key}
    in_file = [
        key for key in DEV.in_single_file(model) if "_layer.weight" in key or "stream" in key
    ]
    assert original == {f"diffusion_model.{key[:-6]}lora_A.weight" for key in in_file}
    assert len(keys) == 2 * len(names)
