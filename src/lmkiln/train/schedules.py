"""Learning-rate schedules, as functions of the share of the run that is done."""

import math

from lmkiln.train.clock import Span
from lmkiln.train.config import ScheduleSettings


def multiplier(schedule: ScheduleSettings, span: Span) -> float:
    """The factor on the peak rate. Warm-up goes by a step's end and decay by its start, so that
    neither the first step nor the last is wasted at a rate of zero.
    """
    warmup = schedule.warmup or 0.0
    if span.start < warmup:
        return min(1.0, span.end / warmup)
    if schedule.name == "cosine":
        height = (1 + math.cos(math.pi * (span.start - warmup) / (1 - warmup))) / 2
    else:
        decay = min(schedule.decay, 1 - warmup)
        height = min(1.0, (1 - span.start) / decay) if decay else 1.0
    return schedule.floor + (1 - schedule.floor) * height
