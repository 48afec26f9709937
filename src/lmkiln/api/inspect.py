"""`lmkiln.inspect`: what would be read, file by file."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from lmkiln.api.arguments import recipe_of
from lmkiln.config.merging import check_overrides
from lmkiln.config.recipe import READING_FLAGS, with_settings
from lmkiln.data.counts import nothing_read
from lmkiln.data.dataset import TokenizerRequest, tokenizer_files
from lmkiln.data.decimal_ids import with_decimal_ids
from lmkiln.data.encoding import encoded
from lmkiln.data.schemas.documents import Documents as DocumentSchema
from lmkiln.data.schemas.functions import Functions
from lmkiln.data.schemas.pairs import Pairs, row_batches
from lmkiln.errors import UserError
from lmkiln.objectives.recipes import DEFAULT
from lmkiln.objectives.table import schema_of
from lmkiln.planning.sizing import vocab_size_for_an_epoch
from lmkiln.readers.corpus import Corpus, Documents
from lmkiln.readers.detection import DataFile
from lmkiln.readers.passages import Passage
from lmkiln.readers.records import Faults, notices
from lmkiln.readers.rows import Field, Rows
from lmkiln.readers.sources.discovery import find_sources, without_files
from lmkiln.readers.sources.inputs import Data, inputs_of
from lmkiln.terminal import warn
from lmkiln.tokenizer.build import KINDS
from lmkiln.tokenizer.fields import encode_fields
from lmkiln.tokenizer.load import Listing, load_tokenizer
from lmkiln.tokenizer.tokenizer import Tokenizer

_PREVIEW = 120  # Characters.
_MOST_ERRORS = 10


def inspect(
    data: Data,
    *,
    recipe: str | os.PathLike[str] = DEFAULT,
    **flags: Any,
) -> dict[str, Any]:
    """Reads all of `data`, and returns what `lmkiln inspect --json` prints."""
    check_overrides(flags.get("set") or {}, ("data.", "vocab."), "inspect")
    given = recipe_of(recipe, flags, [*READING_FLAGS, "vocab", "vocab_size", "separator"])
    given = with_settings(given, {"data.held_out": 0.0})
    schema = schema_of(given.task.name)
    if isinstance(schema, Functions):
        raise UserError("For binaries, lmkiln asm extract shows what would be read.")
    if not isinstance(schema, DocumentSchema | Pairs):
        raise UserError(f"inspect reads documents and pairs, not the data of {given.task.name}.")
    vocab = flags.get("vocab")
    inputs, reading = inputs_of(data), given.data.reading
    tokenizer = None
    if vocab and (isinstance(schema, Pairs) or given.vocab.kind in KINDS):
        request = TokenizerRequest(given.vocab, vocab_size_for_an_epoch)
        tokenizer = schema.open(inputs, None, given).tokenizer(request)
    elif vocab:
        tokenizer = load_tokenizer(given.vocab.kind, Listing(flags.get("separator")))
    found = find_sources(inputs, reading, "records" if isinstance(schema, Pairs) else "documents")
    (files,) = without_files([found], tokenizer_files(given.vocab))
    if not isinstance(schema, Pairs):
        files = with_decimal_ids(files, reading, lambda: tokenizer)
    whole = _CorpusCounts(tokenizer)
    reports = []
    errors = []
    for source in files:
        corpus = Corpus((source,), reading)
        try:
            if isinstance(schema, Pairs):
                reports.append(whole.add_rows(schema.rows(corpus)))
            else:
                reports.append(whole.add(corpus.open(source)))
        except UserError as error:  # All are told at once, to be mended at once.
            errors.append(str(error))
            if len(errors) == _MOST_ERRORS:
                break
    if errors:
        raise UserError("\n".join(dict.fromkeys(errors)))
    if not whole.counts["documents"]:
        raise nothing_read(Corpus(tuple(files)), whole.faults)
    for notice in notices(whole.faults):
        warn(notice)
    return whole.report(whole.counts, whole.lengths) | {
        "sha256": whole.digest.hexdigest(),
        "files": reports,
    }


class _CorpusCounts:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self.digest = hashlib.sha256()
        self.counts = Counter[str]()
        self.lengths = Counter[int]()  # How many documents have each length in tokens.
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

        if tokenizer := self._tokenizer:
            length = 0
            for piece, ids in encoded(counted(), tokenizer):
                length += len(ids)
                is_unknown = (ids == tokenizer.unk_id) | (ids >= len(tokenizer))
                counts["unknown"] += int(is_unknown.sum())
                if piece.ends_document:
                    lengths[length] += 1
                    length = 0
        else:
            for _ in counted():
                pass
        shown = {
            "text_field": documents.text_field and documents.text_field.name,
            "preview": "".join(previews),
        }
        return self._end_file(documents.file, documents.faults, counts, lengths) | shown

    def add_rows(self, rows: Rows) -> dict[str, Any]:
        """Of one file. A record counts as a document: its input, a tab and its output."""
        counts, lengths, preview = Counter[str](), Counter[int](), ""
        for batch in row_batches(("", row) for row in rows):
            texts = [f"{_spelt(row.input)}\t{_spelt(row.output)}" for _, row in batch]
            counts.update(documents=len(texts), characters=sum(map(len, texts)))
            self.digest.update("".join(texts).encode())
            preview = preview or texts[0][-_PREVIEW:].replace("\t", " → ")
            if tokenizer := self._tokenizer:
                ids, ends = encode_fields(tokenizer, [x for _, row in batch for x in row[:2]])
                counts["unknown"] += int((ids == tokenizer.unk_id).sum())
                lengths.update((np.diff(ends[1::2], prepend=0) - 2).tolist())  # Without the EOS.
        file = rows.corpus.examine(rows.corpus.files[0])
        input_field, output_field, *_ = rows.names(file).values()
        shown = {"input_field": input_field, "output_field": output_field, "preview": preview}
        return self._end_file(file, rows.faults[0], counts, lengths) | shown

    def _end_file(
        self, file: DataFile, faults: Faults, counts: Counter[str], lengths: Counter[int]
    ) -> dict[str, Any]:
        counts.update(skipped=faults.skipped, empty=faults.empty)
        self.counts += counts
        self.lengths += lengths
        self.faults.append(faults)
        facts = {name: getattr(file, name) for name in ("format", "compression", "encoding")}
        return {"path": file.source.name, **facts, **self.report(counts, lengths)}

    def _preview(self, passage: Passage) -> str:
        start, tokenizer = passage.content[:_PREVIEW], self._tokenizer
        if isinstance(start, str):
            return start
        if tokenizer and start.max() < len(tokenizer):
            return tokenizer.decode(start.tolist())[:_PREVIEW]
        return " ".join(map(str, start[:20]))

    def report(self, counts: Counter[str], lengths: Counter[int]) -> dict[str, Any]:
        report: dict[str, Any] = {
            name: counts[name] for name in ("documents", "characters", "ids", "skipped", "empty")
        }
        if self._tokenizer:
            tokens = sum(length * count for length, count in lengths.items())
            fractions = {"min": 0.0, "median": 0.5, "p95": 0.95, "max": 1.0}
            report |= {
                "tokens": tokens,
                "unknown_rate": counts["unknown"] / max(1, tokens),
                "lengths": {
                    name: _quantile(lengths, fraction) for name, fraction in fractions.items()
                },
            }
        return report


def _spelt(field: Field) -> str:
    return field if isinstance(field, str) else " ".join(map(str, field))


def _quantile(lengths: Counter[int], fraction: float) -> int:
    left = math.ceil(fraction * lengths.total())
    for length in sorted(lengths):
        left -= lengths[length]
        if left <= 0:
            return length
    return 0
