"""Language models as text encoders, from folders and from ComfyUI's files."""

import json
from functools import cache

import pytest
import torch
import transformers

from stoker_api.protocol import BadInput
from support import originals
from support.originals import (
    QWEN_TOKENS,
    VOCABULARY,
    comfy_language_model,
    in_file,
    in_folder,
    prefixed,
    pruned,
)
from support.pipelines import in_scaled_fp8

QWEN2_VL, QWEN3 = "Qwen2_5_VLForConditionalGeneration", "Qwen3ForCausalLM"
QWEN3_VL, MISTRAL = "Qwen3VLForConditionalGeneration", "Mistral3ForConditionalGeneration"
GEMMA = "Gemma3ForConditionalGeneration"
CLASSES = [QWEN2_VL, QWEN3, "Qwen3Model", QWEN3_VL, "Qwen3VLModel", MISTRAL, GEMMA]
CPU = torch.device("cpu")
TOKENS = torch.randint(11, VOCABULARY, (2, 40), generator=torch.Generator().manual_seed(0))
tiny = cache(originals.tiny_language_model)


def kept(form, class_name, model, folder):
    if form == "file":
        return in_file(class_name, comfy_language_model(model), folder)
    return in_folder(class_name, model, folder)


@torch.no_grad()
def states(model, **inputs):
    return model(**inputs or {"input_ids": TOKENS}, output_hidden_states=True).hidden_states


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("form", ["file", "folder"])
@pytest.mark.parametrize("class_name", CLASSES)
def test_the_hidden_states_are_the_stock_models(class_name, form, tmp_path):
    stock = tiny(class_name)
    encoder = kept(form, class_name, stock, tmp_path)

    whole, shallow = (encoder.load(torch.float32, CPU, depth=depth) for depth in (None, 2))

    assert type(whole) is type(stock)
    assert_equal(states(whole), states(stock))
    assert_equal(states(shallow), states(stock)[:3])
    names = " ".join(name for name, _ in shallow.named_parameters())
    assert not any(part in names for part in ("lm_head", "vis", "modal", "layers.2", "l.norm"))


@pytest.mark.parametrize("class_name", [QWEN2_VL, QWEN3, QWEN3_VL, MISTRAL, GEMMA])
def test_bf16_is_as_transformers_loads_it(class_name, tmp_path):
    folder = in_folder(class_name, tiny(class_name), tmp_path)
    stock = getattr(transformers, class_name).from_pretrained(folder.source.name, dtype="bfloat16")
    assert_equal(states(folder.load(torch.bfloat16, CPU)), states(stock))


def test_gemma_sees_only_its_window_of_a_long_caption(tmp_path):
    stock, tokens = tiny(GEMMA), TOKENS.flatten().repeat(14)[None]
    loaded = kept("file", GEMMA, stock, tmp_path).load(torch.float32, CPU)
    assert_equal(states(loaded, input_ids=tokens), states(stock, input_ids=tokens))


@pytest.mark.parametrize("pair", [(QWEN3, "Qwen3Model"), (QWEN3_VL, "Qwen3VLModel")])
def test_a_folder_loads_with_or_without_a_head(pair, tmp_path):
    for saved, asked in (pair, pair[::-1]):
        loaded = in_folder(asked, tiny(saved), tmp_path / saved).load(torch.float32, CPU)
        assert type(loaded).__name__ == asked
        assert_equal(states(loaded), states(tiny(saved)))


@pytest.mark.parametrize("form", ["file", "folder"])
@pytest.mark.parametrize(("class_name", "patch"), [(QWEN2_VL, 14), (QWEN3_VL, 16)])
def test_an_editor_sees_pictures(class_name, patch, form, tmp_path):
    stock = tiny(class_name, vocab_size=QWEN_TOKENS["image"] + 2)
    start, end, image = QWEN_TOKENS.values()
    tokens = torch.tensor([[5, start, *[image] * 30, end, 6]])
    inputs = {
        "input_ids": tokens,
        "mm_token_type_ids": (tokens == image).int(),
        "pixel_values": torch.randn(120, 3 * 2 * patch**2),
        "image_grid_thw": torch.tensor([[1, 10, 12]]),
    }
    encoder = kept(form, class_name, stock, tmp_path)
    for depth, count in [(None, 5), (2, 3)]:
        loaded = encoder.load(torch.float32, CPU, depth=depth, sees_pictures=True)
        assert_equal(states(loaded, **inputs), states(stock, **inputs)[:count])


def test_a_file_without_a_vision_tower_cannot_see(tmp_path):
    tensors = comfy_language_model(tiny(QWEN2_VL))
    encoder = in_file(QWEN2_VL, {k: v for k, v in tensors.items() if "visual" not in k}, tmp_path)
    assert_equal(states(encoder.load(torch.float32, CPU)), states(tiny(QWEN2_VL)))
    with pytest.raises(BadInput, match=r"model\.safetensors has no vision tower"):
        encoder.load(torch.float32, CPU, sees_pictures=True)


def test_a_pruned_file_serves_as_deep_as_it_goes(tmp_path):
    stock = tiny(MISTRAL)
    encoder = in_file(MISTRAL, pruned(comfy_language_model(stock), 3), tmp_path)

    assert_equal(states(encoder.load(torch.float32, CPU, depth=3)), states(stock)[:4])
    with pytest.raises(BadInput, match=r"model\.safetensors has 3 layers, but .* reads 4"):
        encoder.load(torch.float32, CPU, depth=4)
    with pytest.raises(BadInput, match=r"1 missing \(language_model\.norm\.weight\)"):
        encoder.load(torch.float32, CPU)


