"""Keeps an index of functions in step with their files, and searches it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from more_itertools import chunked
from torch.nn import functional as F

from lmkiln.asm.extraction import Extractor
from lmkiln.cache import content_hashes
from lmkiln.errors import UserError
from lmkiln.infer.index import Index
from lmkiln.infer.indexing import Add, Indexer, PartWriter, leave_out_gone, model_digest, verdict
from lmkiln.objectives.similarity.embedder import CHUNK, Embedder
from lmkiln.readers.sources.inputs import Data, inputs_of
from lmkiln.readers.sources.source import Source
from lmkiln.terminal import say, warn

PLACES = pa.schema({"file": pa.string(), "name": pa.string(), "address": pa.uint64()})


@dataclass(frozen=True)
class FunctionIndex:
    embedder: Embedder
    folder: Path

    def add(self, data: Data, prune: bool) -> dict[str, int]:
        index, extractor = Index(self.folder, self._digest(), PLACES), self.embedder.extractor
        index.check_writable()

        def renew() -> None:
            if renewed := self._renew(index, index.add):
                say(f"{renewed:,} file(s) were embedded again, so that long functions count whole.")

        indexer = Indexer(
            index=index,
            unit="functions",
            settings=str(extractor.min_instructions),
            read=extractor.read,
            directions=self.embedder.directions,
            nothing_in=extractor.nothing_in,
            first=renew,
        )
        inputs = inputs_of(data)
        counts = indexer.add(extractor.files(inputs), inputs, prune)
        extractor.tell_losses()
        self.embedder.tell_losses()
        return counts

    def search(
        self, data: Data, name: str | None, count: int, keep_missing: bool
    ) -> Iterator[dict[str, Any]]:
        if not (index := Index(self.folder, self._digest(), PLACES, keep_missing)).exists:
            raise UserError(f"{self.folder}: not an index. Make one with lmkiln asm index.")
        queries = self.embedder.named(data, name)
        if not keep_missing:
            leave_out_gone(index)
        threshold = self.embedder.threshold(len(index))
        if renewed := self._renew(index, index.add_in_memory):
            say(
                f"{renewed:,} file(s) of the index were embedded again, so that long functions "
                "count whole. lmkiln asm index, on any file, saves that for later searches."
            )
        if lost := sum(source.truncated for source in index.sources().values()):
            warn(
                f"{lost:,} file(s) have gone or changed since an older lmkiln indexed them, so "
                "their long functions are compared by their beginnings."
            )
        for chunk in chunked(queries, CHUNK):
            beginnings = F.normalize(self.embedder.vectors(chunk, truncated=True)) if lost else None
            tops = index.nearest(self.embedder.directions(chunk), count, beginnings)
            for query, top in zip(chunk, tops, strict=True):
                yield (
                    query.place()
                    | {"top": top}
                    | verdict(top[0]["score"] if top else -2, threshold)
                )
        self.embedder.tell_losses()

    def _renew(self, index: Index, add: Add) -> int:
        """Embeds each truncated file again, if it is still as it was indexed. Returns how many."""
        writer, count = PartWriter(add, self.embedder.directions), 0
        for old in index.sources().values():
            path = Path(old.path)
            if not (old.truncated and os.path.isfile(path) and os.access(path, os.R_OK)):
                continue
            content, min_instructions = old.digest.split()
            if content_hashes([path]) != [content]:
                continue
            found = Extractor(min_instructions=int(min_instructions)).read(Source.of(path)) or []
            writer.take(old.path, old.digest, found)
            count += 1
        writer.write()
        return count

    def _digest(self) -> str:
        model, tokenizer = self.embedder.model, self.embedder.tokenizer
        config, tokens = model.config, tokenizer.decode(range(len(tokenizer)))
        views = model.hf_views(model.stored_state())
        weights = {name: weight for name, weight in views.items() if name.startswith("bert.")}
        return model_digest(f"{config.context} {config.heads} {config.norm_eps} {tokens}", weights)
