"""DPO's reference: the log-probabilities of the replies under the initial weights.

They are computed once and kept in the run folder, so no second model is held.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from lmkiln.config.plan import Plan
from lmkiln.errors import UserError
from lmkiln.files import atomic
from lmkiln.objectives.ordered import Numbers, Ordered, RaggedBatches
from lmkiln.objectives.tuning.batches import ReplyBatch
from lmkiln.ops.machine.hardware import moved
from lmkiln.terminal import say
from lmkiln.train.backend import Backend
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.distributed.replica import Replica
from lmkiln.train.distributed.watchdog import pulse

_FILE = "reference.safetensors"
_REPORT_SECONDS = 30
_SAME_WEIGHTS = 0.02  # The relative difference in a log-probability that precision may explain.


def reply_log_probs(model: nn.Module, batch: ReplyBatch, device: torch.device) -> Tensor:
    """[B, 2]: of each example's chosen reply, and of its rejected one."""
    targets, owners = (moved(x, device) for x in (batch.targets, batch.owners))
    by_token = model(batch.inputs.to(device), targets, by_token=True).float()
    # Unlike `index_add`, this adds in a fixed order on a GPU too.
    is_own = owners == torch.arange(2 * len(batch.numbers), device=device)[:, None]  # [2B, M]
    sums: Tensor = (by_token * is_own).sum(1)
    return sums.view(-1, 2)


class Reference:
    """Only for the examples that the run's steps and validations reach."""

    def __init__(
        self,
        train: RaggedBatches[ReplyBatch],
        validation: RaggedBatches[ReplyBatch] | None,
        plan: Plan,
    ) -> None:
        self._batches = {"train": train} | ({"validation": validation} if validation else {})
        self._micro_batch = plan.train.micro_batch
        self._reached = plan.steps * plan.train.batch_size  # Positions in the training order.
        # [N, 2] for each split, with NaN for what is not known. Trial steps take them as they are.
        self.log_probs = {
            name: torch.zeros(len(batches.examples.stored), 2)
            for name, batches in self._batches.items()
        }

    @property
    def covered(self) -> Ordered[ReplyBatch]:
        """The training examples. A run that is quicker than its plan begins them again."""
        examples = self._batches["train"].examples
        if self._reached >= len(examples):
            return examples
        return replace(
            examples, numbers_at=lambda at: examples.numbers_at([x % self._reached for x in at])
        )

    def complete(
        self, folder: Path, initial_model: Callable[[], nn.Module], backend: Backend
    ) -> None:
        """On every rank. Together they compute what the folder lacks."""
        path, ranks = folder / _FILE, backend.ranks
        self._load(path)
        self._share(ranks)
        missing = {name: self._missing(name) for name in self._batches}
        if not (count := sum(map(len, missing.values()))):
            return
        if ranks.is_first:
            say(f"Computing the reference's log-probabilities for {count:,} examples, once.")
        replica = Replica(initial_model(), backend, trains=False)
        with replica.evaluating():
            self._check_weights(replica)
            for name, numbers in missing.items():
                self._fill(name, numbers, replica)
        self._share(ranks)
        ranks.first(lambda: self._save(path))

    def _share(self, ranks: Ranks) -> None:
        """Gives each rank what any knows."""
        for values in self.log_probs.values():
            values[:] = torch.from_numpy(np.fmax.reduce(ranks.gather(values.numpy)))

    def _save(self, path: Path) -> None:
        with atomic(path) as draft:
            draft.write_bytes(save(self.log_probs))

    def _load(self, path: Path) -> None:
        try:
            stored = load(path.read_bytes())
        except (FileNotFoundError, SafetensorError):
            stored = {}
        for name, values in self.log_probs.items():
            fits = name in stored and stored[name].shape == values.shape
            values[:] = stored[name] if fits else torch.nan

    def _missing(self, name: str) -> Numbers:
        examples = self._batches[name].examples
        if name == "train" and self._reached >= len(examples):
            needed = np.arange(len(examples))
        else:
            count = self._reached if name == "train" else len(examples)
            needed = np.unique(examples.numbers_at(range(count)))
        return np.asarray(needed[self.log_probs[name][needed, 0].isnan().numpy()])

    def _fill(self, name: str, numbers: Numbers, replica: Replica) -> None:
        batches, device = self._batches[name], replica.backend.device
        some = replace(
            batches.examples, count=len(numbers), numbers_at=lambda at: numbers[list(at)]
        )
        done, reported = 0, time.monotonic()
        for batch, real in replace(batches, examples=some).whole(self._micro_batch):
            found = reply_log_probs(replica.model, batch, device).cpu()
            if real:
                self.log_probs[name][batch.numbers] = found
            pulse.advance()
            done = min(len(numbers), done + len(batch.numbers) * replica.ranks.size)
            if replica.ranks.is_first and time.monotonic() - reported > _REPORT_SECONDS:
                reported = time.monotonic()
                say(f"reference  {done:,} of {len(numbers):,} {name} examples")

    def _check_weights(self, replica: Replica) -> None:
        """A longer budget needs the model of --from again, which may have changed since."""
        known = self.log_probs["train"]
        if not len(numbers := np.flatnonzero(~known[:, 0].isnan().numpy())[:1]):
            return
        examples = self._batches["train"].examples
        batch = examples.stored.batch(numbers, examples.context)
        found = reply_log_probs(replica.model, batch, replica.backend.device).cpu()
        if not torch.allclose(found, known[numbers], rtol=_SAME_WEIGHTS, atol=0.1):
            raise UserError(
                "--from: the model has changed since the run began, so it cannot be the reference "
                "for more examples. Restore it, or begin a run in another folder."
            )
