"""Refuses what is usually passed to `Trainer` by mistake, and says what to pass."""

import os
import re
from collections.abc import Iterable, Mapping, Sized
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from lmkiln.api.trainer.config import TrainConfig
from lmkiln.errors import UserError, suggest
from lmkiln.train.progress import Criterion
from lmkiln.train.supervised.signatures import mismatch

_ORDER = "The arguments are Trainer(model, train_set, val_set, config)."
_METRIC_NAME = re.compile(r"(?!val_)\w[\w @./-]*")
_TAKEN_NAMES = "loss", "step", "epoch", "tokens", "seconds", "speed", "lr", "gradient_norm"


def check_model(model: Any) -> None:
    if isinstance(model, type):
        raise UserError(f"The model is the class {model.__name__}. Pass an instance of it.")
    if not isinstance(model, nn.Module):
        raise UserError(f"The model is a {type(model).__name__}, not a torch.nn.Module. {_ORDER}")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UserError("The model has no trainable parameters.")


def check_initialised(model: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UserError("The model has lazy layers. Call it once on a batch, then train it.")


def check_config(config: Any) -> None:
    if isinstance(getattr(config, "optimizer", None), Optimizer | list | type):
        raise UserError("TrainConfig.optimizer is a name. Pass your own as Trainer(optimizer=).")
    if not isinstance(config, TrainConfig):
        advice = "Pass TrainConfig(**config)." if isinstance(config, Mapping) else _ORDER
        raise UserError(f"config is a {type(config).__name__}, not a lmkiln.TrainConfig. {advice}")


def check_loss(loss: Any) -> None:
    if isinstance(loss, type):
        raise UserError(f"loss: {loss.__name__} is a class. Pass loss={loss.__name__}().")
    if loss is not None and (not callable(loss) or mismatch(loss, "output", "target")):
        raise UserError(
            "loss: expected a function of the model's output and the target, such as "
            f"torch.nn.functional.cross_entropy, not {loss!r}."
        )


def checked_criterion(metrics: Any, config: TrainConfig, has_validation: bool) -> Criterion:
    if not isinstance(metrics, Mapping):
        raise UserError('metrics: expected names and functions, as in {"accuracy": accuracy}.')
    for name, function in metrics.items():
        if not (isinstance(name, str) and _METRIC_NAME.fullmatch(name)) or name in _TAKEN_NAMES:
            raise UserError(f"metrics: {name!r} cannot name a column of metrics.csv. Rename it.")
        if not callable(function) or mismatch(function, "output", "target"):
            raise UserError(f'metrics: "{name}" must be a function of the output and the target.')
    if config.maximize and config.minimize:
        raise UserError("TrainConfig: give maximize or minimize, and not both.")
    if not (chosen := config.maximize or config.minimize):
        return Criterion()
    if chosen not in (names := ["loss", *metrics]):
        raise UserError(
            f'TrainConfig: "{chosen}" is not among the metrics. {suggest(chosen, names)}'
        )
    if not has_validation:
        raise UserError(f'The best model is to be chosen by "{chosen}". Pass a validation set.')
    return Criterion(chosen, is_maximised=bool(config.maximize))


def checked_optimizers(given: Any, model: nn.Module, config: TrainConfig) -> list[Optimizer]:
    """From one, several or None."""
    if given is None:
        return []
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise UserError(
            "optimizer: expected one that is made, such as torch.optim.SGD(model.parameters(), "
            "lr=0.1), or a list of them. A name such as 'muon' belongs in TrainConfig."
        )
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    if {x for group in groups for x in group["params"]} - {*model.parameters()}:
        raise UserError("optimizer: some of its parameters are not the model's. Make it anew.")
    own = [f"TrainConfig.{x}" for x in ("lr", "weight_decay") if getattr(config, x) is not None]
    own += ["TrainConfig.optimizer"] * (config.optimizer != TrainConfig.optimizer)
    own += [key for key in config.set if key.startswith("optimizer.")]
    if own:
        raise UserError(f"{own[0]}: your optimizer has its own settings. Leave it out.")
    if config.set.get("train.shard"):
        raise UserError("train.shard replaces the parameters, so it needs lmkiln's own optimizer.")
    return optimizers


def check_dataset(name: str, dataset: Any) -> None:
    if isinstance(dataset, TrainConfig):
        raise UserError(f"{name} is a TrainConfig. Pass it as config=. {_ORDER}")
    if isinstance(dataset, DataLoader):
        raise UserError(
            f"{name} is a DataLoader. Pass its dataset; TrainConfig has the batch size."
        )
    if isinstance(dataset, str | os.PathLike):
        raise UserError(f"{name} is a path. Pass its examples, or train on it by lmkiln.pretrain.")
    if isinstance(dataset, Sized) and not len(dataset):
        raise UserError(f"{name} is empty.")
    is_data_frame = hasattr(dataset, "iloc") and hasattr(dataset, "columns")
    if is_data_frame or (isinstance(dataset, Mapping) and 0 not in dataset):
        raise UserError(
            f"{name} is a {type(dataset).__name__} of columns or splits. Pass a sequence of "
            "examples, such as torch.utils.data.TensorDataset(inputs, targets)."
        )
    if not (is_map_style(dataset) or isinstance(dataset, Iterable)):
        raise UserError(f"{name} needs __len__ and __getitem__, or __iter__.")


def is_map_style(dataset: Any) -> bool:
    has_index = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    return has_index and not isinstance(dataset, IterableDataset)
