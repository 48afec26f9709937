"""Uses a BERT on functions: their vectors, and the nearest functions in other files."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from more_itertools import chunked
from torch import Tensor
from torch.nn import functional as F

from lmkiln.asm.calibration import threshold_for
from lmkiln.asm.diff.changes import Differ
from lmkiln.asm.extraction import Extractor
from lmkiln.asm.function import Function
from lmkiln.asm.matching import source_name
from lmkiln.data.schemas.functions import reads_features
from lmkiln.errors import UserError, suggest
from lmkiln.infer.indexing import verdict
from lmkiln.models.model import Model
from lmkiln.objectives.similarity.batches import function_batch, longest_function
from lmkiln.readers.passages import Ids
from lmkiln.readers.sources.inputs import Data, describe, inputs_of
from lmkiln.terminal import say, warn
from lmkiln.tokenizer.tokenizer import Tokenizer

CHUNK = 1024  # Functions that are read before any is computed.
_BATCH_TOKENS = 4096
_MANY_UNKNOWN = 0.1


@dataclass
class Embedder:
    model: Model[Any, Any]
    tokenizer: Tokenizer
    extractor: Extractor
    given_thresholds: Sequence[float] = ()  # In place of the model's own.
    _counts: Counter[str] = field(default_factory=Counter)

    def embed(self, data: Data) -> Iterator[dict[str, Any]]:
        for chunk in chunked(self.extractor.functions(data), CHUNK):
            for function, vector in zip(chunk, self.vectors(chunk).tolist(), strict=True):
                tokens = self.form(function).split()
                yield function.place() | {"tokens": tokens, "embedding": vector}
        self.tell_losses()

    def compare(
        self, first: Data, second: Data, name: str | None, other_name: str | None
    ) -> Iterator[dict[str, Any]]:
        queries, pool = self.named(first, name), self.named(second, other_name or name)
        targets = self.directions(pool)
        threshold = self.threshold(len(pool))
        for chunk in chunked(queries, CHUNK):
            scores, nearest = (x.tolist() for x in (self.directions(chunk) @ targets.T).max(1))
            for query, score, number in zip(chunk, scores, nearest, strict=True):
                found = {"match": pool[number].place(), "score": min(1.0, score)}
                yield query.place() | found | verdict(score, threshold)
        self.tell_losses()

    def diff(self, old: Data, new: Data, symbol_files: dict[str, Path]) -> list[dict[str, Any]]:
        differ = Differ(self.extractor, lambda x: self.directions(x).numpy(), self._thresholds)
        changes = differ.changes(old, new, symbol_files)
        self.tell_losses()
        return changes

    def form(self, function: Function) -> str:
        return function.form(self._reads_features)

    @cached_property
    def _reads_features(self) -> bool:
        return reads_features(self.tokenizer)

    def directions(self, functions: Sequence[Function]) -> Tensor:
        return F.normalize(self.vectors(functions))

    def vectors(self, functions: Sequence[Function], truncated: bool = False) -> Tensor:
        texts = (list(map(self.form, chunk)) for chunk in chunked(functions, CHUNK))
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

    @property
    def _thresholds(self) -> Sequence[float]:
        return self.given_thresholds or self.model.config.match_thresholds

    def threshold(self, pool_size: int) -> float | None:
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

    def named(self, data: Data, name: str | None) -> list[Function]:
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
