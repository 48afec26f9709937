"""The training loop."""

import errno
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch

from lmkiln import signals
from lmkiln.config.training import ScheduleSettings
from lmkiln.errors import SmallerMicroBatchError, UserError, is_out_of_memory
from lmkiln.ops.machine import cores
from lmkiln.terminal import mute_lost_streams, warn
from lmkiln.train.batches import Batch, Batches
from lmkiln.train.checkpoint.saver import Saver
from lmkiln.train.clock import Clock, Span
from lmkiln.train.distributed.replica import Replica
from lmkiln.train.divergence import DivergedError, DivergenceCheck
from lmkiln.train.optim import schedules
from lmkiln.train.optim.updater import Updater
from lmkiln.train.progress import Callback, Criterion, Progress, Timing
from lmkiln.train.seeding import reseed, seed_of
from lmkiln.train.task import Counts, Outputs, Tally, Task

T = TypeVar("T")


@dataclass(frozen=True)
class Validation(Generic[Batch]):
    task: Task[Batch]
    batches: Batches[Batch]
    times: float  # Spread evenly over the run. There is always one at its end.
    every_epoch: bool = False  # In addition to those.
    sampled: bool = False  # Whether `batches` are a part of the validation data.

    def is_due(self, spans: Mapping[str, Span]) -> bool:
        ends_epoch = self.every_epoch and spans["epochs"].crosses_whole()
        return ends_epoch or spans["run"].end == 1 or spans["run"].crosses_whole(self.times)


