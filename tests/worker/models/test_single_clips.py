"""CLIP's text encoders, from ComfyUI's files and from inside whole checkpoints."""

from functools import cache

import pytest
import torch

from stoker_api.encoder import EncoderSpec
from stoker_api.protocol import BadInput
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.weights.hub import Hub
from stoker_worker.weights.network import Network, held_inside
from support import originals
from support.originals import hugging_face_clip, in_file, in_folder, open_clip, prefixed
from support.pipelines import clip_tokenizer, original_image_vae, plain_image_vae, save_pipeline

PLAIN, PROJECTED = "CLIPTextModel", "CLIPTextModelWithProjection"
CPU = torch.device("cpu")
UNET = {"model.diffusion_model.input_blocks.0.0.weight": torch.ones(4, 4, 3, 3)}
tiny = cache(originals.tiny_clip)


def clip_l(seed=0):
    return tiny(PLAIN, seed=seed)


def clip_g(seed=0):
    return tiny(PROJECTED, 13, "gelu", seed)


def sdxl(seed=0):
    first = prefixed("conditioner.embedders.0.transformer.", hugging_face_clip(clip_l(seed)))
    return UNET | first | prefixed("conditioner.embedders.1.model.", open_clip(clip_g(seed)))


FILES = {
    "clip_l": (clip_l, lambda: hugging_face_clip(clip_l())),
    "clip_l with a projection": (
        clip_l,
        lambda: hugging_face_clip(clip_l()) | {"text_projection.weight": torch.eye(128)},
    ),
    "clip_g": (clip_g, lambda: hugging_face_clip(clip_g()) | {"logit_scale": torch.ones(())}),
    "OpenCLIP with its vision half": (
        clip_g,
        lambda: open_clip(clip_g()) | {"visual.proj": torch.ones(4, 4)},
    ),
    "SD1": (
        clip_l,
        lambda: UNET | prefixed("cond_stage_model.transformer.", hugging_face_clip(clip_l())),
    ),
    "SD1 without text_model": (
        clip_l,
        lambda: UNET | prefixed("cond_stage_model.transformer.", clip_l().state_dict()),
    ),
    "SDXL's first": (clip_l, sdxl),
    "SDXL's second": (clip_g, sdxl),
    "Flux": (
        clip_l,
        lambda: UNET | prefixed("text_encoders.clip_l.transformer.", hugging_face_clip(clip_l())),
    ),
}


@torch.no_grad()
def assert_same_encoder(file, stock, folder):
    tokens = clip_tokenizer()(["a pier", "b"], padding="max_length", return_tensors="pt").input_ids
    found, expected = (
        dict(model(tokens, output_hidden_states=True))
        for model in (file.load(torch.float32, CPU), stock)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    saved = in_folder(file.class_name, stock, folder)
    assert file.matches(saved.describe()) and saved.matches(file.describe())


@pytest.mark.parametrize("layout", FILES)
def test_a_file_is_the_same_encoder_as_its_folder(layout, tmp_path):
    clip, tensors = FILES[layout]
    class_name = type(clip()).__name__
    file = in_file(class_name, tensors(), tmp_path)

    assert_same_encoder(file, clip(), tmp_path)
    assert not file.matches(in_folder(class_name, clip(1), tmp_path / "other").describe())
    assert held_inside(class_name, file.source) == layout.startswith(("SD", "Flux"))


@pytest.mark.parametrize("has_last_layer", [True, False])
def test_sd2_reads_its_clip_up_to_the_last_layer_but_one(has_last_layer, tmp_path):
    stock = tiny(PLAIN, 23, "gelu")
    tensors = (open_clip(tiny(PLAIN, 24, "gelu", 1)) if has_last_layer else {}) | open_clip(stock)
    tensors["attn_mask"] = torch.full((77, 77), -torch.inf).triu(1)
    file = in_file(PLAIN, UNET | prefixed("cond_stage_model.model.", tensors), tmp_path)
    assert_same_encoder(file, stock, tmp_path)


def test_what_a_checkpoint_holds(tmp_path):
    def held(tensors):
        source = in_file(PLAIN, tensors, tmp_path).source
        return [held_inside(name, source) for name in (PLAIN, PROJECTED, "AutoencoderKL", "Other")]

    vae = original_image_vae(plain_image_vae())
    assert held(sdxl()) == [True, True, False, False]
    assert held(UNET | prefixed("first_stage_model.", vae)) == [False, False, True, False]
    assert held(UNET) == held(vae) == [False] * 4
    assert not held_inside(PLAIN, in_folder(PLAIN, clip_l(), tmp_path).source)


def test_a_fine_tune_encodes_with_its_own_clips(tmp_path):
    pipeline = save_pipeline("sdxl", tmp_path / "sdxl")
    checkpoint = in_file(PLAIN, sdxl(), tmp_path).source
    folders = [
        in_folder(name, clip, tmp_path / name).source.name
        for name, clip in [(PLAIN, clip_l()), (PROJECTED, clip_g())]
    ]
    tuned, expected = (
        Encoder(EncoderSpec(path=pipeline, textEncoder=first, textEncoder2=second), Hub())
        for first, second in ([checkpoint.name] * 2, folders)
    )

    torch.testing.assert_close(*(each.encode_captions(["a pier"]) for each in (tuned, expected)))
    described = expected.describe()["parts"]
    assert Network(PLAIN, checkpoint).matches(described["textEncoder"])
    assert Network(PROJECTED, checkpoint).matches(described["textEncoder2"])


@pytest.mark.parametrize(
    ("class_name", "tensors", "message"),
    [
        (PROJECTED, FILES["clip_l"][1], "it has no 'text_projection.weight'"),
        (PROJECTED, FILES["SD1"][1], "is not a checkpoint of CLIPTextModelWithProjection"),
        (PLAIN, lambda: UNET, "is not a checkpoint of CLIPTextModel"),
        (
            PLAIN,
            lambda: open_clip(clip_l()) | {"positional_embedding_res": torch.ones(2, 2)},
            r"1 unused \(positional_embedding_res\)",
        ),
        (
            PLAIN,
            lambda: open_clip(clip_l()) | {"final_layer_norm.bias": torch.ones(128)},
            r"1 unused \(final_layer_norm.bias \(twice\)\)",
        ),
        (
            PROJECTED,
            lambda: (
                open_clip(clip_g()) | {"transformer.resblocks.1.attn.in_proj_bias": torch.ones(2)}
            ),
            "wrong shape",
        ),
    ],
)
def test_a_wrong_file_is_refused(class_name, tensors, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        in_file(class_name, tensors(), tmp_path).load(torch.float32, CPU)
