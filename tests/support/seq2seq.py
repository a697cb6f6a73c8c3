"""Tiny seq2seq models of the real classes, pairs to train them on, and a plain loop to check by."""

import json
import random
from pathlib import Path

import torch
import transformers
from tensorboardX.proto.event_pb2 import Event

from support.pipelines import t5_tokenizer
from support.workers import run_job

_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
_BART = {"d_model": 32, "max_position_embeddings": 64} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", 2), ("attention_heads", 4), ("ffn_dim", 48)]
}
_TOKENS = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0, "vocab_size": 101}


def save_model(folder, kind="t5", seed=0):
    """`t5`, `flan` (gated, with an untied head), `mt5`, `byt5`, `bart`, `mbart`, `marian`,
    `pegasus` or `m2m_100` (which stays padded)."""
    torch.manual_seed(seed)
    tokenizer, untied = t5_tokenizer(), kind in ("flan", "mt5", "byt5")
    gated = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False} if untied else {}
    if kind == "byt5":
        tokenizer = transformers.ByT5Tokenizer()
        config = transformers.T5Config(**_T5, **gated, **_TOKENS | {"vocab_size": 384})
    elif kind in ("bart", "marian", "pegasus", "m2m_100"):
        settings = {"forced_eos_token_id": None, "scale_embedding": kind != "bart"}
        config = transformers.AutoConfig.for_model(kind, **_BART, **_TOKENS, **settings)
    elif kind == "mbart":
        pieces = ["<s>", "<pad>", "</s>", "<unk>", *"▁abcdefgh"]
        tokenizer = transformers.MBartTokenizer(vocab=[(piece, -1.0) for piece in pieces])
        config = transformers.MBartConfig(**_BART, vocab_size=len(tokenizer))
    else:
        config_class = transformers.MT5Config if kind == "mt5" else transformers.T5Config
        config = config_class(**_T5, **gated, **_TOKENS)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if untied:
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.shared.weight) / 8)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if untied:  # as the published checkpoints say
        file = Path(folder, "config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"tie_word_embeddings": False}))
    return str(folder)


def make_pairs(count, seed=0):
    """Texts of very different lengths, each with its first letters as the target."""
    dice = random.Random(seed)
    texts = ["".join(dice.choices("abcdefgh ", k=dice.randint(2, 30))) + "a" for _ in range(count)]
    return [{"source": text, "target": "b" + text[: len(text) // 3].strip()} for text in texts]


def save_pairs(file, pairs):
    Path(file).write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return str(file)


class Job:
    """A seq2seq job on a tiny model. Keyword arguments are merged into its spec's sections."""

    def __init__(self, folder, kind="t5", pairs=17, **sections):
        self.folder, self.output = Path(folder), Path(folder, "output")
        self.folder.mkdir(exist_ok=True)
        self.pairs, self.held_out = make_pairs(pairs), make_pairs(7, seed=1)
        self.model = save_model(self.folder / "start", kind)
        save_pairs(self.folder / "dev.jsonl", self.held_out)
        train = save_pairs(self.folder / "train.jsonl", self.pairs)
        self._spec = {
            "seq2seq": {"model": self.model, "train": train, "dropout": 0},
            "training": {"globalBatchSize": 8, "steps": 3, "learningRate": 3e-3},
            "output": {"path": str(self.output)},
        }
        self._spec = self.spec(**sections)

    def spec(self, **sections):
        names = self._spec | sections
        merged = {name: self._spec.get(name, {}) | sections.get(name, {}) for name in names}
        return {n: {k: v for k, v in each.items() if v is not None} for n, each in merged.items()}

    def run(self, *, ranks=1, check=True, setup=None, uid="job", attempt=1, **sections):
        options = {"ranks": ranks, "check": check, "setup": setup, "uid": uid, "attempt": attempt}
        return run_job("TrainJob", self.spec(**sections), self.folder, **options)

    def history(self, output="output"):
        text = (self.folder / output / "history.jsonl").read_text()
        return [json.loads(line) for line in text.splitlines()]

    def steps(self, output="output"):
        return [line for line in self.history(output) if "loss" in line]

    def evaluations(self, output="output"):
        return {line["step"]: line["eval"] for line in self.history(output) if "eval" in line}

    def checkpoints(self, output="output"):
        manifests = (self.folder / output).glob("checkpoints/step-*/checkpoint.json")
        return sorted(int(file.parent.name.removeprefix("step-")) for file in manifests)


def loss_events(output):
    """Each step's number, time and loss, from the TensorBoard file of a run of one attempt."""
    data = next(Path(output).glob("events.out.tfevents.*")).read_bytes()
    while data:
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        for value in event.summary.value:
            if value.tag == "train/loss":
                yield event.step, event.wall_time, value.simple_value


def load(folder):
    """A model and its tokenizer, by plain transformers, without dropout."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


def tokenize(tokenizer, pairs):
    sources, targets = ([pair[side] for pair in pairs] for side in ("source", "target"))
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return batch


def plain_loop(model, tokenizer, batches, optimizer, rates, smoothing=0.0):
    """Each step's loss and gradient norm, one padded batch at a time."""
    figures = []
    for pairs, rate in zip(batches, rates, strict=True):
        batch = tokenize(tokenizer, pairs)
        logits, labels = model(**batch).logits.flatten(0, 1), batch["labels"].flatten()
        loss = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing)
        optimizer.zero_grad()
        loss.backward()
        figures += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
    return figures


def figures_of(steps):
    return [line[name] for line in steps for name in ("loss", "gradNorm")]
