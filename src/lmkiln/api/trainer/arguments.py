"""Refuses what is usually passed to `Trainer` by mistake, and says what to pass."""

import os
from collections.abc import Iterable, Mapping, Sized
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lmkiln.api.trainer.config import TrainConfig
from lmkiln.errors import UserError
from lmkiln.train.supervised.signatures import mismatch

_ORDER = "The arguments are Trainer(model, train_set, val_set, config)."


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
