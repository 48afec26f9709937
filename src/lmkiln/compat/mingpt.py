"""The trainer of minGPT (Karpathy, 2020). A program written for it changes only its import."""

import functools
import hashlib
import itertools
import logging
import os
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lmkiln.api.trainer import module_weights, trainer
from lmkiln.api.trainer.config import TrainConfig
from lmkiln.api.trainer.identity import OtherWeightsError
from lmkiln.files import atomic, write_text
from lmkiln.run.folder import RunFolder
from lmkiln.run.lock import ChangedRunError
from lmkiln.terminal import say, warn
from lmkiln.train.backend import Backend
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.progress import Callback, Progress

__all__ = ["Trainer", "TrainerConfig"]

# In a run's folder: a hash of each file that it wrote to `ckpt_path`, and of the weights in it.
_WRITTEN = "ckpt_path.hashes"
_logger = logging.getLogger(__name__)
# How often each model has been trained. As the seed, it gives each round an order of its own.
_rounds = weakref.WeakKeyDictionary[nn.Module, int]()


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
        self._ranks = Ranks.join()
        self.device = Backend.choose(ranks=self._ranks).device
        self.model = model.to(self.device)
        self.config = config
        self.tokens = 0
        self.train_dataset = train_dataset
        self.test_dataset = test_dataset

    def train(self) -> None:
        if not self.config.max_epochs:
            return
        out = self._out
        # The original trains whenever it is called. Only an unfinished or longer run resumes.
        if self._ranks.first(lambda: out and _has_finished(out, self.config)):
            self._ranks.first(lambda: say(f"The finished run is kept in {_set_aside(out)}."))
        try:
            self._fit(out)
        except ChangedRunError as error:
            self._ranks.first(functools.partial(_make_way, out, error))
            self._fit(out)
        _rounds[self.model] = _rounds.get(self.model, 0) + 1
        self.model.train(self.test_dataset is None)  # The original ends in eval mode.
        self.save_checkpoint()

    def save_checkpoint(self) -> None:
        """Writes the model's `state_dict` to `ckpt_path`, if that is set.

        A file that is there, and that this run did not write, is kept under another name.
        """
        if not (self.config.ckpt_path and self._out and self._ranks.is_first):
            return
        path = Path(self.config.ckpt_path)
        written = _written(self._out)
        with atomic(path) as draft:
            with draft.open("wb") as stream:
                torch.save(self.model.state_dict(), stream)
            checksum = _checksum(draft)
            if path.is_file() and _checksum(path) not in (checksum, *written):
                aside = path.rename(_vacant(f"{path}.previous"))
                say(f"The file that was at {path} is kept as {aside}.")
            if RunFolder(self._out).is_run:
                written += [checksum, module_weights.fingerprint(self.model)]
                write_text(self._out / _WRITTEN, "\n".join(written) + "\n")

    @property
    def _out(self) -> Path | None:
        return Path(f"{self.config.ckpt_path}.run") if self.config.ckpt_path else None

    def _fit(self, out: Path | None) -> None:
        config = self.config
        settings = {"optimizer.betas": config.betas, "train.clip": config.grad_norm_clip or 0}
        settings["schedule.warmup"] = config.warmup_tokens if config.lr_decay else 0
        if config.lr_decay:
            settings["schedule.length"] = config.final_tokens
        despite = getattr(config, "resume_despite", ())
        if out and self._ranks.first(
            lambda: module_weights.fingerprint(self.model) in _written(out)
        ):
            despite = ("weights",)  # They are the run's own, from `ckpt_path`.
        translated = TrainConfig(
            out=out,
            epochs=config.max_epochs,
            batch_size=config.batch_size,
            lr=config.learning_rate,
            weight_decay=config.weight_decay,
            schedule="token_cosine" if config.lr_decay else "constant",
            seed=_rounds.get(self.model, 0),
            workers=config.num_workers,
            resume_despite=despite,
            set=settings,
        )
        sets = self.train_dataset, self.test_dataset
        engine = _Engine(self.model, *sets, translated, callbacks=[_Epochs(self)])
        self.tokens = engine.fit()["tokens"]


class _Engine(trainer.Trainer):
    _leaves_best_weights = False  # The original leaves the last.


class _Epochs(Callback):
    def __init__(self, owner: Trainer) -> None:
        self._owner = owner

    def after_step(self, progress: Progress) -> None:
        self._owner.tokens = progress.tokens
        if progress.validation and progress.rank == 0:
            _logger.info("test loss: %f", progress.validation["loss"])
        if progress.epoch % 1 == 0:
            self._owner.save_checkpoint()


def _has_finished(out: Path, config: TrainerConfig) -> bool:
    folder = RunFolder(out)
    epochs = folder.read().plan.budget.epochs if folder.summary.exists() else None
    return epochs is not None and epochs >= config.max_epochs


def _make_way(out: Path | None, error: ChangedRunError) -> None:
    aside = _set_aside(out)
    message = f"{error.change}. Beginning a new run. The old one is kept in {aside}."
    if isinstance(error, OtherWeightsError):
        message += (
            f" To resume the old one instead, put it back in place of {out}, "
            'and pass TrainerConfig(resume_despite=["weights"]).'
        )
    warn(message)


def _set_aside(out: Path | None) -> Path:
    assert out
    with RunFolder(out).locked():  # Refuses a run that another process is training.
        pass
    return out.rename(_vacant(out.with_suffix(".previous-run")))


def _vacant(name: Path | str) -> Path:
    """The first of `name`, `name-2`, `name-3`, … that does not exist."""
    names = itertools.chain([str(name)], (f"{name}-{number}" for number in itertools.count(2)))
    return Path(next(name for name in names if not os.path.lexists(name)))


def _written(out: Path) -> list[str]:
    path = out / _WRITTEN
    return path.read_text(encoding="utf-8").split() if path.is_file() else []


def _checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
