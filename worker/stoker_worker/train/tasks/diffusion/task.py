"""The diffusion task, as the training loop sees it."""

import logging
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stoker_api.diffusion import FrozenBase
from stoker_api.protocol import BadInput, Phase
from stoker_worker.diffusion import inputs, placement
from stoker_worker.diffusion.adapters import Adapters
from stoker_worker.diffusion.compatibility import require_compatible
from stoker_worker.diffusion.denoisers import Denoisers
from stoker_worker.diffusion.export import PipelineExport
from stoker_worker.diffusion.objective import Objective
from stoker_worker.diffusion.placement import Recompute
from stoker_worker.diffusion.starting_model import StartingModel
from stoker_worker.generate.prompts import prepare_prompts
from stoker_worker.runtime.device import compute_dtype
from stoker_worker.storage import Store
from stoker_worker.train.kernels import speed_up_on_cpu
from stoker_worker.train.task import Context, MicroBatch, Scores, Task
from stoker_worker.train.tasks.diffusion.data import Data
from stoker_worker.train.tasks.diffusion.draws import HELD_OUT_DRAWS, Draws
from stoker_worker.train.tasks.diffusion.gallery import Gallery
from stoker_worker.weights import Tensors

log = logging.getLogger(__name__)


class DiffusionTask(Task):
    # In latent positions: eight 1024 × 1024 pictures, or one 81 × 480 × 832 clip. More in one pass
    # makes no GPU faster.
    initial_budget = 8 * 128 * 128
    least_default_steps = 1000  # one epoch of a few photos would teach a model nothing

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        assert context.spec.diffusion
        self._spec = spec = context.spec.diffusion
        self._device, self._seed = context.process.device, context.spec.training.seed
        context.process.reporter.phase(Phase.LOAD, f"Loading {spec.model or 'a new model'}")
        self.data = Data(spec, self._seed, context.output)
        self._require_held_out_loss()
        self.base = StartingModel(spec, self.data.sources[0], context.hub, self._device)
        require_compatible(self.base, self.data.sources)
        self._require_same_blocks()
        self.objective = Objective(spec, self.base.family, self.base.scheduler_config)
        self._draws = Draws(spec, self.data, self.base, self.objective, self._seed)
        self.prompts = prepare_prompts(
            context.spec.evaluation.prompts or [],
            self.base,
            self.data.sources,
            context.process,
            context.output,
        )
        self._build_model()
        self._rows_in_pass = 0
        self._shapes_run: set[torch.Size] = set()
        self.size = self.data.size
        self.has_prompts = bool(self.prompts)
        self.evaluates = self.has_prompts or bool(self.data.held_out)
        self.exports_every_checkpoint = spec.lora is not None
        self.identity, self.inventory = self._identity(), self.data.inventory
        if context.process.is_leader:
            self._log_data()

    def shape(self, sample: int, epoch: int) -> tuple[int, ...]:
        return self._draws.shape(sample, epoch)

    def cost(self, sample: int, epoch: int) -> int:
        example = self.data[sample].example
        shapes = [example.variants[0].row.shape, *example.references]
        return sum(math.prod(shape[1:]) for shape in shapes)

    def count(self, sample: int) -> int:
        return len(self.base.trained)

    def name(self, sample: int) -> str:
        return self.data[sample].example.id

    def blocks(self) -> list[nn.Module]:
        return self.denoisers.blocks()

    def load(self, batch: MicroBatch) -> dict[str, Tensors]:
        """A batch for each expert that is trained. Every sample trains all of them."""
        drawn = [self._draws.draw(sample, batch.epoch) for sample in batch.ids]
        return {
            expert: self._pinned(inputs.collate([each[expert] for each in drawn]))
            for expert in self.base.trained
        }

    def loss(self, batches: dict[str, Tensors]) -> torch.Tensor:
        return torch.stack([self._loss_of(*each) for each in batches.items()]).sum()

    def backward(self, batches: dict[str, Tensors], weight: float) -> torch.Tensor:
        """One expert after the other, so that only one's activations are ever held."""
        shape = batches[self.base.trained[0]]["noisy"].shape
        if self._compiled and shape not in self._shapes_run:  # this phase has a longer deadline
            self._shapes_run.add(shape)
            self.context.process.reporter.phase(Phase.COMPILE, "Compiling the model's blocks")
        self._rows_in_pass = shape[0]
        backward = super().backward
        losses = [backward({expert: batch}, weight) for expert, batch in batches.items()]
        self._rows_in_pass = 0
        return torch.stack(losses).sum()

    def release_memory(self) -> bool:
        """A smaller micro-batch costs less than recomputing, so only for one sample alone."""
        if (
            self._rows_in_pass != 1
            or self._recompute is Recompute.EVERYTHING
            or self.context.sharded
        ):
            return False
        self._recompute_more()
        log.warning("One sample does not fit: going on with more gradient checkpointing")
        placement.arrange_passes(self.denoisers, self._recompute, self._compiled)
        self._shapes_run.clear()
        return True

    def predict(self, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors) -> torch.Tensor:
        """For sampling: by the expert that serves this noise level."""
        names = list(self.denoisers.by_name)
        steps = self.objective.scheduler.config.num_train_timesteps
        serving = (
            name for name in names[:-1] if timesteps[0] >= self.base.noise_range(name)[0] * steps
        )
        return self._predict(next(serving, names[-1]), noisy, timesteps, given)

    def evaluate(self, step: int, budget: int) -> Scores:
        # Other shapes and no gradients would each compile again, for little work.
        with torch.compiler.set_stance("force_eager"):
            return {"loss": self._held_out_loss(budget)} if self.data.held_out else {}

    def sample(self, step: int) -> int:
        gallery = Gallery(
            self.context, self.prompts, self.objective, self.predict, self.base.encoder
        )
        with torch.compiler.set_stance("force_eager"), ExitStack() as stack:
            for adapters in self._adapters:
                stack.enter_context(adapters.without_helper())
            return gallery.fill(step)

    def export(self, weights: Tensors, folder: Path) -> None:
        for adapters in self._adapters:
            adapters.export(weights, folder)
        if not self._adapters:
            export = PipelineExport(self.base, self.context.hub, self.context.dtype, folder)
            export.write(
                weights, self.objective.scheduler, self.base.encoder.components.conditioning
            )

    def read_export(self, folder: Store) -> Tensors:
        return {k: v for each in self._adapters for k, v in each.read_export(folder).items()}

    def _predict(
        self, expert: str, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._in_bf16):
            return self.denoisers.predict(expert, noisy, timesteps, given).float()

    def _loss_of(self, expert: str, batch: Tensors) -> torch.Tensor:
        batch = inputs.on_device(batch, self._device)
        error = self._predict(expert, batch["noisy"], batch["timestep"], batch) - batch["target"]
        if "first_frame" in batch:  # it is given, so there is nothing to predict
            error = error[:, :, 1:]
        squares = error.square().flatten(1, -3) * batch["mask"][:, None]
        return (squares.flatten(1).mean(dim=1) * batch["weight"]).sum()

    def _pinned(self, tensors: Tensors) -> Tensors:
        if self._device.type != "cuda":
            return tensors
        with torch.cuda.device(self._device):  # or this thread would open a context on GPU 0
            return {name: tensor.pin_memory() for name, tensor in tensors.items()}

    def _build_model(self) -> None:
        context, lora, frozen = self.context, self._spec.lora, self._spec.base or FrozenBase()
        if placement.shrinks(frozen) and context.sharded:
            message = "diffusion.base cannot be fp8 or offloaded under FSDP. Use parallelism: ddp."
            raise BadInput("ConfigInvalid", message)
        dtype = torch.float32
        if lora:
            is_chosen = frozen.precision in ("fp32", "bf16")
            dtype = compute_dtype(self._device, frozen.precision) if is_chosen else context.dtype
        self._in_bf16 = torch.bfloat16 in (dtype, context.dtype)
        self._adapters: list[Adapters] = []
        # An expert that is not trained is only needed for sampling.
        names = list(self.base.denoisers) if self.prompts else self.base.trained
        self.denoisers = Denoisers(
            self.base.family, {name: self._load(name, dtype) for name in names}
        )
        self.model = self.denoisers.model.train()
        if not context.sharded:
            placement.place(self.denoisers, frozen, dtype, self._device)
        # Hooks that move weights break a graph.
        compiles = self.base.family.compiles and not placement.shrinks(frozen)
        self._compiled = self._spec.compile and compiles and self._device.type == "cuda"
        self._recompute = Recompute.NOTHING
        if context.spec.training.gradient_checkpointing or placement.shrinks(frozen):
            self._recompute_more()
        placement.arrange_passes(self.denoisers, self._recompute, self._compiled)
        if self._device.type == "cpu":
            speed_up_on_cpu(self.model)

    def _load(self, expert: str, dtype: torch.dtype) -> Any:
        context, family, is_trained = self.context, self.base.family, expert in self.base.trained
        context.seed_new_weights()
        dtype = dtype if is_trained or self._spec.lora else context.dtype
        model = self.base.denoisers[expert].load(dtype, context.hub)
        if not is_trained:
            model.requires_grad_(False)
        elif self._spec.lora:
            self._adapters.append(Adapters(model, expert, self._spec, family, context.hub))
        family.adjust(model)
        return model

    def _recompute_more(self) -> None:
        keeps_attention = self._compiled and self._recompute is Recompute.NOTHING
        self._recompute = Recompute.ALL_BUT_ATTENTION if keeps_attention else Recompute.EVERYTHING

    def _held_out_loss(self, budget: int) -> float:
        group, held_out = self.context.group, self.data.held_out
        rows = self.context.spec.training.micro_batch_size or len(held_out)
        ordered = sorted(held_out, key=lambda sample: self.shape(sample, 0))
        batches = [
            MicroBatch(tuple(samples), draw)
            for samples in self.split(ordered, 0, budget, rows)
            for draw in range(HELD_OUT_DRAWS)
        ]
        total = torch.zeros((), dtype=torch.float64, device=self._device)
        for batch, counts in group.rounds(batches):
            loss = self.loss(self.load(batch))
            if counts:
                total += loss
        return sum(group.gather(total.item())) / (sum(map(self.count, held_out)) * HELD_OUT_DRAWS)

    def _require_same_blocks(self) -> None:
        """FSDP2's ranks would wait for ever for a block that only some of them run."""
        if not (self.context.sharded and self.base.family.has_reference_blocks):
            return
        examples = (each for source in self.data.sources for each in source.examples)
        if len({bool(example.references) for example in examples}) > 1:
            raise BadInput(
                "ConfigInvalid",
                f"{self.base.family.name} runs other blocks for samples with references than for "
                "those without, so FSDP cannot train on both. Use parallelism: ddp, or only "
                "datasets of one kind.",
            )

    def _require_held_out_loss(self) -> None:
        evaluation = self.context.spec.evaluation
        if (evaluation.metric or evaluation.patience) and not self.data.held_out:
            message = "evaluation.metric and patience need diffusion.validationFraction."
            raise BadInput("ConfigInvalid", message)
        self.default_metric = "loss" if evaluation.patience else None

    def _identity(self) -> dict[str, Any]:
        """Models and datasets by content, so that they may move; and all that shapes the loss."""
        settings = self._spec.to_dict()
        for harmless in ("revision", "compile", "base", "expert"):
            settings.pop(harmless, None)
        facts = {
            "lora": " ".join(each.start_digest or "" for each in self._adapters).strip(),
            "helperLora": " ".join(each.helper_digest or "" for each in self._adapters).strip(),
            "first frame": [
                at
                for at, each in enumerate(self.data.sources)
                if self._draws.gives_first_frame(each)
            ],
        }
        settings |= {name: fact for name, fact in facts.items() if fact}
        return (
            settings
            | {"model": self.base.digest, "datasets": self.data.identity}
            | self.base.identity
        )

    def _log_data(self) -> None:
        warnings = (source.dataset.colour_warning() for source in self.data.sources)
        if doubtful := list(dict.fromkeys(filter(None, warnings))):
            others = f" The same goes for {len(doubtful) - 1} more of the job's datasets." * (
                len(doubtful) > 1
            )
            self.context.process.note("datasets", doubtful[0] + others)
        if self.base.family.is_step_distilled(self.base.config) and not self._spec.helper_lora:
            self.context.process.note(
                "distilled",
                f"{self.base.name} is distilled to sample in few steps, and training wears that "
                "away. Train its base model, or train a LoRA with diffusion.helperLora.",
            )
        examples = [each for source in self.data.sources for each in source.examples]
        log.info(
            "Training %s for %s on %d samples an epoch, in %d shapes; %d held out",
            self.base.family.name,
            self.objective.prediction,
            self.size,
            len({example.variants[0].row.shape for example in examples}),
            len(self.data.held_out),
        )
