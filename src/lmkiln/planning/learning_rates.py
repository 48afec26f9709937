"""The rule for rates, weight decay and warm-up. docs/sizing.md states it and what it rests on."""

import math
from dataclasses import replace
from typing import Any

from lmkiln.config.recipe import Recipe, with_settings
from lmkiln.config.training import DECAYED_ROWS, OptimizerSettings
from lmkiln.planning.defaults import PlanningDefaults

_CONTINUING = 0.1  # The share of a new model's rates that a trained one gets.


def given_batch_size(recipe: Recipe, ranks: int) -> int | None:
    train = recipe.train
    return train.batch_size or (train.device_batch and train.device_batch * ranks)


def for_ranks(recipe: Recipe, ranks: int) -> Recipe:
    """Resolves the settings that are given for each device."""
    optimizer = recipe.optimizer
    lr = optimizer.lr or (optimizer.device_lr and optimizer.device_lr * ranks)
    batch_size = given_batch_size(recipe, ranks)
    return with_settings(recipe, {"train.batch_size": batch_size, "optimizer.lr": lr})


def with_rates(
    recipe: Recipe, width: int, steps: int, epochs: float, defaults: PlanningDefaults
) -> Recipe:
    """Fills in the optimizer and the warm-up."""
    schedule, continues = recipe.schedule, recipe.model.start is not None
    optimizer = _rates(recipe, width, steps, epochs, defaults)
    if schedule.warmup is None and schedule.units == "run":
        # Muon's updates have a fixed size from the first step, so it needs little.
        short = optimizer.name == "muon" and not continues
        schedule = replace(schedule, warmup=0.01 if short else 0.05)
    if schedule.floor is None and schedule.min_lr is not None and optimizer.lr:
        schedule = replace(schedule, floor=min(1.0, schedule.min_lr / optimizer.lr))
    return replace(recipe, optimizer=optimizer, schedule=schedule)


def with_sparse_rates(recipe: Recipe, rows: int, width: int, steps: int, epochs: float) -> Recipe:
    """Under Adagrad a row's distance grows with the root of its updates. So this rate, with a fixed
    decay over the whole run, holds rows back equally at any number of epochs.
    """
    given, scale = recipe.optimizer, _scale(recipe)
    lr = 0.6 * scale / math.sqrt(max(1, epochs))
    goes_round = steps * DECAYED_ROWS >= 30 * max(rows, DECAYED_ROWS)  # Often enough to be even.
    decay = _rounded(3 * scale * min(1, epochs) / steps) if goes_round else 0.0
    optimizer = replace(
        given,
        sparse_embedding_lr=given.sparse_embedding_lr or _rounded(lr),
        sparse_head_lr=given.sparse_head_lr or _rounded(lr / math.sqrt(width)),
        table_decay=decay if given.table_decay is None else given.table_decay,
    )
    return replace(recipe, optimizer=optimizer)


def _rates(
    recipe: Recipe, width: int, steps: int, epochs: float, defaults: PlanningDefaults
) -> OptimizerSettings:
    """Fills in what is unset. A given `lr` moves the other rates with it."""
    given = recipe.optimizer
    if given.name != "muon":
        rule = _adam(recipe, width)
    elif defaults.hastens_short_runs and not recipe.model.start:
        rule = _hastened_muon(recipe, width, steps, epochs, defaults)
    else:
        rule = _muon(recipe, width, steps, epochs, defaults)
    return replace(given, **{k: v for k, v in rule.items() if getattr(given, k) is None})


def _adam(recipe: Recipe, width: int) -> dict[str, Any]:
    lr = recipe.optimizer.lr or _rounded(0.4 * _scale(recipe) / width)
    return {"lr": lr, "embedding_lr": lr, "head_lr": lr, "betas": (0.9, 0.95), "weight_decay": 0.1}


def _muon(
    recipe: Recipe,
    width: int,
    steps: int,
    epochs: float,
    defaults: PlanningDefaults,
    haste: float = 1,
) -> dict[str, Any]:
    lr = recipe.optimizer.lr or _rounded(defaults.muon_lr * _scale(recipe) * haste)
    head_lr = defaults.head_lr_ratio * lr * math.sqrt(96 / width)
    return {
        "lr": lr,
        # Others' tables hold far smaller values than ours.
        "embedding_lr": _rounded(head_lr if recipe.model.start else 5 * lr, digits=6),
        "head_lr": _rounded(head_lr, digits=6),
        "betas": (0.8, 0.95),
        "weight_decay": _rounded(min(0.2, max(1, epochs) / (0.02 * steps))),
    }


def _hastened_muon(
    recipe: Recipe, width: int, steps: int, epochs: float, defaults: PlanningDefaults
) -> dict[str, Any]:
    """A short run has to get far in few steps. What an epoch has memorised fades by the next."""
    rule = _muon(
        recipe, width, steps, epochs, defaults, haste=min(2, max(1, math.sqrt(1200 / steps)))
    )
    rule["weight_decay"] = _rounded(min(0.01, max(0.5, epochs) / steps) / rule["lr"])
    if not recipe.tables.sparse:
        rule["table_decay"] = _rounded(min(0.02, 1.5 * epochs / steps))
    return rule


def _scale(recipe: Recipe) -> float:
    return _CONTINUING if recipe.model.start else 1.0


def _rounded(value: float, digits: int = 2) -> float:
    return float(f"{value:.{digits}g}")
