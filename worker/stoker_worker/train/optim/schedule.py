"""The learning rate, as a function of the step's number."""

import math

from stoker_api.train import Schedule, Training


def learning_rate(training: Training, schedule: Schedule, step: int, total: int) -> float:
    """The rate of `step`, which counts from 1. These are transformers' schedules."""
    warmup = training.warmup_steps or math.ceil((training.warmup_ratio or 0) * total)
    done = step - 1
    progress = (done - warmup) / max(1, total - warmup)
    if done < warmup:
        factor = done / warmup
    elif schedule == "linear":
        factor = 1 - progress
    elif schedule == "cosine":
        factor = (1 + math.cos(math.pi * progress)) / 2
    elif schedule == "inverseSqrt":
        timescale = warmup or 10_000
        factor = math.sqrt(timescale / (done - warmup + timescale))
    else:
        factor = 1
    return training.learning_rate * factor
