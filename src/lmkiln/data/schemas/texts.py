"""Labelled texts, and scored or matching pairs.

{"text": "My card has not come.", "label": "card_arrival"}
{"sentence1": "A plane takes off.", "sentence2": "A jet is leaving.", "score": 4.2}
{"query": "reset password", "positive": "To choose a new password…", "negative": "To sign out…"}

In a store, a row's texts are in the columns of `TEXTS`, and an EOS ends each. "labels" has the ids
of its labels, or its number. For validation, "shown" has the beginning of its texts, in UTF-8.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from lmkiln.config.recipe import Recipe
from lmkiln.data.corpus_stats import CorpusStats, check_split
from lmkiln.data.counts import Counts
from lmkiln.data.dedup.duplicates import Duplicates, duplicate_pairs
from lmkiln.data.label_counts import LabelCounts
from lmkiln.data.labels import Labels, labels_of
from lmkiln.data.schemas.pairs import PairDataset, Pairs, row_batches
from lmkiln.data.schemas.records import sources_of
from lmkiln.data.split.row_shape import RowShape
from lmkiln.data.split.selection import LABELLED, choose_split
from lmkiln.data.split.units import Units, row_units
from lmkiln.data.store.index import MAIN, StoreIndex
from lmkiln.data.store.writer import StoreWriter
from lmkiln.errors import UserError
from lmkiln.readers import fields
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.numbers import number_in
from lmkiln.readers.rows import Field, Row
from lmkiln.readers.sources.inputs import Data
from lmkiln.readers.text_columns import LABEL_SPELLINGS, Columns
from lmkiln.readers.text_rows import Label, MatchRows, TextRows
from lmkiln.tokenizer.fields import encode_fields
from lmkiln.tokenizer.tokenizer import Tokenizer

TEXTS, LABELS, SHOWN = (MAIN, "second", "third"), "labels", "shown"
SHOWN_CHARACTERS = 300


class LabelledTexts(Pairs):
    name = "labelled texts"
    has_labels = True

    def open(self, data: Data, val: Data | None, recipe: Recipe) -> "TextDataset":
        return TextDataset(self, sources_of(data, val, recipe, "records"))

    def rows(self, corpus: Corpus) -> TextRows:
        return TextRows(corpus)

    def labels(self, parts: Sequence[TextRows], known: Labels | None = None) -> Labels | None:
        """It reads all the rows. `known` are those of a model."""
        counts = Counter[Label]()
        for rows in parts:
            counts.update(row.output[0] for row in replace(rows, parse=lambda label: [label]))  # type: ignore[misc]
        corpus = parts[0].corpus
        field = ",".join(columns_of(parts[0]).targets)
        kind = known.kind if known else corpus.reading.label_kind
        found = labels_of(counts, field, kind, str(corpus))
        if fields.plain(field) in LABEL_SPELLINGS:
            found = found.ordered(_numbers_beside(parts))
        return found.after(known.names) if known and kind != "number" else found

    def prompts(self, tokenizer: Tokenizer, texts: int, has_target: bool) -> list[str]:
        """What comes before each of a row's texts."""
        return [""] * texts

    def prompted(self, prompt: str, text: object) -> str:
        return prompt + str(text) if str(text).strip() else ""

    def units(self, rows: Iterator[Row]) -> Iterator[Units]:
        """Equal texts stay on one side of the split."""
        return row_units((Row(row.input) for row in rows), RowShape())


class Matches(LabelledTexts):
    name = "matches"

    def rows(self, corpus: Corpus) -> MatchRows:
        return MatchRows(corpus)

    def labels(self, parts: Sequence[TextRows], known: Labels | None = None) -> Labels | None:
        return None

    def prompts(self, tokenizer: Tokenizer, texts: int, has_target: bool) -> list[str]:
        prompt_for = tokenizer.configs.prompt_for
        if has_target:
            return [prompt_for(None)] * 2
        return [prompt_for("query"), *[prompt_for("document")] * (texts - 1)]

    def units(self, rows: Iterator[Row]) -> Iterator[Units]:
        """So do all the positives of an anchor."""
        keyed = (Row(row.input if row.output else row.input[:1]) for row in rows)
        return row_units(keyed, RowShape())


def columns_of(rows: TextRows) -> Columns:
    """Those of its first file that has records. The other files must have as many."""
    files = map(rows.file_of, map(rows.corpus.examine, rows.corpus.files))
    found = {file.source: rows.columns(file) for file in files if file.sample()}
    first = next(iter(found.values()), Columns(("text",)))
    for source, columns in found.items():
        if (len(columns.texts), bool(columns.targets)) != (len(first.texts), bool(first.targets)):
            raise UserError(
                f"{source}: has the fields {', '.join(itertools.chain(*columns))}, where the other "
                f"data has {', '.join(itertools.chain(*first))}. Give files of one kind."
            )
    return first


