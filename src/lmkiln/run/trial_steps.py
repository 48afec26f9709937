"""Times a few steps of a model that is then thrown away, to tell how long its run would take."""

import itertools
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lmkiln.files import nearest_existing
from lmkiln.models.model import Model
from lmkiln.run.job import updater_for
from lmkiln.run.setup import Setup
from lmkiln.train.checkpoint.checkpoints import seal
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.task import Tally

_SECONDS = 3.0
_MOST_MICRO_BATCHES = 2  # That are run in a step. The time of the rest is extrapolated.
_MICRO_BATCH_SECONDS = 0.5  # A longer micro-batch is cut down.
_PROBE_BYTES = 2**29  # A disk takes a short burst faster than it takes a checkpoint.


@dataclass(frozen=True)
class Times:
    """In seconds."""

    first_step: float  # It may compile.
    step: float
    validation: float
    sample_token: float


def time_steps(setup: Setup, model: Model[Any, Any]) -> Times:
    """On one device, with a few small micro-batches. The rest of a step is extrapolated."""
    micro_batch = _trial_micro_batch(setup)
    batch_size = min(setup.plan.train.batch_size, 2 * _MOST_MICRO_BATCHES * micro_batch)
    scale = setup.plan.train.batch_size / batch_size
    plan = setup.plan.with_settings({"train.batch_size": batch_size})
    backend = replace(setup.backend, ranks=Ranks())
    training = replace(setup, plan=plan).training(model, Ranks())
    task = training.task
    updater = updater_for(model, plan, backend, shapes_vary=not setup.objective.fills_context)
    steps: list[float] = []
    replica = updater.replica
    warm_since = math.inf
    while len(steps) < 3 or time.perf_counter() - warm_since < _SECONDS:
        start = time.perf_counter()
        parts = training.batches.at(len(steps), micro_batch)
        replica.sparse.begin(len(steps))
        some = parts[:_MOST_MICRO_BATCHES]
        fetched = time.perf_counter()
        Tally(task.accumulate(replica, some, task.count(some), updater.loss_scale))
        computed = time.perf_counter()
        whole = scale * (fetched - start + (computed - fetched) * len(parts) / len(some))
        updater.update(0.01).item()  # A fraction of the learning rate that needs no warm-up.
        replica.clear_gradients()
        steps.append(whole + time.perf_counter() - computed)
        warm_since = min(warm_since, time.perf_counter())
    validation = 0.0
    if training.validation:
        validation_task = training.validation_task or task
        affordable = (
            3 * _MICRO_BATCH_SECONDS * _MOST_MICRO_BATCHES / _seconds_of(setup, micro_batch)
        )
        count = max(1, min(16, int(affordable)))
        some = list(itertools.islice(training.validation.whole(micro_batch), count))
        validation = _timed(lambda: validation_task.evaluate(replica, some))
        validation *= max(1, setup.validation_tokens / validation_task.count(some)["tokens"])
    write = training.write_sample
    sample = _timed(lambda: write(8)) / 8 if write else 0.0
    return Times(steps[0], statistics.fmean(steps[1:]), validation, sample)


def _trial_micro_batch(setup: Setup) -> int:
    size = setup.plan.train.micro_batch
    while size > 1 and _seconds_of(setup, size) > _MICRO_BATCH_SECONDS:
        size //= 2
    return size


def _seconds_of(setup: Setup, sequences: int) -> float:
    """On one device, without a timer."""
    return setup.cost.nominal_seconds(sequences) * setup.backend.ranks.size


def saving_seconds(size: int, out: Path) -> float:
    """To write so many bytes near `out`, make them durable, and read them for their checksum.

    It is the median of three probes, since a flush may also wait for what was written before it.
    """
    existing = nearest_existing(out)
    block = os.urandom(min(size, 2**22))
    blocks = math.ceil(min(size, _PROBE_BYTES) / 2**22)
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
