"""Keeps an index of functions in step with their files, and searches it."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash
from torch import Tensor
from torch.nn import functional as F

from lmkiln.access import as_private_as
from lmkiln.asm.extraction import Extractor
from lmkiln.asm.function import Function
from lmkiln.cache import content_hashes
from lmkiln.errors import UserError
from lmkiln.files import explaining_writes
from lmkiln.infer.index import Index, IndexedFile
from lmkiln.infer.missing_files import missing_files
from lmkiln.objectives.similarity.embedder import Embedder, chunks, verdict
from lmkiln.readers.sources.inputs import Data, Inputs, inputs_of
from lmkiln.readers.sources.source import Source, fingerprints, origins
from lmkiln.terminal import say, warn

_PART_FUNCTIONS = 2**15  # An index is written this often, so that a stop loses little.


@dataclass(frozen=True)
class FunctionIndex:
    embedder: Embedder
    folder: Path

    def add(self, data: Data, prune: bool) -> dict[str, int]:
        index = Index(self.folder, self._digest())
        index.check_writable()
        inputs = inputs_of(data)
        files = self.embedder.extractor.files(inputs)
        afterwards = "What is in the index already is whole, so run it again to add the rest."
        with explaining_writes(self.folder, afterwards), as_private_as(origins(files), self.folder):
            counts = self._add_files(index, files, inputs)
            counts["forgotten"] = _forget_missing(index, files, inputs, prune)
        changes = {key: counts[key] for key in ("added", "replaced", "unchanged", "forgotten")}
        told = ", ".join(f"{count:,} {key}" for key, count in changes.items() if count)
        say(f"{index.folder} has {len(index):,} functions: {told}.")
        return {"functions": len(index), **changes}

    def _add_files(self, index: Index, files: Sequence[Source], data: Inputs) -> Counter[str]:
        if renewed := self._renew(index, index.add):
            say(f"{renewed:,} file(s) were embedded again, so that long functions count whole.")
        known = index.sources()
        counts = Counter[str]()
        sources: list[IndexedFile] = []
        functions: list[Function] = []

        def write() -> None:
            if functions or any(source.path in known for source in sources):
                index.add(
                    sources, [x.place() for x in functions], self.embedder.directions(functions)
                )
            sources.clear()
            functions.clear()

        for given, content in zip(files, fingerprints(files), strict=True):
            file = replace(given, name=_indexed_name(given))
            digest = f"{content} {self.embedder.extractor.min_instructions}"
            if (old := known.get(file.name)) and old.digest == digest:
                counts["unchanged"] += old.rows
                continue
            if (found := self.embedder.extractor.read(file)) is None:
                continue
            functions += found
            sources.append(IndexedFile(file.name, digest, len(found)))
            counts.update(added=len(found), replaced=old.rows if old else 0)
            if len(functions) >= _PART_FUNCTIONS:
                write()
                say(f"{counts['added']:,} functions so far.")
        write()
        if not counts.total():
            raise self.embedder.extractor.nothing_in(data)
        self.embedder.extractor.tell_losses()
        self.embedder.tell_losses()
        return counts

    def search(
        self, data: Data, name: str | None, count: int, keep_missing: bool
    ) -> Iterator[dict[str, Any]]:
        if not (index := Index(self.folder, self._digest(), keep_missing)).exists:
            raise UserError(f"{self.folder}: not an index. Make one with lmkiln asm index.")
        queries = self.embedder.named(data, name)
        if not keep_missing:
            _leave_out_gone(index)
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
        for chunk in chunks(queries):
            beginnings = F.normalize(self.embedder.vectors(chunk, truncated=True)) if lost else None
            tops = index.nearest(self.embedder.directions(chunk), count, beginnings)
            for query, top in zip(chunk, tops, strict=True):
                yield (
                    query.place()
                    | {"top": top}
                    | verdict(top[0]["score"] if top else -2, threshold)
                )
        self.embedder.tell_losses()

    def _renew(self, index: Index, add: Callable[[Any, Any, Tensor], None]) -> int:
        """Embeds each truncated file again, if it is still as it was indexed. Returns how many."""
        sources: list[IndexedFile] = []
        functions: list[Function] = []
        count = 0

        def write() -> None:
            add(sources, [x.place() for x in functions], self.embedder.directions(functions))
            sources.clear()
            functions.clear()

        for old in index.sources().values():
            path = Path(old.path)
            if not (old.truncated and os.path.isfile(path) and os.access(path, os.R_OK)):
                continue
            content, min_instructions = old.digest.split()
            if content_hashes([path]) != [content]:
                continue
            found = Extractor(min_instructions=int(min_instructions)).read(Source.of(path)) or []
            functions += found
            sources.append(IndexedFile(old.path, old.digest, len(found)))
            count += 1
            if len(functions) >= _PART_FUNCTIONS:
                write()
        if sources:
            write()
        return count

    def _digest(self) -> str:
        """A hash of all that a vector depends on. An index keeps it, so it must never change."""
        model, tokenizer = self.embedder.model, self.embedder.tokenizer
        config, digest = model.config, xxhash.xxh3_128()
        tokens = tokenizer.decode(range(len(tokenizer)))
        digest.update(f"{config.context} {config.heads} {config.norm_eps} {tokens}".encode())
        for name, weight in sorted(model.hf_views(model.stored_state()).items()):
            if name.startswith("bert."):
                digest.update(weight.cpu().contiguous().numpy())
        return digest.hexdigest()


def _indexed_name(file: Source) -> str:
    return os.path.realpath(file.name) if file.origin else file.name


def _forget_missing(index: Index, files: Sequence[Source], data: Inputs, prune: bool) -> int:
    """Returns how many functions are forgotten. `files` are those that `data` has now."""
    found = set(map(_indexed_name, files))
    named = {Path(os.path.realpath(os.path.expanduser(x))) for x in data if isinstance(x, str)}
    named &= {folder for name in found for folder in Path(name).parents}
    gone, unreachable = missing_files(index.sources(), named, found)
    if unreachable and not prune:
        warn(
            f"{len(unreachable):,} indexed file(s), such as {unreachable[0]}, are missing with all "
            "of their folder. They are kept, since a drive may be unmounted. --prune forgets them."
        )
    return index.forget(gone + unreachable if prune else gone)


def _leave_out_gone(index: Index) -> None:
    """Unless nothing would be left to search."""
    known = index.sources()
    gone = missing_files(known).gone
    if 0 < sum(known[path].rows for path in gone) < len(index):
        index.forget(gone, in_memory=True)
        say(
            f"{len(gone):,} indexed file(s), such as {gone[0]}, are gone and are left out. "
            "--keep-missing searches them too."
        )
