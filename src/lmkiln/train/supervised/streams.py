"""A user's iterable dataset as batches.

If it has `state_dict` and `load_state_dict`, resuming is a seek. Otherwise it is replayed.
"""

import copy
import io
import itertools
import math
import pickle
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import IterableDataset

from lmkiln.errors import UserError
from lmkiln.terminal import say
from lmkiln.train.batches import Batches, MicroBatch, micro_batches
from lmkiln.train.seeding import reseed, seed_of
from lmkiln.train.supervised.datasets import Loading, in_workers
from lmkiln.train.supervised.fingerprints import Fields, example_fields
from lmkiln.train.supervised.replay import replay_progress
from lmkiln.train.supervised.task import Rows

_MOST_EXAMPLES = 2**13  # That are read ahead, to tell a stream from another.
_MOST_HELD = 2**10  # Of an iterator, whose examples must then be kept until their step.


class _Cursor(NamedTuple):
    epoch: int = 0
    chunks: int = 0  # Read in this epoch.
    state: Any = None  # The dataset's own, after them.
    exhausted: bool = False  # A short chunk has run into the end, where a dataset may reset itself.


_Chunk = tuple[list[Any], _Cursor]


@dataclass
class _Chunks:
    """Yields `size` examples at a time from `start`, for ever. An empty chunk ends an epoch.

    Without a state to seek to, it reads all before `start` again, and yields None for each step.
    """

    dataset: Any
    size: int
    loading: Loading
    first_state: Any
    start: _Cursor

    def __iter__(self) -> Iterator[_Chunk | None]:
        stateful = self.first_state is not None
        epoch, number = self.start[:2] if stateful else (0, 0)
        if stateful:
            self.dataset.load_state_dict(copy.deepcopy(self.start.state or self.first_state))
        if stateful and self.start.exhausted:
            yield [], self.start
            epoch, number = epoch + 1, 0
        while True:
            for rows in self._epoch(epoch, number):
                number += 1
                if (epoch, number) > self.start[:2]:
                    yield rows, _Cursor(epoch, number, _state(self.dataset), len(rows) < self.size)
                elif rows:
                    yield None
            epoch, number = epoch + 1, 0

    def _epoch(self, epoch: int, first: int) -> Iterator[list[Any]]:
        _set_epoch(self.dataset, epoch)
        reseed(self.loading.seed, "stream", epoch)
        examples = iter(self.dataset)
        for number in itertools.count(first):
            reseed(self.loading.seed, "stream", epoch, number)
            rows = list(itertools.islice(examples, self.size))
            if not rows and number == 0 and self.first_state is not None:  # It stays at its end.
                self.dataset.load_state_dict(copy.deepcopy(self.first_state))
                rows = list(itertools.islice(examples := iter(self.dataset), self.size))
            if len(rows) < self.size:
                yield from [rows, []] if rows and not self.loading.drop_last else [[]]
                return
            yield rows


@dataclass
class _AsBytes(IterableDataset[bytes]):
    """Sent as they are, every example's tensors would each hold a file descriptor."""

    chunks: _Chunks

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self.chunks:
            _TensorPickler(stream := io.BytesIO()).dump(chunk)
            yield stream.getvalue()


