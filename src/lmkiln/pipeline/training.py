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
from lmkiln.models.families import build_model, config_from_hf
from lmkiln.models.folder import save_model
from lmkiln.pipeline import overview
from lmkiln.pipeline.fitting import Job, backend_for, finished_summary, fit
from lmkiln.pipeline.planner import Planner
from lmkiln.pipeline.recipe import Recipe
from lmkiln.pipeline.resuming import Claim
from lmkiln.pipeline.run_folder import Plan, RunFolder
from lmkiln.pipeline.samples import Samples
from lmkiln.store.prepare import Sources, Survey, build_vocabulary, survey, tokenize
from lmkiln.store.tokens import TokenStore
from lmkiln.tasks.causal import CausalTask, OrderedWindows, ShuffledWindows, Window
from lmkiln.train.backend import Backend
from lmkiln.train.batches import SeekableBatches
from lmkiln.train.loop import Validation
from lmkiln.train.ranks import Ranks
from lmkiln.train.seeding import own_randomness
from lmkiln.vocab.vocabulary import Vocabulary


@dataclass(frozen=True)
class _Prepared:
    plan: Plan
    survey: Survey
    vocabulary: Vocabulary


def train(recipe: Recipe, sources: Sources, folder: RunFolder, started: float) -> dict[str, Any]:
    """Returns the run's summary. `started` is when --minutes began, by `time.monotonic`."""
    ranks = Ranks.join()
    backend = backend_for(recipe, None, ranks)
    with ExitStack() as stack, own_randomness():
        prepared = ranks.first(
            lambda: _prepare(Claim(folder, recipe, sources.files, stack), sources, backend, started)
        )
        if not isinstance(prepared, _Prepared):
            return prepared
        plan, backend = prepared.plan, backend_for(recipe, prepared.plan, ranks)

        def tokens() -> TokenStore:
            return tokenize(sources, prepared.survey, prepared.vocabulary)

        # One rank on each machine fills its cache, and the others then find the tokens there.
        ranks.gather(lambda: ranks.local_rank == 0 and bool(tokens()))
        store = tokens()
        torch.manual_seed(recipe.train.seed)
        model = build_model(config_from_hf(plan.recipe.model.config or {}, str(folder.config)))
        model.initialise()
        if ranks.is_first:
            overview.show_plan(plan, model, store, backend)
        summary = fit(_job(plan, folder, backend, model, store, started))
    if ranks.is_first:
        overview.show_summary(summary, folder)
    return summary


def _prepare(
    claim: Claim, sources: Sources, backend: Backend, started: float
) -> _Prepared | dict[str, Any]:
    """Or the summary, if the run has finished."""
    folder, recipe = claim.folder, claim.given

    def replan(plan: Plan) -> Plan:
        store = tokenize(sources, survey(sources), Vocabulary.load(folder.vocabulary))
        return Planner(plan.recipe, backend).lengthened(plan, store)

    if plan := claim.recorded_plan(replan):
        if folder.summary.exists() and folder.model.exists():
            return finished_summary(folder)
        return _Prepared(plan, survey(sources), Vocabulary.load(folder.vocabulary))

    planner, found = Planner(recipe, backend), survey(sources)
    vocabulary = build_vocabulary(
        sources, found, recipe.vocab.kind, planner.vocab_size(found.bytes)
    )
    store = tokenize(sources, found, vocabulary)
    plan = planner.plan(store, sources.validation is not None, spent=time.monotonic() - started)
    claim.begin(plan, lambda: vocabulary.save(folder.vocabulary))
    return _Prepared(plan, found, vocabulary)


def _job(
    plan: Plan,
    folder: RunFolder,
    backend: Backend,
    model: CausalModel,
    store: TokenStore,
    started: float,
) -> Job[Window]:
    settings, ranks, vocabulary = plan.recipe.train, backend.ranks, store.vocabulary
    context = model.config.context
    tokens, held = store.parts["train"], store.parts.get("validation")
    assert settings.batch_size
    validation = None
    if held:
        windows = OrderedWindows(held, context, plan.validation_rows)
        batches = SeekableBatches(windows, settings.batch_size, ranks)
        validation = Validation(CausalTask(held), batches, settings.validations or 1)
    opening = (held or tokens).ids[1:9].tolist()
    prompt = list(itertools.takewhile(lambda token: token != vocabulary.boundary_id, opening))
    has_whole_model = ranks.size == 1 or not settings.shard

    def export(weights: Mapping[str, Tensor]) -> None:
        save_model(folder.model, model, vocabulary, weights)

    return Job(
        plan=plan,
        folder=folder,
        backend=backend,
        model=model,
        task=CausalTask(tokens),
        batches=SeekableBatches(
            ShuffledWindows(tokens, context, settings.seed), settings.batch_size, ranks
        ),
        validation=validation,
        export=export,
        callbacks=[Samples(model, vocabulary, prompt)]
        if ranks.is_first and has_whole_model
        else [],
        started=started,
    )
