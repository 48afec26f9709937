"""One rank's part in pre-training a language model: from files to a job for the loop."""

import itertools
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lmkiln.models.causal import CausalModel
from lmkiln.models.families import build_model, config_from_hf, config_to_hf
from lmkiln.models.folder import save_model
from lmkiln.pipeline import overview
from lmkiln.pipeline.data import Files, Store, Wanted
from lmkiln.pipeline.fitting import Job, backend_for, finished_summary, fit, in_planned_precision
from lmkiln.pipeline.origin import Origin, find_model
from lmkiln.pipeline.planner import Planner
from lmkiln.pipeline.recipe import Recipe, with_settings
from lmkiln.pipeline.resuming import Claim
from lmkiln.pipeline.run_folder import Plan, RunFolder
from lmkiln.pipeline.samples import Samples
from lmkiln.store.tokens import TokenStore
from lmkiln.tasks.causal import CausalTask, OrderedWindows, Window, isolating_id, training_windows
from lmkiln.train.backend import Backend
from lmkiln.train.batches import SeekableBatches
from lmkiln.train.checkpoints import Checkpoints
from lmkiln.train.loop import Validation
from lmkiln.train.ranks import Ranks
from lmkiln.train.seeding import own_randomness
from lmkiln.vocab.vocabulary import Vocabulary


@dataclass(frozen=True)
class _Prepared:
    plan: Plan
    vocabulary: Vocabulary
    origin: Origin | None = None


def train(recipe: Recipe, data: Files | Store, folder: RunFolder, started: float) -> dict[str, Any]:
    """Returns the run's summary. `started` is when --minutes began, by `time.monotonic`."""
    ranks = Ranks.join()
    backend = backend_for(recipe, ranks)
    with ExitStack() as stack, own_randomness():
        prepared = ranks.first(
            lambda: _prepare(Claim(folder, recipe, data.identity, stack), data, backend, started)
        )
        if not isinstance(prepared, _Prepared):
            return prepared
        plan, backend = prepared.plan, in_planned_precision(backend, prepared.plan)
        # One rank on each machine fills its cache, and the others then find the tokens there.
        ranks.gather(lambda: ranks.local_rank == 0 and bool(data.store(prepared.vocabulary)))
        store = data.store(prepared.vocabulary)
        torch.manual_seed(recipe.train.seed)
        model = build_model(config_from_hf(plan.recipe.model.config or {}, str(folder.config)))
        if origin := prepared.origin:
            ranks.first(lambda: origin.load_into(model, len(store.vocabulary)))
        else:
            model.initialise()
        if ranks.is_first:
            overview.show_plan(plan, model, store, backend)
        summary = fit(_job(plan, folder, backend, model, store, started))
    if ranks.is_first:
        overview.show_summary(summary, folder)
    return summary


def _prepare(
    claim: Claim, data: Files | Store, backend: Backend, started: float
) -> _Prepared | dict[str, Any]:
    """Or the summary, if the run has finished."""
    folder, recipe = claim.folder, claim.given

    def replan(plan: Plan) -> Plan:
        store = data.store(Vocabulary.load(folder.vocabulary))
        return Planner(plan.recipe, backend).lengthened(plan, store)

    def find_origin() -> Origin | None:
        return find_model(recipe.model.start, recipe.model.config) if recipe.model.start else None

    if plan := claim.recorded_plan(replan):
        if folder.summary.exists() and folder.has_model:
            return finished_summary(folder)
        # Once there is a checkpoint, the model that the run began from may go.
        origin = None if Checkpoints(folder.checkpoints).all() else find_origin()
        return _Prepared(plan, Vocabulary.load(folder.vocabulary), origin)

    if (origin := find_origin()) and recipe.model.config is None:
        recipe = with_settings(recipe, {"model.config": config_to_hf(origin.config)})
    planner = Planner(recipe, backend)
    rows = planner.architecture.fixed.get("vocab_size")
    inherited = origin.vocabulary if origin else None
    vocabulary = data.vocabulary(Wanted(recipe.vocab, planner.vocab_size, rows, inherited))
    plan = planner.plan(data.store(vocabulary), spent=time.monotonic() - started)
    if origin:
        origin.check_fits(config_from_hf(plan.recipe.model.config or {}, "the plan"))
    claim.begin(plan, lambda: vocabulary.save(folder.vocabulary))
    return _Prepared(plan, vocabulary, origin)


def _job(
    plan: Plan,
    folder: RunFolder,
    backend: Backend,
    model: CausalModel,
    store: TokenStore,
    started: float,
) -> Job[Window]:
    settings, ranks, vocabulary = plan.recipe.train, backend.ranks, store.vocabulary
    context, isolating = model.config.context, isolating_id(model.config, vocabulary)
    tokens, held = store.parts["train"], store.parts.get("validation")
    assert settings.batch_size
    validation = None
    if held:
        windows = OrderedWindows(held, held.row_length(context), plan.validation_rows)
        batches = SeekableBatches(windows, settings.batch_size, ranks)
        validation = Validation(CausalTask(held, isolating), batches, settings.validations or 1)
    opening = (held or tokens).ids[1:9].tolist()
    prompt = list(itertools.takewhile(lambda token: token != vocabulary.boundary_id, opening))
    shows_samples = ranks.is_first and not settings.shards_over(ranks.size)

    def export(weights: Mapping[str, Tensor]) -> None:
        save_model(folder.model, model, vocabulary, weights)

    return Job(
        plan=plan,
        folder=folder,
        backend=backend,
        model=model,
        task=CausalTask(tokens, isolating),
        batches=SeekableBatches(
            training_windows(store, context, settings.seed), settings.batch_size, ranks
        ),
        validation=validation,
        export=export,
        callbacks=[Samples(model, vocabulary, prompt)]
        if shows_samples and vocabulary.kind != "numbers"
        else [],
        started=started,
    )
