"""An index of the passages of documents, and search in it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from more_itertools import chunked
from torch import Tensor
from torch.nn import functional as F

from lmkiln.cache import fingerprint
from lmkiln.config.reading import Reading
from lmkiln.config.values import encode
from lmkiln.errors import UserError
from lmkiln.infer.encoding import CHUNK_TEXTS
from lmkiln.infer.index import Index
from lmkiln.infer.indexing import Indexer, leave_out_gone, model_digest, verdict
from lmkiln.objectives.embed.embedder import TextEmbedder
from lmkiln.objectives.embed.passages import Chunker, TextPassage
from lmkiln.readers import fields
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.formats.text import read_text
from lmkiln.readers.records import Faults, notices
from lmkiln.readers.rows import json_key, sample_of
from lmkiln.readers.sources.discovery import find_sources
from lmkiln.readers.sources.inputs import Inputs, describe
from lmkiln.readers.sources.source import Source
from lmkiln.readers.text_field import text_fields
from lmkiln.readers.text_rows import TextRows
from lmkiln.terminal import say, warn

_PLACES = pa.schema(
    {"file": pa.string(), "line": pa.uint64(), "text": pa.large_string(), "key": pa.string()}
)
_LONGEST_PASSAGE = 256  # Tokens. A longer one's vector says little of any one sentence.
_TOLD_EVERY = 2**11  # Passages.


@dataclass(frozen=True)
class TextIndex:
    embedder: TextEmbedder
    folder: Path
    _faults: list[Faults] = field(default_factory=list)

    def add(
        self, data: Inputs, reading: Reading, prompt: str, key_field: str | None, prune: bool
    ) -> dict[str, int]:
        index = Index(self.folder, self._digest, _PLACES)
        index.check_writable()
        tokenizer, marks = self.embedder.loaded.tokenizer, self.embedder.template.marks(1)
        room = min(self.embedder.context, _LONGEST_PASSAGE) - marks - len(tokenizer.encode(prompt))
        chunker = Chunker(tokenizer, max(1, room))
        # How files are chosen does not change what is in one.
        deciding = replace(reading, include=(), exclude=(), skip_bad=False)
        prompted = fingerprint([prompt])[:16]
        indexer = Indexer(
            index=index,
            unit="passages",
            settings=f"{fingerprint([encode(deciding), key_field])[:16]} {prompted}",
            read=lambda file: list(self._passages(Corpus((file,), reading), chunker, key_field)),
            directions=lambda passages: self._directions(passages, prompt, index, prompted),
            nothing_in=lambda inputs: UserError(f"{describe(inputs)}: holds no text."),
        )
        counts = indexer.add(find_sources(data, reading, "documents"), data, prune)
        for notice in notices(self._faults):
            warn(notice)
        return counts

    def search(
        self,
        queries: Iterable[str],
        prompt: str,
        count: int,
        threshold: float | None,
        keep_missing: bool,
    ) -> Iterator[dict[str, Any]]:
        if not (index := Index(self.folder, self._digest, _PLACES, keep_missing)).exists:
            raise UserError(f"{self.folder}: not an index. Make one with lmkiln index.")
        if not keep_missing:
            leave_out_gone(index)
        for chunk in chunked(queries, CHUNK_TEXTS):
            tops = index.nearest(F.normalize(self.embedder.vectors(chunk, prompt)), count)
            for query, top in zip(chunk, tops, strict=True):
                top = [
                    {k: x for k, x in hit.items() if x is not None} for hit in top if query.strip()
                ]
                yield {"query": query, "top": top} | verdict(
                    top[0]["score"] if top else -2, threshold
                )
        self.embedder.tell_truncation()

    def _passages(
        self, corpus: Corpus, chunker: Chunker, key_field: str | None
    ) -> Iterator[TextPassage]:
        (source,) = corpus.files
        file, reading = corpus.examine(source), corpus.reading
        if not file.is_text:
            yield from self._of_records(corpus, source, chunker, key_field)
            return
        self._faults.append(faults := file.faults(reading.skip_bad))
        line = 1
        with file.text() as stream:
            for content, _ in read_text(stream, faults, "file"):
                for before, text in chunker.of_text(str(content), reading.documents):
                    yield TextPassage(source.name, line + before, text)
                line += str(content).count("\n")

    def _of_records(
        self, corpus: Corpus, source: Source, chunker: Chunker, key_field: str | None
    ) -> Iterator[TextPassage]:
        """A record's texts are joined."""
        rows = TextRows(corpus, with_output=False, counts=range(1, 9), keeps_records=True)
        if not source.is_named and not (corpus.reading.text_field or _has_text(rows)):
            warn(f"{source}: none of its fields holds text, so it is left out.")
            return
        rows = replace(rows, key_field=key_field if source.is_named else None)
        for chunk in chunked(rows, CHUNK_TEXTS):
            texts = ["\n".join(filter(str.strip, map(str, row.input))) for row in chunk]
            for row, parts in zip(chunk, chunker.of_records(texts), strict=True):
                number, record = row.key
                key = (
                    json_key(fields.field_value(record, key_field), "utf-8") if key_field else None
                )
                own = None if key is None else str(key)
                yield from (TextPassage(source.name, number, text, own) for text in parts)
        self._faults.extend(rows.faults)

    def _directions(
        self, passages: Sequence[TextPassage], prompt: str, index: Index, prompted: str
    ) -> Tensor:
        """A passage that its file had before keeps its vector, so an edit costs little."""
        known: dict[str, Tensor] = {}
        sources = index.sources()
        for path in {passage.file for passage in passages} & sources.keys():
            if sources[path].digest.endswith(prompted):
                places, vectors = index.rows_of(path)
                known |= zip(places["text"].to_pylist(), vectors, strict=True)
        new = list(dict.fromkeys(x.text for x in passages if x.text not in known))
        for number, chunk in enumerate(chunked(new, _TOLD_EVERY)):
            if number:
                say(f"Embedded {number * _TOLD_EVERY:,} of {len(new):,} passages.")
            known |= zip(chunk, F.normalize(self.embedder.vectors(chunk, prompt)), strict=True)
        return torch.stack([known[x.text] for x in passages]) if passages else torch.empty(0, 0)

    @cached_property
    def _digest(self) -> str:
        model, tokenizer = self.embedder.loaded.model, self.embedder.loaded.tokenizer
        config, pooling = model.config, self.embedder.pooling
        parts = config.heads, config.norm_eps, *pooling.modes, pooling.includes_prompt
        described = " ".join(map(str, ["texts", *parts, tokenizer.decode(range(len(tokenizer)))]))
        return model_digest(described, model.backbone.hf_views(model.stored_state()))


def _has_text(rows: TextRows) -> bool:
    sample = sample_of(rows.corpus.examine(rows.corpus.files[0]))
    return not sample or bool(text_fields(sample))
