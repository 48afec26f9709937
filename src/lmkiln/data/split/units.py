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

from lmkiln.data.split import fingerprints
from lmkiln.data.split.blocks import SPREAD, block_ends, sentence_ends
from lmkiln.data.split.fingerprints import NO_MARKS, Hashes, Marks, Numbers, folded, folded_lines
from lmkiln.data.split.row_shape import RowShape
from lmkiln.readers.passages import Ids, Passage
from lmkiln.readers.rows import Field, Row

BLOCK = 2048  # Characters or ids, on average.

# A key is of a unit's beginning, which stays as it is when the text grows. A document's must be
# longer than the header that many may share.
_BLOCK_KEY, _DOCUMENT_KEY = 96, 1024  # Bytes.
_SHORTEST_LINE = 24  # Bytes. Unrelated texts often share a shorter one.
_BATCH_LENGTH = 2**17  # So that a batch's arrays stay in the CPU's cache.
_CHUNK_LENGTH = 2**20


class Prints(NamedTuple):
    """The fingerprints of some units."""

    shingles: Marks  # Near copies share many, in the same order.
    passages: Marks  # All that a model trained on a unit has seen.
    probes: Marks  # A unit is unseen if none of these is among training's passages.
    fragments: Marks = NO_MARKS  # Further probes, for copies that lack their beginning.
    lines: Marks = NO_MARKS  # With their lengths as offsets. They know text that is cut otherwise.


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


# A key's bytes, a size, a content, and about how many bytes that has.
_Unit = tuple[bytes, int, Any, int]


@dataclass(frozen=True)
class TextChunk:
    """Some passages of a corpus, which can be cut into units apart from the others."""

    passages: list[tuple[str | Ids, bool]]
    position: int
    begins_document: bool
    block: int
    exact: bool

    def __iter__(self) -> Iterator[Units]:
        units = _text_units(self.passages, self.block, self.exact, False, self.begins_document)
        return _batches(units, _text_prints, self.position)


def text_chunks(passages: Iterable[Passage], block: int, exact: bool) -> Iterator[TextChunk]:
    position, begins, left = 0, True, iter(passages)
    while True:
        own, length = [], 0
        for content, ends in left:
            own.append((content, ends))
            if (length := length + len(content)) + 64 * len(own) >= _CHUNK_LENGTH:
                break
        if not own:
            return
        yield TextChunk(own, position, begins, block, exact)
        position, begins = position + length, own[-1][1]


def text_units(
    passages: Iterable[Passage], block: int = BLOCK, exact: bool = False, both_ways: bool = False
) -> Iterator[Units]:
    """A short document is one unit. A long one is cut into blocks, or into its sentences if it has
    one a line; with `both_ways`, such a short one is too. `exact` keys are of all of a unit.
    """
    return _batches(_text_units(passages, block, exact, both_ways, begins=True), _text_prints)


def _text_units(
    passages: Iterable[tuple[str | Ids, bool]],
    block: int,
    exact: bool,
    both_ways: bool,
    begins: bool,
) -> Iterator[_Unit]:
    def unit(content: str | Ids, key_bytes: int) -> _Unit:
        size = len(content)
        if exact or size <= key_bytes:
            data = _folded(content)
            return data[0] if exact else data[0][:key_bytes], size, data, size
        return _folded(content[: 2 * key_bytes])[0][:key_bytes], size, content, size

    longest = SPREAD * block
    for content, ends in passages:
        is_short, begins = begins and ends and len(content) <= longest, ends
        if is_short:
            yield unit(content, _DOCUMENT_KEY)
            if not both_ways:
                continue
        cuts = sentence_ends(content) if isinstance(content, str) else []
        key_bytes = _DOCUMENT_KEY if cuts else _BLOCK_KEY
        cuts = cuts if cuts or is_short else block_ends(content, block)
        for start, end in itertools.pairwise([0, *cuts]):
            yield unit(content[start:end], key_bytes)


def row_units(rows: Iterable[Row], shape: RowShape) -> Iterator[Units]:
    """Rows with one input have one key."""

    def units() -> Iterator[_Unit]:
        for given, wanted, _ in rows:
            text = _spelt(given)
            is_prose = shape.is_prose and not shape.history
            key = (
                folded(text).rstrip(b".!?") if is_prose else " ".join(text.lower().split()).encode()
            )
            yield key, 1, (key, wanted), len(key)

    return _batches(units(), functools.partial(_row_prints, shape=shape))


def function_units(functions: Iterable[tuple[str, Sequence[str]]]) -> Iterator[Units]:
    """Each has a name, and the texts of its forms."""
    units = ((name.encode(), 1, forms, len(forms[0])) for name, forms in functions)
    return _batches(units, _function_prints)