def test_a_pruned_file_of_a_published_size_is_not_taken_for_the_whole(tmp_path):
    encoder = in_file(QWEN3, comfy_language_model(tiny(QWEN3, hidden_size=2560)), tmp_path)
    assert encoder.config["num_hidden_layers"] == 36
    with pytest.raises(BadInput, match="has 4 layers, but this family reads 36"):
        encoder.load(torch.float32, CPU)


@pytest.mark.parametrize("class_name", [QWEN2_VL, QWEN3, QWEN3_VL, MISTRAL, GEMMA])
def test_a_file_matches_its_folder_and_no_other(class_name, tmp_path):
    stock = tiny(class_name)
    folder = in_folder(class_name, stock, tmp_path)
    described = json.loads(json.dumps(folder.describe()))
    tensors = pruned(comfy_language_model(stock), 3)
    halved = {k: v.bfloat16() if v.is_floating_point() else v for k, v in tensors.items()}
    file = in_file(class_name, halved, tmp_path)
    assert file.matches(described) and folder.matches(file.describe())

    other = comfy_language_model(tiny(class_name, seed=1))
    tuned = tensors | {key: other[key] for key in tensors if "model.layers.2.mlp" in key}
    assert not in_file(class_name, tuned, tmp_path).matches(described)


def test_another_vision_tower_does_not_match(tmp_path):
    described = in_folder(QWEN2_VL, tiny(QWEN2_VL), tmp_path).describe()
    tower = tiny(QWEN2_VL, seed=1).model.visual.state_dict(prefix="visual.")
    tensors = comfy_language_model(tiny(QWEN2_VL)) | tower
    assert not in_file(QWEN2_VL, tensors, tmp_path).matches(described)


@pytest.mark.parametrize("layout", ["old", "new"])
@pytest.mark.parametrize("class_name", [QWEN2_VL, "Qwen3Model"])
def test_scaled_fp8(class_name, layout, tmp_path):
    stock = tiny(class_name)
    stored, true = in_scaled_fp8(comfy_language_model(stock), "_proj|lm_head", layout)
    scaled = in_file(class_name, stored, tmp_path, "fp8")
    plain = in_file(class_name, true, tmp_path)

    for dtype in (torch.float32, torch.bfloat16):
        assert_equal(*(states(each.load(dtype, CPU, depth=3)) for each in (scaled, plain)))
    folder = in_folder(class_name, stock, tmp_path)
    assert scaled.matches(folder.describe()) and folder.matches(scaled.describe())
    other = in_folder(class_name, tiny(class_name, seed=1), tmp_path / "other")
    assert not other.matches(scaled.describe())


def test_inside_a_checkpoint_that_comfyui_saved(tmp_path):
    tensors = prefixed("text_encoders.qwen3_4b.transformer.", comfy_language_model(tiny(QWEN3)))
    tensors["text_encoders.qwen3_4b.logit_scale"] = torch.ones(())
    tensors["model.diffusion_model.layers.0.weight"] = torch.ones(2, 2)
    loaded = in_file(QWEN3, tensors, tmp_path).load(torch.float32, CPU)
    assert_equal(states(loaded), states(tiny(QWEN3)))


@pytest.mark.parametrize(
    ("saved", "asked", "cause"),
    [
        (QWEN3, QWEN3_VL, "so it is Qwen3\\."),
        (QWEN3_VL, QWEN3, "so it is Qwen3-VL"),
        (QWEN3, MISTRAL, "have self_attn.q_norm"),
        (MISTRAL, QWEN2_VL, "have no self_attn.q_proj.bias"),
        (GEMMA, QWEN3, "have pre_feedforward"),
    ],
)
def test_another_architecture_is_refused(saved, asked, cause, tmp_path):
    with pytest.raises(BadInput, match=f"not a checkpoint of {asked}: .*{cause}"):
        kept("file", asked, tiny(saved), tmp_path).describe()
    with pytest.raises(BadInput, match=f"is a {tiny(saved).config.model_type} model"):
        kept("folder", asked, tiny(saved), tmp_path).load(torch.float32, CPU)


@pytest.mark.parametrize("fault", ["missing", "unused", "wrong shape"])
def test_loading_is_strict(fault, tmp_path):
    tensors = comfy_language_model(tiny(QWEN3))
    key = f"model.layers.1.mlp.{'gain' if fault == 'unused' else 'down_proj'}.weight"
    tensors[key] = torch.ones(2, 2)
    if fault == "missing":
        del tensors[key]
    with pytest.raises(BadInput, match=f"{fault} .*layers.1.mlp"):
        in_file(QWEN3, tensors, tmp_path).load(torch.float32, CPU, depth=2)


@pytest.mark.parametrize(("field", "value"), [("hidden_act", "SILU"), ("vocab_size", "64")])
def test_a_mistyped_config_is_bad_input(field, value, tmp_path):
    folder = in_folder(QWEN3, tiny(QWEN3), tmp_path)
    file = tmp_path / "saved/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {field: value}))
    with pytest.raises(BadInput, match=f"cannot use: .*{value}"):
        folder.load(torch.float32, CPU)
