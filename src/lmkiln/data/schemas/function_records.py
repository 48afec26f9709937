"""UniASM's TFRecords. Each two rows are a pair of functions, in the one order and in the other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmkiln.config.reading import Reading
from lmkiln.errors import UserError
from lmkiln.readers.detection import examine
from lmkiln.readers.passages import Ids
from lmkiln.readers.records import notices
from lmkiln.readers.sources.source import Source
from lmkiln.terminal import warn
from lmkiln.tokenizer.instructions import marks_of
from lmkiln.tokenizer.tokenizer import Tokenizer

Group = Sequence[Ids]  # The forms of one function.


@dataclass(frozen=True)
class PairRecords:
    files: Sequence[Source]
    reading: Reading

    def groups(self, tokenizer: Tokenizer) -> Iterator[Group]:
        for source in self.files:
            yield from self._pairs(source, tokenizer)

    def _pairs(self, source: Source, tokenizer: Tokenizer) -> Iterator[Group]:
        file = examine(source, self.reading)
        if file.is_text or file.format is None:
            raise UserError(f"{source}: not a binary, a UniASM listing or UniASM's records.")
        faults = file.faults(self.reading.skip_bad)
        waiting: tuple[int, tuple[Ids, Ids]] | None = None
        lone = "the next record is not the same two functions in the other order."
        for number, record in file.records(faults, {"id", "seg"}):
            if isinstance(row := _functions(record, tokenizer), str):
                faults.bad_record(number, row)
            elif waiting and all(map(np.array_equal, waiting[1], row[::-1])):
                yield waiting[1]
                waiting = None
            else:
                if waiting:
                    faults.bad_record(waiting[0], lone)
                waiting = number, row
        if waiting:
            faults.bad_record(waiting[0], lone)
        for notice in notices([faults]):
            warn(notice)


def _functions(record: Any, tokenizer: Tokenizer) -> tuple[Ids, Ids] | str:
    """The two of a row, or the reason why it has none."""
    try:
        ids, segments = (np.asarray(record[name], dtype=np.int64) for name in ("id", "seg"))
    except (KeyError, TypeError, ValueError, OverflowError):
        return 'it lacks the lists of numbers "id" and "seg", which UniASM\'s records have.'
    if ids.ndim != 1 or ids.shape != segments.shape or not segments.any():
        return '"id" and "seg" differ in length, or there is no second function.'
    if ids.min() < 0 or ids.max() >= len(tokenizer):
        return (
            f"it holds the id {ids.max() if ids.min() >= 0 else ids.min()}, but the vocabulary has "
            f"{len(tokenizer):,} tokens. Pass --vocab with the one that the ids came from."
        )
    start, end = int(segments.argmax()), int(segments.argmax() + segments.sum())
    cls, sep = marks_of(tokenizer)
    marks = [cls, sep, sep]
    is_one_run = np.array_equal(np.flatnonzero(segments), np.arange(start, end))
    if not (is_one_run and 2 < start < end - 1) or ids[[0, start - 1, end - 1]].tolist() != marks:
        return 'it is not [CLS] A [SEP] B [SEP] in this vocabulary, with "seg" 1 from B to its end.'
    return ids[1 : start - 1].astype(np.uint32), ids[start : end - 1].astype(np.uint32)
