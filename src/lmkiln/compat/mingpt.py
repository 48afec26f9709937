"""minGPT's trainer of 2020. A program written for it changes only its import."""

import logging
import os
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lmkiln.files import atomic
from lmkiln.pipeline import trainer
from lmkiln.pipeline.resuming import ChangedRunError
from lmkiln.pipeline.trainer_config import TrainConfig
from lmkiln.terminal import warn
from lmkiln.train.backend import Backend
from lmkiln.train.progress import Callback, Progress
from lmkiln.train.ranks import Ranks

__all__ = ["Trainer", "TrainerConfig"]

_logger = logging.getLogger(__name__)


class TrainerConfig:
    """Takes any keyword, and keeps it as an attribute."""

    max_epochs = 10
    batch_size = 64
    learning_rate = 3e-4
    betas = (0.9, 0.95)
    grad_norm_clip = 1.0
    weight_decay = 0.1
    lr_decay = False
    warmup_tokens = 375e6
    final_tokens = 260e9
    ckpt_path: str | os.PathLike[str] | None = None
    num_workers = 0

    def __init__(self, **kwargs: Any) -> None:
        vars(self).update(kwargs)


class Trainer:
    """With a `ckpt_path`, the run is kept in the folder `<ckpt_path>.run`, and resumes."""

    def __init__(
        self, model: nn.Module, train_dataset: Any, test_dataset: Any, config: TrainerConfig
    ) -> None:
        self._ranks, self._has_trained = Ranks.join(), False
        self.device = Backend.choose(ranks=self._ranks).device
        self.model, self.config, self.tokens = model.to(self.device), config, 0
        self.train_dataset, self.test_dataset = train_dataset, test_dataset

    def train(self) -> None:
        if not self.config.max_epochs:
            return
        out = Path(f"{self.config.ckpt_path}.run") if self.config.ckpt_path else None
        if self._has_trained:  # The original goes on from the model's present weights.
            self._ranks.first(lambda: _set_aside(out, "train() was called again"))
        try:
            self._fit(out)
        except ChangedRunError:  # The original would start again, so this is no reason to stop.
            self._ranks.first(lambda: _set_aside(out, "The model, data or settings have changed"))
            self._fit(out)
        self._has_trained = True
        self.save_checkpoint()

    def save_checkpoint(self) -> None:
        """Writes the model's `state_dict` to `ckpt_path`, if that is set."""
        if self.config.ckpt_path and self._ranks.is_first:
            with atomic(Path(self.config.ckpt_path)) as draft, draft.open("wb") as stream:
                torch.save(self.model.state_dict(), stream)

    def _fit(self, out: Path | None) -> None:
        config = self.config
        settings = {"optimizer.betas": config.betas, "train.clip": config.grad_norm_clip or 0}
        settings["schedule.warmup"] = config.warmup_tokens if config.lr_decay else 0
        if config.lr_decay:
            settings["schedule.length"] = config.final_tokens
        translated = TrainConfig(
            out=out,
            epochs=config.max_epochs,
            batch_size=config.batch_size,
            lr=config.learning_rate,
            weight_decay=config.weight_decay,
            schedule="token_cosine" if config.lr_decay else "constant",
            workers=config.num_workers,
            set=settings,
        )
        sets = self.train_dataset, self.test_dataset
        engine = trainer.Trainer(self.model, *sets, translated, callbacks=[_Epochs(self)])
        self.tokens = engine.fit()["tokens"]


class _Epochs(Callback):
    def __init__(self, owner: Trainer) -> None:
        self._owner = owner

    def after_step(self, progress: Progress) -> None:
        self._owner.tokens = progress.tokens
        if progress.validation and progress.rank == 0:
            _logger.info("test loss: %f", progress.validation["loss"])
        if progress.epoch % 1 == 0:
            self._owner.save_checkpoint()


def _set_aside(out: Path | None, reason: str) -> None:
    if out and out.exists():
        aside = out.rename(out.with_name(f"{out.name}.{time.time_ns()}"))
        warn(f"{reason}, so this is a new run. The last one has moved to {aside}.")
