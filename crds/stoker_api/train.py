"""The TrainJob's spec."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from stoker_api.base import Immutable, Location, Model, OutputLocation, Rule
from stoker_api.custom import Custom
from stoker_api.diffusion import DiffusionSpec, Prompt
from stoker_api.seq2seq import Seq2Seq
from stoker_api.workers import JobSpec

ScoreName = Literal["loss", "bleu", "chrf", "rouge1", "rouge2", "rougeL", "rougeLsum", "exactMatch"]
Schedule = Literal["linear", "cosine", "constant", "inverseSqrt"]
_USUAL_RATE, _PRODIGY_RATE = 1e-4, 1.0
_AT_MOST_ONE = Rule("self <= 1.0", "must be at most 1: a usual rate is 1e-4, with a minus sign")


def _not_both(first: str, second: str) -> Rule:
    return Rule(f"!(has(self.{first}) && has(self.{second}))", f"set {first} or {second}, not both")


class StartFrom(Model):
    """A step of another run."""

    path: Location
    """That run's `output.path`. It is only read, and only until this run's first checkpoint."""
    step: int | None = Field(None, ge=1, le=2**31 - 1)
    """A step under its checkpoints/ or exports/. Defaults to its latest checkpoint."""


class Training(Model):
    """The optimiser, the batch and the length of training."""

    rules = (
        _not_both("steps", "epochs"),
        _not_both("warmupSteps", "warmupRatio"),
        Rule(
            "(has(self.learningRate) ? self.learningRate : "
            f"self.optimizer == 'prodigy' ? {_PRODIGY_RATE} : {_USUAL_RATE}) "
            "* self.weightDecay < 1.0",
            "learningRate times weightDecay must be below 1, or each step would wipe the weights",
        ),
        Rule(
            "self.optimizer != 'prodigy' || !has(self.learningRate) "
            "|| self.learningRate == 0.0 || self.learningRate >= 0.1",
            "prodigy finds its own rate, and learningRate multiplies it, so one below 0.1 would "
            "train almost nothing: remove learningRate, or set it between 0.1 and 1",
        ),
    )

    global_batch_size: Annotated[int, Immutable] = Field(8, ge=1, le=1_000_000)
    """The samples in one step, over all processes. An epoch's last step may have fewer."""
    micro_batch_size: int | None = Field(None, ge=1)
    """The most samples in one forward pass. By default as many as fit. It leaves steps alone."""
    steps: int | None = Field(None, ge=1, le=2**31 - 1)
    """Train for this many steps."""
    epochs: int | None = Field(None, ge=1, le=1_000_000)
    """Train for this many passes over the data. Without steps or epochs, one pass, or
    for diffusion 1,000 steps if that is longer."""
    # A factory keeps this default out of the CRD, where it could not depend on the optimiser.
    learning_rate: Annotated[float, _AT_MOST_ONE, Immutable] = Field(
        default_factory=lambda: _USUAL_RATE, ge=0
    )
    """The rate at the end of the warm-up, by default 1e-4. With `prodigy` it multiplies the rate
    that the optimiser finds, and is 1 by default."""
    schedule: Annotated[Schedule | None, Immutable] = None
    """How the rate falls after the warm-up. By default linear for seq2seq, and otherwise
    constant."""
    warmup_steps: Annotated[int | None, Immutable] = Field(None, ge=0)
    """Raise the rate from 0 over this many steps."""
    warmup_ratio: Annotated[float | None, Immutable] = Field(None, ge=0, le=1)
    """Raise the rate from 0 over this share of all steps."""
    optimizer: Annotated[Literal["adamw", "adamw8bit", "adafactor", "prodigy"], Immutable] = "adamw"
    """For its state, `adamw8bit` needs a quarter of `adamw`'s memory, and `adafactor` almost none.
    `prodigy` finds its own rate, and needs twice `adamw`'s."""
    beta1: Annotated[float, Immutable] = Field(0.9, ge=0, lt=1)
    """The decay of the mean gradient, in AdamW and Prodigy."""
    beta2: Annotated[float, Immutable] = Field(0.999, ge=0, lt=1)
    """The decay of the mean squared gradient, in AdamW and Prodigy."""
    epsilon: Annotated[float, Immutable] = Field(1e-8, gt=0)
    """The guard against division by zero, in AdamW and Prodigy."""
    weight_decay: Annotated[float, Immutable] = Field(0.0, ge=0)
    """Decoupled weight decay, on all but biases and norms."""
    max_grad_norm: Annotated[float, Immutable] = Field(1.0, ge=0)
    """Clip the gradient to this norm. 0 turns clipping off."""
    ema_decay: Annotated[float | None, Immutable] = Field(None, gt=0, lt=1)
    """Keep a moving average of the weights, such as 0.999, and evaluate and export that."""
    precision: Annotated[Literal["auto", "bf16", "fp32"], Immutable] = "auto"
    """What to compute in; trained weights stay in fp32. `auto` is bf16 on the GPUs that have it.
    fp16 is not offered, since T5 overflows in it."""
    parallelism: Literal["ddp", "fsdp"] = "ddp"
    """`ddp` keeps the whole model on every GPU. `fsdp` shares it out, with its optimiser state."""
    gradient_checkpointing: bool = False
    """Compute activations twice instead of keeping them: slower, in much less memory."""
    seed: Annotated[int, Immutable] = Field(0, ge=0, le=2**31 - 1)
    """Decides the order of the samples and everything else that is random."""
    start_from: Annotated[StartFrom | None, Immutable] = None
    """Begin with the weights that another run trained, whole or as a LoRA, but with a new
    optimiser and at step 0. The model and the `lora` section must fit that run's."""
    allow_data_change: bool = False
    """Let the run in `output.path` go on although samples were added, removed or changed. It keeps
    its step, optimiser and history, and begins a new epoch."""

    @model_validator(mode="after")
    def _default_rate_of_prodigy(self) -> Self:
        if self.optimizer == "prodigy" and "learning_rate" not in self.model_fields_set:
            self.learning_rate = _PRODIGY_RATE
        return self


