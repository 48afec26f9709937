"""One rank's part in pre-training a language model: from files to a job for the loop."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lmkiln.models.causal import CausalModel
from lmkiln.models.families import build_model, config_from_hf, config_to_hf
from lmkiln.models.family import TokenModel
from lmkiln.models.folder import save_model
from lmkiln.models.t5 import T5
from lmkiln.pipeline import overview
from lmkiln.pipeline.choosing import Wanted
from lmkiln.pipeline.costs import Work
from lmkiln.pipeline.data import Source, vocabulary_files
from lmkiln.pipeline.extents import extent_of
from lmkiln.pipeline.fitting import Job, backend_for, finished_summary, fit, in_planned_precision
from lmkiln.pipeline.objectives import mixing_for, objective_of, sampler_for
from lmkiln.pipeline.origin import Origin, find_model
from lmkiln.pipeline.planner import Planner
from lmkiln.pipeline.recipe import Recipe, with_settings
from lmkiln.pipeline.resuming import Claim
from lmkiln.pipeline.run_folder import Plan, RunFolder
from lmkiln.pipeline.samples import Samples
from lmkiln.store.tokens import TokenStore
from lmkiln.terminal import warn
from lmkiln.train.backend import Backend
from lmkiln.train.checkpoints import Checkpoints
from lmkiln.train.loop import Validation
from lmkiln.train.progress import Callback
from lmkiln.train.ranks import Ranks
from lmkiln.train.regularising import AdaptiveDropout
from lmkiln.train.seeding import own_randomness
from lmkiln.train.sparse import make_sparse
from lmkiln.vocab.load import saved_vocabulary
from lmkiln.vocab.vocabulary import Vocabulary

_WIDEST_SAMPLE = 10**6  # Each token of a sample takes a pass over the whole output layer.


@dataclass
class _Start:
    """What the first rank alone knows. The others get their weights from it."""

    vocabulary: Vocabulary | None = None
    origin: Origin | None = None
    is_new: bool = False  # Otherwise a checkpoint has the weights.


def train(recipe: Recipe, data: Source, folder: RunFolder, started: float) -> dict[str, Any]:
    """Returns the run's summary. `started` is when --minutes began, by `time.monotonic`."""
    ranks, start = Ranks.join(), _Start()
    backend = backend_for(recipe, ranks)
    with ExitStack() as stack, own_randomness():
        plan = ranks.first(
            lambda: _prepare(
                Claim(folder, recipe, data.identity, stack), data, backend, started, start
            )
        )
        if not isinstance(plan, Plan):
            return plan
        backend = in_planned_precision(backend, plan)
        vocabulary = start.vocabulary or saved_vocabulary(folder.vocabulary)
        # One rank on each machine fills its cache, and the others then find the tokens there.
        ranks.gather(lambda: ranks.local_rank == 0 and bool(data.store(vocabulary)))
        store = data.store(vocabulary)
        torch.manual_seed(recipe.train.seed)
        model = build_model(config_from_hf(plan.recipe.model.config or {}, str(folder.config)))
        if plan.recipe.tables.sparse and (samples := plan.recipe.tables.samples):
            make_sparse(model, sampler_for(store, model.config.vocab_size, samples))
        if plan.recipe.tables.traits:
            model.embedding.mixing = mixing_for(vocabulary, model.config.vocab_size)
        ranks.first(lambda: _fill(model, start, len(vocabulary)))
        summary = fit(_job(plan, folder, backend, model, store, started))
    if ranks.is_first:
        overview.show_summary(summary, folder, recipe.task.name)
    return summary


def _prepare(
    claim: Claim, data: Source, backend: Backend, started: float, start: _Start
) -> Plan | dict[str, Any]:
    """Fills in `start`, and returns the plan; or the summary, if the run has finished."""
    folder, recipe = claim.folder, claim.given

    def replan(plan: Plan) -> Plan:
        store = data.store(saved_vocabulary(folder.vocabulary))
        return Planner(plan.recipe, backend).lengthened(plan, store)

    if (plan := claim.recorded_plan(replan)) and folder.summary.exists() and folder.has_model:
        return finished_summary(folder)
    # Once there is a checkpoint, the model that the run began from may go.
    start.is_new = not (plan and Checkpoints(folder.checkpoints).all())
    if start.is_new and recipe.model.start:
        start.origin = find_model(recipe.model.start, recipe.model.config)
    if plan:
        began = max(path.stat().st_mtime for path in folder.vocabulary.iterdir())
        if any(
            path.is_file() and path.stat().st_mtime > began for path in vocabulary_files(recipe)
        ):
            warn(
                "--vocab has changed since the run began, and the run keeps the vocabulary that it "
                f"began with. To add words, begin another with --from {folder.path}."
            )
        return plan

    if (origin := start.origin) and recipe.model.config is None:
        recipe = with_settings(recipe, {"model.config": config_to_hf(origin.config)})
    planner = Planner(recipe, backend)
    rows = planner.architecture.fixed.get("vocab_size")
    inherited = origin.vocabulary if origin else None
    wanted = Wanted(recipe.vocab, planner.vocab_size, rows, inherited, recipe.task.name)
    start.vocabulary = vocabulary = data.vocabulary(wanted)
    plan = planner.plan(data.store(vocabulary), spent=time.monotonic() - started)
    if origin:
        origin.check_fits(config_from_hf(plan.recipe.model.config or {}, "the plan"))
    claim.begin(plan, lambda: vocabulary.save(folder.vocabulary))
    return plan


def _fill(model: TokenModel, start: _Start, tokens: int) -> None:
    if start.origin:
        start.origin.load_into(model, tokens)
    elif start.is_new:
        model.initialise()
    start.origin = None  # Its vocabulary may be large.


def _job(
    plan: Plan,
    folder: RunFolder,
    backend: Backend,
    model: TokenModel,
    store: TokenStore,
    started: float,
) -> Job[Any]:
    settings, ranks, vocabulary = plan.recipe.train, backend.ranks, store.vocabulary
    objective, validation = objective_of(plan, model, store, ranks), None
    if objective.held_batches:
        when = settings.validations or 1, plan.recipe.checkpoint.every_epoch
        validation = Validation(objective.held_task, objective.held_batches, *when)
    if ranks.is_first:
        overview.show_plan(plan, model, store, objective, backend)
    is_readable = vocabulary.kind != "numbers" and len(vocabulary) < _WIDEST_SAMPLE
    shows_samples = ranks.is_first and is_readable and not settings.shards_over(ranks.size)
    write = objective.write_sample
    callbacks: list[Callback] = [Samples(model, write)] if shows_samples and write else []
    if plan.recipe.model.adaptive_dropout and isinstance(model, T5 | CausalModel):
        most = max(getattr(model.config, name) for name in model.config.dropouts)
        callbacks.append(AdaptiveDropout(model.set_dropout, most))

    extent = extent_of(store, "train", plan.recipe.task)
    assert extent
    work = Work(model.config, extent.row(model.config.context), backend, plan.recipe.tables.samples)

    def export(weights: Mapping[str, Tensor]) -> None:
        save_model(folder.model, model, vocabulary, weights)

    return Job(
        plan=plan,
        folder=folder,
        backend=backend,
        model=model,
        task=objective.task,
        batches=objective.batches,
        validation=validation,
        export=export,
        callbacks=callbacks,
        started=started,
        flops_a_token=work.flops / sum(work.row),
    )
