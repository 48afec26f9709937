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
from typing import Any

from torch import Tensor

from lmkiln.ops.tensor_files import write_tensors
from lmkiln.train import schedules
from lmkiln.train.checkpoints import Checkpoint, Checkpoints, seal
from lmkiln.train.clock import Span
from lmkiln.train.config import CheckpointSettings, ScheduleSettings
from lmkiln.train.state import MODEL, TrainingState

Export = Callable[[Mapping[str, Tensor]], None]  # Writes the model for use, from its weights.

_INTERVAL_SECONDS = 30, 900  # By the clock: a tenth of the run so far, within these.


class Saver:
    def __init__(
        self,
        checkpoints: Checkpoints,
        state: TrainingState,
        settings: CheckpointSettings,
        schedule: ScheduleSettings,
        export: Export,
        budget: str,
    ) -> None:
        self.checkpoints, self._state, self._ranks = checkpoints, state, state.replica.ranks
        self._settings, self._schedule, self._export, self._budget = (
            settings,
            schedule,
            export,
            budget,
        )
        self._thread = ThreadPoolExecutor(1, "lmkiln-save")
        self._saving: Future[None] | None = None
        self._weights_free = threading.Event()
        self._weights_free.set()
        self._saved_at, self._write_seconds = time.monotonic(), 0.0

    def start(self) -> None:
        """Finds state that cannot be saved now, rather than after the first minutes of work."""
        self._ranks.gather(self._state.values)

    def wants_turn(self) -> bool:
        """Whether the clock calls for a save, or the last one failed and must be heard of."""
        if self._saving and not self._saving.done():
            return False
        shortest, longest = _INTERVAL_SECONDS
        interval = max(
            shortest, min(longest, self._state.timing.elapsed / 10), 20 * self._write_seconds
        )
        by_clock = not self._settings.every and time.monotonic() - self._saved_at >= interval
        return by_clock or bool(self._saving and self._saving.exception())

    def after_step(self, spans: Mapping[str, Span], now: bool, leaving: bool) -> None:
        """Saves if there is a reason to. Every rank passes the same arguments."""
        progress, every = self._state.progress, self._settings.every
        stable = schedules.stable_span(self._schedule, spans)
        tags = {
            "stable": stable is not None and stable.start < 1 - 1e-9,
            "epoch": self._settings.every_epoch and spans["epochs"].crosses_whole(),
        }
        last = leaving or progress.stop or progress.done == 1
        is_best = progress.best_step == progress.step
        decay_is_next = tags["stable"] and stable is not None and stable.crosses_whole()
        if (
            now
            or last
            or is_best
            or decay_is_next
            or tags["epoch"]
            or (every and progress.step % every == 0)
        ):
            began = time.perf_counter()
            self.save(
                [tag for tag in tags if tags[tag]], export=is_best or (last and not progress.best)
            )
            self._state.timing.steps += time.perf_counter() - began

    def save(self, tags: list[str], export: bool) -> None:
        self.wait()
        state = self._state
        tensors = state.tensors()
        if not self._ranks.is_first:  # The first rank writes whatever is not sharded.
            tensors = {name: tensors[name] for name in state.first_rows()}
        # A GPU's tensors have to be copied to the host, and a forward pass may change a buffer.
        buffers = {MODEL + name for name, _ in state.replica.model.named_buffers()}
        tensors = {name: tensor.to("cpu", copy=name in buffers) for name, tensor in tensors.items()}
        values = {"tags": tags, "budget": self._budget, "ranks": self._ranks.gather(state.values)}
        self._weights_free.clear()
        checkpoint = self.checkpoints.at(state.progress.step)
        self._saving = self._thread.submit(self._write, checkpoint, tensors, values, export)
        if not self._settings.background:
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
        began, sharded = time.monotonic(), self._state.replica.sharded

        def write_own() -> dict[str, str]:
            path = checkpoint.draft / f"rank-{self._ranks.rank}.safetensors"
            if not tensors:
                self._weights_free.set()
                return {}
            checkpoint.draft.mkdir(parents=True, exist_ok=True)
            write_tensors(path, tensors)
            if export and not sharded:
                self._export(
                    {k.removeprefix(MODEL): v for k, v in tensors.items() if k.startswith(MODEL)}
                )
            tensors.clear()
            self._weights_free.set()
            return {path.name: seal(path)}

        def commit() -> None:
            checkpoint.commit(values, dict(item for part in files for item in part.items()))
            if export and sharded:
                self._export(checkpoint.whole_tensors(MODEL))
            self.checkpoints.prune(self._settings.keep, values["ranks"][0]["progress"]["best_step"])

        try:
            files = self._ranks.gather(write_own, saving=True)
            self._ranks.first(commit, saving=True)
        finally:
            self._weights_free.set()
            shutil.rmtree(checkpoint.draft, ignore_errors=True)
        self._saved_at = time.monotonic()
        self._write_seconds = self._saved_at - began
