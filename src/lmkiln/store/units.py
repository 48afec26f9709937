"""What the held-out split chooses among: documents, blocks of long ones, rows and functions.

Each unit has a span of the corpus, counted in characters or ids for text, and otherwise in records.
Units with one key stay on one side.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from lmkiln.readers.passages import Ids, Passage
from lmkiln.readers.rows import Field, Row
from lmkiln.store import fingerprints
from lmkiln.store.blocks import SPREAD, block_ends
from lmkiln.store.fingerprints import NO_MARKS, Hashes, Marks, Numbers, folded
from lmkiln.store.row_shape import RowShape

BLOCK = 2048  # Characters or ids, on average.

_KEY_SYMBOLS = 96  # A block's key is of its beginning, which stays as it is when the text grows.
_BATCH_LENGTH, _BATCH_UNITS = 2**16, 2**11  # So that a batch's arrays stay in the CPU's cache.


class Prints(NamedTuple):
    """The fingerprints of some units."""

    shingles: Marks  # Near copies share many, in the same order.
    passages: Marks  # All that a model trained on a unit has seen.
    probes: Marks  # A unit is unseen if none of these is among training's passages.
    fragments: Marks = NO_MARKS  # Further probes, for copies that lack their beginning.


@dataclass(frozen=True)
class Units:
    """A batch."""

    keys: Hashes
    spans: Numbers  # [N, 2]
    contents: Sequence[Any]
    fingerprint: Callable[["Units"], Prints]

    def take(self, wanted: NDArray[np.bool_]) -> "Units":
        contents = list(itertools.compress(self.contents, wanted.tolist()))
        return Units(self.keys[wanted], self.spans[wanted], contents, self.fingerprint)

    def prints(self) -> Prints:
        return self.fingerprint(self)


class _Unit(NamedTuple):
    key: bytes
    size: int
    content: Any


def text_units(passages: Iterable[Passage], block: int = BLOCK) -> Iterator[Units]:
    """A short document is one unit, and a long one is cut into blocks."""

    def units() -> Iterator[_Unit]:
        begins = True
        for content, ends in passages:
            if begins and ends and len(content) <= SPREAD * block:
                symbols = _symbols(content)
                yield _Unit(symbols, len(content), symbols)
                continue
            for start, end in itertools.pairwise([0, *block_ends(content, block)]):
                symbols = _symbols(content[start:end])
                yield _Unit(symbols[: 4 * _KEY_SYMBOLS], end - start, symbols)
            begins = ends

    return _batches(units(), _text_prints)


def row_units(rows: Iterable[Row], shape: RowShape) -> Iterator[Units]:
    """Rows with one input have one key."""

    def units() -> Iterator[_Unit]:
        for row in rows:
            given = _spelt(row.input)
            yield _Unit(given.encode(), 1, (given, row.output))

    return _batches(units(), functools.partial(_row_prints, shape=shape))


def function_units(functions: Iterable[tuple[str, Sequence[str]]]) -> Iterator[Units]:
    """Each has a name, and the texts of its forms."""
    units = (_Unit(name.encode(), 1, forms) for name, forms in functions)
    return _batches(units, _function_prints)


def _batches(units: Iterable[_Unit], fingerprint: Callable[[Units], Prints]) -> Iterator[Units]:
    position, length = 0, 0
    batch: list[_Unit] = []
    for unit in itertools.chain(units, [None]):
        if unit:
            batch.append(unit)
            length += unit.size if unit.size > 1 else len(unit.key)
        if batch and (not unit or length >= _BATCH_LENGTH or len(batch) >= _BATCH_UNITS):
            names, sizes, contents = zip(*batch, strict=True)
            keys = np.fromiter(map(xxh3_64_intdigest, names), dtype=np.uint64)
            ends = position + np.cumsum(sizes)
            yield Units(keys, np.stack([ends - sizes, ends], axis=1), contents, fingerprint)
            position, length, batch = int(ends[-1]), 0, []


def _symbols(content: str | Ids) -> bytes:
    """Code points or ids, in four bytes each."""
    return folded(content).encode("utf-32-le") if isinstance(content, str) else content.tobytes()


def _windows(texts: Sequence[bytes]) -> tuple[Marks, Marks]:
    symbols = np.frombuffer(b"".join(texts), dtype="<u4").astype(np.uint64)
    return fingerprints.windows(symbols, np.fromiter(map(len, texts), dtype=np.int64) // 4)


def _text_prints(units: Units) -> Prints:
    """A document too short for a passage is its own."""
    shingles, passages = _windows(units.contents)
    is_short = np.bincount(passages.owners, minlength=len(units.keys)) == 0
    passages = Marks.joined([passages, Marks.one_each(units.keys).take(is_short)])
    return Prints(shingles, passages, passages)


def _spelt(field: Field) -> str:
    words = field.split() if isinstance(field, str) else map(str, field)
    return " ".join(words).casefold()


def _row_prints(units: Units, shape: RowShape) -> Prints:
    if shape.history:
        return _history_prints(units, shape.history)
    inputs = Marks.one_each(units.keys)
    if shape.has_ids:
        return Prints(NO_MARKS, inputs, inputs)
    shingles, _ = _windows([_symbols(f"{x} {_spelt(y)}") for x, y in units.contents])
    return Prints(shingles, inputs, inputs)


def _history_prints(units: Units, size: int) -> Prints:
    """A row has been seen if the end of its input, followed by its answer, is anywhere in a row.

    A later row that keeps only its last items may begin within that.
    """
    fields = [text.encode() for given, wanted in units.contents for text in (given, _spelt(wanted))]
    words, counts = fingerprints.word_hashes(fields)
    owners, offsets = fingerprints.word_places(counts[::2] + counts[1::2])
    places = np.arange(len(words))
    grams = Marks(fingerprints.word_grams(words, places, offsets, size), owners, offsets)
    answers = places[offsets == counts[::2][owners]]
    fragments = []
    for before in range(2, size - 1):
        hashes = fingerprints.word_grams(words, answers, offsets[answers].clip(max=before), size)
        fragments.append(grams.take(answers)._replace(hashes=hashes))
    return Prints(NO_MARKS, grams, grams.take(answers), Marks.joined(fragments))


def _function_prints(units: Units) -> Prints:
    texts = [[form.encode() for form in forms] for forms in units.contents]
    shingles, _ = fingerprints.windows(*fingerprints.word_hashes(list(map(b" ".join, texts))))
    hashes = np.array([xxh3_64_intdigest(form) for forms in texts for form in forms], np.uint64)
    owners = np.repeat(np.arange(len(texts)), list(map(len, texts)))
    forms = Marks(hashes, owners, np.zeros_like(owners))
    return Prints(shingles, forms, forms)