@dataclass(kw_only=True)
class Loop(Generic[Batch]):
    replica: Replica
    task: Task[Batch]
    batches: Batches[Batch]
    micro_batch: int
    validation: Validation[Batch] | None
    updater: Updater
    lr: float  # The peak learning rate, as it is logged.
    schedule: ScheduleSettings
    clock: Clock
    seed: int
    divergence: DivergenceCheck
    validates_start: bool = False  # Whether the starting weights may be the best.
    criterion: Criterion = field(default_factory=Criterion)
    pause_at: float = 1.0  # The fraction of the run after which it validates, saves and returns.
    saver: Saver | None = None
    callbacks: Sequence[Callback] = ()
    progress: Progress = field(default_factory=Progress)
    timing: Timing = field(default_factory=Timing)
    # On several ranks, these come with the vote after the step before, if its batches were ready.
    _own_counts: Counts | None = field(default=None, init=False)
    _counts: Counts | None = field(default=None, init=False)

    def fit(self) -> int:
        """Returns the signal that stopped the run, or else 0. Raises if it diverged."""
        progress = self.progress
        request = signals.StopRequest()
        self.replica.model.train()
        with signals.handling(request):
            has_new_best = self._validate_start()
            self.divergence.start()
            with self._started():
                if self.saver and has_new_best:
                    self.saver.save_start()
                try:
                    stopped_by = self._train(request)
                except DivergedError as error:
                    progress.diverged = str(error)
                    raise
        if progress.diverged:
            raise DivergedError(
                f"The run diverged: {progress.diverged}. Check the data, or begin a run in another "
                "folder with a lower learning rate."
            )
        return 0 if self._finished else stopped_by

    def score(self, validation: Validation[Batch]) -> dict[str, float]:
        """The metrics of the weights as they are."""
        began = time.perf_counter()
        task, batches = validation.task, validation.batches
        reseed(self.seed, "validation", device=self.replica.backend.device)
        totals = self._within_memory(
            lambda: task.evaluate(self.replica, batches.whole(self.micro_batch))
        )
        self.progress.val_tokens = int(totals.counts.get("tokens", 0))
        self.timing.last_validation = time.perf_counter() - began
        self.timing.validations += self.timing.last_validation
        return task.metrics(totals)

    def _validate_start(self) -> bool:
        """Whether the starting weights have just become the best."""
        progress = self.progress
        if not (self.validates_start and self.validation) or progress.step or progress.best:
            return False
        self._validate(self.validation)
        progress.val_loss_before = progress.best.get("loss")
        return bool(progress.best)

    def _train(self, request: signals.StopRequest) -> int:
        progress = self.progress
        stopped_by, span = 0, None
        while not (self._finished or self.is_paused or stopped_by):
            with self.timing.step():
                mute_lost_streams()  # A user's module or dataset may print.
                spans = self._step(span or self._first_span())
                if self.validation and (self.is_paused or self.validation.is_due(spans)):
                    self._validate(self.validation)
                self._call_back()
                if self.replica.backend.device.type == "cpu":
                    cores.watch.check()  # A user's module may call none of the kernels.
            with self.timing.ending_step():
                stopped_by, save, span = self._vote(request.signal)
            if self._finished:
                progress.diverged = self.divergence.verdict(progress, self.updater.failed_steps)
            if self.saver:
                self.saver.after_step(spans, now=save, leaving=bool(stopped_by) or self.is_paused)
        return stopped_by

    def _call_back(self) -> None:
        mute_lost_streams()
        for callback in self.callbacks:
            try:
                callback.after_step(self.progress)
            except OSError as error:  # It may have printed just as the terminal went.
                if not (error.errno in (errno.EPIPE, errno.EIO) and mute_lost_streams()):
                    raise

    @property
    def is_paused(self) -> bool:
        return self.pause_at <= self.progress.done and not self._finished

    @property
    def _finished(self) -> bool:
        return self.progress.done == 1 or self.progress.stop

    def _first_span(self) -> Span:
        start, end = self.clock.next_span(self.progress, self.timing)
        return Span(start, *self.replica.ranks.max(end))

    def _vote(self, signal: int) -> tuple[int, bool, Span | None]:
        """If any rank wants to stop or save, all do, so that none is left waiting.

        It is a steady step's one collective on the host, so it also settles the next step's span
        and counts. One rank alone finds its span later, and so allows for the time of a save.
        """
        ranks, progress = self.replica.ranks, self.progress
        start, end = self.clock.next_span(progress, self.timing)
        votes = signal, progress.stop, bool(self.saver and self.saver.wants_to_save()), end
        own = dict(sorted((self._own_counts or {}).items()))
        columns = ranks.exchange([*votes, *own.values()])
        agreed_signal, stop, save, end = map(max, columns[: len(votes)])
        self._counts = dict(zip(own, map(sum, columns[len(votes) :]), strict=True))
        progress.stop = bool(stop)
        return int(agreed_signal), bool(save), Span(start, end) if ranks.size > 1 else None

    def _prefetch(self, step: int) -> None:
        """A GPU is still at work on the step before."""
        is_cuda = self.replica.backend.device.type == "cuda"
        if is_cuda or self.replica.ranks.size > 1:
            with self.timing.waiting():
                parts = self.batches.prefetch(step, self.micro_batch, pins=is_cuda)
            self._own_counts = self.task.count(parts) if parts else None

    def _step(self, span: Span) -> Mapping[str, Span]:
        progress = self.progress
        ranks = self.replica.ranks
        step = progress.step
        parts = functools.cache(functools.partial(self.batches.at, step))  # By micro-batch size.
        with self.timing.waiting():
            ready = parts(self.micro_batch)
            counts = self._counts or ranks.sum(self.task.count(ready))
        undo = self.replica.undo_point()
        self.replica.sparse.begin(seed_of(self.seed, step))

        def accumulate() -> Sequence[Outputs]:
            undo()
            own = parts(self.micro_batch)
            reseed(self.seed, step, ranks.rank, device=self.replica.backend.device)
            return self.task.accumulate(self.replica, own, counts, self.updater.loss_scale)

        def closure() -> float:
            totals, _ = Tally.of_step(accumulate(), torch.zeros(()), ranks, counts)
            return self.task.metrics(totals)["loss"]

        outputs = self._within_memory(accumulate)
        spans = {
            "run": span,
            "steps": Span(step, step + 1),
            "epochs": Span(progress.epoch, self.batches.epochs_after(step + 1)),
            "tokens": Span(progress.tokens, progress.tokens + counts["tokens"]),
        }
        if self.saver:
            self.saver.release_weights()
        scheduled = spans | {"run": self.clock.scheduled(span, step)}
        multiplier = schedules.multiplier(self.schedule, scheduled)
        # Without targets there are no outputs, and momentum and decay must not move the weights.
        norm = self.updater.update(multiplier, closure) if outputs else torch.zeros(())
        self._prefetch(step + 1)
        totals, gradient_norm = Tally.of_step(outputs, norm, ranks, counts)
        metrics = self.task.metrics(totals) | {"gradient_norm": gradient_norm}
        progress.skipped_steps += not (outputs and math.isfinite(metrics["gradient_norm"]))
        if not self.updater.review(step + 1, metrics["loss"], metrics["gradient_norm"]):
            undo()
        if outputs:
            self.divergence.add_step(metrics["loss"], self.lr * multiplier)
        progress.step = step + 1
        progress.done = span.end
        progress.epoch = spans["epochs"].end
        progress.tokens = int(spans["tokens"].end)
        progress.lr = self.lr * multiplier
        progress.metrics = metrics
        progress.validation = {}
        return spans

    def _validate(self, validation: Validation[Batch]) -> None:
        progress = self.progress
        progress.validation = self.score(validation)
        if self.criterion.prefers(progress.validation, progress.best):
            progress.best, progress.best_step = progress.validation, progress.step

    def _within_memory(self, work: Callable[[], T]) -> T:
        """Repeats `work`, halving the micro-batch size, until it fits in device memory."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not (isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error)):
                    raise
                if self.micro_batch == 1:
                    raise UserError(
                        "Out of device memory at a micro-batch size of 1. Use a smaller model or "
                        "context, or set train.activation_checkpointing, or train.shard over "
                        "several devices."
                    ) from error
                self.micro_batch = math.ceil(self.micro_batch / 2)
                if self.replica.exchanging:
                    raise SmallerMicroBatchError(self.micro_batch) from error
            warn(f"Out of device memory. The batch stays, in micro-batches of {self.micro_batch}.")

    def _started(self) -> ExitStack:
        with ExitStack() as stack:
            stack.callback(self.batches.close)
            began = time.perf_counter()
            for callback in self.callbacks:
                callback.start(self.progress)
                stack.callback(callback.close)
            if not self.progress.step:
                self.timing.startup += time.perf_counter() - began
            if self.saver:
                self.saver.start()
                stack.callback(self.saver.finish)
            return stack.pop_all()
