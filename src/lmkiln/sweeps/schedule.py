"""Decides how many runs go at once, and takes them through the rungs of a sweep."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from lmkiln.errors import UserError
from lmkiln.ops.machine import host
from lmkiln.reports.history import read_history
from lmkiln.reports.ranking import Ranking
from lmkiln.run.folder import RunFolder
from lmkiln.run.result import Run
from lmkiln.run.setup import Setup
from lmkiln.sweeps import halving
from lmkiln.sweeps.folders import sweep_groups
from lmkiln.sweeps.record import SweepRecord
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

    def run(self, halves: bool) -> None:
        record = self.record
        record.save(self.folder)
        entries = record.entries
        for fraction in halving.rungs(len(entries)) if halves else ():
            self._advance([name for entry in entries for name in entry.runs], fraction)
            metric = Ranking(sweep_groups(self.folder)).metric or "loss"
            scores = [[self._score(x, fraction).get(metric) for x in own.runs] for own in entries]
            going_on = [entries[number] for number in halving.survivors(scores)]
            say(f"At {fraction:.0%} of the budget, {len(going_on)} of {len(entries)} go on.")
            entries = going_on
        self._advance([name for entry in entries for name in entry.runs], 1.0)

    def _score(self, name: str, fraction: float) -> Mapping[str, float]:
        return self.record.scores.get(name, {}).get(str(fraction), {})

    def _advance(self, names: Sequence[str], fraction: float) -> None:
        """A run that has failed is tried again in each launch. One that has diverged is not."""
        threads = self.cores and max(1, self.cores // min(len(self.workers), len(names) or 1))
        work = {
            name: functools.partial(self.runs[name], fraction, threads)
            for name in names
            if not self._is_settled(name, fraction)
        }
        for count, (name, result) in enumerate(self.workers.results(work), start=1):
            place = f"{count} of {len(work)}  {name}"
            if isinstance(result, UserError):
                self.record.errors[name] = str(result)
                warn(f"{place}: {result}")
            else:
                found = {x: result.summary.get(f"val_{x}") for x in ("loss", "bits_per_byte")}
                scores = {metric: x for metric, x in found.items() if x is not None}
                self.record.errors.pop(name, None)
                self.record.scores.setdefault(name, {})[str(fraction)] = scores
                so_far = f" at {fraction:.0%}" if fraction < 1 else ""
                say(f"{place}: validation loss {scores.get('loss', float('nan')):.4f}{so_far}")
            self.record.save(self.folder)

    def _is_settled(self, name: str, fraction: float) -> bool:
        run = RunFolder(self.folder / name)
        if not run.history.is_file():  # It has not begun, or has been removed.
            return False
        return bool(self._score(name, fraction)) or read_history(run.history).status == "diverged"
