"""Successive halving (Jamieson and Talwalkar, 2016), by pausing runs part of the way.

A run that goes on has the schedule of its whole budget, so it ends as it would have alone.
"""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from lmkiln.reports.history import History

_FINALISTS = 2  # So that the winner's lead can be judged.
_MOST_RUNGS = 4  # Before a sixteenth of a run, its loss tells little.


def rungs(combinations: int) -> list[float]:
    """The fractions of the budget at which the worse half stops."""
    count = min(_MOST_RUNGS, math.ceil(math.log2(max(1, combinations / _FINALISTS))))
    return [2.0**-power for power in range(count, 0, -1)]


def score_at(history: History, fraction: float, metric: str) -> float | None:
    """Of the weights at that point, so that a run which has gone further has no advantage."""
    if history.status == "diverged" or not history.points:
        return None
    step = fraction * history.points[-1]["step"] / history.done
    steps = [point["step"] for point in history.validations]
    scores = [point.get(metric, math.nan) for point in history.validations]
    score = float(np.interp(math.ceil(step - 1e-6), steps, scores)) if steps else math.nan
    return score if math.isfinite(score) else None


def survivors(scores: Sequence[Sequence[float | None]]) -> list[int]:
    """Which combinations go on, by the scores of their seeds. None is a run that has failed."""
    means = {
        number: statistics.fmean(found)
        for number, own in enumerate(scores)
        if len(found := [score for score in own if score is not None]) == len(own)
    }
    kept = max(_FINALISTS, math.ceil(len(scores) / 2))
    return sorted(sorted(means, key=means.__getitem__)[:kept])
