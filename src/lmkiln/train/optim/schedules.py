"""Learning-rate schedules, as functions of the fraction done, steps, epochs or tokens."""

import math
from collections.abc import Mapping

from lmkiln.config.training import ScheduleSettings
from lmkiln.train.clock import Span


def multiplier(schedule: ScheduleSettings, spans: Mapping[str, Span]) -> float:
    """The factor on the peak learning rate, for a step with these spans by unit.

    Warm-up goes by a step's end and decay by its start, so that neither the first step nor the
    last is wasted at a learning rate of zero.

    "cosine" is from Loshchilov and Hutter (2017), without restarts. "wsd" is warmup-stable-decay
    (Hu et al., 2024).
    """
    span = spans[schedule.units]
    warmup = schedule.warmup or 0.0
    floor = schedule.lowest
    if schedule.name == "ramp":  # UniASM's. It changes only at whole units.
        whole = int(span.start + 1e-9)
        falls = max(0.0, whole - warmup - schedule.sustain)
        return floor + (1 - floor) * (whole / warmup if whole < warmup else schedule.factor**falls)
    if schedule.name == "radam":  # Linear, by the step's end, and with a decay of a step or more.
        fall = max(_length(schedule, spans) - warmup, span.end - span.start)
        fallen = min(1.0, (span.end - warmup) / fall)
        return span.end / warmup if span.end <= warmup else 1 + (floor - 1) * fallen
    position = span.end if schedule.name == "token_cosine" else span.start
    if position < warmup:
        return min(1.0, span.end / warmup)
    length = _length(schedule, spans)
    fallen = min(1.0, (position - warmup) / (length - warmup)) if length > warmup else 1.0
    cosine = (1 + math.cos(math.pi * fallen)) / 2
    if schedule.name == "token_cosine":  # minGPT's. It is cut off at the floor, not scaled to it.
        return max(floor, cosine)
    decay = min(schedule.decay * length, length - warmup)
    heights = {
        "constant": 1.0,
        "linear": 1 - fallen,
        "cosine": cosine,
        "wsd": min(1.0, max(0.0, length - position) / decay) if decay > 0 else 1.0,
    }
    return floor + (1 - floor) * heights[schedule.name]


def stable_span(schedule: ScheduleSettings, spans: Mapping[str, Span]) -> Span | None:
    """The step's span of the part before a wsd schedule decays. Others have no such part."""
    stable = (1 - schedule.decay) * _length(schedule, spans)
    if schedule.name != "wsd" or stable <= 0:
        return None
    return Span(*(position / stable for position in spans[schedule.units]))


def _length(schedule: ScheduleSettings, spans: Mapping[str, Span]) -> float:
    """The schedule's length in its units. By default the run's, extrapolated from this step."""
    return schedule.length or spans[schedule.units].end / spans["run"].end
