"""One rank's part in pre-training a language model: from files to a job for the loop."""

import functools
import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from lmkiln.config.plan import Plan
from lmkiln.config.recipe import Recipe
from lmkiln.data.dataset import Dataset
from lmkiln.data.split.seen import read_seen
from lmkiln.data.store.parts import seen_by
from lmkiln.files import remove
from lmkiln.models.io.folder import save_model, update_config
from lmkiln.models.io.licence import Licence
from lmkiln.models.io.lineage import Lineage, read_lineage
from lmkiln.models.model import Model
from lmkiln.objectives.objective import LoadedModel, Training
from lmkiln.ops.machine import memory
from lmkiln.ops.machine.hardware import within_cpu_quota
from lmkiln.ops.tensor_files import in_memory
from lmkiln.reports.history import History
from lmkiln.run import overview
from lmkiln.run.adapter import adapt, save_adapted
from lmkiln.run.base_model import BaseModel
from lmkiln.run.card import finish_card, keep_licence, write_run_card
from lmkiln.run.eval.evaluators import evaluators
from lmkiln.run.folder import RunFolder
from lmkiln.run.invocation import Invocation
from lmkiln.run.job import (
    Job,
    backend_for,
    finished_summary,
    fit,
    in_planned_precision,
    training_memory,
)
from lmkiln.run.label_report import BestLabelReport
from lmkiln.run.lock import RunLock
from lmkiln.run.model_damage import record_checksums, set_aside_if_damaged
from lmkiln.run.network_code import NetworkCode, network_code
from lmkiln.run.result import Run
from lmkiln.run.samples import Samples
from lmkiln.run.saved_model import SavedModel, base_of, find_model
from lmkiln.run.setup import Setup, planner_for, set_up
from lmkiln.run.starting_files import starting_fingerprints
from lmkiln.tokenizer.load import saved_tokenizer
from lmkiln.tokenizer.tokenizer import Tokenizer
from lmkiln.train.adaptive_dropout import AdaptiveDropout
from lmkiln.train.backend import Backend
from lmkiln.train.checkpoint.checkpoints import Checkpoints
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.loop import Validation
from lmkiln.train.progress import Callback
from lmkiln.train.seeding import own_randomness


@dataclass
class _Start:
    """What the first rank alone knows. The others get their weights from it."""

    tokenizer: Tokenizer | None = None
    base: SavedModel | None = None
    is_new: bool = False  # Otherwise a checkpoint has the weights.
    has_loaded_base: bool = False


def train(recipe: Recipe, dataset: Dataset, folder: RunFolder, invocation: Invocation) -> Run:
    ranks = Ranks.join(recipe.train.timeout)
    start = _Start()
    backend = backend_for(recipe, ranks)
    with ranks.watched(), within_cpu_quota(), ExitStack() as stack, own_randomness():
        code = network_code(invocation.factory or recipe.model.code)
        plan = ranks.first(
            lambda: _prepare(folder, recipe, dataset, backend, invocation, code, start, stack)
        )
        if not isinstance(plan, Plan):
            return Run(folder.path, plan, "already_finished")
        had_finished = ranks.first(folder.summary.exists)  # Then only its model is written again.
        backend = in_planned_precision(backend, plan)
        tokenizer = start.tokenizer or saved_tokenizer(folder.tokenizer)
        # One rank on each machine fills its cache, and the others then find the tokens there.
        ranks.gather(lambda: ranks.local_rank == 0 and bool(dataset.store(tokenizer)))
        store = dataset.store(tokenizer)
        setup = Setup(plan, store, backend, recipe, code=code)
        stack.enter_context(training_memory(plan.train, backend, setup.resources.total))
        model = setup.model()
        has_new_head = _set_initial_weights(model, setup, start)
        if plan.lora.rank:
            adapt(model, setup, BaseModel.of(folder).tokens)
        memory.release_freed()  # Building and loading leave gaps that a step may never fill.
        if ranks.is_first:
            stack.callback(finish_card, folder)
        training = setup.training(model, ranks)
        if training.fit_head and has_new_head:
            training.fit_head(backend)
        if training.reference:
            initial_model = functools.partial(_initial_model, model, setup, start)
            training.reference.complete(folder.path, initial_model, backend)
        summary = fit(_job(setup, folder, dataset, model, training, invocation))
        if not ranks.first(folder.summary.exists):
            return Run(folder.path, summary, "paused")
        ranks.first(lambda: record_checksums(folder))
    if ranks.is_first:
        overview.show_summary(summary, folder, recipe)
    return Run(folder.path, summary, "already_finished" if had_finished else "trained")


