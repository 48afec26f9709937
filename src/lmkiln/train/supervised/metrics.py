"""A user's metrics: means of any function of a module's output and its targets."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from lmkiln.errors import UserError

Metric = Callable[[Any, Any], Any]


class MetricSums:
    """A function gives a value for each item, or else their mean over its examples."""

    def __init__(self, functions: Mapping[str, Metric]) -> None:
        self.functions = functions
        self.clear()

    def clear(self) -> None:
        """Every rank has every key, whatever it has added."""
        self.sums = Counter[str]({key: 0 for name in self.functions for key in _keys(name)})

    @torch.no_grad()
    def add(self, output: Any, targets: Any, examples: int) -> None:
        for name, function in self.functions.items():
            value = function(output, targets)
            try:
                values = torch.as_tensor(value).cpu().double()
            except (TypeError, RuntimeError) as error:
                raise UserError(
                    f'The metric "{name}" gives a {type(value).__name__}. '
                    "Return a number, or a tensor with one for each item."
                ) from error
            values = values if values.ndim else values.expand(examples)
            values = values[~values.isnan()]  # As 0 / 0 is, where a batch has no such item.
            self.sums.update(
                dict(zip(_keys(name), (values.sum().item(), values.numel()), strict=True))
            )

    def means(self, sums: Mapping[str, float]) -> dict[str, float]:
        """NaN where there was no item."""
        pairs = {name: [sums.get(key, 0) for key in _keys(name)] for name in self.functions}
        return {
            name: total / count if count else math.nan for name, (total, count) in pairs.items()
        }


def _keys(name: str) -> tuple[str, str]:
    return f"sum of {name}", f"count of {name}"
