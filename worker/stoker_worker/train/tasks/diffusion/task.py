"""The diffusion task, as the training loop sees it."""

import logging
import math
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stoker_api.diffusion import FrozenBase
from stoker_api.protocol import BadInput, Phase
from stoker_worker.diffusion import inputs, placement
from stoker_worker.diffusion.adapters import Adapters
from stoker_worker.diffusion.compatibility import is_conditioned, require_compatible
from stoker_worker.diffusion.export import export_pipeline
from stoker_worker.diffusion.objective import Objective
from stoker_worker.diffusion.placement import Recompute
from stoker_worker.diffusion.starting_model import StartingModel
from stoker_worker.generate.prompts import prepare_prompts
from stoker_worker.runtime.device import compute_dtype
from stoker_worker.train.batches import keyed_seed
from stoker_worker.train.kernels import speed_up_on_cpu
from stoker_worker.train.task import Context, MicroBatch, Scores, Task
from stoker_worker.train.tasks.diffusion.data import Data
from stoker_worker.train.tasks.diffusion.gallery import Gallery
from stoker_worker.weights import Tensors

log = logging.getLogger(__name__)

# A held-out sample is scored at these quantiles of the noise level, with the same noise each time.
_HELD_OUT_QUANTILES = (0.125, 0.375, 0.625, 0.875)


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
        self.data = Data(spec, self._seed)
        self._require_held_out_loss()
        self.base = StartingModel(spec, self.data.sources[0], context.hub, self._device)
        require_compatible(self.base, self.data.sources)
        self.objective = Objective(spec, self.base.family, self.base.scheduler_config)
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
        self.identity = self._identity()
        if context.process.is_leader:
            self._log_data()

    def shape(self, sample: int, epoch: int) -> tuple[int, ...]:
        example = self.data[sample].example
        tokens = example.tokens if self.base.family.pads_text else 0
        return (*example.variants[0].row.shape, tokens)

    def cost(self, sample: int, epoch: int) -> int:
        return math.prod(self.shape(sample, epoch)[1:-1])

    def name(self, sample: int) -> str:
        return self.data[sample].example.id

    def blocks(self) -> list[nn.Module]:
        return placement.blocks_of(self.model)

    def load(self, batch: MicroBatch) -> Tensors:
        tensors = inputs.collate([self._draw(sample, batch.epoch) for sample in batch.ids])
        if self._device.type != "cuda":
            return tensors
        with torch.cuda.device(self._device):  # or this thread would open a context on GPU 0
            return {name: tensor.pin_memory() for name, tensor in tensors.items()}

    def loss(self, batch: Tensors) -> torch.Tensor:
        batch = inputs.on_device(batch, self._device)
        error = self.predict(batch["noisy"], batch["timestep"], batch) - batch["target"]
        return (error.square().flatten(1).mean(dim=1) * batch["weight"]).sum()

    def backward(self, batch: Tensors, weight: float) -> torch.Tensor:
        shape = batch["noisy"].shape
        if self._compiled and shape not in self._shapes_run:  # this phase has a longer deadline
            self._shapes_run.add(shape)
            self.context.process.reporter.phase(Phase.COMPILE, "Compiling the model's blocks")
        self._rows_in_pass = shape[0]
        loss = super().backward(batch, weight)
        self._rows_in_pass = 0
        return loss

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
        placement.arrange_passes(self.model, self._recompute, self._compiled)
        self._shapes_run.clear()
        return True

    def predict(self, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors) -> torch.Tensor:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._in_bf16):
            return self.base.family.predict(self.model, noisy, timesteps, given).float()

    def evaluate(self, step: int, budget: int) -> Scores:
        # Other shapes and no gradients would each compile again, for little work.
        with torch.compiler.set_stance("force_eager"):
            return {"loss": self._held_out_loss(budget)} if self.data.held_out else {}

    def sample(self, step: int) -> int:
        encoder = self.base.encoder
        with torch.compiler.set_stance("force_eager"):
            return Gallery(self.context, self.prompts, self.objective, self.predict, encoder).fill(
                step
            )

    def export(self, weights: Tensors, folder: Path) -> None:
        if self._adapters:
            self._adapters.export(weights, folder)
        else:
            scheduler = self.objective.scheduler
            export_pipeline(self.base, weights, scheduler, self.context.dtype, folder)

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
        context.seed_new_weights()
        self.model = self.base.load(dtype).train()
        self._adapters = lora and Adapters(self.model, lora, self.base.family, context.hub)
        placement.unify_gradient_layouts(self.model)
        if not context.sharded:
            placement.place(self.model, frozen, dtype, self._device)
        # A U-Net's blocks all differ in width, and hooks that move weights break a graph.
        compiles = self.base.family.denoiser_folder != "unet" and not placement.shrinks(frozen)
        self._compiled = self._spec.compile and compiles and self._device.type == "cuda"
        self._recompute = Recompute.NOTHING
        if context.spec.training.gradient_checkpointing or placement.shrinks(frozen):
            self._recompute_more()
        placement.arrange_passes(self.model, self._recompute, self._compiled)
        if self._device.type == "cpu":
            speed_up_on_cpu(self.model)

    def _recompute_more(self) -> None:
        keeps_attention = self._compiled and self._recompute is Recompute.NOTHING
        self._recompute = Recompute.ALL_BUT_ATTENTION if keeps_attention else Recompute.EVERYTHING

    def _draw(self, number: int, epoch: int) -> Tensors:
        """One sample, noised. Everything random in it follows from (seed, epoch, number)."""
        sample, is_held_out = self.data[number], number >= self.data.size
        variant, stored, pair = sample.read(sample.variant(epoch))
        generator = torch.Generator().manual_seed(keyed_seed(self._seed, "noise", epoch, number))
        quantile, chance = torch.rand(2, dtype=torch.float64, generator=generator).tolist()
        latent = stored["vae_latent"].float()
        noise = torch.randn(latent.shape, generator=generator)
        if "vae_latent_std" in stored:
            latent = latent + stored["vae_latent_std"] * torch.randn(
                latent.shape, generator=generator
            )
        noised = self.objective.noised(
            self.base.encoder.normalisation.apply(latent),
            noise,
            _HELD_OUT_QUANTILES[epoch] if is_held_out else quantile,
        )
        if chance < self._spec.caption_dropout and not is_held_out:
            given = inputs.unconditional_text(self.base, sample.source)
        else:
            given = inputs.text_inputs(self.base, stored)
        if is_conditioned(self.base):
            given |= inputs.condition_inputs(self.base, sample.source, pair or stored)
        row = variant.row
        sizes = [*variant.original_size, *variant.crop_top_left, row.height, row.width]
        drawn = {**noised._asdict(), "sizes": sizes, "guidance": self._spec.guidance}
        return given | {k: torch.as_tensor(v, dtype=torch.float32) for k, v in drawn.items()}

    def _held_out_loss(self, budget: int) -> float:
        group, held_out = self.context.group, self.data.held_out
        rows = self.context.spec.training.micro_batch_size or len(held_out)
        ordered = sorted(held_out, key=lambda sample: self.shape(sample, 0))
        batches = [
            MicroBatch(tuple(samples), draw)
            for samples in self.split(ordered, 0, budget, rows)
            for draw in range(len(_HELD_OUT_QUANTILES))
        ]
        total = torch.zeros((), dtype=torch.float64, device=self._device)
        for batch, counts in group.rounds(batches):
            loss = self.loss(self.load(batch))
            if counts:
                total += loss
        return sum(group.gather(total.item())) / (len(held_out) * len(_HELD_OUT_QUANTILES))

    def _require_held_out_loss(self) -> None:
        evaluation = self.context.spec.evaluation
        if (evaluation.metric or evaluation.patience) and not self.data.held_out:
            message = "evaluation.metric and patience need diffusion.validationFraction."
            raise BadInput("ConfigInvalid", message)
        self.default_metric = "loss" if evaluation.patience else None

    def _identity(self) -> dict[str, Any]:
        """Models and datasets by content, so that they may move; and all that shapes the loss."""
        settings = self._spec.to_dict()
        for harmless in ("revision", "compile", "base"):
            settings.pop(harmless, None)
        if self._adapters and self._adapters.start_digest:
            settings["lora"] = self._adapters.start_digest
        model = self.base.weights and self.base.weights.weights_digest()
        return settings | {"model": model, "datasets": self.data.identity} | self.base.identity

    def _log_data(self) -> None:
        warnings = (source.dataset.colour_warning() for source in self.data.sources)
        if doubtful := list(dict.fromkeys(filter(None, warnings))):
            others = f" The same goes for {len(doubtful) - 1} more of the job's datasets." * (
                len(doubtful) > 1
            )
            self.context.process.note("datasets", doubtful[0] + others)
        examples = [each for source in self.data.sources for each in source.examples]
        log.info(
            "Training %s for %s on %d samples an epoch, in %d shapes; %d held out",
            self.base.family.name,
            self.objective.prediction,
            self.size,
            len({example.variants[0].row.shape for example in examples}),
            len(self.data.held_out),
        )
