"""`lmkiln.plan`: what a run would be, and the memory, disk and time that it would take."""

import os
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from lmkiln.api.arguments import open_data, recipe_for, without_factory
from lmkiln.config.gpus import Gpu, gpu_named
from lmkiln.config.recipe import with_settings
from lmkiln.config.training import TrainSettings
from lmkiln.errors import UserError, explaining_memory
from lmkiln.models.model import Model
from lmkiln.ops.machine import building, memory
from lmkiln.ops.machine.hardware import within_cpu_quota
from lmkiln.planning.layout import check_shard_size
from lmkiln.planning.resources import Resources
from lmkiln.readers.sources.inputs import Data, inputs_of
from lmkiln.run import overview
from lmkiln.run.adapter import adapt
from lmkiln.run.folder import RunFolder
from lmkiln.run.growth import NothingNewError
from lmkiln.run.job import training_memory
from lmkiln.run.network_code import network_code
from lmkiln.run.samples import sampled_tokens
from lmkiln.run.setup import Setup, planner_for, set_up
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
    recipe: str | os.PathLike[str] | None = None,
    val: Data | None = None,
    hardware: str | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """Returns what `lmkiln plan --json` prints. The keywords are those of `lmkiln.pretrain`.

    It tokenizes the data into the cache, and writes nothing to `out`. `hardware` names a GPU that
    is not here, of which there are `devices`.
    """
    gpu = gpu_named(hardware) if hardware else None
    data = inputs_of(data)
    flags, factory = without_factory(flags)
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
    try:
        dataset = open_data(data, val, given)
    except NothingNewError as error:
        warn(f"{error} This plans that.")
        dataset = open_data(data, val, given := with_settings(given, {"train.incremental": False}))
    program = memory.held_bytes() + _PAGED_IN_BYTES
    backend = _backend(given.train, gpu)
    with own_randomness(), within_cpu_quota():
        # train will find the tokens in the cache.
        code = network_code(factory or given.model.code)
        setup = set_up(given, dataset, backend, lambda: _IMPORT_SECONDS, trains=False, code=code)
        with torch.device("meta"):
            meta_model = setup.plain_model()
            _adapt(meta_model, setup)
        overview.show_plan(setup, meta_model, dataset, setup.training(meta_model, Ranks()))
        try:
            setup.resources.check_memory()
            if not gpu:
                setup.check_disk(folder.path)
            fits = True
        except UserError as error:
            warn(f"lmkiln train would refuse this run. {error}")
            fits = False
        seconds, source = _seconds(setup, folder.path, can_try=fits and not gpu)
    parts = setup.resources.memory()
    if backend.device.type == "cpu":
        parts["program"] = program
    train = setup.plan.train
    result = {
        "corpus_tokens": round(setup.size.train.tokens(setup.config.context)),
        "vocab_size": len(setup.store.tokenizer),
        "model": setup.plan.model.config,
        "parameters": count_weights(meta_model),
        "steps": setup.plan.steps,
        "tokens": setup.tokens,
        "epochs": setup.epochs,
        "batch_size": train.batch_size,
        "micro_batch": train.micro_batch,
        "step_tokens": round(setup.tokens / setup.plan.steps),
        "lr": setup.plan.optimizer.lr,
        "lora": setup.plan.lora.rank,
        "hardware": str(backend),
        "devices": backend.ranks.size,
        "shards": setup.cost.layout.shards,
        "activation_checkpointing": setup.cost.layout.recomputed,
        "ends_early": setup.plan.ends_early,
        "memory_bytes": parts,
        "peak_memory_bytes": sum(parts.values()),
        "host_memory_bytes": setup.resources.host_bytes if backend.device.type == "cuda" else None,
        "disk_bytes": setup.resources.disk(setup.saves(seconds), setup.epochs),
        "seconds": seconds,
        "fits": fits,
        "estimates": _estimates(setup, source),
    }
    _show(result, setup.resources, source)
    return result


def _backend(train: TrainSettings, gpu: Gpu | None) -> Backend:
    count = train.devices or 1
    check_shard_size(train, count)
    if not gpu:
        return replace(Backend.choose(train.device, train.precision), ranks=Ranks(size=count))
    if train.device not in ("auto", "cuda"):
        raise UserError(f"--hardware plans for a GPU. Leave out --device {train.device}.")
    return Backend.describing(gpu, count, train.precision)


