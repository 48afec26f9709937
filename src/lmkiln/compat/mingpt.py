"""The trainer of minGPT (Karpathy, 2020). A program written for it changes only its import."""

import functools
import hashlib
import itertools
import logging
import math
import os
import weakref
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lmkiln.api.trainer import module_weights, trainer
from lmkiln.api.trainer.config import TrainConfig
from lmkiln.api.trainer.identity import OtherWeightsError
from lmkiln.errors import UserError
from lmkiln.files import atomic, write_text
from lmkiln.run.folder import RunFolder
from lmkiln.run.lock import ChangedRunError
from lmkiln.terminal import say, warn
from lmkiln.train.backend import Backend
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.progress import Callback, Progress
from lmkiln.train.supervised.wrappers import PARALLEL

__all__ = ["Trainer", "TrainerConfig"]

# In a run's folder: a hash of each file that it wrote to `ckpt_path`, and of the weights in it.
_WRITTEN = "ckpt_path.hashes"
_logger = logging.getLogger(__name__)
# How often each model has been trained. As the seed, it gives each round an order of its own.
_rounds = weakref.WeakKeyDictionary[nn.Module, int]()
_NEVER = 1e18  # Tokens.
_NO_LEARNING = 1e-300  # A learning rate must be above 0. In fp32, this one is 0.
_OWN_NAMES = {
    "TrainConfig.epochs": "max_epochs",
    "TrainConfig.batch_size": "batch_size",
    "TrainConfig.lr": "learning_rate",
    "TrainConfig.weight_decay": "weight_decay",
    "TrainConfig.workers": "num_workers",
    'TrainConfig.set["optimizer.betas"]': "betas",
    'TrainConfig.set["train.clip"]': "grad_norm_clip",
    'TrainConfig.set["schedule.warmup"]': "warmup_tokens",
    'TrainConfig.set["schedule.length"]': "final_tokens",
}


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
        bare = self.model.module if isinstance(self.model, PARALLEL) else self.model
        with atomic(path) as draft:
            with draft.open("wb") as stream:
                torch.save(bare.state_dict(), stream)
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
        despite = getattr(config, "resume_despite", ())
        if out and self._ranks.first(
            lambda: module_weights.fingerprint(self.model) in _written(out)
        ):
            despite = ("weights",)  # They are the run's own, from `ckpt_path`.
        rounds = _rounds.get(self.model, 0)
        translated = replace(_translated(config), out=out, seed=rounds, resume_despite=despite)
        test_set = self.test_dataset
        if isinstance(test_set, Sized) and not len(test_set):  # The original logs a loss of NaN.
            test_set = None
        with _in_own_names():
            engine = _Engine(
                self.model, self.train_dataset, test_set, translated, callbacks=[_Epochs(self)]
            )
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


def _translated(config: TrainerConfig) -> TrainConfig:
    """It takes what the original does: tensors and arrays, infinity, and a learning rate of 0."""
    clip = _plain(config.grad_norm_clip)
    settings = {
        "optimizer.betas": _plain(config.betas),
        "train.clip": 0 if clip in (None, math.inf) else clip,
        "schedule.warmup": _finite(config.warmup_tokens) if config.lr_decay else 0,
    }
    if config.lr_decay:
        settings["schedule.length"] = _finite(config.final_tokens) or 1
    lr = _plain(config.learning_rate)
    return TrainConfig(
        epochs=_plain(config.max_epochs),
        batch_size=config.batch_size,
        lr=_NO_LEARNING if lr == 0 else lr,
        weight_decay=_plain(config.weight_decay),
        schedule="token_cosine" if config.lr_decay else "constant",
        workers=config.num_workers,
        set=settings,
    )


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _finite(tokens: Any) -> Any:
    return _NEVER if tokens == math.inf else _plain(tokens)


@contextmanager
def _in_own_names() -> Iterator[None]:
    """Errors name the fields of `TrainerConfig`, which is what the user wrote."""
    try:
        yield
    except UserError as error:
        ours, _, fault = str(error).partition(": ")
        if ours not in _OWN_NAMES:
            raise
        raise UserError(f"TrainerConfig.{_OWN_NAMES[ours]}: {fault}") from error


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
