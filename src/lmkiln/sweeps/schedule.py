"""Decides how many runs go at once, and takes them through the rungs of a sweep."""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from lmkiln.errors import UserError
from lmkiln.ops.machine import host
from lmkiln.reports.history import History, read_history
from lmkiln.reports.ranking import Ranking
from lmkiln.run.folder import RunFolder
from lmkiln.run.result import Run
from lmkiln.run.setup import Setup
from lmkiln.sweeps import halving
from lmkiln.sweeps.folders import sweep_groups
from lmkiln.sweeps.record import Entry, SweepRecord
from lmkiln.sweeps.workers import Workers
from lmkiln.terminal import say, warn

_OF_MEMORY = 0.5  # Other combinations may take more than the one that was planned.


def environments(setup: Setup, runs: int, jobs: int | None) -> list[dict[str, str]]:
    """One for each worker. Small runs on a core each do more than each in turn on all cores."""
    devices, cores = setup.backend.ranks.size, host.threads()
    gpus: list[str] = []
    if setup.backend.device.type == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        count = torch.cuda.device_count()
        gpus = visible[:count] if visible[0] else list(map(str, range(count)))
    elif setup.backend.device.type == "cpu" and not jobs:
        fitting = int(_OF_MEMORY * (host.total_bytes() or 2**33)) // setup.resources.total
        jobs = min(cores, fitting) // devices
    return _shares(min(runs, jobs or len(gpus) // devices) or 1, devices, cores, gpus)


def rank_flops(setup: Setup, environment: Mapping[str, str]) -> float:
    """In a worker that has that environment."""
    hardware = setup.backend.hardware(measured=True)
    share = int(environment["OMP_NUM_THREADS"]) / hardware.threads if hardware.is_cpu else 1
    return share * hardware.measured_flops


def _shares(jobs: int, devices: int, cores: int, gpus: Sequence[str]) -> list[dict[str, str]]:
    shares = [{"OMP_NUM_THREADS": str(max(1, cores // jobs // devices))} for _ in range(jobs)]
    for number, share in enumerate(shares if gpus else ()):
        first = number % max(1, len(gpus) // devices) * devices
        share["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[first : first + devices])
    return shares


@dataclass(frozen=True)
class Schedule:
    folder: Path
    record: SweepRecord
    runs: Mapping[str, Callable[[float, int], Run]]  # Each takes where to pause, and its threads.
    workers: Workers
    cores: int  # To divide anew among the runs of each rung. With 0, each worker keeps its own.
    _failed: set[str] = field(default_factory=set)  # In this launch. The next tries them again.

    def run(self, halves: bool) -> None:
        """A run that fails after a rung leaves its place to one that was stopped there."""
        record = self.record
        if halves:
            record.rungs = record.rungs or halving.rungs(len(record.entries))
        record.save(self.folder)
        failures = -1
        while failures < len(self._failed):
            failures, entries = len(self._failed), record.entries
            for fraction in record.rungs if halves else ():
                has_trained = self._advance(entries, fraction)
                before, entries = entries, self._survivors(entries, fraction)
                if has_trained:
                    say(f"At {fraction:.0%} of the budget, {len(entries)} of {len(before)} go on.")
            self._advance(entries, 1.0)

    def _survivors(self, entries: list[Entry], fraction: float) -> list[Entry]:
        metric = Ranking(sweep_groups(self.folder)).metric or "loss"

        def score(name: str) -> float | None:
            return (
                None
                if name in self._failed
                else halving.score_at(self._history(name), fraction, metric)
            )

        return [entries[n] for n in halving.survivors([list(map(score, x.runs)) for x in entries])]

    def _advance(self, entries: Sequence[Entry], fraction: float) -> bool:
        """Whether any run had yet to get so far."""
        names = [name for entry in entries for name in entry.runs]
        threads = self.cores and max(1, self.cores // min(len(self.workers), len(names) or 1))
        work = {
            name: functools.partial(self.runs[name], fraction, threads)
            for name in names
            if not self._is_settled(name, fraction)
        }
        for count, (name, result) in enumerate(self.workers.results(work), start=1):
            place = f"{count} of {len(work)}  {name}"
            if isinstance(result, UserError):
                self._failed.add(name)
                self.record.errors[name] = str(result)
                warn(f"{place}: {result}")
            else:
                self.record.errors.pop(name, None)
                so_far = f" at {fraction:.0%}" if fraction < 1 else ""
                say(
                    f"{place}: validation loss {result.summary['val_loss'] or math.nan:.4f}{so_far}"
                )
            self.record.save(self.folder)
        return bool(work)

    def _is_settled(self, name: str, fraction: float) -> bool:
        history = self._history(name)
        has_passed = fraction < 1 and history.done >= fraction and name not in self.record.errors
        has_ended = history.status == "diverged" or RunFolder(self.folder / name).summary.exists()
        return name in self._failed or has_ended or has_passed

    def _history(self, name: str) -> History:
        path = RunFolder(self.folder / name).history
        return read_history(path) if path.is_file() else History()
