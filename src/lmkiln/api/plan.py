"""`lmkiln.plan`: what a run would be, and the memory, disk and time that it would take."""

import os
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from lmkiln.api.arguments import open_data, recipe_for
from lmkiln.errors import UserError, explaining_memory
from lmkiln.models.model import Model
from lmkiln.models.table import build_model
from lmkiln.objectives.recipes import DEFAULT
from lmkiln.ops.machine import building, memory
from lmkiln.planning.resources import Resources
from lmkiln.readers.sources.inputs import Data, inputs_of
from lmkiln.run import overview
from lmkiln.run.adapter import adapt
from lmkiln.run.folder import RunFolder
from lmkiln.run.job import training_memory
from lmkiln.run.samples import sampled_tokens
from lmkiln.run.setup import Setup, set_up
from lmkiln.run.trial_steps import saving_seconds, time_steps
from lmkiln.terminal import say, size_text, warn
from lmkiln.train.backend import Backend
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.optim.parameters import count_weights
from lmkiln.train.seeding import own_randomness

_IMPORT_SECONDS = 2.0
_YEAR = 365 * 86_400
_PAGED_IN_BYTES = 55 * 2**20  # Of PyTorch's libraries once it computes, and small objects.


@explaining_memory()
def plan(
    data: Data,
    *,
    out: str | os.PathLike[str] | None = None,
    recipe: str | os.PathLike[str] = DEFAULT,
    val: Data | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """Returns what `lmkiln plan --json` prints. The keywords are those of `lmkiln.pretrain`.

    It tokenizes the data into the cache, and writes nothing to `out`.
    """
    data = inputs_of(data)
    given = recipe_for(recipe, data, flags)
    folder = RunFolder(Path(out or ".").expanduser())
    if out is not None:
        folder.check_usable()
    if folder.is_run:
        warn(
            f"{folder.path} holds a run, which train would continue at its size. "
            "This plans a new one."
        )
    building.begin()
    dataset = open_data(data, val, given)
    program = memory.held_bytes() + _PAGED_IN_BYTES
    alone = Backend.choose(given.train.device, given.train.precision)
    backend = replace(alone, ranks=Ranks(size=given.train.devices or 1))
    with own_randomness():
        # train will find the tokens in the cache.
        setup = set_up(given, dataset, backend, lambda: _IMPORT_SECONDS, checks=False)
        with torch.device("meta"):
            meta_model = build_model(setup.config, setup.objective.head)
            _adapt(meta_model, setup)
        overview.show_plan(setup, meta_model, dataset, setup.training(meta_model, Ranks()))
        try:
            setup.check_room(folder.path)
        except UserError as error:
            warn(f"lmkiln train would refuse this run. {error}")
            flops = alone.hardware(measured=True).measured_flops
            step = setup.cost.step_seconds(setup.plan.train.batch_size, flops)
            fits = False
            seconds = setup.plan.seconds or setup.plan.steps * step
        else:
            fits = True
            seconds = setup.plan.seconds or _seconds(setup, folder.path)
    parts = setup.resources.memory() | {"program": program if backend.device.type == "cpu" else 0}
    result = {
        "corpus_tokens": round(setup.size.train.tokens(setup.config.context)),
        "vocab_size": len(setup.store.tokenizer),
        "model": setup.plan.model.config,
        "parameters": count_weights(meta_model),
        "steps": setup.plan.steps,
        "tokens": setup.tokens,
        "epochs": setup.epochs,
        "memory_bytes": parts,
        "peak_memory_bytes": sum(parts.values()),
        "disk_bytes": setup.resources.disk(setup.saves(seconds), setup.epochs),
        "seconds": seconds,
        "fits": fits,
    }
    _show(result, setup.resources)
    return result


def _adapt(model: Model[Any, Any], setup: Setup) -> None:
    if setup.base and setup.plan.lora.rank:
        adapt(model, setup, len(setup.base.tokenizer))


def _seconds(setup: Setup, out: Path) -> float:
    """A time estimate from trial steps on one device. More GPUs divide it; CPU ranks do not."""
    plan, backend = setup.plan, setup.backend
    began = time.perf_counter()
    with training_memory(replace(plan.train, shard=False), backend, setup.resources.total):
        model = setup.model()
        model.initialise()
        _adapt(model, setup)
        startup = time.perf_counter() - began
        times = time_steps(setup, model)
    devices = 1 if backend.device.type == "cpu" else backend.ranks.size
    work = (plan.steps - 1) * times.step + setup.validations * times.validation
    seconds = _IMPORT_SECONDS + startup + times.first_step + work / devices
    seconds += sampled_tokens(plan.steps) * times.sample_token
    save = saving_seconds(setup.resources.checkpoint_bytes + setup.resources.model_bytes, out)
    # All but the last save run in the background, where they still cost most of their time.
    saves = setup.saves(plan.steps * times.step / devices, save)
    return max(seconds + save * (1 + 0.75 * (saves - 1)), save * saves)


def _show(result: dict[str, Any], resources: Resources) -> None:
    parts = (f"{name} {size_text(size)}" for name, size in result["memory_bytes"].items() if size)
    checkpoint = size_text(resources.checkpoint_bytes)
    ranks = resources.cost.hardware.ranks
    peak = size_text(result["peak_memory_bytes"])
    if ranks > 1:
        peak += f" for each of {ranks} ranks"
    seconds = round(result["seconds"])
    duration = timedelta(seconds=seconds) if seconds < _YEAR else f"{seconds / _YEAR:,.1f} years"
    say(f"Memory      about {peak}: {', '.join(parts)}")
    say(f"Disk        {size_text(result['disk_bytes'])} at most, in checkpoints of {checkpoint}")
    say(f"Time        about {duration}")
