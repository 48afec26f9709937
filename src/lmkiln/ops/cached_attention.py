"""Causal attention through a KV cache that has a slot for each sequence, whatever its length."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lmkiln.ops.attention import KeyRanges, plain_attention, ranged_attention
from lmkiln.ops.machine import memory, native

_LEAST_ROOM = 256  # Tokens.
_LANES = 16  # The kernel reads so many keys at a time, and so many values of each.
_FEW_QUERIES = 8  # In a row. More are worth the packing of their keys.


@dataclass
class SlotCache:
    """Call `prepare` before each forward pass. A token sees its own slot up to its
    position, so a sequence is cut or replaced just by writing over it.
    """

    slots: int
    capacity: int  # The longest sequence. Memory follows the text, and not this.
    rows: Tensor | None = None  # [B]: the slot of each row of the batch.
    length: int = 0  # That of the batch's longest sequence, with its new tokens.
    layers: dict[Hashable, Tensor] = field(default_factory=dict)  # Each is [2, G, slots, room, D].
    room: int = 0
    moves: int = 0  # How often it has begun to move, so as to grow.

    def prepare(self, rows: Tensor, length: int) -> None:
        self.rows, self.length = rows, length
        if length <= self.room:
            return
        room = max(length, min(self.capacity, max(_LEAST_ROOM, 2 * length)))
        self.moves += 1
        for layer, old in self.layers.items():
            if old.size(3) < room + _LANES:  # Ctrl-C may have come between two layers.
                grown = self._zeros(old, old.size(1), room)
                grown[:, :, :, : old.size(3)] = old
                self.layers[layer] = grown
        self.room = room

    def _zeros(self, like: Tensor, key_heads: int, room: int) -> Tensor:
        new = like.new_empty(2, key_heads, self.slots, room + _LANES, like.size(-1))
        if new.is_cpu and new.nbytes > 2**22:
            memory.move_to_huge_pages([new])
        return new.zero_()

    def copy(self, sources: Tensor, targets: Tensor, positions: slice) -> None:
        for held in self.layers.values():
            held[:, :, targets, positions] = held[:, :, sources, positions]

    def with_ids(self, layer: Hashable, ids: Tensor, positions: Tensor) -> Tensor:
        """For a model that keeps no keys. It keeps [B, T] ids, and returns each row's so far."""
        assert self.rows is not None
        if layer not in self.layers:
            self.layers[layer] = self._zeros(ids[..., None], 1, self.room)
        held = self.layers[layer][0, 0, :, :, 0]
        held[self.rows[:, None], positions] = ids
        return held[self.rows, : self.length]

    def attend(
        self,
        layer: Hashable,
        qkv: tuple[Tensor, Tensor, Tensor],
        positions: Tensor,
        window: int | None,
        scale: float | None,
    ) -> Tensor:
        """For [B, T, H, D], at [B, T] `positions`. It keeps the keys and values."""
        q, k, v = qkv
        assert self.rows is not None
        scale = q.size(-1) ** -0.5 if scale is None else float(scale)
        if layer not in self.layers:
            self.layers[layer] = self._zeros(k, k.size(2), self.room)
        held = self.layers[layer]
        if native.takes(*qkv, held) and k.dtype == v.dtype == held.dtype:
            return _by_kernels(qkv, held, self.rows, positions, window or 0, scale)
        held[:, :, self.rows[:, None], positions] = torch.stack([k, v]).movedim(3, 1).to(held.dtype)
        first = max(0, self.length - q.size(1) - window + 1) if window and len(q) == 1 else 0
        seen = held[:, :, :, first : self.length]
        k, v = (seen if self.slots == 1 else seen[:, :, self.rows]).movedim(1, 3)
        if self.length == q.size(1) and not window:  # All begin here.
            return plain_attention(q, k, v, None, scale, 0.0, is_causal=True)
        if q.shape[:2] == (1, 1):
            return plain_attention(q, k, v, None, scale, 0.0)
        behind = positions[:, None, :, None] - torch.arange(first, self.length, device=q.device)
        mask = (behind >= 0) & (behind < window) if window else behind >= 0
        return plain_attention(q, k, v, mask, scale, 0.0)


def _by_kernels(
    qkv: tuple[Tensor, Tensor, Tensor],
    held: Tensor,
    slots: Tensor,
    positions: Tensor,
    window: int,
    scale: float,
) -> Tensor:
    rows, length, heads, size = qkv[0].shape
    _, key_heads, _, room, _ = held.shape
    out = qkv[0].new_empty(rows, length, heads, size)
    keys, values = held.flatten(2, 3).transpose(1, 2)  # [slots · room, G, D]
    packed = [x.flatten(0, 1) for x in (*qkv, out)]
    tensors = tuple((x, *x.stride()[:2]) for x in (*packed, keys, values))
    sizes = rows, length, heads, key_heads, size, room, window
    fields = tensors, slots.contiguous(), positions.contiguous(), sizes, scale
    native.call("cache_write", *fields)
    if length <= _FEW_QUERIES and size % _LANES == 0:
        native.call("cache_attend", *fields)
        return out
    stops = positions.int() + 1
    firsts = (stops - window).clamp(min=0) if window else torch.zeros_like(stops)
    starts = room * slots.int()
    query_ends = length * torch.arange(rows + 1, dtype=torch.int32)
    ranges = KeyRanges(query_ends, starts, starts + stops[:, -1], firsts.flatten(), stops.flatten())
    return ranged_attention(packed[0], keys, values, ranges, scale, 0.0).view(out.shape)