class _TensorPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A row of a large tensor would otherwise bring all of it along."""
        if isinstance(value, Tensor):
            return value.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


class StreamBatches(Batches[Rows]):
    """Where all ranks read the same stream, each keeps its shard of every batch. Where they read
    different ones, each uses all of its own, and an epoch ends when the longest does.
    """

    def __init__(self, dataset: Any, loading: Loading) -> None:
        ranks = loading.ranks
        self._dataset = dataset
        self._loading = loading
        self._first_state = _state(dataset)
        self._is_iterator = isinstance(dataset, Iterator) and not self._first_state  # Read once.
        self._first_examples: list[Any] = []
        if self._is_iterator:
            reseed("fingerprint")
            self._first_examples = self._peek(4)
        starts = ranks.gather(lambda: loading.fingerprint(self.sample))
        self._repeats = None not in starts
        self.is_per_rank = ranks.size > 1 and loading.streams == "per_rank"
        self._compares = False
        if ranks.size > 1 and loading.streams == "auto":
            self.is_per_rank = (
                not self._repeats or len(set(starts)) > 1 or self._differs_further_on()
            )
            self._compares = not self.is_per_rank
            if self.is_per_rank and ranks.is_first:
                say(
                    "The ranks' streams differ, so each is used whole, as that rank's part of the "
                    "data. If they are meant to be one stream, seed its shuffling."
                )
        self.identity = f"a stream that begins with {list(dict.fromkeys(starts))}"
        size = loading.batch_size
        if self.is_per_rank:
            size = math.ceil(size / ranks.size)
        self._chunks = _Chunks(self._dataset, size, loading, self._first_state, _Cursor())
        self._reader: Iterator[_Chunk] | None = None
        self._cursor = _Cursor()
        self._step = -1
        self._ended = False  # Whether this rank's stream has ended while another goes on.
        self.epoch_steps = 0
        self._rows: list[Any] = []
        self._filler: list[Any] = []
        self._most = 0

    def sample(self) -> list[Any]:
        if self._is_iterator:
            return self._first_examples
        return list(itertools.islice(self._from_start(), 4))

    def fields(self) -> Fields:
        if not self._repeats:  # It may be using up a source that does not start again.
            return {}
        if self._is_iterator:
            return example_fields(self._first_examples, self._loading.collate)
        examples = itertools.islice(self._from_start(), _MOST_EXAMPLES)
        return example_fields(examples, self._loading.collate)

    def count_epoch_steps(self) -> int:
        if self._is_iterator:
            raise UserError("An iterator can be read only once. Give the budget in steps.")
        known = isinstance(self._dataset, Sized) and not self.is_per_rank
        if not known and self._loading.ranks.is_first:
            say("Counting an epoch's examples. If they have no end, give steps or minutes instead.")
        rows = len(self._dataset) if known else sum(1 for _ in self._from_start())
        most = max(self._loading.ranks.gather(lambda: rows))
        return self._loading.epoch_steps(most, self._chunks.size)

    def at(self, step: int, micro_batch: int) -> Sequence[MicroBatch[Rows]]:
        if step != self._step and not (self._advance(step) or self._advance(step)):
            raise UserError(f"The dataset ran out at step {step + 1:,}, and does not start again.")
        self._step = step
        return list(self._parts(micro_batch))

    def epochs_after(self, steps: int) -> float:
        return steps / self.epoch_steps if self.epoch_steps else self._cursor.epoch

    def whole(self, micro_batch: int) -> Iterator[MicroBatch[Rows]]:
        if self._is_iterator:
            raise UserError("An iterator can be read only once. For validation, pass a list of it.")
        self.close()
        self._cursor = _Cursor()
        while self._advance():
            yield from self._parts(micro_batch)
        self.close()

    def close(self) -> None:
        self._reader = None

    def state_dict(self) -> dict[str, Any]:
        return self._cursor._asdict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._cursor = _Cursor(**state)

    def _advance(self, step: int = 0) -> bool:
        """Reads the next step's rows. False, on all ranks together, at the end of an epoch."""
        if self._reader is None:
            self._reader = self._read(step)
        self._rows, cursor = ([], None) if self._ended else next(self._reader)
        if self._rows and cursor:
            self._cursor, self._filler = cursor, self._rows[:2]
        if self._compares:
            self._check_same_rows()
        (most,) = self._loading.ranks.max(len(self._rows))
        self._most = int(most)
        self._ended = bool(most and not self._rows)
        return bool(most)

    def _read(self, step: int) -> Iterator[_Chunk]:
        """From the cursor, which is after so many steps."""
        chunks = replace(self._chunks, start=self._cursor)
        reader = iter(chunks)
        if self._loading.workers:  # More than one would each read the whole stream.
            reader = map(pickle.loads, in_workers(_AsBytes(chunks), 1))
        if step and self._first_state is None:
            with replay_progress(step, self._loading.ranks.is_first) as advance:
                while (chunk := next(reader)) is None:
                    advance()
            reader = itertools.chain([chunk], reader)
        return filter(None, reader)

    def _differs_further_on(self) -> bool:
        def read() -> Fields:
            if not self._is_iterator:
                return self.fields()
            return example_fields(self._peek(_MOST_HELD), self._loading.collate)

        first, *others = self._loading.ranks.gather(read)
        return any(other != first for other in others)

    def _check_same_rows(self) -> None:
        """A rank drops the rows outside its shard, so the others must have read the same."""
        fields = example_fields(self._rows, self._loading.collate, most_bytes=math.inf)
        number = seed_of(repr(sorted(fields.items()))) % 2**52  # Exact as a float.
        highest, negated_lowest = self._loading.ranks.max(number, -number)
        if highest != -negated_lowest:
            raise UserError(
                "The ranks' streams began alike, so they were sharded as one, but now they "
                'differ. If each rank has its own, pass TrainConfig(streams="per_rank") and a new '
                'out. If it is one stream, augmented at random, pass streams="shared".'
            )

    def _peek(self, count: int) -> list[Any]:
        """An iterator's next examples, which it will still yield."""
        examples = list(itertools.islice(self._dataset, count))
        self._dataset = itertools.chain(examples, self._dataset)
        return examples

    def _parts(self, micro_batch: int) -> Iterator[MicroBatch[Rows]]:
        rows, most, ranks = self._rows, self._most, self._loading.ranks
        if not self.is_per_rank:
            shard = ranks.shard(len(rows))
            rows, most = rows[shard.start : shard.stop], math.ceil(most / ranks.size)
        if not self._filler:  # It has resumed after its own stream's end, or that is empty.
            self._filler = list(itertools.islice(self._from_start(), 2))
        if not self._filler:
            raise UserError(f"The dataset has no examples at all on rank {ranks.rank}.")
        return micro_batches(rows, most, micro_batch, self._filler, self._loading.rows)

    def _from_start(self) -> Iterator[Any]:
        """A pass from the start that leaves the dataset's position as it is."""
        state = _state(self._dataset)
        duplicate = copy.copy(self._dataset)
        if state is not None:
            duplicate.load_state_dict(copy.deepcopy(self._first_state))
        _set_epoch(duplicate, 0)
        try:
            yield from duplicate
        finally:
            if state is not None:  # The copy is shallow.
                self._dataset.load_state_dict(state)


def _set_epoch(dataset: Any, epoch: int) -> None:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)


def _state(dataset: Any) -> Any:
    if hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict"):
        return copy.deepcopy(dataset.state_dict())
    return None
