"""One rank's part in pre-training a language model: from files to a job for the loop."""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lmkiln.models.causal import CausalModel
from lmkiln.models.family import TokenModel
from lmkiln.models.folder import save_model
from lmkiln.models.licence import Licence
from lmkiln.models.t5 import T5
from lmkiln.pipeline import overview
from lmkiln.pipeline.beginning import Beginning, decide, model_for
from lmkiln.pipeline.data import Source, Store
from lmkiln.pipeline.fitting import (
    Job,
    backend_for,
    finished_summary,
    fit,
    in_planned_precision,
    training_memory,
)
from lmkiln.pipeline.objectives import objective_of
from lmkiln.pipeline.origin import Origin, find_model
from lmkiln.pipeline.planner import Planner
from lmkiln.pipeline.recipe import Recipe
from lmkiln.pipeline.resuming import Claim
from lmkiln.pipeline.run_card import finish_card, keep_licence, write_run_card
from lmkiln.pipeline.run_folder import Plan, RunFolder
from lmkiln.pipeline.samples import Samples
from lmkiln.pipeline.starting_files import starting_fingerprints
from lmkiln.reports.history import History
from lmkiln.store.seen import read_seen
from lmkiln.store.tokens import TokenStore
from lmkiln.train.backend import Backend
from lmkiln.train.checkpoints import Checkpoints
from lmkiln.train.loop import Validation
from lmkiln.train.progress import Callback
from lmkiln.train.ranks import Ranks
from lmkiln.train.regularising import AdaptiveDropout
from lmkiln.train.seeding import own_randomness
from lmkiln.vocab.load import saved_vocabulary
from lmkiln.vocab.vocabulary import Vocabulary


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
        plan = ranks.first(lambda: _prepare(folder, recipe, data, backend, started, start, stack))
        if not isinstance(plan, Plan):
            return plan
        backend = in_planned_precision(backend, plan)
        vocabulary = start.vocabulary or saved_vocabulary(folder.vocabulary)
        # One rank on each machine fills its cache, and the others then find the tokens there.
        ranks.gather(lambda: ranks.local_rank == 0 and bool(data.store(vocabulary)))
        store = data.store(vocabulary)
        torch.manual_seed(recipe.train.seed)
        run = Beginning(plan, store, backend, recipe)
        stack.enter_context(training_memory(recipe, backend, run.footprint.total))
        model = model_for(plan, store)
        ranks.first(lambda: _fill(model, start, len(vocabulary)))
        if ranks.is_first:
            stack.callback(finish_card, folder)
        summary = fit(_job(run, folder, data, model, started))
    if ranks.is_first:
        overview.show_summary(summary, folder, recipe.task.name)
    return summary


def _prepare(
    folder: RunFolder,
    recipe: Recipe,
    data: Source,
    backend: Backend,
    started: float,
    start: _Start,
    stack: ExitStack,
) -> Plan | dict[str, Any]:
    """Fills in `start`, and returns the plan; or the summary, if the run has finished."""

    def own_store() -> TokenStore:
        start.vocabulary = start.vocabulary or saved_vocabulary(folder.vocabulary)
        return data.store(start.vocabulary)

    def reread(plan: Plan) -> Plan:
        return Planner(plan.recipe, backend).with_new_split(plan, own_store())

    def replan(plan: Plan) -> Plan:
        store = own_store()
        longer = Planner(plan.recipe, backend).lengthened(plan, store)
        Beginning(longer, store, backend, recipe).check_disk(folder.path)
        return longer

    claim = Claim(
        folder,
        recipe,
        data.identity,
        stack,
        reread=None if isinstance(data, Store) else reread,
        starting_files=lambda: starting_fingerprints(recipe, start.origin),
    )
    if not (plan := claim.recorded_plan(replan)):
        run = decide(recipe, data, backend, lambda: time.monotonic() - started)
        run.check_room(folder.path)
        start.vocabulary, start.origin, start.is_new = run.store.vocabulary, run.origin, True
        licence = run.origin.licence() if run.origin else None
        claim.begin(run.plan, lambda: _write_beginning(folder, run, licence))
        return run.plan
    if folder.summary.exists() and folder.has_model:
        return finished_summary(folder)
    # Once there is a checkpoint, the model that the run began from may go.
    start.is_new = not Checkpoints(folder.checkpoints).all()
    if start.is_new and recipe.model.start:
        start.origin = find_model(recipe.model.start, recipe.model.config)
    return plan


def _write_beginning(folder: RunFolder, run: Beginning, licence: Licence | None) -> None:
    """All that the run needs of its store and its base model, which may be gone later."""
    run.store.vocabulary.save(folder.vocabulary)
    keep_licence(folder, licence)
    if seen := read_seen(run.store.folder):
        base = run.origin.run if run.origin else None
        earlier = read_seen(base.path) if base else None
        (seen.union(earlier) if earlier else seen).save(folder.path)


def _fill(model: TokenModel, start: _Start, tokens: int) -> None:
    if start.origin:
        start.origin.load_into(model, tokens)
    elif start.is_new:
        model.initialise()
    start.origin = None  # Its vocabulary may be large.


def _job(
    run: Beginning, folder: RunFolder, data: Source, model: TokenModel, started: float
) -> Job[Any]:
    plan, recipe, ranks = run.plan, run.plan.recipe, run.backend.ranks
    objective, validation, history = objective_of(plan, model, run.store, ranks), None, History()
    if objective.held_batches:
        when = recipe.train.validations or 1, recipe.checkpoint.every_epoch
        sampled = overview.samples_validation(run)
        validation = Validation(objective.held_task, objective.held_batches, *when, sampled)
    if ranks.is_first:
        history.facts = overview.show_plan(run, model, data, objective)
    write = objective.write_sample
    callbacks: list[Callback] = [Samples(model, write, history)] if write else []
    if recipe.model.adaptive_dropout and isinstance(model, T5 | CausalModel):
        callbacks.append(AdaptiveDropout(model.set_dropout, model.config.most_dropout))

    def export(weights: Mapping[str, Tensor]) -> None:
        save_model(folder.model, model, run.store.vocabulary, weights)
        write_run_card(folder, folder.model, history)

    return Job(
        plan=plan,
        folder=folder,
        backend=run.backend,
        model=model,
        task=objective.task,
        batches=objective.batches,
        validation=validation,
        export=export,
        callbacks=callbacks,
        started=started,
        flops_a_token=run.work.flops / sum(run.work.row),
        history=history,
        validates_start=recipe.model.start is not None,
        chance_loss=math.log(max(model.config.vocab_size, run.rows)),
    )
