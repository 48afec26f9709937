"""The callback that scores the data of `--eval` during a run."""

import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from lmkiln.config.plan import Plan
from lmkiln.errors import UserError
from lmkiln.ops.shards import is_sharded
from lmkiln.reports.evaluations import followed, summary_line
from lmkiln.reports.history import History, Point
from lmkiln.terminal import say, silenced, warn
from lmkiln.train.clock import Span
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.distributed.sharding import root_unsharded
from lmkiln.train.progress import Callback, Progress, Timing

Evaluator = Callable[[], Mapping[str, Any]]  # What `eval` would give for the weights as they are.

_MOST_TIME = 1 / 4  # Of --minutes. The first and the last scoring are made even beyond it.


@dataclass
class Evaluations(Callback):
    """The first rank scores, and keeps the results in its `history`. All ranks of a sharded model
    do the same work, since each must take part in every forward pass.
    """

    evaluators: Mapping[str, Evaluator]  # By the name of their data.
    model: nn.Module
    plan: Plan
    ranks: Ranks
    history: History
    timing: Timing
    _done: float = 0.0  # A step ago.

    def start(self, progress: Progress) -> None:
        self._done = progress.done
        if self.ranks.first(lambda: self.evaluators.keys() <= self.history.evaluations.keys()):
            return
        seconds = self._score(progress, is_first=True)
        if progress.step:  # Otherwise the loop counts it as start-up.
            self.timing.validations += seconds
        if self.ranks.is_first and not self._has_time():
            warn(
                f"Scoring --eval took {seconds:,.1f} s, which counts within --minutes, so it is "
                "next scored at the end. Give it a smaller file to follow the run more closely."
            )

    def after_step(self, progress: Progress) -> None:
        is_due = Span(self._done, progress.done).crosses_whole(self.plan.eval.times)
        self._done = progress.done
        if progress.done == 1 or progress.stop or (is_due and self.ranks.first(self._has_time)):
            self.timing.validations += self._score(progress)

    @property
    def closing_seconds(self) -> float:
        """What the last scoring should take."""
        series = (self.history.evaluations.get(name) for name in self.evaluators)
        return sum(points[-1]["duration"] for points in series if points)

    def _has_time(self) -> bool:
        """For one more, and then the last."""
        spent = sum(x["duration"] for points in self.history.evaluations.values() for x in points)
        limit = _MOST_TIME * self.plan.seconds
        return not limit or spent + 2 * self.closing_seconds <= limit

    def _score(self, progress: Progress, is_first: bool = False) -> float:
        """Returns its seconds. Only the first says what it notices in the data, and only its
        errors end the run: none is lost for a file that has gone since.
        """
        began = time.perf_counter()
        in_shards = any(map(is_sharded, self.model.parameters()))
        self.model.eval()
        with root_unsharded(self.model) if in_shards else nullcontext():
            for name, evaluator in self.evaluators.items():
                work = partial(self._point, evaluator, is_first and self.ranks.is_first)
                try:
                    point = self.ranks.gather(work)[0] if in_shards else self.ranks.first(work)
                except (UserError, OSError) as error:
                    if is_first:
                        raise
                    warn(f"{name} was not scored at step {progress.step:,}: {error}")
                else:
                    self._record(name, point, progress, time.perf_counter() - began)
        self.model.train()
        return time.perf_counter() - began

    def _point(self, evaluator: Evaluator, is_verbose: bool) -> Point:
        began = time.perf_counter()
        with nullcontext() if is_verbose else silenced():
            return followed(evaluator()) | {"duration": time.perf_counter() - began}

    def _record(self, name: str, point: Point, progress: Progress, late: float) -> None:
        if self.ranks.is_first:
            seconds = self.timing.elapsed + late
            coordinates = {"step": progress.step, "tokens": progress.tokens, "seconds": seconds}
            points = self.history.evaluations.setdefault(name, [])
            points[:] = [*(x for x in points if x["step"] < progress.step), coordinates | point]
            say(f"step {progress.step:,}  {name}: {summary_line(point)}", style="cyan")
