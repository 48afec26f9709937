"""Default learning rates, weight decay and warm-up. docs/sizing.md gives the rule."""

import math
from dataclasses import replace
from typing import Any

from lmkiln.config.recipe import Recipe, with_settings
from lmkiln.config.training import DECAYED_ROWS, OptimizerSettings
from lmkiln.models.family import ModelConfig
from lmkiln.planning import tuning
from lmkiln.planning.defaults import PlanningDefaults

_CONTINUING = 0.1  # A pretrained model's learning rates, as a fraction of a new model's.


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
    schedule = recipe.schedule
    continues = recipe.model.start is not None
    optimizer = _optimizer(recipe, width, steps, epochs, defaults)
    if schedule.warmup is None and schedule.units == "run":
        # Muon's updates have a fixed size from the first step, so it needs little.
        short = optimizer.name == "muon" and not continues
        schedule = replace(schedule, warmup=0.01 if short else 0.05)
    if schedule.floor is None and schedule.min_lr is not None and optimizer.lr:
        schedule = replace(schedule, floor=min(1.0, schedule.min_lr / optimizer.lr))
    return replace(recipe, optimizer=optimizer, schedule=schedule)


def with_sparse_rates(
    recipe: Recipe, config: ModelConfig, steps: int, epochs: float, defaults: PlanningDefaults
) -> Recipe:
    given, rows, width = recipe.optimizer, config.vocab_size, config.width
    lr, total_decay = (_scale(recipe) * rate for rate in defaults.sparse_rates(epochs))
    # A step decays only some rows, so each must get its turn often.
    decays_evenly = steps * DECAYED_ROWS >= 30 * max(rows, DECAYED_ROWS)
    decay = _rounded(min(0.1, total_decay / steps)) if decays_evenly else 0.0
    optimizer = replace(
        given,
        sparse_embedding_lr=given.sparse_embedding_lr or _rounded(lr),
        sparse_head_lr=given.sparse_head_lr or _rounded(lr / math.sqrt(width)),
        table_decay=decay if given.table_decay is None else given.table_decay,
    )
    return replace(recipe, optimizer=optimizer)


def _optimizer(
    recipe: Recipe, width: int, steps: int, epochs: float, defaults: PlanningDefaults
) -> OptimizerSettings:
    """Fills in what is unset. A given `lr` scales the other learning rates."""
    given = recipe.optimizer
    if given.name != "muon":
        rule = _adam(recipe, width, defaults)
    elif defaults.hastens_short_runs and not recipe.model.start:
        rule = _muon_for_short_runs(recipe, width, steps, epochs, defaults)
    else:
        rule = _muon(recipe, width, steps, epochs, defaults)
    if given.name == "muon" and not (recipe.model.start or recipe.tables.sparse):
        rule["table_decay"] = _rounded(min(0.02, defaults.embedding_decay * epochs / steps))
    return replace(given, **{k: v for k, v in rule.items() if getattr(given, k) is None})


def _adam(recipe: Recipe, width: int, defaults: PlanningDefaults) -> dict[str, Any]:
    is_trained = recipe.model.start is not None
    new = 0.4 / min(width, 32 * math.sqrt(width))  # Beyond 1,024 it falls as Llama's does.
    tuned = tuning.lora_learning_rate(width) if recipe.lora.rank else defaults.tuning_lr / width
    usual = tuned if is_trained else new
    lr = recipe.optimizer.lr or _rounded(usual)
    head_lr = _rounded(lr / usual * tuning.row_learning_rate(width)) if recipe.lora.rank else lr
    decay = 0.0 if is_trained else 0.1  # It would only make a trained model forget.
    return {
        "lr": lr,
        "embedding_lr": lr,
        "head_lr": head_lr,
        "betas": (0.9, 0.95),
        "weight_decay": decay,
    }


def _muon(
    recipe: Recipe,
    width: int,
    steps: int,
    epochs: float,
    defaults: PlanningDefaults,
    boost: float = 1,
) -> dict[str, Any]:
    lr = recipe.optimizer.lr or _rounded(defaults.muon_lr * _scale(recipe) * boost)
    head_lr = defaults.head_lr_ratio * lr * math.sqrt(96 / width)
    return {
        "lr": lr,
        # Pretrained embeddings have far smaller values than lmkiln's initial ones.
        "embedding_lr": _rounded(head_lr if recipe.model.start else 5 * lr, digits=6),
        "head_lr": _rounded(head_lr, digits=6),
        "betas": (0.8, 0.95),
        "weight_decay": _rounded(min(0.2, max(1, epochs) / (0.02 * steps))),
    }


def _muon_for_short_runs(
    recipe: Recipe, width: int, steps: int, epochs: float, defaults: PlanningDefaults
) -> dict[str, Any]:
    """Raises the learning rate of a short run, and sets weight decay's timescale to an epoch."""
    boost = min(2, max(1, math.sqrt(1200 / steps)))
    rule = _muon(recipe, width, steps, epochs, defaults, boost)
    rule["weight_decay"] = _rounded(min(0.01, max(0.5, epochs) / steps) / rule["lr"])
    return rule


def _scale(recipe: Recipe) -> float:
    return _CONTINUING if recipe.model.start else 1.0


def _rounded(value: float, digits: int = 2) -> float:
    return float(f"{value:.{digits}g}")
