"""Evaluation, export, strict loading and bad input."""

import json
from functools import partial

import pytest
import sacrebleu
import torch
from rouge_score.rouge_scorer import RougeScorer
from safetensors.torch import load_file, save_file

from stoker_api.protocol import ExitCode
from support import train_faults as faults
from support.checks import wait_for
from support.inputs import real_model
from support.seq2seq import Job, load, save_pairs, tokenize
from support.workers import Workers

VALIDATION = {"validation": "dev.jsonl"}


def predictions(job, step):
    lines = (job.output / f"samples/step-{step:08d}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


@pytest.mark.parametrize(
    ("kind", "ranks", "parallelism", "beams"),
    [
        ("t5", 1, "ddp", 1),
        ("flan", 2, "ddp", 1),
        ("flan", 3, "fsdp", 1),
        ("byt5", 3, "ddp", 3),
        ("bart", 1, "ddp", 2),
        ("bart", 2, "fsdp", 2),
    ],
)
def test_evaluation_matches_generating_one_at_a_time(tmp_path, kind, ranks, parallelism, beams):
    training = {"parallelism": parallelism, "steps": 15, "learningRate": 1e-2}
    evaluation = {"metric": "chrf", "beams": beams, "maxNewTokens": 12}
    job = Job(tmp_path, kind, seq2seq=VALIDATION, training=training, evaluation=evaluation)
    job.run(ranks=ranks)
    model, tokenizer = load(job.output / "model")
    texts, targets = [], [pair["target"] for pair in job.held_out]
    for pair in job.held_out:
        inputs = tokenizer(pair["source"], return_tensors="pt")
        tokens = model.generate(**inputs, num_beams=beams, max_new_tokens=12)[0]
        texts.append(tokenizer.decode(tokens, skip_special_tokens=True))
    assert any(texts)
    assert [row["prediction"] for row in predictions(job, 15)] == texts
    pairs = list(zip(targets, texts, strict=True))
    rouge = [RougeScorer(["rougeL"]).score(*pair)["rougeL"].fmeasure for pair in pairs]
    expected = {
        "loss": model(**tokenize(tokenizer, job.held_out)).loss.item(),
        "bleu": sacrebleu.corpus_bleu(texts, [targets]).score,
        "chrf": sacrebleu.corpus_chrf(texts, [targets]).score,
        "rougeL": 100 * sum(rouge) / 7,
        "exactMatch": 100 * sum(target == text.strip() for target, text in pairs) / 7,
    }
    assert {name: job.evaluations()[15][name] for name in expected} == pytest.approx(expected, 1e-4)


def test_texts_may_be_as_long_as_the_targets_and_scoring_holds_nothing_up(tmp_path):
    job = Job(tmp_path, seq2seq=VALIDATION, training={"steps": 5, "learningRate": 0})
    save_pairs(tmp_path / "dev.jsonl", [{"source": "abc", "target": "a" * 40}])
    spec = job.spec(evaluation={"everySteps": 3, "generate": True, "patience": 2})
    hold = partial(faults.hold_scores_until, tmp_path / "go")
    with Workers("TrainJob", spec, tmp_path, setup=hold) as workers:
        wait_for(lambda: workers.report().get("done") == 5)
        assert "evaluation" not in workers.report()
        (tmp_path / "go").touch()
        assert workers.wait() == [0]
        assert "1 of 1 texts of step 3 were cut at 55 tokens" in workers.log
        assert "step 5 were cut" in workers.report()["notes"]["cut predictions"]
    assert [line["step"] for line in job.history()] == [1, 2, 3, 3, 4, 5, 5]


@pytest.mark.parametrize(("delay", "last_step"), [(0, 8), (1, 9), (20, 10)])
def test_early_stopping_exports_the_best(tmp_path, delay, last_step):
    job = Job(tmp_path, seq2seq=VALIDATION, training={"steps": 30, "schedule": "constant"})
    losses = partial(faults.script_losses, {2: 3.0, 4: 1.0, 6: 1.0, 8: 2.0})
    evaluation = {"everySteps": 2, "patience": 2, "verdictDelaySteps": delay}
    workers = job.run(setup=losses, evaluation=evaluation, checkpoint={"keep": 1})
    assert job.steps()[-1]["step"] == last_step
    assert job.checkpoints() == [4, last_step]
    assert workers.report()["best"] == {"step": 4, "value": 1.0}
    job.run(training={"steps": 4}, output={"path": "four"})
    best = (tmp_path / "four/model/model.safetensors").read_bytes()
    assert (job.output / "model/model.safetensors").read_bytes() == best


def test_an_untied_head_stays_untied(tmp_path):
    job = Job(tmp_path, "flan", training={"parallelism": "fsdp"})
    job.run(ranks=2)
    assert "tie_word_embeddings" not in job.run(ranks=3, uid="more", training={"steps": 4}).log
    start, end = load(job.model)[0], load(job.output / "model")[0]
    for name in ["lm_head.weight", "shared.weight"]:
        assert 0 < (end.get_parameter(name) - start.get_parameter(name)).abs().max() < 0.05
    assert not end.config.scale_decoder_outputs
    assert (
        json.loads((job.output / "model/config.json").read_text())["tie_word_embeddings"] is False
    )


def test_real_flan_t5_is_exported_as_it_was_loaded(tmp_path):
    source = real_model("google/flan-t5-small")
    job = Job(tmp_path, pairs=2, training={"steps": 1, "learningRate": 0, "optimizer": "adafactor"})
    job.run(seq2seq={"model": str(source)})
    (start, tokenizer), (end, _) = load(source), load(job.output / "model")
    batch = tokenize(tokenizer, job.pairs)
    assert job.steps()[0]["loss"] == pytest.approx(start(**batch).loss.item(), rel=1e-4)
    torch.testing.assert_close(end(**batch).logits, start(**batch).logits)


@pytest.mark.parametrize("name", ["lm_head.weight", "encoder.final_layer_norm.weight"])
def test_a_missing_weight_is_an_error(tmp_path, name):
    job = Job(tmp_path, "flan")
    weights = load_file(f"{job.model}/model.safetensors")
    save_file(
        {k: v.clone() for k, v in weights.items() if k != name}, f"{job.model}/model.safetensors"
    )
    failure = job.run(check=False).failure
    assert failure["reason"] == "ModelInvalid"
    assert name in failure["message"]


@pytest.mark.parametrize(("kind", "parallelism"), [("flan", "ddp"), ("bart", "fsdp")])
def test_a_lora_is_exported_merged_and_alone(tmp_path, kind, parallelism):
    from peft import PeftModel

    job = Job(tmp_path, kind, seq2seq=VALIDATION | {"lora": {"rank": 2, "alpha": 8}})
    job.run(ranks=2, training={"parallelism": parallelism, "gradientCheckpointing": True})
    manifest = json.loads(next(job.output.glob("checkpoints/*/checkpoint.json")).read_text())
    assert all("lora_" in name for name in manifest["shapes"]["model"])
    (start, tokenizer), merged = load(job.model), load(job.output / "model")[0]
    batch = tokenize(tokenizer, job.held_out)
    loss = pytest.approx(job.evaluations()[3]["loss"], rel=1e-5)
    assert start(**batch).loss.item() != loss
    assert merged(**batch).loss.item() == loss
    assert (
        PeftModel.from_pretrained(start, job.output / "model/adapter")(**batch).loss.item() == loss
    )


def test_mbart_reads_and_writes_its_language_codes(tmp_path):
    languages = {"sourceLanguage": "en_XX", "targetLanguage": "ro_RO"}
    job = Job(tmp_path, "mbart", seq2seq=VALIDATION, evaluation={"metric": "bleu"})
    assert "needs language codes" in job.run(check=False).failure["message"]
    failure = job.run(check=False, seq2seq=languages | {"targetLanguage": "ro"}).failure
    assert "knows no language ro." in failure["message"]
    job.run(seq2seq=languages)
    model, tokenizer = load(job.output / "model")
    tokenizer.src_lang, tokenizer.tgt_lang = languages.values()
    assert tokenizer.decode(model.generation_config.decoder_start_token_id) == "ro_RO"
    loss = model(**tokenize(tokenizer, job.held_out)).loss.item()
    assert job.evaluations()[3]["loss"] == pytest.approx(loss, rel=1e-4)


def test_dirt_is_reported_before_the_first_step(tmp_path):
    job = Job(tmp_path, training={"steps": 1})
    texts = [("abc", "d"), ("", "x"), ("a" * 50, "b"), ("snow ☃", "c"), ("ab", None)]
    save_pairs(tmp_path / "train.jsonl", [{"pair": {"en": a, "de": b}} for a, b in texts])
    columns = {"sourceColumn": "pair.en", "targetColumn": "pair.de"}
    log = job.run(ranks=2, seq2seq=columns | {"maxSourceLength": 16, "prefix": "go: "}).log
    before = log.partition("Step 1 of")[0]
    assert "Left out for an empty text: 2 of 5 training rows (line 2, 5)" in before
    assert "maxSourceLength: 1 of 3 training sources, to 16 tokens (line 3)" in before
    assert "its unknown token, in: 1 of 3 training sources (line 4)" in before
    model, tokenizer = load(job.model)
    kept = [("go: abc", "d"), ("go: " + "a" * 10, "b"), ("go: snow ☃", "c")]
    batch = tokenize(tokenizer, [{"source": a, "target": b} for a, b in kept])
    assert job.steps()[0]["loss"] == pytest.approx(model(**batch).loss.item(), rel=1e-5)


def test_a_held_out_fraction_is_not_trained_on(tmp_path):
    job = Job(tmp_path, pairs=20, training={"steps": None, "epochs": 2, "globalBatchSize": 5})
    workers = job.run(seq2seq={"validationFraction": 0.25}, evaluation={"everyEpochs": 1})
    assert list(job.evaluations()) == [3, 6]
    assert workers.report()["worked"] == 30


@pytest.mark.parametrize(
    ("sections", "reason", "words"),
    [
        ({"seq2seq": {"train": "absent.csv"}}, "InputNotFound", "absent.csv"),
        ({"seq2seq": {"sourceColumn": "text"}}, "TableInvalid", "'source', 'target'"),
        ({"seq2seq": {"model": "./absent"}}, "ModelNotFound", "absent"),
        ({"seq2seq": {"lora": {"targetModules": ["q", "vv"]}}}, "LoraInvalid", "names vv"),
        ({"seq2seq": {"validationFraction": 0.99}}, "NoSamples", "validationFraction"),
        ({"output": {"path": "train.jsonl/inside"}}, "OutputNotWritable", "output.path"),
    ],
)
def test_bad_input_fails_at_once_and_names_its_cause(tmp_path, sections, reason, words):
    workers = Job(tmp_path).run(check=False, **sections)
    assert workers.codes == [ExitCode.BAD_INPUT]
    assert workers.failure["reason"] == reason
    assert words in workers.failure["message"]
