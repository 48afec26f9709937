"""Clocks tell how much of the run each step stands for, by counting steps or by a deadline."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lmkiln.train.progress import Progress


class Span(NamedTuple):
    """A step's stretch of the run, which goes from 0 to 1."""

    start: float
    end: float


class Clock(Protocol):
    def next_span(self, progress: Progress) -> Span: ...


@dataclass(frozen=True)
class StepClock:
    steps: int

    def next_span(self, progress: Progress) -> Span:
        return Span(progress.step / self.steps, (progress.step + 1) / self.steps)


@dataclass(frozen=True)
class DeadlineClock:
    """Shares what is left of the run among the steps that still fit, at the latest pace.

    So the schedule never goes back, and is complete at the deadline whatever happens to the speed.
    """

    deadline: float
    expected_steps: int
    validation_steps: float  # What a validation should cost, in steps, until one has been timed.
    now: Callable[[], float] = time.monotonic

    def next_span(self, progress: Progress) -> Span:
        left = self.deadline - self.now()
        if pace := progress.pace:
            steps = (left - (progress.validation_seconds or self.validation_steps * pace)) / pace
        else:
            steps = max(self.expected_steps, 3) if left > 0 else 1
        start = progress.done
        return Span(start, 1.0 if steps < 1.5 else start + (1 - start) / steps)
