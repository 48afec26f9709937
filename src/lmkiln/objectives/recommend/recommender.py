"""Uses a model of items on an event table."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmkiln.config.generation import Search
from lmkiln.data.events.histories import EventLog, Numbers
from lmkiln.data.schemas.events import with_first_id
from lmkiln.data.store.store import Tokens
from lmkiln.evaluation.ranking import RANKS
from lmkiln.infer.sampling import check_finite
from lmkiln.infer.top_words import calibration_words
from lmkiln.models.family import ModelConfig
from lmkiln.objectives.objective import LoadedModel
from lmkiln.objectives.recommend.batches import latest_items
from lmkiln.ops.order import ranges
from lmkiln.terminal import warn
from lmkiln.tokenizer.tokenizer import Tokenizer
from lmkiln.tokenizer.words import WordList

_BATCH_USERS, _BATCH_RESULTS, _BATCH_TOKENS = 256, 2**21, 2**14


def barred_ids(config: ModelConfig, items: Tokenizer) -> Tensor:
    """Those that are no item."""
    spare = range(len(items), config.vocab_size)
    return torch.tensor(sorted({*items.unsampled_ids, *items.special.values(), *spare}))


@dataclass
class Recommender:
    loaded: LoadedModel
    context: int
    unknown: int = 0  # Events of the histories so far whose item the model lacks.

    @property
    def items(self) -> WordList:
        assert isinstance(self.loaded.tokenizer, WordList)
        return self.loaded.tokenizer

    @cached_property
    def barred(self) -> Tensor:
        return barred_ids(self.loaded.model.config, self.items).to(self.loaded.backend.device)

    def for_each_user(self, log: EventLog, search: Search) -> Iterator[dict[str, Any]]:
        """In the order of their ids as text."""
        log.announce()
        for histories in log:
            known = self.known(histories.ids(self.items), histories.lengths)
            for user, top in zip(histories.users, self.tops(known, search), strict=True):
                yield {"user": user, "top": top}
        self.tell_unknown()

    def tops(self, histories: Tokens, search: Search) -> Iterator[list[dict[str, Any]]]:
        count = min(search.top_k or RANKS, len(self.items))
        likeliest = self.loaded.top_words(search.exact, self._calibration_states)
        for rows in self.batches(np.arange(histories.documents), count):
            own = self.own_items(histories, rows) if search.exclude_input else None
            scores, ids = likeliest(self.states(histories, rows), count, self.barred, own)
            yield from map(self._spelt, ids.tolist(), scores.tolist())

    def known(self, ids: Numbers, lengths: Numbers) -> Tokens:
        """The histories as the model reads them: after BOS, and without the items that it lacks."""
        is_known = ids != self.items.unk_id
        self.unknown += int((~is_known).sum())
        kept = np.diff(np.append(0, is_known.cumsum())[lengths.cumsum()], prepend=0)
        ids, ends = with_first_id(ids[is_known], kept, self.items)
        return Tokens(ids, len(ends), 0, 0, ends)

    def batches(self, rows: Numbers, results: int = 1) -> list[Numbers]:
        size = max(1, min(_BATCH_USERS, _BATCH_RESULTS // results, _BATCH_TOKENS // self.context))
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    @torch.no_grad()
    def states(self, histories: Tokens, rows: Numbers) -> Tensor:
        """[N, W], which predict each one's next item."""
        packed = latest_items(histories, *histories.spans(rows), self.context)
        hidden: Tensor = self.loaded.model.backbone(packed.to(self.loaded.backend.device))
        check_finite(hidden)
        return hidden

    def own_items(self, histories: Tokens, rows: Numbers) -> Tensor:
        """[2, M]: each index into `rows` with each of its items once, however old."""
        starts, ends = histories.spans(rows)
        lengths = ends - starts - 1
        owners = np.repeat(np.arange(len(rows)), lengths)
        pairs = np.unique(owners << 32 | histories.ids[ranges(starts + 1, lengths)])
        return torch.from_numpy(np.stack(np.divmod(pairs, 2**32))).to(self.barred.device)

    def tell_unknown(self) -> None:
        if self.unknown:
            warn(
                f"{self.unknown:,} event(s) have an item that the model does not know, and are "
                "left out of their histories. Training with --from adds new items."
            )

    def _calibration_states(self) -> Tensor:
        ids = calibration_words(len(self.items))
        ids, ends = with_first_id(ids, np.ones_like(ids), self.items)
        return self.states(Tokens(ids, len(ends), 0, 0, ends), np.arange(len(ends)))

    def _spelt(self, ids: list[int], scores: list[float]) -> list[dict[str, Any]]:
        word = self.items.lines.word
        found = zip(ids, scores, strict=True)
        return [{"word": word(n), "score": math.exp(x)} for n, x in found if x > -math.inf]
