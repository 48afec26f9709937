"""Runs a plan, for any model and task: builds the loop, resumes it, and writes the summary."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Generic

import tomli_w
import torch
from torch import nn

from lmkiln import signals
from lmkiln.config.plan import Plan, TrainPlan
from lmkiln.config.recipe import Recipe
from lmkiln.config.training import LEAST_TRAINING, MOST_REPLAYED_WEIGHTS
from lmkiln.config.values import encode
from lmkiln.errors import SmallerMicroBatchError, explaining_memory
from lmkiln.files import read_json, remove, write_json
from lmkiln.ops.machine import hardware, memory
from lmkiln.ops.machine.compilation import TrainingCompiler
from lmkiln.planning.layout import check_shard_size
from lmkiln.reports.history import History, finite
from lmkiln.run.eval.callback import Evaluations, Evaluator
from lmkiln.run.folder import RunFolder
from lmkiln.run.reporter import Reporter
from lmkiln.run.restorer import Restorer
from lmkiln.terminal import say, warn
from lmkiln.train import loggers
from lmkiln.train.backend import Backend
from lmkiln.train.batches import Batch, Batches
from lmkiln.train.checkpoint.checkpoints import Checkpoints
from lmkiln.train.checkpoint.saver import Export, Saver
from lmkiln.train.checkpoint.state import TrainingState
from lmkiln.train.clock import Clock, DeadlineClock, StepClock
from lmkiln.train.display import OverfitWarning, ProgressDisplay
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.distributed.replica import Replica
from lmkiln.train.divergence import DivergedError, DivergenceCheck
from lmkiln.train.loop import Loop, Validation
from lmkiln.train.optim.optimizers import build_optimizers
from lmkiln.train.optim.parameters import count_weights
from lmkiln.train.optim.updater import Updater
from lmkiln.train.optim.wrapped import TorchOptimizers
from lmkiln.train.progress import (
    Callback,
    Criterion,
    EarlierBest,
    EarlyStopping,
    Progress,
    Stateful,
    Timing,
)
from lmkiln.train.task import Task

# Parts that a checkpoint may lack: a launch can turn the first two on, and format 1 lacks the last.
_OPTIONAL_PARTS = "early stopping", "wandb", "divergence"


@dataclass(frozen=True, kw_only=True)
class Job(Generic[Batch]):
    plan: Plan
    folder: RunFolder | None  # None writes nothing.
    backend: Backend
    model: nn.Module
    task: Task[Batch]
    batches: Batches[Batch]
    validation: Validation[Batch] | None
    export: Export
    callbacks: Mapping[str, Callback]  # By the names that their state has in a checkpoint.
    shapes_vary: bool = False  # From step to step, which matters to the compiler.
    leaves_best_weights: bool = True  # Otherwise the module keeps its last weights.
    started: float  # When the command began, by `time.monotonic`.
    flops_a_token: float = 0.0  # Where they are known.
    history: History = field(default_factory=History)  # With its facts. Training fills in the rest.
    validates_start: bool = False  # Whether the starting weights may be the best.
    chance_loss: float | None = None  # That of a uniform guess, if the loss is a cross-entropy.
    closing_seconds: Callable[[], float] = float  # What its callbacks will take at the end.
    calibrate: Callable[[], None] = lambda: None  # On the first rank, once the model is final.
    calibration_steps: float = 0.0  # What that costs, in training steps.
    evaluators: Mapping[str, Evaluator] = field(default_factory=dict)  # Those of --eval.
    criterion: Criterion = field(default_factory=Criterion)
    optimizers: Sequence[torch.optim.Optimizer] = ()  # The user's, in place of the plan's.
    pause_at: float = 1.0  # As in `Loop`. A paused run gives a summary, and writes none.

    @property
    def metric_names(self) -> list[str]:
        tasks = [self.task, *([self.validation.task] if self.validation else [])]
        return list(dict.fromkeys(name for task in tasks for name in task.metric_names))


def backend_for(given: Recipe, ranks: Ranks) -> Backend:
    if given.train.wandb:  # Before any work is done.
        loggers.import_wandb()
    check_shard_size(given.train, ranks.size)
    return Backend.choose(given.train.device, given.train.precision, ranks)


def in_planned_precision(backend: Backend, plan: Plan) -> Backend:
    """A run keeps the precision that it began in, unless it was chosen for other hardware."""
    if plan.train.precision == backend.precision:
        return backend
    if plan.train.precision == "fp32":
        return replace(backend, precision="fp32")
    if backend.ranks.is_first:
        began = plan.train.precision
        warn(f"The run began in {began}. On this device it goes on in {backend.precision}.")
    return backend


def training_memory(train: TrainPlan, backend: Backend, size: int) -> AbstractContextManager[None]:
    """For all from building a model to the end of its run, which should take about `size` bytes."""
    expected = 2**28 + size if backend.device.type == "cpu" else 0
    return memory.keeping_freed(expected, frugal=train.shards(backend.ranks.size) > 1)


@explaining_memory()
def fit(job: Job[Batch]) -> dict[str, Any]:
    """Returns the summary on every rank. A signal saves the run, and then ends the program."""
    with job.folder.writing() if job.folder else nullcontext():
        return _fit(job)


def _fit(job: Job[Batch]) -> dict[str, Any]:
    folder = job.folder
    ranks = job.backend.ranks
    earlier_best = EarlierBest(criterion=job.criterion)
    resumed_from = None
    loop, state = _build(job, earlier_best)
    if folder and loop.saver:
        resumed_from = Restorer(folder, loop, loop.saver, job.history).restore()
    if folder and ranks.first(folder.summary.exists):
        ranks.first(job.calibrate)  # Its model has been written again.
        return ranks.first(lambda: finished_summary(folder))
    if resumed_from is None:
        loop.timing.startup = time.monotonic() - job.started
    elif ranks.is_first:
        say(f"Resuming from step {resumed_from:,}.")
    try:
        if stopped_by := loop.fit():
            if ranks.is_first and folder:
                say(f"Stopped and saved at step {loop.progress.step:,}. Run it again to resume.")
            signals.leave(stopped_by)
        summary = ranks.first(lambda: _summary(job, state, earlier_best, resumed_from))
        if folder and not loop.is_paused:
            ranks.first(job.calibrate)
            ranks.first(lambda: _finish(folder, summary, earlier_best))
    except DivergedError as error:
        scores, step = earlier_best.or_better(loop.progress)
        if not (folder and scores):
            raise
        weights = f"the weights of step {step:,}" if step else "the starting weights"
        raise DivergedError(
            f"{error} {folder.model} holds {weights}, with validation loss {scores['loss']:.4f}."
        ) from None
    except SmallerMicroBatchError as error:
        if folder:
            plan = job.plan.with_settings({"train.micro_batch": error.micro_batch})
            folder.write(replace(folder.read(), plan=plan))
        raise
    return summary


def _finish(folder: RunFolder, summary: dict[str, Any], earlier_best: EarlierBest) -> None:
    write_json(folder.summary, summary)
    for checkpoint in Checkpoints(folder.checkpoints).earlier():
        if not (summary["best_of_shorter_budget"] and checkpoint.step == earlier_best.step):
            remove(checkpoint.path)


def finished_summary(folder: RunFolder) -> dict[str, Any]:
    say(f"{folder.path} has already finished. Give a larger budget to continue it.")
    return read_json(folder.summary)


def updater_for(
    model: nn.Module,
    plan: Plan,
    backend: Backend,
    shapes_vary: bool,
    given: Sequence[torch.optim.Optimizer] = (),
) -> Updater:
    train = plan.train
    if train.compile:
        TrainingCompiler(model, shapes_vary, dropout_varies=plan.model.adaptive_dropout)
    shards = train.shards(backend.ranks.size)
    replays = not (train.compile or shapes_vary) and count_weights(model) <= MOST_REPLAYED_WEIGHTS
    replica = Replica(model, backend, shards, train.activation_checkpointing, replays=replays)
    optimizers = [TorchOptimizers(given)] if given else build_optimizers(replica, plan.optimizer)
    return Updater(replica, optimizers, train.clip)


def _build(job: Job[Batch], earlier_best: EarlierBest) -> tuple[Loop[Batch], TrainingState]:
    plan, backend = job.plan, job.backend
    train = plan.train
    progress = Progress(rank=backend.ranks.rank)
    timing = Timing()
    gpus = torch.cuda.device_count()
    if train.device != "cpu" and backend.ranks.size == 1 < gpus:
        say(
            f"{gpus - 1} of {gpus} GPUs are idle. To use them all, pass --devices {gpus} to lmkiln "
            f"train, or start your script with torchrun --nproc-per-node {gpus}."
        )
    updater = updater_for(job.model, plan, backend, job.shapes_vary, job.optimizers)
    replica = updater.replica
    callbacks = _callbacks(job, timing, earlier_best)
    evaluations = Evaluations(job.evaluators, job.model, plan, backend.ranks, job.history, timing)
    if job.evaluators:
        callbacks["evaluations"] = evaluations
    divergence = DivergenceCheck(replica, job.chance_loss)
    parts: dict[str, Stateful] = {"batches": job.batches, "updater": updater, **callbacks}
    parts["divergence"] = divergence
    if isinstance(given := updater.optimizers[0], TorchOptimizers):
        parts["optimizers"] = given
    state = TrainingState(replica, updater.optimizers, parts, progress, timing, _OPTIONAL_PARTS)
    saver = None
    if folder := job.folder:
        saver = Saver(
            checkpoints=Checkpoints(folder.checkpoints),
            state=state,
            settings=plan.checkpoint,
            schedule=plan.schedule,
            export=job.export,
            budget=job.plan.horizon,
            owner=backend.ranks.first(lambda: folder.read().owner),
            earlier_best=earlier_best,
        )
    loop = Loop(
        replica=replica,
        task=job.task,
        batches=job.batches,
        micro_batch=train.micro_batch,
        validation=job.validation,
        updater=updater,
        lr=plan.optimizer.lr,
        schedule=plan.schedule,
        clock=_clock(job, timing, evaluations),
        seed=train.seed,
        divergence=divergence,
        validates_start=job.validates_start,
        criterion=job.criterion,
        pause_at=job.pause_at,
        saver=saver,
        callbacks=list(callbacks.values()),
        progress=progress,
        timing=timing,
    )
    return loop, state


def _clock(job: Job[Batch], timing: Timing, evaluations: Evaluations) -> Clock:
    plan = job.plan
    if not plan.seconds:
        return StepClock(plan.steps)
    # Scoring and saving the starting weights come after the plan, and may take longer than it says.
    scores_start = job.validates_start or job.evaluators
    least = LEAST_TRAINING * 60 * (plan.budget.minutes or 0) if scores_start else 0

    def closing_seconds() -> float:
        calibration = job.calibration_steps * (timing.pace or 0.0)
        return job.closing_seconds() + evaluations.closing_seconds + calibration

    return DeadlineClock(
        plan.seconds,
        plan.steps,
        plan.validation_steps,
        plan.most_steps,
        least,
        closing_seconds,
    )


def _callbacks(job: Job[Batch], timing: Timing, earlier_best: EarlierBest) -> dict[str, Callback]:
    """By the names that their state has in a checkpoint."""
    train = job.plan.train
    folder = job.folder
    named: dict[str, Callback] = {}
    if train.patience:
        named["early stopping"] = EarlyStopping(train.patience)
    if job.backend.ranks.is_first:
        if folder:
            named["metrics"] = loggers.CsvLog(
                folder.metrics, job.task.metric_names, job.metric_names
            )
            named["tensorboard"] = loggers.TensorBoardLog(folder.tensorboard)
            job.history.settings = _settings_text(job.plan.as_recipe())
            job.history.flops_a_token = job.flops_a_token
            named["report"] = Reporter(folder, job.history, timing, earlier_best)
        if train.wandb:
            named["wandb"] = loggers.WandbLog(
                train.wandb,
                folder.path if folder else None,
                _shareable_settings(job.plan.as_recipe()),
            )
        deadline = 0 if job.plan.ends_early else job.plan.seconds
        named |= {
            "display": ProgressDisplay(timing, _peak_tokens(job), deadline),
            "overfitting": OverfitWarning(job.leaves_best_weights, job.criterion.metric),
        }
    return named | dict(job.callbacks)


def _settings_text(recipe: Recipe) -> str:
    """The training settings, as TOML. The other sections may name private paths."""
    sections = "budget", "train", "optimizer", "schedule"
    return tomli_w.dumps({name: encode(getattr(recipe, name)) for name in sections})


def _shareable_settings(recipe: Recipe) -> dict[str, Any]:
    """Without the text settings of the data, tokenizer and model, which may hold paths or words."""

    def numbers(table: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in table.items() if isinstance(value, int | float)}

    tables = encode(recipe)
    config = recipe.model.config or {}
    tables |= {
        name: numbers(tables[name]) for name in ("data", "general", "vocab", "model", "eval")
    }
    if config:
        tables["model"]["config"] = numbers(config) | {"model_type": config["model_type"]}
    return tables


def _peak_tokens(job: Job[Batch]) -> float | None:
    """Tokens a second, if the devices did nothing but the model's matmuls at peak FLOP/s."""
    peak = hardware.peak_flops(job.backend.device, job.backend.precision)
    return peak * job.backend.ranks.size / job.flops_a_token if peak and job.flops_a_token else None


