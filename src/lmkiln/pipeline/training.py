"""Wires the parts of a run together, and runs it."""

import itertools
import statistics
import time
from importlib.metadata import version
from typing import Any

import torch

from lmkiln.files import write_json
from lmkiln.models.causal import CausalModel
from lmkiln.models.families import build_model
from lmkiln.ops import memory
from lmkiln.ops.compilation import TrainingCompiler
from lmkiln.pipeline import overview
from lmkiln.pipeline.callbacks import BestModel, Samples
from lmkiln.pipeline.plan import Plan, Planner
from lmkiln.pipeline.recipe import Recipe
from lmkiln.pipeline.run_folder import RunFolder
from lmkiln.store.prepare import Sources, Survey, tokenize
from lmkiln.store.tokens import TokenStore
from lmkiln.tasks.causal import CausalTask, OrderedWindows, ShuffledWindows, Window
from lmkiln.terminal import warn
from lmkiln.train.backend import Backend
from lmkiln.train.batches import Batches
from lmkiln.train.clock import Clock, DeadlineClock, StepClock
from lmkiln.train.display import OverfitWarning, ProgressDisplay
from lmkiln.train.loggers import CsvLog, TensorBoardLog
from lmkiln.train.loop import Loop, Validation
from lmkiln.train.optimizers import build_optimizers
from lmkiln.train.progress import Callback, Progress

_LEAST_TRAINING = 0.25  # The share of --minutes that goes to training, however slow the start was.


def train(
    recipe: Recipe, sources: Sources, survey: Survey, folder: RunFolder, started: float
) -> dict[str, Any]:
    """Returns the run's summary. `started` is when --minutes began, by `time.monotonic`."""
    backend = Backend.choose(recipe.train.device, recipe.train.precision)
    seconds = recipe.budget.minutes and 60 * recipe.budget.minutes
    planner = Planner(recipe, backend, seconds)
    store = tokenize(sources, survey, recipe.vocab.kind, planner.vocab_size(survey.bytes))
    deadline = None
    if seconds:
        deadline = _deadline(started, seconds)
        planner.seconds = deadline - time.monotonic()
    plan = planner.plan(store, given_validation=sources.validation is not None)

    memory.keep_freed_memory()
    torch.manual_seed(recipe.train.seed)
    model = build_model(plan.config)
    model.initialise()
    model.to(backend.device)
    if plan.recipe.train.compile:
        TrainingCompiler(model)
    overview.show_plan(plan, model, store, backend)

    folder.create(
        plan.recipe, {"lmkiln": version("lmkiln"), "data_fingerprint": survey.fingerprint}
    )
    callbacks = _callbacks(folder, model, store)
    loop = _loop(plan, model, store, backend, _clock(plan, deadline), callbacks)
    began = time.perf_counter()
    progress = loop.fit()
    summary = _summary(progress, model, backend, time.perf_counter() - began)
    write_json(folder.summary, summary)
    overview.show_summary(summary, folder)
    return summary


def _deadline(started: float, seconds: float) -> float:
    earliest = time.monotonic() + _LEAST_TRAINING * seconds
    if earliest > started + seconds:
        warn("Starting up took most of --minutes, so this run will be late. The tokens are cached.")
    return max(started + seconds, earliest)


def _clock(plan: Plan, deadline: float | None) -> Clock:
    if deadline is None:
        return StepClock(plan.steps)
    return DeadlineClock(deadline, plan.steps, plan.validation_rows / plan.batch_size / 3)


def _callbacks(folder: RunFolder, model: CausalModel, store: TokenStore) -> list[Callback]:
    vocabulary = store.vocabulary
    opening = store.parts.get("validation", store.parts["train"]).ids[1:9].tolist()
    prompt = list(itertools.takewhile(lambda token: token != vocabulary.boundary_id, opening))
    return [
        BestModel(folder.model, model, vocabulary),
        CsvLog(folder.metrics, CausalTask.metric_names),
        TensorBoardLog(folder.tensorboard),
        ProgressDisplay(),
        OverfitWarning(),
        Samples(model, vocabulary, prompt),
    ]


def _loop(
    plan: Plan,
    model: CausalModel,
    store: TokenStore,
    backend: Backend,
    clock: Clock,
    callbacks: list[Callback],
) -> Loop[Window]:
    recipe, context, tokens = plan.recipe, plan.config.context, store.parts["train"]
    validation = None
    if held := store.parts.get("validation"):
        windows = OrderedWindows(held, context, plan.validation_rows)
        rows = Batches(windows, plan.batch_size, plan.micro_batch)
        validation = Validation(CausalTask(held), rows, plan.validations)
    examples = ShuffledWindows(tokens, context, recipe.train.seed)
    assert recipe.optimizer.lr
    return Loop(
        model=model,
        task=CausalTask(tokens),
        batches=Batches(examples, plan.batch_size, plan.micro_batch),
        validation=validation,
        optimizers=build_optimizers(model, recipe.optimizer, backend.dtype),
        lr=recipe.optimizer.lr,
        clip=recipe.train.clip,
        schedule=recipe.schedule,
        clock=clock,
        backend=backend,
        callbacks=callbacks,
    )


def _summary(
    progress: Progress, model: CausalModel, backend: Backend, seconds: float
) -> dict[str, Any]:
    return {
        "steps": progress.step,
        "tokens": progress.tokens,
        "epochs": progress.epoch,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "val_loss": progress.best.get("loss"),
        "val_bits_per_byte": progress.best.get("bits_per_byte"),
        "best_step": progress.best_step,
        "train_seconds": seconds,
        "step_seconds": statistics.median(progress.step_seconds),
        "tokens_per_second": progress.tokens / sum(progress.step_seconds),
        "peak_memory_bytes": memory.peak_bytes(backend.device),
        "resumed_from": None,
    }
