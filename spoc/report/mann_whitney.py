"""Mann and Whitney's test, which assumes nothing about the shape of the noise."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

_MAX_PAIRS_FOR_EXACT = 2500


def _exact_chance(n: int, m: int, wins: int) -> float:
    """The counts of orderings, by wins, are the coefficients of a Gaussian binomial."""
    counts = [1] + [0] * (n * m)
    for step in range(1, min(n, m) + 1):
        for at in reversed(range(max(n, m) + step, len(counts))):
            counts[at] -= counts[at - max(n, m) - step]
        for at in range(step, len(counts)):
            counts[at] += counts[at - step]
    return sum(counts[wins:]) / sum(counts)


def chance_of_lead(larger: Sequence[float], others: Sequence[float]) -> float:
    """The one-sided p-value: how often chance alone would put the first sample this far above the second."""
    n = len(larger)
    m = len(others)
    ordered = np.sort(others)
    wins = float(np.searchsorted(ordered, larger, "left").sum() + np.searchsorted(ordered, larger, "right").sum()) / 2
    if n * m <= _MAX_PAIRS_FOR_EXACT:
        return _exact_chance(n, m, math.floor(wins))
    ties = np.unique(np.concatenate([larger, others]), return_counts=True)[1].astype(float)
    variance = n * m / 12 * (n + m + 1 - float((ties**3 - ties).sum()) / ((n + m) * (n + m - 1)))
    return statistics.NormalDist().cdf((n * m / 2 + 0.5 - wins) / math.sqrt(variance)) if variance > 0 else 1.0


def can_tell(n: int, m: int, risk: float) -> bool:
    """Whether any samples of these sizes could be significant."""
    return min(n, m) > 20 or math.comb(n + m, min(n, m)) * risk >= 1