def _summary(
    job: Job[Batch], state: TrainingState, earlier_best: EarlierBest, resumed_from: int | None
) -> dict[str, Any]:
    progress, timing = state.progress, state.timing
    best, best_step = earlier_best.or_better(progress)
    scores = finite(best)
    before = job.history.before
    evaluated = {name: points[-1] for name, points in job.history.evaluations.items()}
    return {
        "steps": progress.step,
        "skipped_steps": progress.skipped_steps,
        "tokens": progress.tokens,
        "epochs": progress.epoch,
        "parameters": count_weights(job.model),
        **{f"val_{name}": scores.get(name) for name in job.metric_names},
        **{f"val_{name}_before": before[name] for name in job.metric_names if name in before},
        "val_loss_before": progress.val_loss_before,
        "val_sampled": bool(job.validation and job.validation.sampled),
        "val_tokens": progress.val_tokens if job.validation else None,
        "best_step": best_step,
        "best_of_shorter_budget": earlier_best.beats(progress),
        "stopped_early": progress.done < 1,
        "reached_epoch_limit": 0 < job.plan.most_steps <= progress.step,
        "train_seconds": timing.steps + timing.validations,
        "step_seconds": state.median_step_seconds(),
        "tokens_per_second": progress.tokens / timing.steps,
        "data_seconds": timing.data,
        "flops_per_second": job.flops_a_token * progress.tokens / timing.steps or None,
        "peak_memory_bytes": memory.peak_bytes(job.backend.device),
        "resumed_from": resumed_from,
        **({"eval": evaluated} if evaluated else {}),
    }
