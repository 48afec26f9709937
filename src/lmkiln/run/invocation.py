"""What a command brings to a run besides its settings and its data."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Invocation:
    started: float = field(default_factory=lambda: time.monotonic())  # When --minutes began.
    factory: Callable[[int, int], Any] | None = None  # A function that is given as `model=`.
    # For the runs of a sweep, so that they can be compared:
    vocab_size: int | None = None  # In place of the sizing rule's.
    flops: float = 0.0  # In place of a rank's measured FLOP/s.
    scores_all: bool = False  # Whether no validation is of a sample.
    pause_at: float = 1.0  # The fraction of the budget after which it validates, saves and returns.

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started
