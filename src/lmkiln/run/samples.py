"""Shows what a language model writes as it learns."""

import textwrap
import time
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from lmkiln.errors import UserError
from lmkiln.reports.history import History
from lmkiln.terminal import say
from lmkiln.train.progress import Callback, Progress

_SAMPLES = 4
_REPLY_TOKENS = 48


def sampled_tokens(steps: int) -> int:
    """How many tokens are generated for samples in a whole run."""
    return min(steps, _SAMPLES) * _length(steps // _SAMPLES)


def _length(steps: int) -> int:
    """A token costs a fraction of a step, so this bounds sampling in a run of few steps."""
    return max(8, min(64, steps // 4))


@dataclass
class Samples(Callback):
    """Shows what the model writes after each quarter of the run, or else before and after it."""

    model: nn.Module
    write: Callable[[int], str]  # With at most so many new tokens.
    history: History
    before_and_after: bool = False
    shown: int = 0
    closing_seconds: float = 0.0  # The last sample should take no longer than the first.

    def start(self, progress: Progress) -> None:
        self.shown = int(progress.done * _SAMPLES)
        if self.before_and_after and not (progress.step or self.history.samples):
            began = time.perf_counter()
            self._show(0, _REPLY_TOKENS)
            self.closing_seconds = time.perf_counter() - began

    def after_step(self, progress: Progress) -> None:
        if self.before_and_after:
            if progress.done == 1 or progress.stop:
                self._show(progress.step, _REPLY_TOKENS)
        elif (due := int(progress.done * _SAMPLES)) != self.shown:
            self.shown = due
            self._show(progress.step, _length(progress.step // due))

    def _show(self, step: int, length: int) -> None:
        self.model.eval()
        try:
            text = self.write(length)
        except UserError:  # The model has diverged, which the loop reports.
            return
        finally:
            self.model.train()
        self.history.samples.append((step, text))
        say(f"step {step:,}  sample", style="cyan")
        say(textwrap.indent(text, "  | ", lambda line: True))
