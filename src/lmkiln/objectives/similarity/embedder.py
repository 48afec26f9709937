"""Uses a BERT on functions: their vectors, and the nearest functions in a file or an index."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn import functional as F

from lmkiln.access import as_private_as
from lmkiln.asm.calibration import threshold_for
from lmkiln.asm.diff.changes import Differ
from lmkiln.asm.extraction import Extractor
from lmkiln.asm.function import Function
from lmkiln.asm.matching import source_name
from lmkiln.cache import content_hashes
from lmkiln.data.schemas.functions import reads_features
from lmkiln.errors import UserError, suggest
from lmkiln.files import explaining_writes
from lmkiln.infer.index import Index, IndexedFile
from lmkiln.infer.missing_files import missing_files
from lmkiln.models.model import Model
from lmkiln.objectives.similarity.batches import function_batch, longest_function
from lmkiln.readers.passages import Ids
from lmkiln.readers.sources.inputs import Data, Inputs, describe, inputs_of
from lmkiln.readers.sources.source import Source, fingerprints, origins
from lmkiln.terminal import say, warn
from lmkiln.tokenizer.tokenizer import Tokenizer

_CHUNK, _BATCH_TOKENS = 1024, 4096
_PART_FUNCTIONS = 2**15  # An index is written this often, so that a stop loses little.
_MANY_UNKNOWN = 0.1


@dataclass
class Embedder:
    model: Model[Any, Any]
    tokenizer: Tokenizer
    extractor: Extractor
    given_thresholds: Sequence[float] = ()  # In place of the model's own.
    _counts: Counter[str] = field(default_factory=Counter)

    def embed(self, data: Data) -> Iterator[dict[str, Any]]:
        for chunk in _chunks(self.extractor.functions(data)):
            for function, vector in zip(chunk, self.vectors(chunk).tolist(), strict=True):
                tokens = self.form(function).split()
                yield function.place() | {"tokens": tokens, "embedding": vector}
        self.tell_losses()

    def compare(
        self, first: Data, second: Data, name: str | None, other_name: str | None
    ) -> Iterator[dict[str, Any]]:
        queries, pool = self._named(first, name), self._named(second, other_name or name)
        targets = self.directions(pool)
        threshold = self._threshold(len(pool))
        for chunk in _chunks(queries):
            scores, nearest = (x.tolist() for x in (self.directions(chunk) @ targets.T).max(1))
            for query, score, number in zip(chunk, scores, nearest, strict=True):
                found = {"match": pool[number].place(), "score": min(1.0, score)}
                yield query.place() | found | _verdict(score, threshold)
        self.tell_losses()

    def diff(self, old: Data, new: Data, symbol_files: dict[str, Path]) -> list[dict[str, Any]]:
        differ = Differ(self.extractor, lambda x: self.directions(x).numpy(), self._thresholds)
        changes = differ.changes(old, new, symbol_files)
        self.tell_losses()
        return changes

    def index(self, data: Data, folder: Path, prune: bool) -> dict[str, int]:
        index = Index(folder, self._digest())
        index.check_writable()
        inputs = inputs_of(data)
        files = self.extractor.files(inputs)
        afterwards = "What is in the index already is whole, so run it again to add the rest."
        with explaining_writes(folder, afterwards), as_private_as(origins(files), folder):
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
                index.add(sources, [x.place() for x in functions], self.directions(functions))
            sources.clear()
            functions.clear()

        for given, content in zip(files, fingerprints(files), strict=True):
            file = replace(given, name=_indexed_name(given))
            digest = f"{content} {self.extractor.min_instructions}"
            if (old := known.get(file.name)) and old.digest == digest:
                counts["unchanged"] += old.rows
                continue
            if (found := self.extractor.read(file)) is None:
                continue
            functions += found
            sources.append(IndexedFile(file.name, digest, len(found)))
            counts.update(added=len(found), replaced=old.rows if old else 0)
            if len(functions) >= _PART_FUNCTIONS:
                write()
                say(f"{counts['added']:,} functions so far.")
        write()
        if not counts.total():
            raise self.extractor.nothing_in(data)
        self.extractor.tell_losses()
        self.tell_losses()
        return counts

    def search(
        self, data: Data, folder: Path, name: str | None, count: int, keep_missing: bool
    ) -> Iterator[dict[str, Any]]:
        if not (index := Index(folder, self._digest(), keep_missing)).exists:
            raise UserError(f"{folder}: not an index. Make one with lmkiln asm index.")
        queries = self._named(data, name)
        if not keep_missing:
            _leave_out_gone(index)
        threshold = self._threshold(len(index))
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
        for chunk in _chunks(queries):
            beginnings = F.normalize(self.vectors(chunk, truncated=True)) if lost else None
            tops = index.nearest(self.directions(chunk), count, beginnings)
            for query, top in zip(chunk, tops, strict=True):
                yield (
                    query.place()
                    | {"top": top}
                    | _verdict(top[0]["score"] if top else -2, threshold)
                )
        self.tell_losses()

    def form(self, function: Function) -> str:
        return function.form(self._reads_features)

    @cached_property
    def _reads_features(self) -> bool:
        return reads_features(self.tokenizer)

    def directions(self, functions: Sequence[Function]) -> Tensor:
        return F.normalize(self.vectors(functions))

    def vectors(self, functions: Sequence[Function], truncated: bool = False) -> Tensor:
        texts = (list(map(self.form, chunk)) for chunk in _chunks(functions))
        encoded = itertools.chain.from_iterable(map(self.tokenizer.encode_batch, texts))
        most = longest_function(self.model.config.context, generates=False)
        return self.vectors_of_ids([ids[:most] if truncated else ids for ids in encoded])

    def vectors_of_ids(self, encoded: Sequence[Ids]) -> Tensor:
        """[N, W], on the CPU. Functions that the model cannot tell apart get the same bits.

        A function is cut into windows that fit the context. Its vector is the mean of theirs,
        weighted by their lengths.
        """
        most = longest_function(self.model.config.context, generates=False)
        numbers: dict[bytes, int] = {}  # Of the distinct windows.
        owners, windows, weights = list[int](), list[int](), list[float]()
        for owner, ids in enumerate(encoded):
            unknown = int((ids == self.tokenizer.unk_id).sum())
            self._counts.update(tokens=len(ids), unknown=unknown)
            for window in np.split(ids, range(most, len(ids), most)):
                owners.append(owner)
                windows.append(numbers.setdefault(window.tobytes(), len(numbers)))
                weights.append(len(window) / len(ids) if len(ids) else 1.0)
        weighted = self._window_vectors(numbers)[windows] * torch.tensor(weights)[:, None]
        vectors = torch.zeros(len(encoded), self.model.config.width)
        return vectors.index_add_(0, torch.tensor(owners, dtype=torch.long), weighted)

    @torch.no_grad()
    def _window_vectors(self, numbers: dict[bytes, int]) -> Tensor:
        """Row n is of the ids that have the number n."""
        vectors = torch.empty(len(numbers), self.model.config.width)
        left = sorted(numbers, key=len)
        while left:
            size = max(1, _BATCH_TOKENS * 4 // len(left[-1]))
            taken = left[-size:]
            del left[-size:]
            batch = function_batch(self.tokenizer, [np.frombuffer(x, np.uint32) for x in taken])
            found, _ = self.model(batch.inputs.to(self.model.device))
            vectors[[numbers[x] for x in taken]] = found.cpu()
        return vectors

    def _renew(self, index: Index, add: Callable[[Any, Any, Tensor], None]) -> int:
        """Embeds each truncated file again, if it is still as it was indexed. Returns how many."""
        sources: list[IndexedFile] = []
        functions: list[Function] = []
        count = 0

        def write() -> None:
            add(sources, [x.place() for x in functions], self.directions(functions))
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

    @property
    def _thresholds(self) -> Sequence[float]:
        return self.given_thresholds or self.model.config.match_thresholds

    def _threshold(self, pool_size: int) -> float | None:
        if self._thresholds:
            return threshold_for(self._thresholds, pool_size)
        say(
            "The model has no calibrated threshold, so the nearest function may be unrelated. "
            "--threshold gives one."
        )
        return None

    def tell_losses(self) -> None:
        if (rate := self._counts["unknown"] / max(1, self._counts["tokens"])) > _MANY_UNKNOWN:
            warn(f"{rate:.0%} of the tokens are unknown to the model, so its vectors say little.")

    def _named(self, data: Data, name: str | None) -> list[Function]:
        """`name` may be a symbol, the function that a clone is of, or an address."""
        inputs = inputs_of(data)
        functions = list(self.extractor.functions(inputs))
        if name is None:
            return functions
        address = name.lower().removeprefix("0x").lstrip("0") if name[:2].lower() == "0x" else None
        found = [x for x in functions if x.name == name or f"{x.address:x}".lstrip("0") == address]
        if found := found or [x for x in functions if source_name(x.name) == name]:
            return found
        advice = suggest(name, {x.name for x in functions})
        advice = advice if len(advice) < 200 else "lmkiln asm extract lists them."
        what = f"{name} of {self.extractor.min_instructions} instructions or more"
        raise UserError(f"{describe(inputs)}: has no function {what}. {advice}")

    def _digest(self) -> str:
        """A hash of all that a vector depends on. An index keeps it, so it must never change."""
        config, digest = self.model.config, xxhash.xxh3_128()
        tokens = self.tokenizer.decode(range(len(self.tokenizer)))
        digest.update(f"{config.context} {config.heads} {config.norm_eps} {tokens}".encode())
        for name, weight in sorted(self.model.hf_views(self.model.stored_state()).items()):
            if name.startswith("bert."):
                digest.update(weight.cpu().contiguous().numpy())
        return digest.hexdigest()


def _verdict(score: float, threshold: float | None) -> dict[str, Any]:
    return {"matched": None if threshold is None else score >= threshold, "threshold": threshold}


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


def _chunks(functions: Iterable[Function]) -> Iterator[list[Function]]:
    reading = iter(functions)
    while chunk := list(itertools.islice(reading, _CHUNK)):
        yield chunk
