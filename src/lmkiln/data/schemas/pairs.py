"""Pairs of an input and an output: {"input": "Two dogs play.", "output": "Zwei Hunde spielen."}

In a store, the main column holds the outputs and the column "inputs" the inputs. An EOS ends each.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from lmkiln.config.recipe import Recipe
from lmkiln.data.corpus_stats import CorpusStats, check_split
from lmkiln.data.counts import Counts
from lmkiln.data.dataset import Schema
from lmkiln.data.dedup.duplicates import Duplicates, duplicate_pairs
from lmkiln.data.encoding import batched
from lmkiln.data.schemas.records import RecordDataset, sources_of
from lmkiln.data.split.row_shape import SAMPLE_ROWS, Commands, separator_of, shape_of
from lmkiln.data.split.selection import HISTORIES, ROWS, Split, choose_split
from lmkiln.data.split.units import Units, row_units
from lmkiln.data.store.writer import StoreWriter
from lmkiln.errors import UserError
from lmkiln.readers.conversations import PairRows
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.passages import Passage
from lmkiln.readers.rows import USUAL_NAMES, Field, Row, Rows
from lmkiln.readers.sources.inputs import Data
from lmkiln.terminal import say, warn
from lmkiln.tokenizer.fields import encode_fields, words_of

INPUTS = "inputs"


class Pairs(Schema):
    """Any other schema of two fields overrides `name`, `usual_names` and `write`."""

    name = "pairs"
    has_named_fields = True
    usual_names: ClassVar[Sequence[tuple[str, str]]] = USUAL_NAMES  # The likeliest first.

    def open(self, data: Data, val: Data | None, recipe: Recipe) -> "PairDataset":
        return PairDataset(self, sources_of(data, val, recipe, "records"))

    def rows(self, corpus: Corpus) -> Rows:
        return PairRows(corpus, usual_names=self.usual_names)

    def write(self, store: StoreWriter, split: str, rows: Sequence[Row]) -> None:
        """Appends a batch, which may be empty."""
        inputs, outputs = [row.input for row in rows], [row.output for row in rows]
        store.column(split, INPUTS).append(*encode_fields(store.tokenizer, inputs))
        store.column(split).append(*encode_fields(store.tokenizer, outputs))


@dataclass(frozen=True)
class PairDataset(RecordDataset):
    lists_are_words = True

    schema: Pairs

    @property
    def unit(self) -> str:
        return "example"

    def scan(self, key: str) -> CorpusStats:
        sources = self.sources
        rows_of = self.schema.rows
        shape = shape_of(self._first_rows(), sources.separator)
        counts, commands = Counts(), Commands()
        starts: list[int] = []  # Of the sources that have been counted.
        given = None
        if sources.validation:
            given = row_units(counts.count_rows(rows_of(sources.validation)), shape)

        def counted() -> Iterator[Row]:
            counts.forget_sizes()
            for corpus in sources.train:
                starts.append(counts.documents)
                rows = counts.count_rows(rows_of(corpus))
                yield from rows if shape.has_ids else commands.watch(rows)

        def units() -> Iterator[Units]:
            rows = itertools.chain(*map(rows_of, sources.train)) if starts else counted()
            return row_units(rows, shape)

        policy, fraction = HISTORIES if shape.history else ROWS, sources.held_out_fraction
        split = choose_split(units, given, policy, fraction, starts if sources.weights else ())
        check_split(sources, split)
        self._check_held(split)
        split = replace(split, seen=replace(split.seen, shape=shape))
        has_words = shape.has_ids or commands.found
        duplicates = Duplicates()
        if sources.deduplicate:
            rows = itertools.chain(*map(rows_of, sources.train))
            duplicates = duplicate_pairs(key, rows, shape.is_prose and not shape.history)
        return CorpusStats(key, counts, split, duplicates, has_words=has_words)

    def rows(self, corpus: Corpus) -> Rows:
        return self.schema.rows(corpus)

    def write(self, store: StoreWriter, split: str, rows: Sequence[Row]) -> None:
        self.schema.write(store, split, rows)

    def _check_held(self, split: Split) -> None:
        if self.sources.held_out_fraction != 0 and not split.held:
            raise UserError(
                f"{self.sources.train[0]}: too few different inputs to hold any out. Give more "
                "data, pass --val, or train without validation with --set data.held_out=0."
            )

    def separator(self, given: str | None) -> str | None:
        if given == " ":
            return None
        rows = self._first_rows()
        texts = [field for row in rows for field in row[:2] if isinstance(field, str)]
        if given and texts and not any(given in text for text in texts):
            warn(f"The first records lack the separator {given!r}, so each field is one word.")
        return given or separator_of(rows)

    def passages(self, held_out_too: bool = False) -> Iterator[Passage]:
        for field in itertools.chain.from_iterable(self._fields(held_out_too)):
            if field and all(isinstance(item, int) for item in field):
                raise UserError(
                    f"{self.sources.train[0]}: holds lists of numbers. Pass --vocab words if they "
                    "are item ids, or the tokenizer that they came from if they are token ids."
                )
            yield Passage(field if isinstance(field, str) else " ".join(map(str, field)), True)

    def words(self, separator: str | None) -> Iterator[list[str]]:
        for fields in self._fields(held_out_too=False):
            yield [word for field in fields for word in words_of(field, separator)]

    def write_columns(self, store: StoreWriter) -> None:
        say(f"Tokenizing {self.stats.counts.documents:,} examples.")
        routed: list[Iterable[tuple[str, Row]]] = list(self._routed())
        if validation := self.sources.validation:
            given = (("validation", row) for row in self.rows(validation))
            routed[-1] = itertools.chain(routed[-1], given)
        for source in routed:
            for batch in itertools.chain([[]], row_batches(source)):  # Each column is begun.
                for split in self.sources.splits:
                    self.write(store, split, [row for own, row in batch if own == split])
            store.end_source()

    def _announce(self) -> None:
        super()._announce()
        held, size = self.stats.split.held, self.stats.split.size
        if held >= 10 and held / size > 0.15 + (self.sources.held_out_fraction or 0.1):
            warn(
                f"{held:,} of {size:,} examples are held out, because there are few different "
                "inputs and each goes to one split. Those inputs are never trained on. To train on "
                "all of them, pass --set data.held_out=0."
            )

    def _first_rows(self) -> list[Row]:
        return list(itertools.islice(self.schema.rows(self.sources.train[0]), SAMPLE_ROWS))

    def _fields(self, held_out_too: bool) -> Iterator[list[Field]]:
        for batch in row_batches(itertools.chain.from_iterable(self._routed())):
            rows = (row for split, row in batch if held_out_too or split == "train")
            yield [field for row in rows for field in row[:2]]

    def _routed(self) -> Iterator[Iterator[tuple[str, Row]]]:
        """For each source in turn, its rows with their splits."""
        splits, copying = self.stats.split.parts(), self.stats.duplicates.flags()

        def routed(corpus: Corpus) -> Iterator[tuple[str, Row]]:
            for row, split, is_copy in zip(self.rows(corpus), splits, copying, strict=False):
                if split and not is_copy:
                    yield split, row

        return map(routed, self.sources.train)


def row_batches(routed: Iterable[tuple[str, Row]]) -> Iterator[list[tuple[str, Row]]]:
    return batched(routed, lambda item: len(item[1].input) + len(item[1].output))
