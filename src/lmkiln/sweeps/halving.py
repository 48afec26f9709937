"""Successive halving (Jamieson and Talwalkar, 2016), by pausing runs part of the way.

A run that goes on has the schedule of its whole budget, so it ends as it would have alone.
"""

import math
import statistics
from collections.abc import Sequence

_FINALISTS = 2  # So that the winner's lead can be judged.
_MOST_RUNGS = 4  # Before a sixteenth of a run, its loss tells little.


def rungs(combinations: int) -> list[float]:
    """The fractions of the budget at which the worse half stops."""
    count = min(_MOST_RUNGS, math.ceil(math.log2(max(1, combinations / _FINALISTS))))
    return [2.0**-power for power in range(count, 0, -1)]


def survivors(scores: Sequence[Sequence[float | None]]) -> list[int]:
    """Which combinations go on, by the scores of their seeds. None is a run that has failed."""
    means = {
        number: statistics.fmean(found)
        for number, own in enumerate(scores)
        if len(found := [score for score in own if score is not None]) == len(own)
    }
    kept = max(_FINALISTS, math.ceil(len(scores) / 2))
    return sorted(sorted(means, key=means.__getitem__)[:kept])
