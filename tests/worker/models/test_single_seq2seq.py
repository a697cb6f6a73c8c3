"""Seq2seq models whose published folders lack something that transformers writes today."""

import json

import pytest
import torch
import transformers

from stoker_api.protocol import BadInput
from stoker_api.seq2seq import Seq2Seq
from stoker_worker.train.tasks.seq2seq.model import Pretrained
from stoker_worker.weights.hub import Hub
from support.originals import seeded
from support.pipelines import t5_tokenizer
from support.seq2seq import Job, load, save_model, tokenize


def publish(folder, tensors, config):
    """With pickled weights, as both models are."""
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink(missing_ok=True)
    (folder / "generation_config.json").unlink(missing_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


def pretrained(folder):
    spec = Seq2Seq(model=str(folder), train="pairs.jsonl", dropout=0)
    return Pretrained(spec, Hub().locate(str(folder)))


def published_pegasus(folder):
    """Its positions are not stored, and its config holds the settings for generating."""
    stock = load(save_model(folder, "pegasus"))[0]
    tensors = {k: v for k, v in stock.state_dict().items() if "embed_positions" not in k}
    config = json.loads((folder / "config.json").read_text())
    config |= {"static_position_embeddings": True, "num_beams": 8, "length_penalty": 0.6}
    publish(folder, tensors, config | {"max_length": 64})
    return stock


def published_umt5(folder, architectures=("UMT5ForConditionalGeneration",)):
    """Its config has no model_type."""
    config = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config |= {"vocab_size": 101, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    model_class = transformers.UMT5ForConditionalGeneration
    stock = seeded(lambda: model_class(transformers.UMT5Config(**config)))
    stock.lm_head.weight = torch.nn.Parameter(torch.randn_like(stock.shared.weight) / 8)
    t5_tokenizer().save_pretrained(folder)
    publish(folder, stock.state_dict(), config | {"architectures": architectures})
    return stock


@pytest.mark.parametrize("published", [published_pegasus, published_umt5])
def test_a_job_starts_from_the_stock_model_and_exports_one(published, tmp_path):
    stock = published(tmp_path / "published")
    job = Job(tmp_path, seq2seq={"model": str(tmp_path / "published")})

    job.run(training={"globalBatchSize": len(job.pairs), "steps": 3})

    batch = tokenize(t5_tokenizer(), job.pairs)
    first = job.steps()[0]["loss"]
    assert first == pytest.approx(stock(**batch).loss.item(), rel=1e-4)
    assert load(job.output / "model")[0](**batch).loss < first


def test_learned_positions_are_still_needed(tmp_path):
    stock = load(save_model(tmp_path, "bart"))[0]
    tensors = {k: v for k, v in stock.state_dict().items() if "embed_positions" not in k}
    publish(tmp_path, tensors, stock.config.to_dict())
    with pytest.raises(BadInput, match=r"2 missing .*embed_positions"):
        pretrained(tmp_path).for_training(sharded=False)


def test_a_config_that_names_no_model_is_refused(tmp_path):
    published_umt5(tmp_path, architectures=())
    with pytest.raises(BadInput, match="model_type"):
        pretrained(tmp_path)


def test_marians_trained_positions_are_exported(tmp_path):
    start = pretrained(save_model(tmp_path / "start", "marian"))
    weights = start.for_training(sharded=False).named_parameters()
    trained = {name: weight.data + 0.1 for name, weight in weights if weight.requires_grad}

    start.export(trained, tmp_path / "exported")

    exported = load(tmp_path / "exported")[0]
    torch.testing.assert_close({name: exported.get_parameter(name) for name in trained}, trained)
