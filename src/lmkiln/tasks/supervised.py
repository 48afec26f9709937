"""The loss of any module: one that it returns itself, or a function of its output and a target."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lmkiln.errors import UserError
from lmkiln.train.task import Counts, Task

LossFunction = Callable[[Any, Any], Tensor]


class Rows(NamedTuple):
    data: Any  # As collated: a tensor, a sequence of arguments or a mapping of keywords.
    size: int


class SupervisedTask(Task[Rows]):
    """A module gives a mean without saying over how many items, so it is weighted by its rows."""

    def __init__(self, loss: LossFunction | None) -> None:
        self._loss = loss

    def counts(self, batch: Rows) -> Counts:
        """Tokens are the integer targets that are not negative; where there are none, rows."""
        targets, tokens = _targets(batch.data), batch.size
        if isinstance(targets, Tensor) and not targets.is_floating_point():
            tokens = int((targets >= 0).sum())
        return {"rows": batch.size, "tokens": tokens}

    def sums(self, model: nn.Module, batch: Rows, device: torch.device) -> Mapping[str, Tensor]:
        data = _on_device(batch.data, device)
        if self._loss is None:
            mean = _returned_loss(_call(model, data))
        elif (targets := _targets(data)) is None:
            raise UserError(
                'With a loss function, an example is (*inputs, target) or has "labels".'
            )
        elif isinstance(data, Mapping):
            mean = self._loss(model(**{k: v for k, v in data.items() if k != "labels"}), targets)
        else:
            mean = self._loss(model(*data[:-1]), targets)
        return {"rows": mean.float().mean() * batch.size}


def _targets(data: Any) -> Any:
    if isinstance(data, Mapping):
        return data.get("labels")
    return data[-1] if isinstance(data, tuple | list) and len(data) > 1 else None


def _call(model: nn.Module, data: Any) -> Any:
    if isinstance(data, Mapping):
        return model(**data)
    return model(*data) if isinstance(data, tuple | list) else model(data)


def _returned_loss(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(output, Tensor) and output.ndim == 0:
        loss = output
    elif loss is None and isinstance(output, tuple | list) and len(output) > 1:
        # transformers puts the loss first in a tuple, and minGPT second.
        loss = output[0] if getattr(output[0], "ndim", None) == 0 else output[1]
    if not isinstance(loss, Tensor):
        raise UserError(
            "The model returned no loss. Return a scalar, (logits, loss) or something with a .loss "
            '(a transformers model needs "labels"), or pass loss= to the Trainer.'
        )
    return loss


def _on_device(data: Any, device: torch.device) -> Any:
    if hasattr(data, "to"):
        return data.to(device)
    if isinstance(data, Mapping):
        return {key: _on_device(value, device) for key, value in data.items()}
    if isinstance(data, tuple | list):
        moved = [_on_device(value, device) for value in data]
        return type(data)(*moved) if hasattr(data, "_fields") else type(data)(moved)
    return data
