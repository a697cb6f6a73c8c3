"""Learning rates, optimisers and the moving average, all as functions of the step's number.

Their state is plain named tensors, each whole or sharded as its parameter is, so that a checkpoint
needs no pickle and loads at any process count.
"""

from stoker_worker.train.optim.adafactor import Adafactor
from stoker_worker.train.optim.adamw import AdamW
from stoker_worker.train.optim.adamw8bit import AdamW8bit
from stoker_worker.train.optim.average import MovingAverage
from stoker_worker.train.optim.base import Optimizer
from stoker_worker.train.optim.prodigy import Prodigy
from stoker_worker.train.optim.schedule import learning_rate

__all__ = ["OPTIMIZERS", "AdamW", "MovingAverage", "learning_rate"]

OPTIMIZERS: dict[str, type[Optimizer]] = {
    "adamw": AdamW,
    "adamw8bit": AdamW8bit,
    "adafactor": Adafactor,
    "prodigy": Prodigy,
}
