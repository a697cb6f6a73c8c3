"""Cuts a rank's samples into the micro-batches that take least time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Prices(NamedTuple):
    """In the time of one token."""

    per_pass: float
    per_padded_token: float
    per_padded_pair: float  # of tokens that attend to each other


def cheapest_split(
    sources: np.ndarray, targets: np.ndarray, prices: Prices, budget: int, rows: int
) -> Sequence[slice]:
    """Given the samples' lengths, in order. A part holds at most `budget` tokens with its padding,
    unless it is a single sample."""
    best = np.zeros(len(sources) + 1)
    starts = np.zeros(len(sources) + 1, int)
    for stop in range(1, len(sources) + 1):
        # Candidates for the last part, from one sample upwards.
        window = slice(max(0, stop - rows), stop)
        source, target = (np.maximum.accumulate(side[window][::-1]) for side in (sources, targets))
        counts, width = np.arange(1, len(source) + 1), source + target
        pairs = source * source + source * target + target * target
        padding = counts * (prices.per_padded_token * width + prices.per_padded_pair * pairs)
        totals = best[window][::-1] + prices.per_pass + padding
        fitting = max(1, int((counts * width <= budget).sum()))
        choice = int(totals[:fitting].argmin())
        best[stop], starts[stop] = totals[choice], stop - 1 - choice
    parts, stop = [], len(sources)
    while stop:
        parts.append(slice(starts[stop], stop))
        stop = starts[stop]
    return parts[::-1]
