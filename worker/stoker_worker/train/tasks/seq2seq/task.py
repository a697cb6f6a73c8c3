"""The seq2seq task."""

from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from stoker_api.protocol import BadInput
from stoker_worker.train.kernels import speed_up_on_cpu
from stoker_worker.train.task import Context, MicroBatch, Scores, Task
from stoker_worker.train.tasks.seq2seq import bart, t5
from stoker_worker.train.tasks.seq2seq.graphs import Graphs
from stoker_worker.train.tasks.seq2seq.model import Pretrained
from stoker_worker.train.tasks.seq2seq.padded import PaddedForward, StockModel
from stoker_worker.train.tasks.seq2seq.pairs import Examples, Findings, digest, read_splits
from stoker_worker.train.tasks.seq2seq.splitting import Prices, cheapest_split
from stoker_worker.train.tasks.seq2seq.validation import Validation

# A pass costs a GPU thousands of tokens' time in launches, and a CPU only its gradients' sums.
_TOKENS_PER_PASS = {"cuda": 4000.0, "cpu": 150.0}
_TOKENS_PER_ATTENDING_PAIR = 1 / 1000
_GPU_BUDGET = 2**16
# Running out of host memory kills a process outright, so a CPU's budget must start low enough.
_CPU_BUDGET_TIMES_PARAMETERS = 2.5e11
_RESULT_FIELDS = ["prefix", "sourceLanguage", "targetLanguage", "lora"]


class Seq2SeqTask(Task):
    default_metric = "loss"
    default_schedule = "linear"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        assert context.spec.seq2seq
        self._spec = spec = context.spec.seq2seq
        group, findings = context.group, Findings(context.process)
        seed = context.spec.training.seed
        train, held_out, self.inventory = read_splits(spec, seed, group, context.output, findings)
        source = context.hub.locate(spec.model)
        self._pretrained = Pretrained(spec, source)
        tokenizer, limits = self._pretrained.tokenizer, self._pretrained.length_limits
        self.model: Any = self._pretrained.for_training(context.sharded)
        for topic, text in self._pretrained.notes(context.sharded).items():
            context.process.note(topic, text)
        self._examples = Examples(
            "training", train, tokenizer, spec.prefix, limits, group, findings
        )
        self._require_known(self._examples)
        self._validation = None
        if held_out:
            examples = Examples(
                "validation", held_out, tokenizer, spec.prefix, limits, group, findings
            )
            self._require_known(examples)
            longest = getattr(self.model.config, "max_position_embeddings", 2**31) - 1
            self._validation = Validation(context, examples, tokenizer, longest)
        self.size, self.evaluates = len(train), bool(held_out)
        self.identity = {
            "model": source.weights_digest(),
            "training data": digest(train),
            "validation data": digest(held_out),
            "length limit": limits,
            **{name: spec.to_dict().get(name) for name in _RESULT_FIELDS},
        }
        self._place_model()
        self._graphs: Graphs | None = None
        self._forward = self._choose_forward()
        self._prices = Prices(
            _TOKENS_PER_PASS[context.process.device.type],
            1.0 if isinstance(self._forward, PaddedForward) else 0.1,
            _TOKENS_PER_ATTENDING_PAIR,
        )

    def shape(self, sample: int, epoch: int) -> tuple[int, ...]:
        return (self.cost(sample, epoch),)

    def cost(self, sample: int, epoch: int) -> int:
        return int(self._examples.sources.lengths[sample]) + self.count(sample)

    def count(self, sample: int) -> int:
        return int(self._examples.targets.lengths[sample])

    def name(self, sample: int) -> str:
        return f"line {self._examples.pairs[sample].place}"

    def split(self, samples: Sequence[int], epoch: int, budget: int, rows: int) -> list[list[int]]:
        chosen = list(samples)
        sources = self._examples.sources.lengths[chosen]
        targets = self._examples.targets.lengths[chosen]
        return [
            chosen[part] for part in cheapest_split(sources, targets, self._prices, budget, rows)
        ]

    def load(self, batch: MicroBatch) -> Any:
        sides = self._examples.sources, self._examples.targets
        return self._forward.collate(*([side[sample] for sample in batch.ids] for side in sides))

    def loss(self, inputs: Any) -> Tensor:
        return self._forward.loss(inputs, self._spec.label_smoothing)[0]

    def backward(self, inputs: Any, weight: float) -> Tensor:
        return self._graphs.run(inputs) if self._graphs else super().backward(inputs, weight)

    def blocks(self) -> list[nn.Module]:
        modules = self.model.modules()
        return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]

    def evaluate(self, step: int, budget: int) -> Scores | Future[Scores]:
        assert self._validation
        return self._validation.run(self.model, self._forward, step, budget)

    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        self._pretrained.export(weights, folder)

    def release_memory(self) -> bool:
        return bool(self._graphs and self._graphs.release())

    def close(self) -> None:
        if self._validation:
            self._validation.close()

    def _require_known(self, examples: Examples) -> None:
        rows = self.model.get_input_embeddings().weight.shape[0]
        if (highest := int(examples.sources.values.max())) >= rows or (
            highest := int(examples.targets.values.max())
        ) >= self.model.get_output_embeddings().weight.shape[0]:
            raise BadInput(
                "ModelInvalid",
                f"The tokenizer of {self._spec.model} gives token {highest}, which the model has "
                "no embedding for. Save the model with the tokenizer that it was made for.",
            )

    def _place_model(self) -> None:
        device = self.context.process.device
        if device.type == "cuda":
            self.initial_budget = _GPU_BUDGET
            # cuDNN's attention plans anew for every shape, and here most shapes are new.
            torch.backends.cuda.enable_cudnn_sdp(False)
            if not self.context.sharded:
                self.model.to(device)
            return
        parameters = sum(parameter.numel() for parameter in self.model.parameters())
        self.initial_budget = min(max(256, int(_CPU_BUDGET_TIMES_PARAMETERS / parameters)), 8192)
        for parameter in self.model.parameters():  # out of the mapped file, and aligned
            parameter.data = parameter.data.clone()
        speed_up_on_cpu(self.model)

    def _choose_forward(self) -> t5.UnpaddedT5 | bart.UnpaddedBart | PaddedForward:
        model, device, sharded = self.model, self.context.process.device, self.context.sharded
        recompute = self.context.spec.training.gradient_checkpointing
        # FSDP2 gathers a block's weights when the block is called, which T5's unpadded pass skips.
        can_pack = type(model).__module__.startswith("transformers.models.") and not sharded
        if can_pack and model.config.model_type in t5.MODEL_TYPES:
            if device.type == "cuda" and not recompute:
                self._graphs = Graphs(lambda batch: Task.backward(self, batch, 1.0), device)
            return t5.UnpaddedT5(model, device, recompute)
        pad_token = self._pretrained.tokenizer.pad_token_id
        stock = StockModel(model, pad_token, recompute=recompute)
        # Packing adds kernel launches, which a GPU pays for unless a CUDA graph replays them.
        if can_pack and model.config.model_type in bart.MODEL_TYPES and device.type == "cpu":
            return bart.UnpaddedBart(stock, device)
        return PaddedForward(stock, device)
