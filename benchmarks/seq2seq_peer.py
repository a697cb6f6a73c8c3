"""Does a seq2seq TrainJob's work with transformers' Seq2SeqTrainer. Other benchmarks run it.

usual: the Trainer's defaults, which are random batches and evaluation eight texts at a time.
tuned: `batch_rebalance`, and evaluation in large batches of like length.
compiled: tuned, with torch.compile.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import sacrebleu
import torch
import transformers
from rouge_score.rouge_scorer import RougeScorer

MODES = ["usual", "tuned", "compiled"]


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.step_ends = []

    def on_step_end(self, *_, **__):
        self.step_ends.append(time.time())


def read_examples(file, tokenizer, spec):
    rows = [json.loads(line) for line in Path(file).read_text().splitlines()]
    rows = [row for row in rows if row["source"].strip() and row["target"].strip()]
    sources = [spec.get("prefix", "") + row["source"] for row in rows]
    sources = tokenizer(sources, truncation=True, max_length=spec["maxSourceLength"])["input_ids"]
    targets = tokenizer(text_target=[row["target"] for row in rows])["input_ids"]
    examples = [{"input_ids": a, "labels": b} for a, b in zip(sources, targets, strict=True)]
    return list(zip(examples, (row["target"] for row in rows), strict=True))


def scorer(tokenizer, references):
    def compute_metrics(output):
        known = (output.predictions >= 0) & (output.predictions < len(tokenizer))
        tokens = np.where(known, output.predictions, tokenizer.pad_token_id)
        texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
        rouge = RougeScorer(["rouge1", "rouge2", "rougeL", "rougeLsum"])
        rouges = [rouge.score(*pair) for pair in zip(references, texts, strict=True)]
        return {
            "bleu": sacrebleu.corpus_bleu(texts, [references]).score,
            "chrf": sacrebleu.corpus_chrf(texts, [references]).score,
            "rougeL": 100 * float(np.mean([each["rougeL"].fmeasure for each in rouges])),
        }

    return compute_metrics


def training_arguments(spec, mode):
    training, evaluation = spec["training"], spec["evaluation"]
    on_gpu = spec["workers"]["device"] == "cuda"
    tuned = mode != "usual"
    # Rebalancing sorts a step's samples into micro-batches, which pays only on a CPU.
    passes = 4 if tuned and not on_gpu else 1
    return transformers.Seq2SeqTrainingArguments(
        spec["output"]["path"],
        max_steps=training["steps"],
        learning_rate=training["learningRate"],
        seed=training.get("seed", 0),
        bf16=training["precision"] == "bf16",
        use_cpu=not on_gpu,
        per_device_train_batch_size=training["globalBatchSize"] // passes,
        gradient_accumulation_steps=passes,
        train_sampling_strategy="batch_rebalance" if tuned else "random",
        per_device_eval_batch_size=(512 if on_gpu else 64) if tuned else 8,
        torch_compile=mode == "compiled",
        eval_strategy="steps",
        eval_steps=evaluation["everySteps"],
        save_steps=evaluation["everySteps"],
        save_total_limit=2,
        predict_with_generate=True,
        generation_num_beams=1,  # as Stoker's default, whatever the model's own is
        generation_max_length=evaluation["maxNewTokens"] + 1,
        metric_for_best_model=evaluation["metric"],
        load_best_model_at_end=True,
        report_to=[],
        disable_tqdm=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", type=json.loads, help="a TrainJob's spec, as JSON")
    parser.add_argument("mode", choices=MODES)
    arguments = parser.parse_args()
    spec, task = arguments.spec, arguments.spec["seq2seq"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(task["model"])
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(task["model"], dtype=torch.float32)
    validation = read_examples(task["validation"], tokenizer, task)
    if arguments.mode != "usual":
        validation.sort(key=lambda each: len(each[0]["input_ids"]) + 3 * len(each[0]["labels"]))
    multiple = 8 if arguments.mode == "compiled" else None
    clock = Clock()
    trainer = transformers.Seq2SeqTrainer(
        model,
        training_arguments(spec, arguments.mode),
        transformers.DataCollatorForSeq2Seq(tokenizer, model, pad_to_multiple_of=multiple),
        train_dataset=[example for example, _ in read_examples(task["train"], tokenizer, task)],
        eval_dataset=[example for example, _ in validation],
        processing_class=tokenizer,
        compute_metrics=scorer(tokenizer, [text for _, text in validation]),
        callbacks=[clock],
    )
    trainer.train()
    trainer.save_model(f"{spec['output']['path']}/model")
    print(json.dumps({"best": trainer.state.best_metric, "step_ends": clock.step_ends}))


if __name__ == "__main__":
    main()
