"""Clocks tell how much of the run each step stands for, by counting steps or by a deadline."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lmkiln.train.progress import Progress, Timing

_MOST_VALIDATION = 1 / 6  # Of the run. No plan gives a validation more.


class Span(NamedTuple):
    """Where a step starts and ends: as a fraction of the run, or in steps, epochs or tokens."""

    start: float
    end: float

    def crosses_whole(self, times: float = 1) -> bool:
        """Whether `times` the position passes a whole number, or reaches one at the end."""
        return int(self.start * times + 1e-9) < int(self.end * times + 1e-9)


class Clock(Protocol):
    def next_span(self, progress: Progress, timing: Timing) -> Span:
        """By this rank's own time. The ranks then take the latest end."""

    def scheduled(self, span: Span, step: int) -> Span:
        """The part of a step's span that decides its learning rate."""

    def fraction_used(self, progress: Progress, timing: Timing) -> float:
        """How much of this budget a run has used that began under another."""


@dataclass(frozen=True)
class StepClock:
    steps: int

    def next_span(self, progress: Progress, timing: Timing) -> Span:
        return Span(progress.step / self.steps, (progress.step + 1) / self.steps)

    def scheduled(self, span: Span, step: int) -> Span:
        return span

    def fraction_used(self, progress: Progress, timing: Timing) -> float:
        return progress.step / self.steps


@dataclass(frozen=True)
class DeadlineClock:
    """Divides what is left of the run among the steps that still fit, at the latest pace.

    So the schedule never goes back, and is complete at the deadline whatever happens to the speed.
    """

    seconds: float
    expected_steps: int
    validation_steps: float  # What a validation should cost, in steps, until one has been timed.
    most_steps: int = 0  # It ends after so many, though time is left. 0 is no limit.
    least_training: float = 0.0  # Seconds of steps that it has, even past the deadline.
    closing_seconds: Callable[[], float] = float  # What follows the last validation and save.

    def next_span(self, progress: Progress, timing: Timing) -> Span:
        start = progress.done
        left = self.seconds - timing.elapsed
        owed = self.least_training - timing.steps
        if pace := timing.pace:
            # Steps that are slower than planned need not mean that a validation is.
            expected = min(self.validation_steps * pace, _MOST_VALIDATION * self.seconds)
            ending = (timing.last_validation or expected) + timing.save + self.closing_seconds()
            steps = max(left - ending, owed) / pace
        else:
            steps = max((1 - start) * self.expected_steps, 3) if max(left, owed) > 0 else 1
        if self.most_steps:
            steps = min(steps, self.most_steps - progress.step)
        return Span(start, 1.0 if steps < 1.5 else start + (1 - start) / steps)

    def scheduled(self, span: Span, step: int) -> Span:
        """No wider than the mean step. One that makes up for lost time would otherwise have the
        learning rate of where the run was, and the run could end at its peak.
        """
        return Span(max(span.start, span.end * step / (step + 1)), span.end)

    def fraction_used(self, progress: Progress, timing: Timing) -> float:
        of_steps = progress.step / self.most_steps if self.most_steps else 0
        return min(0.99, max(timing.elapsed / self.seconds, of_steps))
