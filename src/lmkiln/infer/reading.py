"""Feeds a decoder the new tokens of sequences whose earlier ones are in its KV cache."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lmkiln.models.decoder import Decoder
from lmkiln.models.heads import LMHead
from lmkiln.models.model import Model
from lmkiln.models.packed import Packed
from lmkiln.ops.cached_attention import SlotCache
from lmkiln.ops.machine import native
from lmkiln.ops.machine.hardware import matmul_dtype, moved
from lmkiln.ops.machine.replay import Recording, can_record

DecoderLM = Model[Decoder, LMHead]

_UNRECORDED_TOKENS = 1  # A text of one token would not repay the recording.


class Reader:
    """Use it without gradients."""

    def __init__(self, model: DecoderLM, capacity: int, slots: int = 1) -> None:
        self.model = model
        self.cache = SlotCache(slots, capacity)
        self._only_slot = torch.zeros(1, dtype=torch.long, device=model.device)
        with torch.inference_mode(False):
            self._token = Packed.of_rows(torch.zeros(1, 1, dtype=torch.long))
        self._single_tokens = 0
        self._recordings: dict[tuple[int, torch.dtype], Recording[Tensor]] = {}

    def hidden(
        self, ids: Sequence[Sequence[int]], slots: Sequence[int], starts: Sequence[int]
    ) -> Tensor:
        """[B, W]: the state at the last of each row's `ids`, which go on from its start.

        Where rows have several ids, their slots must hold the same tokens so far.
        """
        lengths = np.array(list(map(len, ids)))
        batch = Packed.of_lengths(np.fromiter(itertools.chain(*ids), np.int64), lengths).in_rows()
        longest = int(lengths.max())
        positions = torch.from_numpy(np.array(starts)[:, None] + np.arange(longest))
        batch = batch._replace(positions=positions.flatten())
        device = self.model.device
        self.cache.prepare(moved(torch.tensor(slots), device), max(starts) + longest)
        hidden: Tensor = self.model.backbone(batch.to(device), self.cache)
        return hidden

    def next_logits(self, ids: Sequence[int], start: int) -> Tensor:
        """[V], for the token after `ids`, in the first slot.

        On a CPU the step for one token is recorded, so that each later one is one native call.
        """
        self._single_tokens += len(ids) == 1
        backbone = self.model.backbone
        repeats = len(ids) == 1 and self._single_tokens > _UNRECORDED_TOKENS
        is_native = backbone.config.is_stock and native.takes(backbone.norm.weight)
        if repeats and is_native and can_record():
            hidden = self._replayed(ids[0], start, matmul_dtype(backbone.norm.weight))
        else:
            hidden = self.hidden([ids], [0], [start])
        logits: Tensor = self.model.head(hidden)
        return logits[0]

    def _replayed(self, token: int, position: int, dtype: torch.dtype) -> Tensor:
        self._token.ids.fill_(token)
        self._token.positions.fill_(position)
        self.cache.prepare(self._only_slot, position + 1)
        key = self.cache.moves, dtype
        if recording := self._recordings.get(key):
            return recording.replay()
        self._recordings = {key: Recording(lambda: self.model.backbone(self._token, self.cache))}
        return self._recordings[key].result
