"""Where a run stands, and the callbacks that are told of it."""

import statistics
from array import array
from collections.abc import MutableSequence
from dataclasses import dataclass, field


@dataclass
class Progress:
    step: int = 0  # Steps done.
    done: float = 0.0  # The share of the run done.
    epoch: float = 0.0
    tokens: int = 0
    lr: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)  # Of the last step.
    validation: dict[str, float] = field(default_factory=dict)  # Of the last step, if it had one.
    best: dict[str, float] = field(default_factory=dict)  # The validation with the lowest loss.
    best_step: int | None = None
    step_seconds: MutableSequence[float] = field(default_factory=lambda: array("f"))
    validation_seconds: float = 0.0  # Of the last one.

    @property
    def pace(self) -> float | None:
        """Seconds a step, of late. The first step does not count: it compiles and allocates."""
        recent = self.step_seconds[max(1, len(self.step_seconds) - 15) :]
        return statistics.median(recent) if recent else None


class Callback:
    def start(self, progress: Progress) -> None:
        """Called before the first step."""

    def after_step(self, progress: Progress) -> None:
        """Called after the step's validation, if it has one."""

    def close(self) -> None:
        """Called however the run ends."""
