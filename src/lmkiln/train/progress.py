"""Where a run stands, and the callbacks that are told of it."""

import math
import statistics
import time
from array import array
from collections.abc import Iterator, Mapping, MutableSequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    """The same on every rank, apart from `rank`. Callbacks set only `stop`."""

    step: int = 0  # Steps done.
    done: float = 0.0  # The fraction of the budget used.
    epoch: float = 0.0
    tokens: int = 0
    lr: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)  # Of the last step.
    validation: dict[str, float] = field(default_factory=dict)  # Of the last step, if it had one.
    best: dict[str, float] = field(default_factory=dict)  # The best validation, usually by loss.
    best_step: int | None = None  # 0 is the starting weights.
    stop: bool = False  # True on any rank finishes the run after this step.
    rank: int = 0
    skipped_steps: int = 0  # Their gradients were not finite, so they changed no weight.
    val_loss_before: float | None = None  # Of the starting weights, if they were validated.
    val_tokens: int = 0  # In a validation.
    diverged: str = ""  # How, once the run has ended so.


@dataclass(frozen=True)
class Criterion:
    """The metric by which a validation is the best. The loss settles a tie."""

    metric: str | None = "loss"  # With None, the latest is the best.
    is_maximised: bool = False

    def prefers(self, scores: Mapping[str, float], others: Mapping[str, float]) -> bool:
        """Any that are finite are better than none."""
        own = self._badness(scores)
        return all(x < math.inf for x in own) and (not self.metric or own < self._badness(others))

    def _badness(self, scores: Mapping[str, float]) -> tuple[float, float]:
        if not scores:
            return math.inf, math.inf
        return scores.get(self.metric or "loss", math.nan) * (
            -1 if self.is_maximised else 1
        ), scores["loss"]


@dataclass
class EarlierBest:
    """The best validation under a shorter budget, from past the step that the run went back to.

    `model/` keeps its weights until they are beaten. It is apart from `Progress.best`, since a
    run should not lose patience over a score that it can only reach after its decay.
    """

    scores: dict[str, float] = field(default_factory=dict)
    step: int | None = None
    criterion: Criterion = field(default_factory=Criterion)

    def beats(self, progress: Progress) -> bool:
        return bool(self.scores) and not self.criterion.prefers(progress.best, self.scores)

    def or_better(self, progress: Progress) -> tuple[dict[str, float], int | None]:
        """The scores and the step of `model/`."""
        if self.beats(progress):
            return self.scores, self.step
        return progress.best, progress.best_step


@dataclass
class Timing:
    """In seconds."""

    startup: float = 0.0  # Of the first launch.
    steps: float = 0.0
    data: float = 0.0  # The part of the steps that went to waiting for it.
    validations: float = 0.0
    last_validation: float = 0.0
    save: float = 0.0  # Of the starting weights, if they were saved.
    recent: MutableSequence[float] = field(default_factory=lambda: array("f"))  # Of this launch.

    @contextmanager
    def step(self) -> Iterator[None]:
        """Times a step, without any validation in it."""
        began = time.perf_counter()
        before = self.validations
        yield
        self.recent.append(time.perf_counter() - began - (self.validations - before))
        self.steps += self.recent[-1]

    @contextmanager
    def ending_step(self) -> Iterator[None]:
        """Adds to the time of the last step."""
        began = time.perf_counter()
        yield
        seconds = time.perf_counter() - began
        self.recent[-1] += seconds
        self.steps += seconds

    @contextmanager
    def waiting(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.data += time.perf_counter() - began

    @property
    def elapsed(self) -> float:
        return self.startup + self.steps + self.validations

    @property
    def pace(self) -> float | None:
        """Recent seconds per step. The first step does not count: it compiles and allocates.

        It is a mean, since steps of long sequences are few but slow. A stall counts for four steps.
        """
        if not (recent := self.recent[max(1, len(self.recent) - 15) :]):
            return None
        most = 4 * statistics.median_low(recent)
        return statistics.fmean(min(seconds, most) for seconds in recent)


class Stateful:
    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs: numbers, strings, bytes, tensors, arrays, and nests of them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called when a run resumes, before it starts."""


class Callback(Stateful):
    """Override any of these. A callback runs on every rank, and each rank's state is saved."""

    def start(self, progress: Progress) -> None:
        """Called before the first step of each launch."""

    def after_step(self, progress: Progress) -> None:
        """Called after the step's validation, if it has one, and before its checkpoint."""

    def close(self) -> None:
        """Called however the launch ends."""


class EarlyStopping(Callback):
    """Finishes the run after `patience` validations in a row without a new best."""

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self.waited = 0

    def after_step(self, progress: Progress) -> None:
        if progress.validation:
            self.waited = 0 if progress.best_step == progress.step else self.waited + 1
            progress.stop |= self.waited >= self._patience

    def state_dict(self) -> dict[str, Any]:
        return {"waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.waited = state["waited"]
