"""What a seq2seq job says about its pairs and its model, and that each cure it names works."""

import gzip
import json
from contextlib import closing
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from stoker_api.protocol import BadInput
from stoker_api.train import TrainJobSpec
from stoker_worker.distributed.group import Group
from stoker_worker.runtime.process import Process
from stoker_worker.storage import open_store
from stoker_worker.train.task import Context, MicroBatch
from stoker_worker.train.tasks.seq2seq.task import Seq2SeqTask
from stoker_worker.weights.hub import Hub
from support.hub_dataset import DATASET
from support.pipelines import save_tensors
from support.seq2seq import Job, load, save_model, save_pairs, tokenize

LANGUAGES = {"sourceLanguage": "en_XX", "targetLanguage": "ro_RO"}


def build(job, **sections):
    spec = TrainJobSpec.model_validate(job.spec(**sections))
    process = Process(job_uid="job", device=torch.device("cpu"))
    return Seq2SeqTask(Context(spec, process, Group(process), open_store(spec.output.path), Hub()))


def notes_of(task):
    return list(task.context.process.reporter.state.get("notes", {}).values())


def first_loss(task):
    return task.loss(task.load(MicroBatch((0,), 0))).item() / task.count(0)


def test_each_cause_is_one_note_for_the_status(tmp_path):
    job = Job(tmp_path, seq2seq={"validation": str(tmp_path / "dev.jsonl"), "maxTargetLength": 8})
    assert not notes_of(build(job, seq2seq={"maxTargetLength": 99}))
    texts = [("a", "b:\n  - c"), ("", "x"), ("a\tb", "c" * 9), ("☃", "c\n")]
    for name in ("train", "dev"):
        save_pairs(tmp_path / f"{name}.jsonl", [{"source": a, "target": b} for a, b in texts])

    def both(text):
        return ", ".join(text.format(name) for name in ("training", "validation")) + "."

    assert sorted(notes_of(build(job))) == [
        "Characters that the tokenizer does not know become its unknown token, in: "
        + both("1 of 3 {} sources (line 4)"),
        "Cut by seq2seq.maxTargetLength: " + both("1 of 3 {} targets, to 8 tokens (line 3)"),
        "Left out for an empty text: " + both("1 of 4 {} rows (line 2)"),
        "The tokenizer drops line breaks or tabs (ByT5's keeps them), in: "
        + both("1 of 3 {0} sources (line 3), 1 of 3 {0} targets (line 1)"),
    ]
    byt5 = {"model": save_model(tmp_path / "byt5", "byt5"), "maxTargetLength": 99}
    assert len(notes_of(build(job, seq2seq=byt5))) == 1


