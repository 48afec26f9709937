"""`lmkiln.inspect`: what would be read, file by file."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Unpack

import numpy as np

from lmkiln.errors import UserError
from lmkiln.pipeline.choosing import Wanted
from lmkiln.pipeline.data import files_of
from lmkiln.pipeline.layers import DEFAULT, ReadingFlags, check_overrides, read_recipe
from lmkiln.pipeline.recipe import with_settings
from lmkiln.pipeline.sizing import vocab_size_for_an_epoch
from lmkiln.readers.corpus import Corpus, Documents
from lmkiln.readers.formats import DataFile, examine
from lmkiln.readers.passages import Passage
from lmkiln.readers.paths import Data, find_files
from lmkiln.readers.records import Faults
from lmkiln.readers.rows import Field, Rows
from lmkiln.store.census import skip_notices
from lmkiln.store.encoding import encoded
from lmkiln.store.pairs import row_batches
from lmkiln.terminal import warn
from lmkiln.vocab.build import KINDS
from lmkiln.vocab.fields import encode_fields
from lmkiln.vocab.load import Listing, load_vocabulary
from lmkiln.vocab.vocabulary import Vocabulary

_PREVIEW = 120  # Characters.
_MOST_ERRORS = 10


def inspect(
    data: Data,
    *,
    recipe: str | os.PathLike[str] = DEFAULT,
    vocab: Data | None = None,
    vocab_size: int | None = None,
    separator: str | None = None,
    set: Mapping[str, Any] | None = None,
    **reading: Unpack[ReadingFlags],
) -> dict[str, Any]:
    """Reads all of `data`, and returns what `lmkiln inspect --json` prints."""
    flags = {"vocab": vocab, "vocab_size": vocab_size, "separator": separator}
    check_overrides(set or {}, ("data.", "vocab."), "inspect")
    given = with_settings(read_recipe(recipe, flags, set or {}, reading), {"data.held_out": 0.0})
    if given.task.name == "similarity":
        raise UserError("For binaries, lmkiln asm extract shows what would be read.")
    has_rows, vocabulary = given.task.name == "seq2seq", None
    if vocab and (has_rows or given.vocab.kind in KINDS):
        files = files_of(data, None, given)
        vocabulary = files.vocabulary(Wanted(given.vocab, vocab_size_for_an_epoch))
    elif vocab:
        vocabulary = load_vocabulary(given.vocab.kind, Listing(separator))
    corpus = Corpus(tuple(find_files(data)), given.data.reading)
    whole, reports, errors = _Tally(vocabulary), [], []
    for path in corpus.files:
        try:
            rows = Rows(Corpus((path,), corpus.reading))
            reports.append(whole.add_rows(rows) if has_rows else whole.add(corpus.open(path)))
        except UserError as error:  # All are told at once, to be mended at once.
            errors.append(str(error))
            if len(errors) == _MOST_ERRORS:
                break
    if errors:
        raise UserError("\n".join(dict.fromkeys(errors)))
    for notice in skip_notices(whole.faults):
        warn(notice)
    return whole.report(whole.counts, whole.lengths) | {
        "sha256": whole.digest.hexdigest(),
        "files": reports,
    }


class _Tally:
    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._vocabulary, self.digest = vocabulary, hashlib.sha256()
        self.counts, self.lengths = Counter[str](), Counter[int]()
        self.faults = list[Faults]()

    def add(self, documents: Documents) -> dict[str, Any]:
        counts, lengths, previews = Counter[str](), Counter[int](), list[str]()

        def counted() -> Iterator[tuple[None, Passage]]:
            for passage in documents:
                is_text = isinstance(passage.content, str)
                counts["characters" if is_text else "ids"] += len(passage.content)
                counts["documents"] += passage.ends_document
                self.digest.update(passage.to_bytes())
                if not previews:
                    previews.append(self._preview(passage))
                yield None, passage

        if vocabulary := self._vocabulary:
            length = 0
            for piece, ids in encoded(counted(), vocabulary):
                length += len(ids)
                is_unknown = (ids == vocabulary.unknown_id) | (ids >= len(vocabulary))
                counts["unknown"] += int(is_unknown.sum())
                if piece.ends_document:
                    lengths[length] += 1
                    length = 0
        else:
            for _ in counted():
                pass
        shown = {"text_field": documents.text_field, "preview": "".join(previews)}
        return self._end_file(documents.file, documents.faults, counts, lengths) | shown

    def add_rows(self, rows: Rows) -> dict[str, Any]:
        """Of one file. A row counts as a document: its input, a tab and its output."""
        counts, lengths, preview = Counter[str](), Counter[int](), ""
        for batch in row_batches(("", row) for row in rows):
            texts = [f"{_spelt(row.input)}\t{_spelt(row.output)}" for _, row in batch]
            counts.update(documents=len(texts), characters=sum(map(len, texts)))
            self.digest.update("".join(texts).encode())
            preview = preview or texts[0][-_PREVIEW:].replace("\t", " → ")
            if vocabulary := self._vocabulary:
                ids, ends = encode_fields(vocabulary, [x for _, row in batch for x in row[:2]])
                counts["unknown"] += int((ids == vocabulary.unknown_id).sum())
                lengths.update((np.diff(ends[1::2], prepend=0) - 2).tolist())  # Less their ends.
        file = examine(rows.corpus.files[0], rows.corpus.reading)
        given, wanted, *_ = rows.names(file).values()
        shown = {"input_field": given, "output_field": wanted, "preview": preview}
        return self._end_file(file, rows.faults[0], counts, lengths) | shown

    def _end_file(
        self, file: DataFile, faults: Faults, counts: Counter[str], lengths: Counter[int]
    ) -> dict[str, Any]:
        counts["skipped"] = faults.skipped
        self.counts += counts
        self.lengths += lengths
        self.faults.append(faults)
        facts = {name: getattr(file, name) for name in ("format", "compression", "encoding")}
        return {"path": str(file.path), **facts, **self.report(counts, lengths)}

    def _preview(self, passage: Passage) -> str:
        start, vocabulary = passage.content[:_PREVIEW], self._vocabulary
        if isinstance(start, str):
            return start
        if vocabulary and start.max() < len(vocabulary):
            return vocabulary.decode(start.tolist())[:_PREVIEW]
        return " ".join(map(str, start[:20]))

    def report(self, counts: Counter[str], lengths: Counter[int]) -> dict[str, Any]:
        report: dict[str, Any] = {
            name: counts[name] for name in ("documents", "characters", "ids", "skipped")
        }
        if self._vocabulary:
            tokens = sum(length * count for length, count in lengths.items())
            shares = {"min": 0.0, "median": 0.5, "p95": 0.95, "max": 1.0}
            report |= {
                "tokens": tokens,
                "unknown_rate": counts["unknown"] / max(1, tokens),
                "lengths": {name: _quantile(lengths, share) for name, share in shares.items()},
            }
        return report


def _spelt(field: Field) -> str:
    return field if isinstance(field, str) else " ".join(map(str, field))


def _quantile(lengths: Counter[int], share: float) -> int:
    left = math.ceil(share * lengths.total())
    for length in sorted(lengths):
        left -= lengths[length]
        if left <= 0:
            return length
    return 0
