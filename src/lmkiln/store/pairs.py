"""Rows of an input and an output: their survey, and their place in a token store.

The part PART holds the outputs and PART-inputs the inputs, each whole and ended by a boundary.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from lmkiln.errors import UserError
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.rows import Field, Row, Rows
from lmkiln.store.census import Census, bucket_of
from lmkiln.store.encoding import batched
from lmkiln.store.split import Split
from lmkiln.store.survey import Sources, Survey, sift
from lmkiln.store.tokens import PartIndex, Tokens, id_type
from lmkiln.vocab.fields import encode_fields
from lmkiln.vocab.vocabulary import Vocabulary

INPUTS = "-inputs"


@dataclass(frozen=True)
class Pairs:
    inputs: Tokens
    outputs: Tokens

    @classmethod
    def of(cls, parts: Mapping[str, Tokens], name: str) -> "Pairs":
        return cls(parts[name + INPUTS], parts[name])

    def __len__(self) -> int:
        return self.outputs.documents

    def sides(self) -> tuple[Tokens, Tokens]:
        return self.inputs, self.outputs

    def lengths(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """[2, N]"""
        return np.array([np.subtract(*spans(side, rows)[::-1]) for side in self.sides()])

    def source_ends(self) -> NDArray[np.int64]:
        """In rows."""
        assert self.outputs.ends is not None
        return self.outputs.ends.searchsorted(self.outputs.sources, side="right")


def spans(tokens: Tokens, rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where each begins and ends."""
    assert tokens.ends is not None
    return np.where(rows > 0, tokens.ends[rows - 1], 0), tokens.ends[rows]


def _bytes_of(field: Field) -> bytes:
    return (field if isinstance(field, str) else repr(field)).encode()


def _counted(census: Census, corpus: Corpus) -> Iterator[tuple[int, int, int]]:
    """As `Census.count`. Rows with one input share a bucket, so they stay in one part."""
    rows, before = Rows(corpus), census.documents
    for row in rows:
        given, wanted = _bytes_of(row.input), _bytes_of(row.output)
        census.documents += 1
        census.bytes += len(given) + len(wanted)
        census.characters += len(row.input) + len(row.output)
        yield xxhash.xxh3_64_intdigest(given + b"\0" + wanted), bucket_of(given), 1
    census.end_corpus(corpus, rows.faults, before)


def survey_pairs(sources: Sources, key: str) -> Survey:
    """By default 8·√N of N rows are held out, and at most a tenth."""
    found, counts, kept = sift(sources, key, _counted)
    total, chosen, held = int(counts.sum()), [], 0
    share = min(0.1, 8 / math.sqrt(total)) if sources.share is None else sources.share
    wanted = math.ceil(share * total)
    for bucket in np.flatnonzero(counts).tolist():
        if held + counts[bucket] <= min(wanted, total - 1) and bucket not in kept:
            chosen.append(bucket)
            held += counts[bucket]
    if wanted and not held:
        raise UserError(
            f"{sources.train[0]}: too few different inputs to hold any out. Give more rows, pass "
            "--val, or train without validation with --set data.held_out=0."
        )
    return replace(found, split=Split(buckets=tuple(chosen)))


def routed_rows(sources: Sources, found: Survey) -> Iterator[Iterator[tuple[str, Row]]]:
    """For each source in turn, its rows with their parts."""
    held, dropped = set(found.split.buckets), found.dropping()

    def routed(corpus: Corpus) -> Iterator[tuple[str, Row]]:
        for row in Rows(corpus):
            if not next(dropped):
                is_held = held and bucket_of(_bytes_of(row.input)) in held
                yield "validation" if is_held else "train", row

    return map(routed, sources.train)


def row_batches(routed: Iterable[tuple[str, Row]]) -> Iterator[list[tuple[str, Row]]]:
    return batched(routed, lambda item: len(item[1].input) + len(item[1].output))


def write_pairs(
    folder: Path,
    vocabulary: Vocabulary,
    parts: Sequence[str],
    sources: Iterable[Iterable[tuple[str, Row]]],
) -> dict[str, PartIndex]:
    dtype = id_type(len(vocabulary))
    counts = {part + side: PartIndex() for part in parts for side in (INPUTS, "")}
    with ExitStack() as stack:
        streams = {
            (name, suffix): stack.enter_context((folder / f"{name}.{suffix}").open("wb"))
            for name, suffix in itertools.product(counts, ("bin", "ends"))
        }

        def append(name: str, fields: list[Field]) -> None:
            index = counts[name]
            ids, ends = encode_fields(vocabulary, fields)
            streams[name, "bin"].write(ids.astype(dtype).tobytes())
            streams[name, "ends"].write((index.ids + ends).astype("<i8").tobytes())
            index.ids, index.documents = index.ids + len(ids), index.documents + len(ends)
            index.unknown += int((ids == vocabulary.unknown_id).sum())

        for source in sources:
            for batch in row_batches(source):
                for part in parts:
                    append(part + INPUTS, [row.input for at, row in batch if at == part])
                    append(part, [row.output for at, row in batch if at == part])
            for index in counts.values():
                index.sources.append(index.ids)
    return counts
