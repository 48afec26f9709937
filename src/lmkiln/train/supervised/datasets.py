"""A user's map-style dataset as batches, loaded in worker processes on request."""

import hashlib
import itertools
import math
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from lmkiln import signals
from lmkiln.errors import UserError
from lmkiln.ops.order import shuffled
from lmkiln.train.batches import Batches, MicroBatch, SeekableBatches
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.seeding import reseed
from lmkiln.train.supervised.fingerprints import Fields, dataset_fields
from lmkiln.train.supervised.task import Rows

Collate = Callable[[list[Any]], Any]
Streams = Literal["auto", "shared", "per_rank"]

_CANNOT_STACK = re.compile("equal size|not resizable|default_collate: batch must contain")


@dataclass(frozen=True)
class Loading:
    batch_size: int
    collate: Collate
    shuffle: bool
    seed: int
    drop_last: bool
    workers: int
    ranks: Ranks
    streams: Streams

    def epoch_steps(self, examples: int, size: int) -> int:
        return examples // size if self.drop_last else math.ceil(examples / size)

    def fingerprint(self, read: Callable[[], list[Any]]) -> str | None:
        """A hash of some examples, read under a fixed seed; None if they differ each time."""
        hashes = set()
        for _ in range(2):
            reseed("fingerprint")
            examples = read()
            # Collating sees into any object.
            collated = [self.rows([example]).data for example in examples]
            hashes.add(hashlib.sha256(b"\0".join(_content([examples, collated]))).hexdigest()[:16])
        return hashes.pop() if len(hashes) == 1 else None

    def rows(self, examples: Sequence[Any]) -> Rows:
        try:
            return Rows(self.collate(list(examples)), len(examples))
        except (RuntimeError, TypeError) as error:
            if self.collate is not default_collate or not _CANNOT_STACK.search(str(error)):
                raise
            raise UserError(
                f"The examples cannot be stacked into a batch: {str(error).rstrip('.')}. Pass "
                "collate=, a function that pads or converts a list of them. If the dataset is "
                "(inputs, targets), pass torch.utils.data.TensorDataset(inputs, targets)."
            ) from error


@dataclass(frozen=True)
class _Examples:
    dataset: Any
    loading: Loading

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, positions: Sequence[int]) -> Rows:
        indices = [position % len(self) for position in positions]
        if self.loading.shuffle:
            indices = shuffled(positions, len(self), self.loading.seed)[1].tolist()
        examples = []
        for position, index in zip(positions, indices, strict=True):
            # A dataset may crop or augment at random.
            reseed(self.loading.seed, "example", position)
            examples.append(self.dataset[index])
        return self.loading.rows(examples)


@dataclass(kw_only=True)
class _EpochBatches(SeekableBatches[Rows]):
    """An epoch ends with a step, which may be short, instead of running into the next."""

    epoch_steps: int

    def positions(self, step: int) -> range:
        epoch, start = divmod(step, self.epoch_steps)
        whole = range(epoch * len(self.examples), (epoch + 1) * len(self.examples))
        return whole[start * self.batch_size : (start + 1) * self.batch_size]


@dataclass
class _Steps(Dataset[Sequence[MicroBatch[Rows]]]):
    batches: _EpochBatches
    micro_batch: int

    def __getitem__(self, step: int) -> Sequence[MicroBatch[Rows]]:
        return self.batches.at(step, self.micro_batch)


class MapBatches(Batches[Rows]):
    def __init__(self, dataset: Any, loading: Loading) -> None:
        size = loading.batch_size
        self._workers = loading.workers
        self.epoch_steps = loading.epoch_steps(len(dataset), size)
        examples = _Examples(dataset, loading)
        self._batches = _EpochBatches(examples, size, loading.ranks, epoch_steps=self.epoch_steps)
        self._dataset, self._collate = dataset, loading.collate
        content = loading.fingerprint(self.sample)
        self.identity = f"{len(dataset)} examples, {content}"
        self._ahead: Iterator[Sequence[MicroBatch[Rows]]] = iter(())
        self._expected: tuple[int, int] | None = None

    def sample(self) -> list[Any]:
        indices = sorted({n * (len(self._dataset) - 1) // 31 for n in range(32)})
        return [self._dataset[n] for n in indices]

    def fields(self) -> Fields:
        return dataset_fields(self._dataset, self._collate)

    def at(self, step: int, micro_batch: int) -> Sequence[MicroBatch[Rows]]:
        if self._expected != (step, micro_batch):
            self._ahead = self._load(itertools.count(step), micro_batch)
        self._expected = step + 1, micro_batch
        return next(self._ahead)

    def epochs_after(self, steps: int) -> float:
        return self._batches.epochs_after(steps)

    def whole(self, micro_batch: int) -> Iterator[MicroBatch[Rows]]:
        return itertools.chain.from_iterable(self._load(range(self.epoch_steps), micro_batch))

    def close(self) -> None:
        self._ahead, self._expected = iter(()), None

    def _load(self, steps: Iterable[int], micro_batch: int) -> Iterator[Sequence[MicroBatch[Rows]]]:
        source = _Steps(self._batches, micro_batch)
        if not self._workers:
            return map(source.__getitem__, steps)
        return in_workers(source, self._workers, sampler=steps)


def in_workers(source: Dataset[Any], workers: int, **options: Any) -> Iterator[Any]:
    """The items of `source` as they are, in order. Dropping the iterator ends the workers."""
    loader = DataLoader(
        source,
        None,
        num_workers=workers,
        collate_fn=_unchanged,
        worker_init_fn=_ignore_stop_signals,
        **options,
    )
    return iter(loader)


def _unchanged(item: Any) -> Any:
    return item


def _ignore_stop_signals(worker: int) -> None:
    """A stop is for the main process, which still needs its workers for the step in hand.

    A terminal or a scheduler signals every process. Only the parent's SIGTERM ends a worker.
    """
    for number in signals.STOPS:
        if number != signal.SIGTERM:
            signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        parent = os.getppid()

        def obey_parent() -> None:
            while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
                pass
            os._exit(0)

        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=obey_parent, daemon=True).start()


def _content(value: Any) -> Iterator[bytes]:
    if isinstance(value, Mapping):
        yield from _content(list(value.items()))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _content(item)
    elif isinstance(value, Tensor) and value.layout == torch.strided:
        flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        yield flat.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield value.tobytes()
    else:  # The repr of anything else may hold an address.
        yield repr(value if isinstance(value, str | bytes | int | float) else type(value)).encode()
