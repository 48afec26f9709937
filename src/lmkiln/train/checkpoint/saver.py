"""When checkpoints are saved, and the thread that writes them.

Weights and optimizer state do not change during the next step's forward and backward passes, so
the thread writes them from where they are, without a copy. Only the update waits, and only until
the operating system has the bytes. Flushing, checksums and pruning go on behind it.
"""

import shutil
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lmkiln.config.training import CheckpointSettings, ScheduleSettings
from lmkiln.errors import UserError
from lmkiln.ops.tensor_files import write_tensors
from lmkiln.train.checkpoint.checkpoints import Checkpoint, Checkpoints, seal
from lmkiln.train.checkpoint.state import MODEL, TrainingState
from lmkiln.train.clock import Span
from lmkiln.train.optim import schedules
from lmkiln.train.optim.parameters import base_weights
from lmkiln.train.progress import EarlierBest

Export = Callable[[Mapping[str, Any]], None]  # Writes the model, from tensors or `JoinedTensor`s.


def saves_by_clock(seconds: float, write_seconds: float) -> int:
    """How many timed saves fall in so many seconds of training, including the final one."""
    count, elapsed = 1, _interval(0, 0)
    while elapsed < min(seconds, 1e7):
        count, elapsed = count + 1, elapsed + _interval(elapsed, write_seconds)
    return count


def _interval(elapsed: float, write_seconds: float) -> float:
    return max(30, min(900, elapsed / 10), 20 * write_seconds)


@dataclass
class Saver:
    checkpoints: Checkpoints
    state: TrainingState
    settings: CheckpointSettings
    schedule: ScheduleSettings
    export: Export
    budget: str
    owner: Mapping[str, Any]  # What identifies the run, its data and its tokenizer.
    earlier_best: EarlierBest = field(default_factory=EarlierBest)

    def __post_init__(self) -> None:
        self._ranks = self.state.replica.ranks
        self._thread = ThreadPoolExecutor(1, "lmkiln-save")
        self._saving: Future[None] | None = None
        self._weights_free = threading.Event()
        self._weights_free.set()
        self._saved_at = time.monotonic()
        self._write_seconds = 0.0
        self._copies_weights = bool(base_weights(self.state.replica.model))  # They are few.

    def start(self) -> None:
        """Finds what would keep a save from working now, rather than after minutes of training."""

        def check() -> None:
            self.state.values()
            if not self.checkpoints.folder.is_dir():
                raise UserError(
                    f"{self.checkpoints.folder}: rank {self._ranks.rank} cannot see this folder. "
                    "Put the run on a file system that all machines share."
                )

        self._ranks.gather(check, blames=False)

    def save_start(self) -> None:
        """Saves the starting weights as the best. It is timed, to estimate the save at the end."""
        began = time.perf_counter()
        timing = self.state.timing
        self._save([], export=not self.earlier_best.beats(self.state.progress))
        self.wait()
        timing.save = time.perf_counter() - began
        timing.startup += timing.save

    def wants_to_save(self) -> bool:
        """Whether a timed save is due, or the last save failed and its error must be raised."""
        if self._saving and not self._saving.done():
            return False
        interval = _interval(self.state.timing.elapsed, self._write_seconds)
        by_clock = not self.settings.every and time.monotonic() - self._saved_at >= interval
        return by_clock or bool(self._saving and self._saving.exception())

    def after_step(self, spans: Mapping[str, Span], now: bool, leaving: bool) -> None:
        """Saves if there is a reason to. Every rank passes the same arguments."""
        progress = self.state.progress
        every = self.settings.every
        stable = schedules.stable_span(self.schedule, spans)
        tags = {
            "stable": stable is not None and stable.start < 1 - 1e-9,
            "epoch": self.settings.every_epoch and spans["epochs"].crosses_whole(),
            "periodic": bool(every and progress.step % every == 0),
        }
        last = leaving or progress.stop or progress.done == 1
        is_best = progress.best_step == progress.step and not self.earlier_best.beats(progress)
        decay_is_next = tags["stable"] and stable is not None and stable.crosses_whole()
        by_interval = now or tags["periodic"]
        if by_interval or last or is_best or decay_is_next or tags["epoch"]:
            began = time.perf_counter()
            last_is_best = not (progress.best or self.earlier_best.scores or progress.diverged)
            export = is_best or ((last or self.settings.with_model) and last_is_best)
            self._save([tag for tag in tags if tags[tag]], export)
            self.state.timing.steps += time.perf_counter() - began

    def _save(self, tags: list[str], export: bool) -> None:
        self.wait()
        state, replica = self.state, self.state.replica
        live = state.tensors()
        if self._ranks.rank >= replica.shards.size:  # The ranks before it hold the same.
            live = {}
        elif not self._ranks.is_first:  # The first rank writes whatever is not sharded.
            live = {name: live[name] for name in state.first_rows()}
        # A user's forward pass may update buffers or clamp weights, so those are copied.
        changes = getattr(replica.model, "forward_changes_weights", True) or self._copies_weights
        is_cpu = replica.backend.device.type == "cpu"  # From a GPU, all are copied.
        tensors = {
            name: x.to("cpu", copy=not is_cpu or (changes and name.startswith(MODEL)))
            for name, x in live.items()
        }
        own, others = state.values()
        values: dict[str, Any] = {"owner": self.owner, "tags": tags, "budget": self.budget}
        values["ranks"] = self._ranks.gather(lambda: own)
        if is_cpu:
            self._weights_free.clear()
        checkpoint = self.checkpoints.at(state.progress.step)
        self._saving = self._thread.submit(
            self._write, checkpoint, tensors | others, values, export
        )
        if not self.settings.background:
            self.wait()

    def release_weights(self) -> None:
        """Returns once the weights and the optimizer's state may change."""
        self._weights_free.wait()

    def wait(self) -> None:
        """Returns once the last save is whole, or raises its error."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def finish(self) -> None:
        try:
            self.wait()
        finally:
            self._thread.shutdown(wait=False)

    def _write(
        self,
        checkpoint: Checkpoint,
        tensors: dict[str, Tensor],
        values: dict[str, Any],
        export: bool,
    ) -> None:
        began = time.monotonic()
        sharded = self.state.replica.sharded

        def write_own() -> dict[str, str]:
            path = checkpoint.draft / f"rank-{self._ranks.rank}.safetensors"
            if not tensors:
                self._weights_free.set()
                return {}
            checkpoint.draft.mkdir(exist_ok=True)
            write_tensors(path, tensors)
            if self._copies_weights:  # Merging an adapter into its base takes long.
                self._weights_free.set()
            if export and not sharded:
                self.export(
                    {k.removeprefix(MODEL): v for k, v in tensors.items() if k.startswith(MODEL)}
                )
            tensors.clear()
            self._weights_free.set()
            return {path.name: seal(path)}

        def commit() -> None:
            checkpoint.commit(values, dict(item for part in files for item in part.items()))
            if export and sharded:
                self.export(checkpoint.tensors(MODEL))
            self.checkpoints.prune(self.settings, values["ranks"][0]["progress"]["best_step"])

        try:
            files = self._ranks.gather(write_own, saving=True)
            self._ranks.first(commit, saving=True)
        finally:
            self._weights_free.set()
            shutil.rmtree(checkpoint.draft, ignore_errors=True)
        self._saved_at = time.monotonic()
        self._write_seconds = self._saved_at - began
