"""Shows what a language model writes as it learns."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from lmkiln.errors import UserError
from lmkiln.reports.history import History
from lmkiln.terminal import say
from lmkiln.train.progress import Callback, Progress

_SAMPLES = 4


def sampled_tokens(steps: int) -> int:
    """How many tokens are generated for samples in a whole run."""
    return min(steps, _SAMPLES) * _length(steps // _SAMPLES)


def _length(steps: int) -> int:
    """A token costs a fraction of a step, so this bounds sampling in a run of few steps."""
    return max(8, min(64, steps // 4))


@dataclass
class Samples(Callback):
    """Shows the model's answer to one prompt, after each quarter of the run."""

    model: nn.Module
    write: Callable[[int], str]  # With at most so many new tokens.
    history: History
    shown: int = 0

    def start(self, progress: Progress) -> None:
        self.shown = int(progress.done * _SAMPLES)

    def after_step(self, progress: Progress) -> None:
        if (due := int(progress.done * _SAMPLES)) == self.shown:
            return
        self.shown = due
        self.model.eval()
        try:
            text = self.write(_length(progress.step // due))
        except UserError:  # The model has diverged, which the loop reports.
            return
        finally:
            self.model.train()
        self.history.samples.append((progress.step, text))
        say(f"step {progress.step:,}  sample", style="cyan")
        say(textwrap.indent(text, "  | ", lambda line: True))