def _batches(
    units: Iterable[_Unit], fingerprint: Callable[[Units], Prints], position: int = 0
) -> Iterator[Units]:
    left = iter(units)
    while batch := _next_batch(left):
        names, sizes, contents, _ = zip(*batch, strict=True)
        keys = _hashes(names)
        lengths = np.array(sizes)
        ends = position + np.cumsum(lengths)
        yield Units(keys, np.stack([ends - lengths, ends], axis=1), contents, fingerprint)
        position = int(ends[-1])


def _next_batch(units: Iterator[_Unit]) -> list[_Unit]:
    batch, length = [], 0
    for unit in units:
        batch.append(unit)
        length += unit[3] + 16
        if length >= _BATCH_LENGTH:
            break
    return batch


def _folded(content: str | Ids) -> tuple[bytes, bytes]:
    """Without its line ends, and with them."""
    if not isinstance(content, str):
        return content.astype("<u2").tobytes(), b""
    lines = folded_lines(content)
    return lines.replace(b"\n", b""), lines


def _windows(texts: Sequence[bytes]) -> tuple[Marks, Marks]:
    return fingerprints.windows(b"".join(texts), np.fromiter(map(len, texts), np.int64))


def _text_prints(units: Units) -> Prints:
    """A document too short for a passage is its own."""
    texts, lined = zip(
        *(x if type(x) is tuple else _folded(x) for x in units.contents), strict=True
    )
    shingles, passages = _windows(texts)
    is_short = np.bincount(passages.owners, minlength=len(texts)) == 0
    wholes = _hashes(itertools.compress(texts, is_short.tolist()))
    own = Marks(wholes, np.flatnonzero(is_short), np.zeros(len(wholes), dtype=np.int64))
    passages = Marks.joined([passages, own])
    return Prints(shingles, passages, passages, lines=_line_marks(lined))


def _line_marks(texts: Sequence[bytes]) -> Marks:
    lines = b"\n".join(texts).split(b"\n")
    counts = [text.count(b"\n") + 1 for text in texts]
    lengths = np.fromiter(map(len, lines), np.int64, len(lines))
    marks = Marks(_hashes(lines), np.repeat(np.arange(len(texts)), counts), lengths)
    return marks.take(lengths >= _SHORTEST_LINE)


def _hashes(texts: Iterable[bytes]) -> Hashes:
    return np.fromiter(map(xxh3_64_intdigest, texts), np.uint64)


def _spelt(field: Field) -> str:
    return field if isinstance(field, str) else " ".join(map(str, field))


def _row_prints(units: Units, shape: RowShape) -> Prints:
    if shape.history:
        return _history_prints(units, shape.history, shape.fragment)
    inputs = Marks.one_each(units.keys)
    if not shape.is_prose:
        return Prints(NO_MARKS, inputs, inputs)
    shingles, _ = _windows([given + folded(_spelt(wanted)) for given, wanted in units.contents])
    return Prints(shingles, inputs, inputs)


def _history_prints(units: Units, size: int, fragment: int) -> Prints:
    """A row has been seen if the end of its input, followed by its answer, is anywhere in a row.

    A later row that keeps only its last items may begin within that.
    """
    fields = [
        x for given, wanted in units.contents for x in (given, _spelt(wanted).lower().encode())
    ]
    words, counts = fingerprints.word_hashes(fields)
    sizes = counts[::2] + counts[1::2]
    owners, offsets = fingerprints.word_places(sizes)
    indices = np.arange(len(words))
    hashes = fingerprints.word_grams(words, indices, np.minimum(offsets + 1, size))
    grams, answers = Marks(hashes, owners, offsets), indices[offsets == sizes[owners] - 1]
    shorter = np.tile(answers, size - fragment)
    lengths = np.minimum(offsets[shorter] + 1, np.repeat(np.arange(fragment, size), len(answers)))
    fragments = grams.take(shorter)._replace(
        hashes=fingerprints.word_grams(words, shorter, lengths)
    )
    return Prints(NO_MARKS, grams, grams.take(answers), fragments)


def _function_prints(units: Units) -> Prints:
    texts = [[form.encode() for form in forms] for forms in units.contents]
    words, counts = fingerprints.word_hashes(list(map(b" ".join, texts)))
    shingles, _ = fingerprints.windows(words.astype("<u4").tobytes(), 4 * counts)
    hashes = np.array([xxh3_64_intdigest(form) for forms in texts for form in forms], np.uint64)
    owners = np.repeat(np.arange(len(texts)), list(map(len, texts)))
    forms = Marks(hashes, owners, np.zeros_like(owners))
    return Prints(shingles, forms, forms)
