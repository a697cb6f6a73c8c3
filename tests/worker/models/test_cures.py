"""Each refusal of an EncodeJob's `model` names a cure, and a model that follows it encodes."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from stoker_api.encoder import EncoderSpec
from stoker_api.protocol import BadInput
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.weights.hub import Hub
from support.pipelines import pictures, save_pipeline, save_tensors, tiny_pipeline

APART = {"family": "pixart", "vae": "{pixart}/vae", "textEncoder": "{pixart}/text_encoder"}
PIXART = {"path": "{pixart}"}


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    saved = {kind: save_pipeline(kind, root / kind) for kind in ("pixart", "sd")}
    t5 = tiny_pipeline("pixart").text_encoder.state_dict()
    save_tensors(t5, root / "t5.safetensors")
    save_tensors({k: v for k, v in t5.items() if "final" not in k}, root / "short.safetensors")
    save_tensors(tiny_pipeline("sd").text_encoder.state_dict(), root / "clip.safetensors")
    torch.save(t5 | {"hook": os.getcwd}, root / "pickled.pth")
    (root / "t5.gguf").write_bytes(b"GGUF")
    shutil.copytree(saved["pixart"], root / "no-vae", ignore=shutil.ignore_patterns("vae"))
    shutil.copytree(saved["sd"], root / "inpaint")
    shutil.copytree(Path(saved["pixart"], "text_encoder"), root / "nf4")
    for file, entries in [
        (root / "inpaint/model_index.json", {"_class_name": "StableDiffusionInpaintPipeline"}),
        (root / "nf4/config.json", {"quantization_config": {"quant_method": "bitsandbytes"}}),
    ]:
        file.write_text(json.dumps(json.loads(file.read_text()) | entries))
    return saved | {"root": root}


def encode(fields, places):
    spec = {
        name: value.format(**places) if isinstance(value, str) else value
        for name, value in fields.items()
        if value
    }
    encoder = Encoder(EncoderSpec.model_validate(spec), Hub())
    return encoder.encode_pixels(pictures(1, 1, 16, 16)) | encoder.encode_captions(["a pier"])[0]


@pytest.mark.parametrize(
    ("fields", "cure", "changes"),
    [
        ({"path": "{root}/absent"}, "Give a hub id, or a path", PIXART),
        (
            {"path": "{pixart}/vae"},
            "set model.family, model.vae and model.textEncoder in place",
            APART | {"path": None, "textEncoder": "{pixart}"},
        ),
        ({"path": "{root}/no-vae"}, "set model.vae", {"vae": "{pixart}"}),
        (APART, "set model.tokenizer", {"tokenizer": "{pixart}/tokenizer"}),
        (PIXART | {"family": "sd"}, "of the family pixart", {"family": "pixart"}),
        (PIXART | {"maxTokens": 600}, "at most 512", {"maxTokens": 512}),
        (PIXART | {"family": "pixel"}, "families are .*pixart", {"family": "pixart"}),
        (PIXART | {"textEncoder2": "{sd}"}, "remove model.textEncoder2", {"textEncoder2": None}),
        (PIXART | {"conditioning": "firstFrame"}, "takes only none", {"conditioning": None}),
        ({"path": "{root}/inpaint"}, "families are .*sd", {"path": "{sd}"}),
        (PIXART | {"textEncoder": "{sd}"}, "the part's path", {"textEncoder": "{pixart}"}),
        (PIXART | {"tokenizer": "{sd}"}, "Use its own tokenizer", {"tokenizer": "{pixart}"}),
        (
            PIXART | {"tokenizer": "{pixart}/text_encoder"},
            "no tokenizer",
            {"tokenizer": "{pixart}"},
        ),
        *(
            (
                PIXART | {"textEncoder": f"{{root}}/{name}"},
                cure,
                {"textEncoder": "{root}/t5.safetensors"},
            )
            for name, cure in [
                ("pickled.pth", "Use a safetensors copy"),
                ("short.safetensors", "the right model, and complete"),
                ("t5.gguf", "quantised with GGUF.*Use the model's fp32"),
                ("nf4", "quantised with bitsandbytes.*Use the model's fp32"),
            ]
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_following_the_cure_encodes(fields, cure, changes, places):
    with pytest.raises(BadInput, match=cure):
        encode(fields, places)
    assert all(tensor.isfinite().all() for tensor in encode(fields | changes, places).values())
