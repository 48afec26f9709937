"""`lmkiln.TrainConfig`: the few settings that most runs of a module need, as a recipe."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from lmkiln.config import values as settings
from lmkiln.config.merging import Layer, merge
from lmkiln.config.ranges import Workers
from lmkiln.config.recipe import Recipe
from lmkiln.errors import UserError
from lmkiln.run.folder import RunFolder
from lmkiln.train.supervised.datasets import Streams

_KEYS = {
    "steps": "budget.steps",
    "epochs": "budget.epochs",
    "minutes": "budget.minutes",
    "batch_size": "train.batch_size",
    "micro_batch": "train.micro_batch",
    "patience": "train.patience",
    "seed": "train.seed",
    "precision": "train.precision",
    "optimizer": "optimizer.name",
    "lr": "optimizer.lr",
    "weight_decay": "optimizer.weight_decay",
    "schedule": "schedule.name",
    "save_every": "checkpoint.every",
}
_OUTSIDE_THE_RECIPE = (
    *("shuffle", "drop_last", "workers", "streams", "resume_despite", "maximize", "minimize"),
)
_ONLY_FOR_TEXT = (
    *("task.", "data.", "vocab.", "model.", "tables.", "budget.tokens", "train.devices"),
    *("train.device_batch", "optimizer.device_lr", "train.incremental", "train.replay"),
)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """Give one of `steps`, `epochs` and `minutes`; with none, it is one epoch."""

    out: str | os.PathLike[str] | None = None  # The run folder. Without one, nothing is saved.
    steps: int | None = None
    epochs: float | None = None
    minutes: float | None = None
    batch_size: int = 32  # Examples in a step, over all ranks.
    micro_batch: int | None = None
    optimizer: str = "adamw"
    lr: float | None = None
    weight_decay: float | None = None
    schedule: str = "wsd"
    patience: int | None = None
    # The metric whose highest or lowest validation chooses the best model. By default the loss.
    maximize: str | None = None
    minimize: str | None = None
    precision: str = "fp32"
    seed: int = 0
    shuffle: bool = True
    drop_last: bool = False  # Leaves out an epoch's last step, if it is short.
    workers: Workers = 0
    streams: Streams = "auto"  # Whether all ranks read one iterable, or each its own.
    save_every: int | None = None
    # What may differ from the run in `out`, which is resumed all the same.
    resume_despite: tuple[Literal["weights", "loss"], ...] = ()
    set: Mapping[str, Any] = field(default_factory=dict)  # Any other setting, by "section.key".


def recipe_of(config: TrainConfig) -> Recipe:
    own = {name: getattr(config, name) for name in _OUTSIDE_THE_RECIPE}
    settings.check(TrainConfig, own, where=lambda name: f"TrainConfig.{name}")
    given: Layer = {
        key: (value, f"TrainConfig.{name}")
        for name, key in _KEYS.items()
        if (value := getattr(config, name)) is not None
    }
    for key, value in config.set.items():
        given[key] = value, f'TrainConfig.set["{key}"]'
        if key.startswith(_ONLY_FOR_TEXT):
            raise UserError(f"{given[key][1]}: this is a setting of lmkiln.pretrain alone.")
    exempt: settings.Exempt = settings.none_exempt
    if config.out is not None:
        exempt = RunFolder(Path(config.out).expanduser()).has_setting
    return merge([{"budget.epochs": (1, "")}, given], exempt=exempt)
