"""Shows what a language model writes as it learns."""

import textwrap
from dataclasses import dataclass

from lmkiln.errors import UserError
from lmkiln.infer.config import Sampling
from lmkiln.infer.decoding import continuation
from lmkiln.models.causal import CausalModel
from lmkiln.terminal import say
from lmkiln.train.progress import Callback, Progress
from lmkiln.vocab.vocabulary import Vocabulary

_SAMPLES = 4


@dataclass
class Samples(Callback):
    """Shows how the model continues one prompt, after each quarter of the run."""

    model: CausalModel
    vocabulary: Vocabulary
    prompt: list[int]
    shown: int = 0

    def start(self, progress: Progress) -> None:
        self.shown = int(progress.done * _SAMPLES)

    def after_step(self, progress: Progress) -> None:
        if (due := int(progress.done * _SAMPLES)) == self.shown:
            return
        self.shown = due
        # A token costs a fraction of a step, so this bounds sampling in a run of few, slow steps.
        length = max(8, min(64, progress.step // due))
        self.model.eval()
        new = continuation(self.model, self.vocabulary, self.prompt, Sampling(length, 0.8, seed=0))
        try:
            text = self.vocabulary.decode([*self.prompt, *new])
        except UserError:  # The model has diverged, which the loop reports.
            return
        finally:
            self.model.train()
        say(f"step {progress.step:,}  sample", style="cyan")
        say(textwrap.indent(text, "  | ", lambda line: True))
