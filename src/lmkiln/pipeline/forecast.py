"""`lmkiln.plan`: what a run would be, and the memory, disk and time that it would take."""

import os
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Unpack

import torch

from lmkiln.errors import UserError
from lmkiln.models.families import build_model
from lmkiln.ops import building, memory
from lmkiln.pipeline import costs, overview
from lmkiln.pipeline.beginning import Beginning, decide, model_for
from lmkiln.pipeline.data import find_data
from lmkiln.pipeline.fitting import training_memory
from lmkiln.pipeline.footprint import Footprint
from lmkiln.pipeline.layers import DEFAULT, TrainFlags, read_flags
from lmkiln.pipeline.objectives import objective_of
from lmkiln.pipeline.recipe import with_settings
from lmkiln.pipeline.rehearsal import rehearse, saving_seconds
from lmkiln.pipeline.run_folder import RunFolder
from lmkiln.pipeline.samples import sampled_tokens
from lmkiln.readers.paths import Data
from lmkiln.terminal import say, size_text, warn
from lmkiln.train.backend import Backend
from lmkiln.train.parameters import count_weights
from lmkiln.train.ranks import Ranks
from lmkiln.train.seeding import own_randomness

_IMPORT_SECONDS, _YEAR = 2.0, 365 * 86_400
_PAGED_IN_BYTES = 55 * 2**20  # Of PyTorch's libraries once it computes, and small objects.


def plan(
    data: Data,
    *,
    out: str | os.PathLike[str] | None = None,
    recipe: str | os.PathLike[str] = DEFAULT,
    val: Data | None = None,
    **flags: Unpack[TrainFlags],
) -> dict[str, Any]:
    """Returns what `lmkiln plan --json` prints. The keywords are those of `lmkiln.pretrain`.

    It tokenizes the data into the cache, and writes nothing to `out`.
    """
    given, place = read_flags(recipe, flags), Path(out or ".")
    folder = RunFolder(place := place.expanduser())
    if out is not None:
        folder.check_usable()
    if folder.is_run:
        warn(f"{place} holds a run, which train would continue at its size. This plans a new one.")
    building.begin()
    source, program = find_data(data, val, given), memory.held_bytes() + _PAGED_IN_BYTES
    alone = Backend.choose(given.train.device, given.train.precision)
    backend = replace(alone, ranks=Ranks(size=given.train.devices or 1))
    with own_randomness():
        # train will find the tokens in the cache.
        run = decide(given, source, backend, lambda: _IMPORT_SECONDS, checks=False)
        with torch.device("meta"):
            outline = build_model(run.config)
        objective = objective_of(run.plan, outline, run.store, Ranks())
        overview.show_plan(run, outline, source, objective)
        try:
            run.check_room(place)
        except UserError as error:
            warn(f"lmkiln train would refuse this run. {error}")
            step = run.work.step_seconds(run.rows, costs.measured_flops(alone))
            fits, seconds = False, run.plan.seconds or run.plan.steps * step
        else:
            fits, seconds = True, run.plan.seconds or _seconds(run, place)
    parts = run.footprint.memory() | {"program": program * (backend.device.type == "cpu")}
    result = {
        "corpus_tokens": round(run.extent.tokens(run.config.context)),
        "vocab_size": len(run.store.vocabulary),
        "model": run.plan.recipe.model.config,
        "parameters": count_weights(outline),
        "steps": run.plan.steps,
        "tokens": run.tokens,
        "epochs": run.epochs,
        "memory_bytes": parts,
        "peak_memory_bytes": sum(parts.values()),
        "disk_bytes": run.footprint.disk(run.saves(seconds), run.epochs),
        "seconds": seconds,
        "fits": fits,
    }
    _show(result, run.footprint)
    return result


def _seconds(run: Beginning, place: Path) -> float:
    """One device makes all the passes here. GPUs would share them; CPU ranks share cores."""
    plan, backend, began = run.plan, run.work.backend, time.perf_counter()
    recipe = with_settings(plan.recipe, {"train.shard": False})
    with training_memory(recipe, backend, run.footprint.total):
        model = model_for(plan, run.store)
        model.initialise()
        objective = objective_of(plan, model, run.store, Ranks())
        startup = time.perf_counter() - began
        times = rehearse(model, objective, recipe, replace(backend, ranks=Ranks()))
    devices = 1 if backend.device.type == "cpu" else backend.ranks.size
    work = (plan.steps - 1) * times.step + run.validations * times.validation
    seconds = _IMPORT_SECONDS + startup + times.first_step + work / devices
    seconds += sampled_tokens(plan.steps) * times.sample_token
    save = saving_seconds(run.footprint.checkpoint_bytes + run.footprint.model_bytes, place)
    # All but the last go on behind the steps, which lose most of that time to them.
    saves = run.saves(plan.steps * times.step / devices, save)
    return max(seconds + save * (1 + 0.75 * (saves - 1)), save * saves)


def _show(result: dict[str, Any], footprint: Footprint) -> None:
    parts = (f"{name} {size_text(size)}" for name, size in result["memory_bytes"].items() if size)
    checkpoint = size_text(footprint.checkpoint_bytes)
    ranks = footprint.work.backend.ranks.size
    peak = size_text(result["peak_memory_bytes"]) + f" for each of {ranks} ranks" * (ranks > 1)
    seconds = round(result["seconds"])
    duration = timedelta(seconds=seconds) if seconds < _YEAR else f"{seconds / _YEAR:,.1f} years"
    say(f"Memory      about {peak}: {', '.join(parts)}")
    say(f"Disk        {size_text(result['disk_bytes'])} at most, in checkpoints of {checkpoint}")
    say(f"Time        about {duration}")
