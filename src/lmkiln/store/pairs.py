"""Rows of an input and an output: their survey, and their place in a token store.

The part PART holds the outputs and PART-inputs the inputs, each whole and ended by a boundary.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lmkiln.errors import UserError
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.rows import Field, Row, Rows
from lmkiln.store.census import Census, Digests
from lmkiln.store.encoding import batched
from lmkiln.store.row_shape import SAMPLE_ROWS, Commands, shape_of
from lmkiln.store.split import HISTORIES, ROWS, choose_split
from lmkiln.store.survey import Sources, Survey, check_split
from lmkiln.store.tokens import PartIndex, Tokens, id_type
from lmkiln.store.units import Units, row_units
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


def sample_rows(corpus: Corpus) -> list[Row]:
    return list(itertools.islice(Rows(corpus), SAMPLE_ROWS))


def survey_pairs(sources: Sources, key: str) -> Survey:
    shape = shape_of(sample_rows(sources.train[0]), sources.separator)
    census, digests, commands, starts = Census(), Digests(), Commands(), list[int]()
    given = row_units(census.count_rows(sources.validation), shape) if sources.validation else None

    def counted() -> Iterator[Row]:
        census.forget_sizes()
        for corpus in sources.train:
            starts.append(census.documents)
            rows = census.count_rows(corpus, digests if sources.deduplicate else None)
            yield from rows if shape.has_ids else commands.watch(rows)

    def units() -> Iterator[Units]:
        return row_units(itertools.chain(*map(Rows, sources.train)) if starts else counted(), shape)

    policy = HISTORIES if shape.history else ROWS
    split = choose_split(units, given, policy, sources.share, starts if sources.weights else ())
    check_split(sources, split)
    if sources.share != 0 and not split.held:
        raise UserError(
            f"{sources.train[0]}: too few different inputs to hold any out. Give more rows, pass "
            "--val, or train without validation with --set data.held_out=0."
        )
    split = replace(split, seen=replace(split.seen, shape=shape))
    return Survey(key, census, split, digests.copies(), has_words=shape.has_ids or commands.found)


def routed_rows(sources: Sources, found: Survey) -> Iterator[Iterator[tuple[str, Row]]]:
    """For each source in turn, its rows with their parts."""
    parts, copying = found.split.parts(), found.copying()

    def routed(corpus: Corpus) -> Iterator[tuple[str, Row]]:
        for row, part, is_copy in zip(Rows(corpus), parts, copying, strict=False):
            if part and not is_copy:
                yield part, row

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