def _prepare(
    folder: RunFolder,
    recipe: Recipe,
    dataset: Dataset,
    backend: Backend,
    invocation: Invocation,
    code: NetworkCode | None,
    start: _Start,
    stack: ExitStack,
) -> Plan | dict[str, Any]:
    """Fills in `start`, and returns the plan; or the summary, if the run has finished."""

    def resumed(plan: Plan) -> Setup:
        start.tokenizer = start.tokenizer or saved_tokenizer(folder.tokenizer)
        return Setup(plan, dataset.store(start.tokenizer), backend, recipe)

    def reread(plan: Plan) -> Plan:
        return planner_for(plan.as_recipe(), backend).with_new_split(plan, resumed(plan).size)

    def find_base(plan: Plan) -> None:
        if plan.lora.rank and not start.base:
            start.base = base_of(folder, recipe.model.start)
            if not (recorded := BaseModel.of(folder)).revision:  # It may have moved.
                replace(recorded, name=start.base.place).save(folder)

    def replan(plan: Plan) -> Plan:
        find_base(plan)  # Before the finished model is set aside.
        longer = planner_for(plan.as_recipe(), backend).lengthened(plan, resumed(plan).size)
        resumed(longer).check_disk(folder.path)
        return longer

    lock = RunLock(
        folder,
        recipe,
        dataset.identity,
        stack,
        reread=reread if dataset.reads_files else None,
        starting_files=lambda: starting_fingerprints(recipe, start.base, code),
    )
    if not (plan := lock.recorded_plan(replan)):
        setup = set_up(recipe, dataset, backend, lambda: invocation.seconds, True, code, invocation)
        setup.check_room(folder.path)
        start.tokenizer = setup.store.tokenizer
        start.base = setup.base
        start.is_new = True
        licence = setup.base.licence() if setup.base else None
        lock.begin(
            setup.plan,
            lambda: _save_starting_files(folder, setup, dataset, licence),
            dataset.skipped,
        )
        return setup.plan
    set_aside_if_damaged(folder)
    if folder.summary.exists() and folder.has_model:
        return finished_summary(folder)
    if not folder.summary.exists():
        read_lineage(folder.path).with_present_versions().save(folder.path)
    # Once there is a checkpoint, the model that the run began from may go.
    start.is_new = not Checkpoints(folder.checkpoints).all()
    find_base(plan)
    laid_out = planner_for(recipe, backend, timed=False).with_new_layout(plan, resumed(plan).cost)
    if laid_out != plan:
        folder.write(replace(folder.read(), plan=(plan := laid_out)))
    if start.is_new and recipe.model.start and not start.base:
        start.base = find_model(recipe.model.start, recipe.model.config)
    return plan


def _save_starting_files(
    folder: RunFolder, setup: Setup, dataset: Dataset, licence: Licence | None
) -> None:
    """All that the run needs of its store and its base model, which may be gone later."""
    setup.store.tokenizer.save(folder.tokenizer)
    for stale in filter(Path.exists, (folder.ledger, folder.base_ledger)):  # Of a killed start.
        remove(stale)
    dataset.keep_ledger(setup.store, folder.ledger, folder.base_ledger)
    keep_licence(folder, licence)
    lineage = setup.base.child_lineage() if setup.base else Lineage()
    lineage.with_present_versions().save(folder.path)
    if setup.code:
        setup.code.save_copy(folder.network)
    if setup.base and setup.plan.lora.rank:
        setup.base.as_base().save(folder)
    if seen := seen_by(setup.store):
        base_run = setup.base.run if setup.base else None
        earlier = read_seen(base_run.path) if base_run else None
        (seen.union(earlier) if earlier else seen).save(folder.path)


