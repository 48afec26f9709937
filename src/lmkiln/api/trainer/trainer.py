"""`lmkiln.Trainer`: the engine, for any module and dataset."""

import math
import time
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import default_collate

from lmkiln.api.trainer import arguments, module_weights
from lmkiln.api.trainer.callbacks import AfterStep, as_callbacks, named
from lmkiln.api.trainer.config import TrainConfig, recipe_of
from lmkiln.api.trainer.identity import RunIdentity, UserBatches
from lmkiln.config.plan import Plan
from lmkiln.config.recipe import Recipe, with_settings
from lmkiln.errors import UserError
from lmkiln.models.io.weight_files import WEIGHTS
from lmkiln.ops.machine.hardware import within_cpu_quota
from lmkiln.planning import learning_rates
from lmkiln.planning.defaults import PlanningDefaults
from lmkiln.reports.history import History
from lmkiln.run.folder import RunFolder
from lmkiln.run.job import Job, backend_for, fit, in_planned_precision, training_memory
from lmkiln.run.lock import RunLock
from lmkiln.train.backend import Backend
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.divergence import DivergedError
from lmkiln.train.loop import Validation
from lmkiln.train.optim.parameters import count_weights
from lmkiln.train.progress import Callback
from lmkiln.train.seeding import own_randomness
from lmkiln.train.supervised.datasets import Loading, MapBatches
from lmkiln.train.supervised.metrics import Metric
from lmkiln.train.supervised.streams import StreamBatches
from lmkiln.train.supervised.task import SupervisedTask

_ASSUMED_WIDTH = 400  # For the default learning rates. It gives AdamW 1e-3.
_VALIDATIONS = 10  # Where the budget is not in epochs.


