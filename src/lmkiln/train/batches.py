"""Cuts examples into steps and micro-batches. A step's rows depend on its number alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

Batch_co = TypeVar("Batch_co", covariant=True)


class Examples(Protocol[Batch_co]):
    def __len__(self) -> int:
        """Examples in an epoch."""

    def batch(self, positions: range) -> Batch_co:
        """Positions count on from one epoch to the next."""


@dataclass(frozen=True)
class Batches(Generic[Batch_co]):
    examples: Examples[Batch_co]
    batch_size: int
    micro_batch: int

    def at(self, step: int) -> list[Batch_co]:
        return list(self._split(range(step * self.batch_size, (step + 1) * self.batch_size)))

    def epochs_after(self, steps: int) -> float:
        return steps * self.batch_size / len(self.examples)

    def __iter__(self) -> Iterator[Batch_co]:
        """Every example once."""
        return self._split(range(len(self.examples)))

    def _split(self, positions: range) -> Iterator[Batch_co]:
        for start in range(0, len(positions), self.micro_batch):
            yield self.examples.batch(positions[start : start + self.micro_batch])
