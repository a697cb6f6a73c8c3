"""Every family's denoiser, as the one file that ComfyUI users have."""

import json
import struct
from dataclasses import replace

import diffusers
import pytest
import torch

from stoker_api.encoder import EncoderSpec
from stoker_worker.diffusion.denoiser_source import DenoiserSource
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.weights.hub import Hub
from stoker_worker.weights.location import ModelSource
from support.diffusion import build_task
from support.families import CASES
from support.pipelines import in_scaled_fp8, save_tensors

_LONE = [kind for kind, case in CASES.items() if len(case.denoisers) == 1]


def save_shapes(tensors, file):
    """A sparse file of zeros, which takes no space however large the model."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        span = [end, end := end + tensor.numel()]
        header[name] = {"dtype": "F8_E4M3", "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    with file.open("wb") as stream:
        stream.write(struct.pack("<Q", len(text)) + text)
        stream.truncate(8 + len(text) + end)


@pytest.mark.parametrize("kind", _LONE)
def test_a_scaled_fp8_file_loads_as_the_weights_that_it_stands_for(kind, studies, tmp_path):
    case = CASES[kind]
    denoiser = getattr(case.pipeline(), case.denoisers[0])
    for layer in denoiser.modules():  # weights that 8 bits and a scale hold exactly
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = torch.randint_like(layer.weight, -2, 3) * 0.875 / 16
            layer.weight.data[0, 0] = 1.75 / 16
    tensors = case.in_single_file(denoiser)
    exact = [key for key, each in tensors.items() if each.ndim == 2 and each.max() == 1.75 / 16]
    stored, _ = in_scaled_fp8(tensors, "|".join(key.removesuffix(".weight") for key in exact))
    assert "scaled_fp8" in stored
    file = save_tensors(stored, tmp_path / "model.safetensors")

    task = build_task(studies(kind).train_spec(tmp_path, model=file))

    loaded = task.base.denoiser.idle_weights(denoiser) | task.model.state_dict()
    torch.testing.assert_close(loaded, denoiser.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "kind", [kind for kind, case in CASES.items() if case.parameters and kind != "pixart"]
)
def test_each_published_size_is_known_by_its_shapes(kind, studies, tmp_path, monkeypatch):
    encoder = Encoder(EncoderSpec(path=str(studies(kind).model)), Hub())
    encoder.components = replace(encoder.components, pipeline=None)
    model_class = getattr(diffusers, encoder.family.denoiser_class)
    for size, config in encoder.family.published.items():
        with torch.device("meta"):
            model = model_class(**config)
        # In pieces, since Linux refuses to map one file that is larger than the machine's memory.
        tensors = list(CASES[kind].in_single_file(model).items())
        files = [tmp_path / f"{size}-{at}.safetensors" for at in range(7)]
        for at, file in enumerate(files):
            save_shapes(dict(tensors[at :: len(files)]), file)
        monkeypatch.setattr(ModelSource, "fetch_weight_files", lambda _, files=files: files)

        found = DenoiserSource(Hub().locate(str(files[0])), {}, encoder).config

        expected = {name: model.config[name] for name in found}
        assert json.loads(json.dumps(found)) == json.loads(json.dumps(expected))
