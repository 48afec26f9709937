"""Which figures of several runs are in one unit, and so may be shown together."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

_FREE_OF_THE_TOKENIZER = "bits_per_byte", "recall@", "brier"


@dataclass(frozen=True)
class Basis:
    """What a run's figures depend on, besides its weights. The parts are only compared."""

    objective: Hashable = None
    tokenizer: Hashable = None
    validation_data: Hashable = None

    def unit(self, metric: str) -> Hashable:
        if metric.startswith(_FREE_OF_THE_TOKENIZER):
            return self.objective
        return self.objective, self.tokenizer


def shares_unit(bases: Sequence[Basis], metric: str) -> bool:
    return len({basis.unit(metric) for basis in bases}) <= 1
