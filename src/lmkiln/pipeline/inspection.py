"""`lmkiln.inspect`: what would be read, file by file."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Unpack

from lmkiln.errors import UserError
from lmkiln.pipeline.choosing import Wanted
from lmkiln.pipeline.data import files_of
from lmkiln.pipeline.layers import DEFAULT, ReadingFlags, read_recipe
from lmkiln.pipeline.recipe import with_settings
from lmkiln.pipeline.sizing import vocab_size_for_an_epoch
from lmkiln.readers.corpus import Corpus, Documents
from lmkiln.readers.passages import Passage
from lmkiln.readers.paths import Data, find_files
from lmkiln.store.census import skip_notices
from lmkiln.store.encoding import encoded
from lmkiln.terminal import warn
from lmkiln.vocab.build import KINDS
from lmkiln.vocab.load import Listing, load_vocabulary
from lmkiln.vocab.vocabulary import Vocabulary

_PREVIEW = 120  # Characters.
_MOST_ERRORS = 10


def inspect(
    data: Data,
    *,
    vocab: str | os.PathLike[str] | None = None,
    vocab_size: int | None = None,
    separator: str | None = None,
    set: Mapping[str, Any] | None = None,
    **reading: Unpack[ReadingFlags],
) -> dict[str, Any]:
    """Reads all of `data`, and returns what `lmkiln inspect --json` prints."""
    flags = {"vocab": vocab, "vocab_size": vocab_size, "separator": separator}
    recipe = with_settings(read_recipe(DEFAULT, flags, set or {}, reading), {"data.held_out": 0.0})
    vocabulary = None
    if vocab in KINDS:
        files = files_of(data, None, recipe)
        vocabulary = files.vocabulary(Wanted(recipe.vocab, vocab_size_for_an_epoch))
    elif vocab:
        vocabulary = load_vocabulary(recipe.vocab.kind, Listing(separator))
    corpus = Corpus(tuple(find_files(data)), recipe.data.reading)
    whole, reports, faults, errors = _Tally(vocabulary), [], [], []
    for path in corpus.files:
        try:
            documents = corpus.open(path)
            reports.append(whole.add(documents))
            faults.append(documents.faults)
        except UserError as error:  # All are told at once, to be mended at once.
            errors.append(str(error))
            if len(errors) == _MOST_ERRORS:
                break
    if errors:
        raise UserError("\n".join(dict.fromkeys(errors)))
    for notice in skip_notices(faults):
        warn(notice)
    return whole.report(whole.counts, whole.lengths) | {
        "sha256": whole.digest.hexdigest(),
        "files": reports,
    }


class _Tally:
    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._vocabulary, self.digest = vocabulary, hashlib.sha256()
        self.counts, self.lengths = Counter[str](), Counter[int]()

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
        counts["skipped"] = documents.faults.skipped
        self.counts += counts
        self.lengths += lengths
        file = documents.file
        facts = {
            "path": str(file.path),
            "format": file.format,
            "compression": file.compression,
            "encoding": file.encoding,
            "text_field": documents.text_field,
        }
        return facts | self.report(counts, lengths) | {"preview": "".join(previews)}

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


def _quantile(lengths: Counter[int], share: float) -> int:
    left = math.ceil(share * lengths.total())
    for length in sorted(lengths):
        left -= lengths[length]
        if left <= 0:
            return length
    return 0