@pytest.mark.parametrize("kind", ["t5", "byt5"])
def test_only_the_start_of_a_huge_text_is_tokenised(kind, tmp_path, monkeypatch):
    job = Job(tmp_path, kind, seq2seq={"maxSourceLength": 32, "maxTargetLength": 16})
    huge = "abc defg h " * 30_000
    save_pairs(tmp_path / "train.jsonl", [{"source": huge, "target": huge}])
    model, tokenizer = load(job.model)
    start = [{"source": huge[:31], "target": huge[:15]}]
    if kind == "t5":  # which spends a token on the start of the first word
        start = [{"source": huge[:30], "target": huge[:14]}]
    expected = model(**tokenize(tokenizer, start)).loss.item()
    call, lengths = type(tokenizer).__call__, []

    def measuring(self, text=None, **options):
        lengths.extend(map(len, text or options["text_target"]))
        return call(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", measuring)
    task = build(job)

    assert first_loss(task) == pytest.approx(expected, rel=1e-5)
    assert max(lengths) == 65_536
    assert [note.split(":")[0] for note in notes_of(task)] == [
        f"Cut by seq2seq.max{side}Length" for side in ("Source", "Target")
    ]


def test_cut_and_unsaved_predictions_are_noted(tmp_path):
    job = Job(tmp_path, "bart", seq2seq={"validation": str(tmp_path / "dev.jsonl")})
    job.output.mkdir()
    (job.output / "samples").touch()
    with closing(build(job, evaluation={"generate": True, "maxNewTokens": 3})) as task:
        task.model.generation_config.update(forced_eos_token_id=1, suppress_tokens=[0])
        with torch.no_grad():
            task.model.final_logits_bias[0, 5] = 100
            assert "chrf" in task.evaluate(2, 1000).result()
    cut, unsaved = notes_of(task)
    assert "7 of 7 texts of step 2 were cut at 3 tokens, by evaluation.maxNewTokens" in cut
    assert unsaved.startswith("The predictions of step 2 were not saved: ")


@pytest.mark.parametrize(
    ("kind", "fields", "cure", "changes"),
    [
        ("bart", {"maxSourceLength": 65}, "only 64 positions. Lower", {"maxSourceLength": 64}),
        ("mbart", {}, "Set seq2seq.sourceLanguage", LANGUAGES),
        ("mbart", LANGUAGES | {"targetLanguage": "ro"}, "It has: .*ro_RO", LANGUAGES),
        ("t5", LANGUAGES, "Use seq2seq.prefix", dict.fromkeys(LANGUAGES) | {"prefix": "ro: "}),
        ("t5", {"validationFraction": 0.99}, "Lower it", {"validationFraction": 0.5}),
        ("t5", {"sourceColumn": "text"}, "columns are: 'source'", {"sourceColumn": "source"}),
        ("t5", {"train": "absent.jsonl"}, "Correct the path", {"train": "dev.jsonl"}),
        ("t5", {"train": "half.jsonl"}, "row 1. Correct it", {"train": "dev.jsonl"}),
        ("t5", {"train": "empty.csv"}, "Check seq2seq.sourceColumn", {"targetColumn": "other"}),
        (
            "t5",
            {"lora": {"targetModules": ["z"]}},
            "are: .* q,",
            {"lora": {"targetModules": ["q"]}},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_following_the_cure_in_the_manifest(kind, fields, cure, changes, tmp_path, monkeypatch):
    job = Job(tmp_path, kind)
    monkeypatch.chdir(tmp_path)
    Path("empty.csv").write_text("source,target,other\na,,b\n")
    save_pairs("half.jsonl", [{"source": "\ud83d", "target": "a"}])
    with pytest.raises(BadInput, match=cure):
        build(job, seq2seq=fields)
    assert first_loss(build(job, seq2seq=fields | changes)) > 0


def with_another_tokenizer(folder):
    (folder / "tokenizer.json").unlink()
    transformers.ByT5Tokenizer().save_pretrained(folder)


def without_its_head(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_tensors(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("spoil", "cure"),
    [
        (with_another_tokenizer, "with the tokenizer that it was made for"),
        (without_its_head, "complete"),
        (transformers.GPT2Config().save_pretrained, "Name one such as T5"),
    ],
)
def test_following_the_cure_in_the_model(spoil, cure, tmp_path):
    job = Job(tmp_path, "flan")
    spoil(Path(job.model))
    with pytest.raises(BadInput, match=cure):
        build(job)
    assert first_loss(build(job, seq2seq={"model": save_model(tmp_path / "whole", "flan")})) > 0


def test_a_models_own_code_runs_once_it_is_trusted(tmp_path, monkeypatch):
    job = Job(tmp_path)
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    Path(job.model, "own.py").write_text(
        "from transformers import T5Config, T5ForConditionalGeneration\n"
        "class Config(T5Config):\n    model_type = 'own'\n"
        "class Model(T5ForConditionalGeneration):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForSeq2SeqLM": "own.Model"}
    file = Path(job.model, "config.json")
    config = json.loads(file.read_text()) | {"model_type": "own", "auto_map": classes}
    file.write_text(json.dumps(config))
    with pytest.raises(BadInput, match=r"set seq2seq\.trustRemoteCode"):
        build(job)
    assert first_loss(build(job, seq2seq={"trustRemoteCode": True})) > 0


def as_tsv(pairs):
    return "".join(f"{pair['source']}\t{pair['target']}\n" for pair in pairs).encode()


def test_gzipped_shards_without_a_header_on_the_hub_are_the_same_data(tmp_path, dataset_hub):
    job = Job(tmp_path, seq2seq={"validation": str(tmp_path / "dev.jsonl")})
    for name, pairs in (("train", job.pairs), ("dev", job.held_out)):
        # A TSV's cells lose the spaces at their ends.
        pairs[:] = [{side: text.strip() or "a" for side, text in pair.items()} for pair in pairs]
        save_pairs(tmp_path / f"{name}.jsonl", pairs)
    files = {
        "data/train-0.tsv.gz": gzip.compress(as_tsv(job.pairs[:9])),
        "data/train-1.tsv.gz": gzip.compress(as_tsv(job.pairs[9:]) + b"no target\t\n"),
        "data/dev.tsv": as_tsv(job.held_out),
    }
    dataset_hub.push(files)
    fields = {"train": f"{DATASET}/data/train-*", "validation": f"{DATASET}/data/dev.tsv"}
    with pytest.raises(BadInput, match=r"no header row.*columnNames: \[source, target\]"):
        build(job, seq2seq=fields)

    dataset_hub.push({"data/train-0.tsv": b"pushed\tafter the job began\n"})
    fields["columnNames"] = ["source", "target"]
    task = build(job, seq2seq=fields)
    assert task.identity == build(job).identity
    assert task.name(9) == "line 1 of train-1.tsv.gz"
    assert notes_of(task) == [
        "Left out for an empty text: 1 of 18 training rows (line 9 of train-1.tsv.gz)."
    ]
    with pytest.raises(BadInput, match=r"is a folder.*data/dev\.tsv, data/train-0"):
        build(job, seq2seq={"train": DATASET})
    with pytest.raises(BadInput, match=r"both match .*dev\.tsv"):
        build(job, seq2seq=fields | {"train": f"{DATASET}/data/*"})