def _estimates(setup: Setup, source: str) -> list[str]:
    """The keys whose values are neither counted nor given."""
    keys = ["memory_bytes", "peak_memory_bytes", "disk_bytes", "fits"]
    if setup.backend.device.type == "cuda":
        keys += ["host_memory_bytes", "shards", "micro_batch", "activation_checkpointing"]
    if source:
        keys.append("seconds")
    lacks_tokenizer = setup.base and setup.base.is_only_config
    if lacks_tokenizer:
        keys += ["corpus_tokens", "vocab_size"]
    if lacks_tokenizer or (setup.plan.seconds and not setup.plan.ends_early):
        keys += ["steps", "tokens", "epochs"]
    return keys


def _adapt(model: Model[Any, Any], setup: Setup) -> None:
    if setup.base and setup.plan.lora.rank:
        adapt(model, setup, len(setup.base.tokenizer))


def _seconds(setup: Setup, out: Path, can_try: bool) -> tuple[float, str]:
    """The run's time, and what that is estimated from, unless it is the budget."""
    plan, backend = setup.plan, setup.backend
    if plan.seconds and not plan.ends_early:
        return plan.seconds, ""
    if can_try and (backend.device.type == "cpu" or setup.cost.layout.shards == 1):
        seconds, source = _tried_seconds(setup, out), "trial steps"
    else:
        planner = planner_for(setup.given, backend, timed=False)
        planner = replace(planner, hardware=backend.hardware(measured=True))
        seconds = _IMPORT_SECONDS + planner.estimated_seconds(plan, setup.cost)
        source = "the data sheet" if backend.described else "the speed of a matmul"
        source += ", without compiling, loading and saving"
    return min(seconds, plan.seconds or seconds), source


def _tried_seconds(setup: Setup, out: Path) -> float:
    """From trial steps on one device. More GPUs divide it; CPU ranks do not."""
    exchanging = setup.cost.exchange_seconds(1)
    setup = replace(setup, plan=setup.plan.with_settings({"train.shard": False}))
    plan, backend = setup.plan, setup.backend
    began = time.perf_counter()
    with training_memory(plan.train, backend, setup.resources.total):
        model = setup.model()
        model.initialise()
        _adapt(model, setup)
        startup = time.perf_counter() - began
        times = time_steps(setup, model)
    devices = 1 if backend.device.type == "cpu" else backend.ranks.size
    step = max(times.step, exchanging * devices)
    work = (plan.steps - 1) * step + setup.validations * times.validation
    seconds = _IMPORT_SECONDS + startup + times.first_step + work / devices
    seconds += sampled_tokens(plan.steps) * times.sample_token
    save = saving_seconds(setup.resources.checkpoint_bytes + setup.resources.model_bytes, out)
    # All but the last save run in the background, where they still cost most of their time.
    saves = setup.saves(plan.steps * times.step / devices, save)
    return max(seconds + save * (1 + 0.75 * (saves - 1)), save * saves)


def _show(result: dict[str, Any], resources: Resources, source: str) -> None:
    parts = (f"{name} {size_text(size)}" for name, size in result["memory_bytes"].items() if size)
    checkpoint = size_text(resources.checkpoint_bytes)
    ranks = resources.cost.hardware.ranks
    peak = size_text(result["peak_memory_bytes"])
    if ranks > 1:
        peak += f" for each of {ranks} ranks"
    seconds = round(result["seconds"])
    duration = timedelta(seconds=seconds) if seconds < _YEAR else f"{seconds / _YEAR:,.1f} years"
    say(f"Memory      about {peak}: {', '.join(parts)}")
    if host := result["host_memory_bytes"]:
        say(f"Host        about {size_text(host)} of memory on each machine, to load and save")
    say(f"Disk        {size_text(result['disk_bytes'])} at most, in checkpoints of {checkpoint}")
    say(f"Time        about {duration}" + (f", from {source}" if source else ""))
    names = {
        "memory_bytes": "memory and disk",
        "shards": "the layout",
        "seconds": "time",
        "steps": "steps",
        "corpus_tokens": "tokens, since the model has no tokenizer",
    }
    estimates = ", ".join(name for key, name in names.items() if key in result["estimates"])
    say(f"Estimates   {estimates}. The other figures are counted")
