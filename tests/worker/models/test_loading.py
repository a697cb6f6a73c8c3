import copy
import os

import pytest
import torch
from diffusers import AutoencoderKL
from safetensors.torch import load_file, save_file
from transformers import T5Config, T5EncoderModel

from stoker_api.protocol import BadInput
from stoker_worker.weights.hub import Hub
from stoker_worker.weights.loading import (
    load_pretrained,
    load_tensors,
    load_tokenizer,
    read_tensors,
)

MODELS = {
    "diffusers": lambda: AutoencoderKL(block_out_channels=[32]),
    "transformers": lambda: T5EncoderModel(T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=9)),
}


@pytest.fixture(params=MODELS)
def model(request, tmp_path):
    model = MODELS[request.param]()
    model.save_pretrained(tmp_path)
    return model


def load(model, folder):
    return load_pretrained(type(model), Hub().locate(str(folder)))


def test_a_whole_model_loads(model, tmp_path):
    torch.testing.assert_close(load(model, tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("safetensors", "shard_size"), [(True, "1GB"), (True, "2KB"), (False, "1GB")]
)
@pytest.mark.parametrize(("variant", "dtype"), [("fp16", torch.half), ("bf16", torch.bfloat16)])
def test_a_folder_with_only_a_variant(model, variant, dtype, safetensors, shard_size, tmp_path):
    folder = tmp_path / "halved"
    torch.nn.Module.to(model, dtype).save_pretrained(
        folder, variant=variant, max_shard_size=shard_size, safe_serialization=safetensors
    )
    source = Hub().locate(str(folder))
    expected = {name: tensor.float() for name, tensor in model.state_dict().items()}

    torch.testing.assert_close(load(model, folder).state_dict(), expected, rtol=0, atol=0)
    assert source.fetch_weight_files() == sorted(set(folder.iterdir()) - set(folder.glob("*.json")))


def test_a_variant_beside_the_full_weights_changes_nothing(model, tmp_path):
    digest = Hub().locate(str(tmp_path)).weights_digest()
    copy.deepcopy(model).half().save_pretrained(tmp_path, variant="fp16")
    assert Hub().locate(str(tmp_path)).weights_digest() == digest
    torch.testing.assert_close(load(model, tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("fault", ["missing", "unused", "wrong shape"])
def test_a_weight_that_does_not_fit_is_named(model, tmp_path, fault):
    (file,) = tmp_path.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    name = "stranger" if fault == "unused" else next(key for key in tensors if "norm" in key)
    tensors[name] = torch.zeros(3)
    if fault == "missing":
        del tensors[name]
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(BadInput, match=f"{fault} .*{name}"):
        load(model, tmp_path)
    with pytest.raises(BadInput, match=f"{fault} .*{name}"):
        load_tensors(model, tensors, "the file")


def test_a_truncated_file_is_bad_input(model, tmp_path):
    (file,) = tmp_path.glob("*.safetensors")
    os.truncate(file, file.stat().st_size // 2)
    with pytest.raises(BadInput, match="cannot be loaded"):
        load(model, tmp_path)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    MODELS["transformers"]().save_pretrained(tmp_path)
    with pytest.raises(BadInput):
        load_tokenizer(Hub().locate(str(tmp_path)))


def test_pickled_code_never_runs(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": MakesAFolder()}, tmp_path / "model.pth")
    with pytest.raises(BadInput, match="pickled code"):
        read_tensors(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()