def _numbers_beside(parts: Sequence[TextRows]) -> dict[str, float]:
    """For rows that have a label's name, and its number as "label"."""
    numbers = {}
    for row in itertools.chain(*(replace(rows, keeps_records=True) for rows in parts)):
        if (number := number_in(fields.field_value(row.key.record, "label"))) is not None:
            numbers[str(row.output)] = number
    return numbers


def shown_text(texts: Field) -> str:
    return "\n".join(str(text)[:SHOWN_CHARACTERS] for text in texts)


@dataclass(frozen=True)
class TextDataset(PairDataset):
    lists_are_words: ClassVar[bool] = False

    schema: LabelledTexts

    @cached_property
    def _columns(self) -> Columns:
        files = tuple(file for corpus in self._corpora for file in corpus.files)
        return columns_of(self.schema.rows(Corpus(files, self._corpora[0].reading)))

    @property
    def _corpora(self) -> list[Corpus]:
        return [*self.sources.train, *filter(None, [self.sources.validation])]

    def rows(self, corpus: Corpus) -> TextRows:
        return self._parsed(corpus, self.stats.labels)

    def _parsed(self, corpus: Corpus, labels: Labels | None) -> TextRows:
        rows = self.schema.rows(corpus)
        return replace(rows, parse=labels.parse) if labels else rows

    def scan(self, key: str) -> CorpusStats:
        sources, schema = self.sources, self.schema
        assert self._columns
        labels = schema.labels(list(map(schema.rows, self._corpora)))
        counts, tally = Counts(), LabelCounts(labels)
        starts = []  # Of the sources.
        given = None
        if sources.validation:
            given = list(schema.units(counts.count_rows(self._parsed(sources.validation, labels))))
            counts.forget_sizes()
        for corpus in sources.train:
            starts.append(counts.documents)
            for batch in row_batches(
                ("", x) for x in counts.count_rows(self._parsed(corpus, labels))
            ):
                tally.add([row for _, row in batch])

        def rows() -> Iterator[Row]:
            return itertools.chain(*(self._parsed(corpus, labels) for corpus in sources.train))

        fraction, kept = sources.held_out_fraction, starts if sources.weights else ()
        strata = tally.strata()
        split = choose_split(lambda: schema.units(rows()), given, LABELLED, fraction, kept, strata)
        check_split(sources, split)
        self._check_held(split)
        counts.notices += tally.notices(rows)
        duplicates = duplicate_pairs(key, rows(), True) if sources.deduplicate else Duplicates()
        return CorpusStats(key, counts, split, duplicates, labels=labels)

    def separator(self, given: str | None) -> str | None:
        return None if given == " " else given

    def write(self, store: StoreWriter, split: str, rows: Sequence[Row]) -> None:
        texts, targets = self._columns
        for number, prompt in enumerate(
            self.schema.prompts(store.tokenizer, len(texts), bool(targets))
        ):
            prompted = [self.schema.prompted(prompt, row.input[number]) for row in rows]
            store.column(split, TEXTS[number]).append(*encode_fields(store.tokenizer, prompted))
        if targets:
            labels = self.stats.labels
            dtype = "<i4" if labels and labels.kind != "number" else "<f4"
            _append(store, (split, LABELS), dtype, [row.output for row in rows])
        if self.stats.labels and split == "validation":
            shown = [np.frombuffer(shown_text(row.input).encode(), np.int8) for row in rows]
            _append(store, (split, SHOWN), "<i1", shown)

    def completed(self, index: StoreIndex) -> StoreIndex:
        texts, targets = (",".join(names) or None for names in self._columns)
        labels = self.stats.labels
        index = replace(index, input_field=texts, output_field=targets)
        return replace(index, label_kind=labels.kind, labels=labels.names) if labels else index

    def _fields(self, held_out_too: bool) -> Iterator[list[Field]]:
        for batch in super()._fields(held_out_too):
            yield [str(text) for texts in batch[::2] for text in texts]


def _append(store: StoreWriter, column: tuple[str, str], dtype: str, rows: Sequence[Any]) -> None:
    values = np.fromiter(itertools.chain.from_iterable(rows), dtype)
    store.column(*column, dtype=dtype).append(values, np.cumsum([len(row) for row in rows]))
