"""`lmkiln.sweep`: `pretrain` for each combination of a grid, and a ranking."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from lmkiln.access import as_private_as
from lmkiln.api.arguments import open_data, recipe_for
from lmkiln.api.pretrain import private_sources, train_on
from lmkiln.api.report import write_folder_report
from lmkiln.cache import fingerprint
from lmkiln.config import values
from lmkiln.config.ranges import Devices
from lmkiln.config.recipe import Recipe, dotted, with_settings
from lmkiln.data.dataset import Dataset
from lmkiln.errors import UserError, explaining_memory
from lmkiln.files import check_vacant, explaining_writes
from lmkiln.ops.machine import building, host
from lmkiln.readers.sources.inputs import Data, Inputs, inputs_of, name_of
from lmkiln.reports.ranking import Ranking
from lmkiln.run.folder import MAY_CHANGE, RunFolder
from lmkiln.run.invocation import Invocation
from lmkiln.run.network_code import network_code
from lmkiln.run.result import Run
from lmkiln.run.setup import Setup, set_up
from lmkiln.run.starting_files import starting_fingerprints
from lmkiln.run.warnings import warnings_about
from lmkiln.sweeps.folders import sweep_groups
from lmkiln.sweeps.grid import Combination, combinations, command_line
from lmkiln.sweeps.record import Entry, SweepRecord, read_sweep
from lmkiln.sweeps.schedule import Schedule, environments, rank_flops
from lmkiln.sweeps.workers import Workers
from lmkiln.terminal import say, warn
from lmkiln.train.backend import Backend
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.seeding import own_randomness

_LARGER_BUDGET = 4  # Times the sweep's, in the winner's command.


@dataclass(frozen=True)
class _Options:
    seeds: values.Count
    jobs: Devices | None
    halving: bool


def sweep(
    data: Data,
    *,
    out: str | os.PathLike[str],
    grid: Mapping[str, Iterable[Any]] | None = None,
    seeds: int = 1,
    halving: bool = False,
    jobs: int | None = None,
    recipe: str | os.PathLike[str] | None = None,
    val: Data | None = None,
    **flags: Any,
) -> list[dict[str, Any]]:
    """Returns what `lmkiln sweep --json` prints. The same call again resumes it.

    `grid` maps a keyword of `pretrain`, or a setting's key, to its values. The other keywords are
    those of `pretrain`.
    """
    options = {"seeds": seeds, "jobs": jobs, "halving": halving}
    return ranked_sweep(data, Path(out), grid or {}, options, recipe, val, flags).rows()


@explaining_memory()
def ranked_sweep(
    data: Data,
    out: Path,
    grid: Mapping[str, Iterable[Any]],
    given_options: Mapping[str, Any],
    recipe: str | os.PathLike[str] | None,
    val: Data | None,
    flags: Mapping[str, Any],
) -> Ranking:
    options = values.decode(_Options, given_options)
    folder, inputs = RunFolder(out.expanduser()), inputs_of(data)
    held = None if val is None else inputs_of(val)
    if "WORLD_SIZE" in os.environ:
        raise UserError("A sweep starts its own processes. Run it without torchrun.")
    if callable(flags.get("model")):
        raise UserError('A sweep\'s runs are other processes. Pass model="FILE.py:NAME".')
    if not folder.is_sweep:
        check_vacant(folder.path, "a sweep")
    chosen = combinations(grid, options.seeds)
    recipes = [recipe_for(recipe, inputs, x.applied_to(flags)) for x in chosen]
    if len({x.task.meaning_of_metrics(x.train.batch_size or 0) for x in recipes}) > 1:
        raise UserError("--grid: its settings change what the loss means, so no score ranks them.")
    building.begin()
    datasets = _datasets(inputs, held, recipes)
    earlier = read_sweep(folder.path) if folder.is_sweep else None
    usual = len(chosen) // 2
    shared = _shared(recipe_for(recipe, inputs, flags), datasets[usual])
    starting_files = _starting_files(recipes)
    if earlier:
        _check_same(folder.path, earlier, shared, starting_files)
    setup = _prepared(recipes[usual], datasets[usual], earlier.vocab_size if earlier else None)
    record = earlier or SweepRecord(shared, setup.chosen_vocab_size)
    record.starting_files |= starting_files
    shares = environments(setup, len(chosen) * options.seeds, options.jobs)
    if any(x.budget.minutes for x in recipes) and not record.flops:
        record.flops = rank_flops(setup, shares[0])
    invocation = Invocation(vocab_size=record.vocab_size, flops=record.flops, scores_all=True)
    record.entries, runs = [], {}
    for combination, given, dataset in zip(chosen, recipes, datasets, strict=True):
        seeds = range(given.train.seed, given.train.seed + options.seeds)
        names = list(map(combination.run_name, seeds))
        command = _command(combination, given, inputs, held, {"recipe": recipe, **flags}, out)
        record.entries.append(Entry(combination.settings, names, command))
        for name, seed in zip(names, seeds, strict=True):
            seeded = with_settings(given, {"train.seed": seed})
            run = RunFolder(folder.path / name)
            runs[name] = partial(_train, seeded, dataset, run, invocation, starting_files)
    workers = Workers(shares)
    say(f"{len(runs):,} run(s) of {len(chosen):,} combination(s), {len(workers)} at a time.")
    sources = [x for pair in zip(recipes, datasets, strict=True) for x in private_sources(*pair)]
    with explaining_writes(folder.path), as_private_as(set(sources), folder.path):
        folder.path.mkdir(parents=True, exist_ok=True)
        if not earlier:  # Before the lock's file, which alone would mark a run.
            record.save(folder.path)
        with folder.locked(), workers.running():
            threads_vary = not (record.flops or (setup.given.train.devices or 1) > 1)
            cores = host.threads() if threads_vary and setup.backend.device.type == "cpu" else 0
            Schedule(folder.path, record, runs, workers, cores).run(options.halving)
            ranking = Ranking(sweep_groups(folder.path))
            write_folder_report(folder.path, ranking)
    if not ranking.winner:
        causes = [*record.errors.values(), *ranking.verdict()]
        raise UserError(f"{folder.path}: there is no winner. {causes[0]}")
    return ranking


def _datasets(inputs: Inputs, val: Inputs | None, recipes: Sequence[Recipe]) -> list[Dataset]:
    """Opened once, so that a file which is added meanwhile reaches no run."""
    opened: dict[object, Dataset] = {}
    datasets = []
    for x in recipes:
        key = x.data, x.vocab, x.general.data, x.model.start, x.train.incremental, x.train.replay
        if key not in opened:
            opened[key] = open_data(inputs, val, x)
        datasets.append(opened[key])
    return datasets


def _shared(recipe: Recipe, dataset: Dataset) -> dict[str, Any]:
    settings = {key: x for key, x in dotted(recipe).items() if not key.startswith(MAY_CHANGE)}
    data = fingerprint(sorted({x.split()[0] for x in dataset.identity.values()}))
    shared: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(settings | {"data": data}))
    return shared


def _starting_files(recipes: Iterable[Recipe]) -> dict[str, str]:
    found: dict[str, str] = {}
    for recipe in {(x.model.start, x.model.code, x.vocab.kind): x for x in recipes}.values():
        own = starting_fingerprints(recipe, None, network_code(recipe.model.code))
        found |= {f"{key} = {dotted(recipe)[key]}": digest for key, digest in own.items()}
    return found


def _check_same(
    folder: Path, record: SweepRecord, shared: Mapping[str, Any], files: Mapping[str, str]
) -> None:
    changes = [
        "other data" if key == "data" else f"{key} = {then}, and now it is {shared[key]}"
        for key, then in record.shared.items()
        if then != shared.get(key, then)
    ]
    changes += [
        f"other contents of {x}"
        for x in files
        if record.starting_files.get(x, files[x]) != files[x]
    ]
    if changes:
        raise UserError(
            f"{folder} was begun with {changes[0]}. Only the grid and the seeds may change. "
            "Put that back to resume it, or choose another --out."
        )


def _prepared(recipe: Recipe, dataset: Dataset, vocab_size: int | None) -> Setup:
    """Tokenizes once, outside any run's budget, and finds what would keep all from starting."""
    backend = Backend.choose(recipe.train.device, recipe.train.precision)
    backend = replace(backend, ranks=Ranks(size=recipe.train.devices or 1))
    invocation = Invocation(vocab_size=vocab_size, scores_all=True)
    with own_randomness():
        code = network_code(recipe.model.code)
        setup = set_up(recipe, dataset, backend, float, code=code, invocation=invocation)
    if setup.size.validation is None:
        raise UserError("A sweep ranks its runs by validation. Hold some data out, or pass --val.")
    for warning in warnings_about(setup):
        warn(warning)
    return setup


def _command(
    combination: Combination,
    recipe: Recipe,
    inputs: Inputs,
    val: Inputs | None,
    flags: Mapping[str, Any],
    out: Path,
) -> str:
    keywords = combination.applied_to(flags)
    keywords["set"] = {k: x for k, x in keywords["set"].items() if not k.startswith("budget.")}
    keywords |= {name: x and _LARGER_BUDGET * x for name, x in vars(recipe.budget).items()}
    keywords |= {"val": val and list(map(name_of, val)), "out": f"{out}-best"}
    return command_line(list(map(name_of, inputs)), keywords)


def _train(
    recipe: Recipe,
    dataset: Dataset,
    folder: RunFolder,
    invocation: Invocation,
    starting_files: Mapping[str, str],
    pause_at: float,
    threads: int,
) -> Run:
    """In a worker."""
    for name, _ in _starting_files([recipe]).items() - starting_files.items():
        raise UserError(f"{name}: has changed since the sweep began. Put it back, and resume.")
    if threads:
        torch.set_num_threads(threads)
    invocation = replace(invocation, started=Invocation().started, pause_at=pause_at)
    return train_on(recipe, dataset, folder, invocation)
