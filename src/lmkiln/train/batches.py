"""Cuts examples into steps, ranks and micro-batches. A batch depends only on its step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

from torch.utils.data._utils.pin_memory import pin_memory

from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.progress import Stateful

Batch_co = TypeVar("Batch_co", covariant=True)
Batch = TypeVar("Batch")
Example = TypeVar("Example")


class MicroBatch(NamedTuple, Generic[Batch_co]):
    batch: Batch_co
    real: bool = True  # False for filler, which keeps a rank without examples in step with others.


class Batches(Stateful, Generic[Batch_co]):
    """The source of one rank's micro-batches."""

    def at(self, step: int, micro_batch: int) -> Sequence[MicroBatch[Batch_co]]:
        """Steps are asked for in order, and one may be asked for again in smaller parts."""
        raise NotImplementedError

    def prefetch(
        self, step: int, micro_batch: int, pins: bool = False
    ) -> Sequence[MicroBatch[Batch_co]] | None:
        """What `at` will give, if making it now changes no state. A GPU wants it pinned."""
        return None

    def epochs_after(self, steps: int) -> float:
        raise NotImplementedError

    def whole(self, micro_batch: int) -> Iterator[MicroBatch[Batch_co]]:
        """Every example once, over all ranks."""
        raise NotImplementedError

    def close(self) -> None:
        """Ends any worker processes."""


class Examples(Protocol[Batch_co]):
    def __len__(self) -> int:
        """Examples in an epoch."""

    def batch(self, positions: Sequence[int]) -> Batch_co:
        """Positions count on from one epoch to the next."""


@dataclass
class SeekableBatches(Batches[Batch_co]):
    """Every step is full: one may end an epoch and begin the next."""

    examples: Examples[Batch_co]
    batch_size: int
    ranks: Ranks = field(default_factory=Ranks)
    _ready: dict[tuple[int, int], Sequence[MicroBatch[Batch_co]]] = field(
        default_factory=dict, init=False
    )

    def positions(self, step: int) -> range:
        return range(step * self.batch_size, (step + 1) * self.batch_size)

    def at(self, step: int, micro_batch: int) -> Sequence[MicroBatch[Batch_co]]:
        ready = self._ready.pop((step, micro_batch), None)
        return ready or list(self._parts(self.positions(step), micro_batch))

    def prefetch(
        self, step: int, micro_batch: int, pins: bool = False
    ) -> Sequence[MicroBatch[Batch_co]]:
        parts = self.at(step, micro_batch)
        self._ready = {(step, micro_batch): pin_memory(parts) if pins else parts}
        return parts

    def epochs_after(self, steps: int) -> float:
        return self.positions(steps).start / len(self.examples)

    def whole(self, micro_batch: int) -> Iterator[MicroBatch[Batch_co]]:
        return self._parts(range(len(self.examples)), micro_batch)

    def _parts(self, positions: range, micro_batch: int) -> Iterator[MicroBatch[Batch_co]]:
        shard = self.ranks.shard(len(positions))
        most = -(-len(positions) // self.ranks.size)
        own = positions[shard.start : shard.stop]
        return micro_batches(own, most, micro_batch, positions[:2], self.examples.batch)


def micro_batches(
    own: Sequence[Example],
    most: int,
    micro_batch: int,
    filler: Sequence[Example],
    collate: Callable[[Sequence[Example]], Batch],
) -> Iterator[MicroBatch[Batch]]:
    """As many as the rank with the `most` examples has, since FSDP2 needs all ranks in each."""
    for start in range(0, most, micro_batch):
        examples = own[start : start + micro_batch]
        yield MicroBatch(collate(examples or filler[:micro_batch]), real=bool(examples))
