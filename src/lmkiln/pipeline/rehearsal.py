"""Times a few steps of a model that is then thrown away, to tell how long its run would take."""

import itertools
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lmkiln.files import nearest_existing
from lmkiln.models.family import TokenModel
from lmkiln.pipeline.fitting import updater_for
from lmkiln.pipeline.objectives import Objective
from lmkiln.pipeline.recipe import Recipe
from lmkiln.train.backend import Backend
from lmkiln.train.checkpoints import seal
from lmkiln.train.task import add_up

_SECONDS, _MOST_PASSES = 3.0, 2
_PROBE_BYTES = 2**29  # A disk takes a short burst faster than it takes a checkpoint.


@dataclass(frozen=True)
class Times:
    """In seconds."""

    first_step: float  # It may compile.
    step: float
    validation: float
    sample_token: float


def rehearse(model: TokenModel, objective: Objective, recipe: Recipe, backend: Backend) -> Times:
    micro_batch, task = recipe.train.micro_batch or 1, objective.task
    updater, steps = updater_for(model, recipe, backend), list[float]()
    replica, began = updater.replica, time.perf_counter()
    while len(steps) < 3 or time.perf_counter() - began - steps[0] < _SECONDS:
        start, parts = time.perf_counter(), objective.batches.at(len(steps), micro_batch)
        replica.tables.begin(len(steps))
        some, fetched = parts[:_MOST_PASSES], time.perf_counter()
        add_up(task.accumulate(replica, some, task.count(some), updater.loss_scale))
        skipped = (time.perf_counter() - fetched) * (len(parts) / len(some) - 1)
        updater.update(0.01).item()  # A share of the peak rate that needs no warm-up.
        replica.clear_gradients()
        steps.append(time.perf_counter() - start + skipped)
    validation = 0.0
    if held := objective.held_batches:
        some = list(itertools.islice(held.whole(micro_batch), 16))
        rows = sum(len(batch[0]) for batch, _ in some)
        validation = _timed(lambda: objective.held_task.evaluate(replica, some))
        validation *= len(held.examples) / rows
    write = objective.write_sample
    sample = _timed(lambda: write(8)) / 8 if write else 0.0
    return Times(steps[0], statistics.fmean(steps[1:]), validation, sample)


def saving_seconds(size: int, place: Path) -> float:
    """To write so many bytes near `place`, make them durable, and read them for their checksum.

    It is the median of three probes, since a flush may also wait for what was written before it.
    """
    existing = nearest_existing(place)
    block, blocks = os.urandom(min(size, 2**22)), math.ceil(min(size, _PROBE_BYTES) / 2**22)
    near = existing if os.access(existing, os.W_OK) else None

    def probe(path: Path) -> None:
        with path.open("wb") as stream:
            stream.writelines([block] * blocks)
        seal(path)

    with tempfile.TemporaryDirectory(prefix=".lmkiln-", dir=near) as folder:
        seconds = [_timed(partial(probe, Path(folder, name))) for name in "abc"]
    return statistics.median(seconds) * size / (blocks * len(block))


def _timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
