"""What the user sees of the loop: a progress bar on a terminal, and plain lines elsewhere."""

import math
import statistics
import time
from collections import deque
from datetime import timedelta
from typing import Any

from rich import progress as bars

from lmkiln.terminal import console, say, shows_progress_bar, warn
from lmkiln.train.progress import Callback, Progress, Timing

_BAR_SECONDS, _LINE_SECONDS = 0.2, 10.0
# Smaller rises are noise: while the learning rate is high, and at the end.
_MARGIN, _LAST_MARGIN = 1.05, 1.01


class ProgressDisplay(Callback):
    def __init__(self, timing: Timing, peak_tokens: float | None, deadline: float) -> None:
        """`deadline` is the run's whole time in seconds, or 0 if its budget is not a time."""
        self._timing, self._peak_tokens, self._deadline = timing, peak_tokens, deadline
        self._bar = bars.Progress(
            bars.BarColumn(bar_width=None),
            bars.TextColumn("{task.description}", markup=False),
            console=console,
            auto_refresh=False,  # A drawing thread would take the interpreter from training.
            redirect_stdout=False,
            expand=True,
        )
        self._task = self._bar.add_task("starting", total=1)
        self._live = shows_progress_bar()
        self._losses: deque[float] = deque(maxlen=20)
        self._due = 0.0
        self._recent: deque[tuple[int, float]] = deque(maxlen=16)  # Tokens and fraction done.

    def start(self, progress: Progress) -> None:
        if progress.validation and not progress.step:
            _show_validation(progress)
        if self._live:
            self._bar.start()

    def after_step(self, progress: Progress) -> None:
        if math.isfinite(loss := progress.metrics["loss"]):
            self._losses.append(loss)
        self._recent.append((progress.tokens, progress.done))
        if time.monotonic() >= self._due or progress.done == 1:
            self._due = time.monotonic() + (_BAR_SECONDS if self._live else _LINE_SECONDS)
            status = self._status(progress)
            if self._live:
                self._bar.update(
                    self._task, completed=progress.done, description=status, refresh=True
                )
            else:
                say(status)
        if progress.validation:
            _show_validation(progress)

    def close(self) -> None:
        if self._live:
            self._bar.stop()

    def _status(self, progress: Progress) -> str:
        loss = statistics.fmean(self._losses or [math.nan])
        status = f"{progress.done:4.0%}  epoch {progress.epoch:.2f}  step {progress.step:,}"
        status += f"  loss {loss:.3f}  lr {progress.lr:.2g}"
        # Over several steps, since sequences of varying length make their token counts differ.
        if seconds := (self._timing.pace or 0) * (len(self._recent) - 1):
            tokens, done = self._recent[0]
            left = seconds * (1 - progress.done) / (progress.done - done)
            if self._deadline and left:
                left = max(0, self._deadline - self._timing.elapsed)
            speed = (progress.tokens - tokens) / seconds
            mfu = f" ({speed / self._peak_tokens:.0%} of peak FLOP/s)" if self._peak_tokens else ""
            status += f"  {speed:,.0f} tokens/s{mfu}  {timedelta(seconds=round(left))} left"
        return status


def _show_validation(progress: Progress) -> None:
    scores = (f"{name.replace('_', ' ')} {x:.4f}" for name, x in progress.validation.items())
    say(f"step {progress.step:,}  validation {', '.join(scores)}", style="cyan")


class OverfitWarning(Callback):
    """Warns once, when validation loss stays above its lowest while training loss has fallen.

    It is silent if another metric chooses the model: cross-entropy rises with confidence, while
    accuracy still gains.
    """

    def __init__(self, leaves_best_weights: bool = True, metric: str | None = "loss") -> None:
        self._is_by_loss = metric is None or metric.endswith("loss")
        self._kept = "best weights" if leaves_best_weights else "last weights, not the best,"
        self._losses: deque[float] = deque(maxlen=100)  # Since the last validation.
        self._loss_at_best = 0.0
        self._warned = self._has_risen = False

    def state_dict(self) -> dict[str, Any]:
        return {"loss_at_best": self._loss_at_best, "warned": self._warned}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loss_at_best, self._warned = state["loss_at_best"], state["warned"]

    def after_step(self, progress: Progress) -> None:
        if math.isfinite(loss := progress.metrics["loss"]):
            self._losses.append(loss)
            # The first is that of the starting weights, which may be the best.
            self._loss_at_best = self._loss_at_best or loss
        if not progress.validation or not progress.best or self._warned or not self._is_by_loss:
            return
        loss = statistics.fmean(self._losses or [math.nan])
        self._losses.clear()
        now, best = progress.validation["loss"], progress.best["loss"]
        if progress.best_step == progress.step:
            self._loss_at_best = loss
        margin = _LAST_MARGIN if progress.done == 1 else _MARGIN
        rises = now > max(best * margin, loss) and loss < self._loss_at_best
        is_lasting = self._has_risen or progress.done == 1
        self._has_risen = rises
        if rises and is_lasting and progress.epoch > 1:  # Before that, nothing was seen twice.
            self._warned = True
            warn(
                f"The model is starting to overfit: validation loss is {now:.3f}, up from "
                f"{best:.3f} at step {progress.best_step:,}, while training loss falls. The "
                f"{self._kept} are kept. More data, a shorter budget or more dropout would help."
            )