class Trainer:
    """Trains any module, on one device or on all that `torchrun` starts it on.

    An example is a tuple of arguments, a mapping of keywords or a tensor. The module returns a
    loss, `(logits, loss)` or something with a `loss`. Or else pass `loss(output, target)`, and the
    last item of each example, or its `"labels"`, is the target. `collate` turns a list of examples
    into a batch. A callback may be a function, which gets the `Progress` after each step.

    `metrics` are functions of the output and the target, by name. `optimizer` is one of
    `torch.optim`, or a list of them, in place of the config's.
    """

    _leaves_best_weights = True

    def __init__(
        self,
        model: nn.Module,
        train_set: Any,
        val_set: Any = None,
        config: TrainConfig | None = None,
        *,
        loss: Callable[[Any, Any], Tensor] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        callbacks: Sequence[Callback | AfterStep] = (),
        metrics: Mapping[str, Metric] | None = None,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
    ) -> None:
        self._config = config or TrainConfig()
        arguments.check_model(model)
        arguments.check_config(self._config)
        arguments.check_loss(loss)
        self._model = model
        self._train_set = train_set
        self._val_set = val_set
        self._recipe = recipe_of(self._config)
        self._metrics = metrics or {}
        self._criterion = arguments.checked_criterion(
            self._metrics, self._config, val_set is not None
        )
        self._optimizers = arguments.checked_optimizers(optimizer, model, self._config)
        if self._optimizers:  # It is the one that is logged.
            lr = float(self._optimizers[0].param_groups[0].get("lr") or 1)
            self._recipe = with_settings(self._recipe, {"optimizer.lr": lr})
        self._loss = loss
        self._collate = collate or default_collate
        self._callbacks = as_callbacks(callbacks)

    def fit(self) -> dict[str, Any]:
        """Trains, or resumes the run in `out`, and returns what summary.json holds.

        The module is left with the weights that validated best; without validation, its last.
        """
        started = time.monotonic()
        arguments.check_initialised(self._model)
        recipe = self._recipe
        train = recipe.train
        ranks = Ranks.join(train.timeout)
        backend = backend_for(recipe, ranks)
        out = self._config.out
        folder = None if out is None else RunFolder(Path(out).expanduser())
        best = module_weights.BestWeights(self._model)
        keeps_copy = self._leaves_best_weights and folder is None
        with ranks.watched(), within_cpu_quota(), ExitStack() as stack, own_randomness():
            identity = RunIdentity(self._model, self._config, folder, ranks)
            batches, val_batches = self._batches(ranks)
            task = SupervisedTask(self._loss, isinstance(val_batches, StreamBatches), self._metrics)
            identity.add_data(batches, val_batches, self._collate)
            identity.add_choices(list(self._metrics), self._criterion, self._optimizers)
            plan = self._open(folder, identity, batches, backend, stack)
            stack.callback(identity.remember_weights)
            validation = None
            if val_batches:
                times = train.validations or plan.budget.epochs or _VALIDATIONS
                validation = Validation(task, val_batches, times, recipe.checkpoint.every_epoch)
            for part in self._model.modules():
                if isinstance(part, DistributedDataParallel):  # The loop reduces the gradients.
                    stack.enter_context(part.no_sync())
            size = 4 * sum(weight.nbytes for weight in self._model.parameters())
            stack.enter_context(training_memory(plan.train, backend, size))
            job = Job(
                plan=plan,
                folder=folder,
                backend=in_planned_precision(backend, plan),
                model=self._model,
                task=task,
                batches=batches,
                validation=validation,
                export=lambda weights: _export(folder, self._model, weights),
                callbacks=named([best, *self._callbacks] if keeps_copy else self._callbacks),
                leaves_best_weights=self._leaves_best_weights,
                validates_start=self._leaves_best_weights,
                criterion=self._criterion,
                optimizers=self._optimizers,
                started=started,
                history=History(self._facts(backend)),
            )
            try:
                summary = fit(job)
            except DivergedError:
                self._leave_best(folder, best, ranks)
                raise
            if summary["best_step"] is not None:
                self._leave_best(folder, best, ranks)
            return summary

    def _leave_best(
        self, folder: RunFolder | None, best: module_weights.BestWeights, ranks: Ranks
    ) -> None:
        if not self._leaves_best_weights:
            return
        if folder is None:
            best.restore()
        elif ranks.first(lambda: folder.has_model):
            module_weights.load(self._model, folder.model / WEIGHTS)

    def _facts(self, backend: Backend) -> dict[str, str]:
        sets = {"Data": self._train_set, "Validation": self._val_set}
        facts = {name: f"{len(x):,} examples" for name, x in sets.items() if isinstance(x, Sized)}
        parameters = count_weights(self._model)
        model = {"Model": type(self._model).__name__, "Parameters": f"{parameters:,}"}
        if self._optimizers:
            model["Optimizer"] = ", ".join(type(x).__name__ for x in self._optimizers)
        return facts | model | {"Hardware": str(backend)}

    def _batches(self, ranks: Ranks) -> tuple[UserBatches, UserBatches | None]:
        """For training, and for validation."""
        config, train = self._config, self._recipe.train
        assert train.batch_size
        loading = Loading(
            batch_size=train.batch_size,
            collate=self._collate,
            shuffle=config.shuffle,
            seed=train.seed,
            drop_last=config.drop_last,
            workers=config.workers,
            ranks=ranks,
            streams=config.streams,
        )
        batches = _batches("The training set", self._train_set, loading)
        if self._val_set is None:
            return batches, None
        in_order = replace(loading, shuffle=False, drop_last=False)
        return batches, _batches("The validation set", self._val_set, in_order)

    def _open(
        self,
        folder: RunFolder | None,
        identity: RunIdentity,
        batches: UserBatches,
        backend: Backend,
        stack: ExitStack,
    ) -> Plan:
        recipe, ranks = self._recipe, backend.ranks
        if recipe.budget.epochs and isinstance(batches, StreamBatches):
            counted = ranks.first(
                lambda: folder and folder.config.exists() and folder.read().plan.epoch_steps
            )
            batches.epoch_steps = counted or batches.count_epoch_steps()

        def plan_for(settings: Recipe) -> Plan:
            return _plan(settings, batches.epoch_steps, backend)

        def decide() -> Plan:
            if folder is None:
                return plan_for(recipe)
            identity.add_weights_and_loss(self._loss)
            lock = RunLock(folder, recipe, identity.comparable, stack)
            identity.check_weights_and_loss()
            if not (plan := lock.recorded_plan(lambda old: plan_for(old.as_recipe()))):
                lock.begin(plan := plan_for(recipe))
            identity.record()
            return plan

        return ranks.first(decide)


def _plan(recipe: Recipe, epoch_steps: int, backend: Backend) -> Plan:
    budget, train = recipe.budget, recipe.train
    seconds = 60 * (budget.minutes or 0.0)
    steps = budget.steps or math.ceil((budget.epochs or 0) * epoch_steps or 10 * seconds)
    if not steps:
        raise UserError("The training set is empty, or drop_last leaves nothing of it.")
    micro_batch = train.micro_batch or math.ceil((train.batch_size or 1) / backend.ranks.size)
    recipe = with_settings(
        recipe, {"train.micro_batch": micro_batch, "train.precision": backend.precision}
    )
    recipe = learning_rates.with_rates(recipe, _ASSUMED_WIDTH, steps, 1, PlanningDefaults())
    return Plan.of(recipe, steps=steps, seconds=seconds, epoch_steps=epoch_steps)


def _batches(name: str, dataset: Any, loading: Loading) -> UserBatches:
    arguments.check_dataset(name, dataset)
    if not arguments.is_map_style(dataset):
        return StreamBatches(dataset, loading)
    if loading.drop_last and len(dataset) < loading.batch_size:
        raise UserError(f"{name} is smaller than a batch, so drop_last leaves nothing of it.")
    return MapBatches(dataset, loading)


def _export(folder: RunFolder | None, model: nn.Module, weights: Mapping[str, Any]) -> None:
    assert folder
    module_weights.save(model, weights, folder.model / WEIGHTS)