def _set_initial_weights(model: Model[Any, Any], setup: Setup, start: _Start) -> bool:
    """Every rank calls it. A run that resumes gets its weights from its checkpoint instead.

    Returns whether the head is yet to learn anything.
    """
    has_base, is_new, keeps_head = setup.backend.ranks.first(
        lambda: (bool(start.base), start.is_new, start.base and start.base.has_head_of(model))
    )
    if has_base:
        _load_base(model, setup, start)
    torch.manual_seed(setup.given.train.seed)
    if is_new and not has_base:
        if setup.builds_sharded:
            model.initialise()
        else:
            setup.backend.ranks.first(model.initialise)
    return is_new and not keeps_head


def _load_base(model: Model[Any, Any], setup: Setup, start: _Start) -> None:
    """Each rank reads its shards; or else the first reads all, and the others get them from it."""
    ranks, settings = setup.backend.ranks, setup.given.model

    def find() -> None:
        assert settings.start
        start.base = start.base or find_model(settings.start, settings.config)

    def load() -> None:
        find()
        assert start.base
        start.base.load_into(model, len(setup.store.tokenizer))

    if setup.builds_sharded:
        ranks.gather(lambda: find() if ranks.local_rank == 0 else None)  # One download a machine.
        ranks.gather(find)
        ranks.gather(load)
    else:
        ranks.first(load)
    start.has_loaded_base = True
    start.base = None  # Its tokenizer may be large.


def _initial_model(model: Model[Any, Any], setup: Setup, start: _Start) -> Model[Any, Any]:
    """With the weights that the run began with. A resumed run loads its checkpoint afterwards."""
    if not start.has_loaded_base:
        _load_base(model, setup, start)
    return model


def _job(
    setup: Setup,
    folder: RunFolder,
    dataset: Dataset,
    model: Model[Any, Any],
    training: Training,
    invocation: Invocation,
) -> Job[Any]:
    plan = setup.plan
    ranks = setup.backend.ranks
    history = History()
    validation = None
    if training.validation:
        validation = Validation(
            task=training.validation_task or training.task,
            batches=training.validation,
            times=plan.train.validations or 1,
            every_epoch=plan.checkpoint.every_epoch,
            sampled=setup.samples_validation,
        )
    if ranks.is_first:
        history.facts = overview.show_plan(setup, model, dataset, training)
    callbacks: dict[str, Callback] = {}  # Checkpoints hold these names.
    samples = None
    if training.write_sample:
        samples = Samples(model, training.write_sample, history, training.samples_before_and_after)
        callbacks["callback Samples 1"] = samples
    if training.label_report:
        callbacks["label report"] = BestLabelReport(training.label_report, history)
    if plan.lora.rank:
        callbacks["base model"] = BaseModel.of(folder)
    if plan.model.adaptive_dropout:
        adaptive = AdaptiveDropout(model.backbone.set_dropout, model.config.most_dropout)
        callbacks["callback AdaptiveDropout 1"] = adaptive

    def export(weights: Mapping[str, Any]) -> None:
        if plan.lora.rank:
            save_adapted(folder, setup, model, in_memory(weights))
        else:
            save_model(folder.model, model, setup.store.tokenizer, weights)
        write_run_card(folder, folder.model, history)

    def calibrate() -> None:
        """The module has the last weights, and the folder the best."""
        if training.calibration:
            saved, backend = find_model(folder.model), setup.backend
            best = LoadedModel(saved.build().to(backend.device), saved.tokenizer, backend)
            with backend.autocast():
                update_config(folder.model, saved.config, training.calibration.fields(best))

    return Job(
        plan=plan,
        folder=folder,
        backend=setup.backend,
        model=model,
        task=training.task,
        batches=training.batches,
        validation=validation,
        export=export,
        callbacks=callbacks,
        shapes_vary=not setup.objective.fills_context,
        started=invocation.started,
        criterion=training.criterion,
        pause_at=invocation.pause_at,
        flops_a_token=setup.cost.flops / sum(setup.cost.lengths),
        history=history,
        validates_start=plan.model.start is not None,
        chance_loss=math.log(max(model.config.vocab_size, plan.train.batch_size)),
        closing_seconds=lambda: samples.closing_seconds if samples else 0.0,
        evaluators=evaluators(plan, LoadedModel(model, setup.store.tokenizer, setup.backend)),
        calibrate=calibrate,
        calibration_steps=training.calibration.steps if training.calibration else 0.0,
    )