class Evaluation(Model):
    """When and how to evaluate. A job with something to evaluate also does so at its end."""

    rules = (_not_both("everySteps", "everyEpochs"),)

    every_steps: int | None = Field(None, ge=1)
    """Evaluate after this many steps."""
    every_epochs: int | None = Field(None, ge=1)
    """Evaluate after this many epochs."""
    metric: ScoreName | None = None
    """The score that picks the model to export. By default `loss` for seq2seq; a diffusion job
    exports its last step."""
    patience: int | None = Field(None, ge=1)
    """Stop after this many evaluations in a row without a better score."""
    verdict_delay_steps: int = Field(20, ge=0)
    """Training goes on while texts are scored, so an early stop lands this many steps after its
    evaluation, and at the latest on the next evaluation's step."""
    generate: bool = False
    """For seq2seq: generate and score texts even when the metric is `loss`."""
    beams: int = Field(1, ge=1, le=64)
    """For seq2seq: the width of the beam search. 1 is greedy."""
    max_new_tokens: int | None = Field(None, ge=1, le=1_000_000)
    """For seq2seq: the longest text to generate. By default a quarter above the longest target."""
    prompts: list[Prompt] | None = Field(None, max_length=256)
    """For diffusion: what to sample at each evaluation."""


class Checkpoint(Model):
    """When to save. A job also saves at its end, and when it is told to stop."""

    rules = (_not_both("everySteps", "everyEpochs"),)

    every_steps: int | None = Field(None, ge=1)
    """Save after this many steps."""
    every_epochs: int | None = Field(None, ge=1)
    """Save after this many epochs."""
    every_minutes: float = Field(10, gt=0)
    """Save when the last checkpoint is this old."""
    keep: int = Field(2, ge=1)
    """How many of the newest checkpoints to keep. The best one is kept besides."""


class Output(Model):
    """Where the results go."""

    path: OutputLocation
    """A folder, or an s3://, gs:// or az:// address, for model/, checkpoints/, samples/ and
    history.jsonl. A job resumes from the checkpoints that it finds there."""


class TrainJobSpec(JobSpec):
    """What to train."""

    rules = (
        Rule(
            "[has(self.seq2seq), has(self.diffusion), has(self.custom)]"
            ".filter(given, given).size() == 1",
            "set exactly one of seq2seq, diffusion and custom",
        ),
        Rule("has(self.custom) || has(self.output)", "output.path is required"),
        Rule(
            "has(self.diffusion) || !has(self.evaluation.prompts)",
            "evaluation.prompts is for diffusion jobs",
        ),
        Rule(
            "has(self.seq2seq) || !has(self.evaluation.metric) || self.evaluation.metric == 'loss'",
            "evaluation.metric must be loss, unless the job is seq2seq",
        ),
        Rule(
            "!has(self.seq2seq) || has(self.seq2seq.validation)"
            " || has(self.seq2seq.validationFraction)"
            " || !(has(self.evaluation.metric) || has(self.evaluation.patience)"
            " || has(self.evaluation.everySteps) || has(self.evaluation.everyEpochs))",
            "evaluation needs seq2seq.validation or seq2seq.validationFraction",
        ),
        Rule(
            "!has(self.evaluation.patience) || has(self.evaluation.everySteps)"
            " || has(self.evaluation.everyEpochs)",
            "evaluation.patience needs evaluation.everySteps or evaluation.everyEpochs",
        ),
    )

    # Named outright, since the usual conversion gives `seq2Seq`.
    seq2seq: Annotated[Seq2Seq | None, Immutable] = Field(None, alias="seq2seq")
    """Fine-tune an encoder-decoder text model."""
    diffusion: Annotated[DiffusionSpec | None, Immutable] = None
    """Train a diffusion model on encoded datasets."""
    custom: Custom | None = None
    """Run your own training script."""
    training: Training = Training()
    """The optimiser, the batch and the length of training."""
    evaluation: Annotated[Evaluation, Immutable] = Evaluation()
    """When and how to evaluate."""
    checkpoint: Checkpoint = Checkpoint()
    """When to save."""
    output: Annotated[Output | None, Immutable] = None
    """Where the results go. Your own script needs none."""
