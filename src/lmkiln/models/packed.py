"""The batch that every backbone takes: sequences laid end to end."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lmkiln.ops.machine.hardware import moved

_WORTH_SHARING = 1 / 16  # Of the tokens. Copying them for attention costs about half as much.


class Packed(NamedTuple):
    """B sequences of N tokens in all. None attends to another."""

    ids: Tensor  # [N]
    positions: Tensor  # [N]: position ids.
    # [B]: where each sequence ends. Not a tensor, which DDP and FSDP would move to the device.
    host_ends: NDArray[np.int64]
    rows: int = 1  # The tokens divide into this many equal rows, and no sequence crosses one.
    is_ragged: bool = False  # Whether a row of a batch of this kind may hold several sequences.
    wanted: Tensor | None = None  # The tokens whose hidden states are returned. By default all.
    # For a decoder, where sequences begin alike and what they share is computed once:
    distinct: Tensor | None = None  # [U]: the tokens that are computed.
    copied_from: Tensor | None = None  # [N]: the one of those that each token equals.
    # For an encoder:
    wants_firsts: bool = False  # Whether `wanted` are the first tokens, which saves it work.
    token_types: Tensor | None = None  # [N]. By default 0.
    visible: Tensor | None = None  # [N]: each token attends to this long a prefix. By default all.
    # For an encoder-decoder: the inputs, one for each of these sequences.
    source: "Packed | None" = None

    @classmethod
    def of_lengths(cls, ids: NDArray[Any], lengths: NDArray[np.int64]) -> "Packed":
        ends = lengths.cumsum()
        positions = np.arange(len(ids)) - np.repeat(ends - lengths, lengths)
        tensors = [torch.from_numpy(x.astype(np.int64)) for x in (ids, positions)]
        return cls(tensors[0], tensors[1], ends.astype(np.int64), is_ragged=True)

    @classmethod
    def of_sequences(cls, sequences: Sequence[NDArray[Any]]) -> "Packed":
        return cls.of_lengths(np.concatenate(sequences), np.array(list(map(len, sequences))))

    def sharing_prefixes(self) -> "Packed":
        """For a batch of one row, on the host. A system prompt is then read once, and so is the
        prompt of a preference's two replies.
        """
        ids, starts = self.ids.numpy(), self.starts.tolist()
        sequences = dict(zip(starts, np.split(ids, starts[1:]), strict=True))
        order = sorted(sequences, key=lambda start: sequences[start].tobytes())
        origins = np.arange(len(ids))
        for earlier, start in itertools.pairwise(order):
            length = min(len(sequences[earlier]), len(sequences[start]))
            differs = sequences[earlier][:length] != sequences[start][:length]
            shared = differs.argmax() if differs.any() else length
            origins[start : start + shared] = origins[earlier : earlier + shared]
        distinct, copied_from = map(torch.from_numpy, np.unique(origins, return_inverse=True))
        if len(distinct) > (1 - _WORTH_SHARING) * len(ids):
            return self
        return self._replace(distinct=distinct, copied_from=copied_from)

    @classmethod
    def of_rows(cls, ids: Tensor, begins: Tensor | None = None, start: int = 0) -> "Packed":
        """Each row of [B, T] `ids` is a sequence; or several, if [B, T] `begins` marks where
        others begin. With a KV cache, the rows go on from position `start`.
        """
        rows, length = ids.shape
        columns = torch.arange(start, start + length, device=ids.device)
        if begins is None:
            ends = length * np.arange(1, rows + 1, dtype=np.int64)
            return cls(ids.flatten(), columns.expand(rows, -1).flatten(), ends, rows)
        positions = (columns - (columns * begins).cummax(1).values).flatten()
        starts = (positions == 0).nonzero().flatten().cpu().numpy()
        ends = np.append(starts[1:], len(positions))
        return cls(ids.flatten(), positions, ends, rows, is_ragged=True)

    @property
    def ends(self) -> Tensor:
        """[B], on the host, so reading it never waits for the device."""
        return torch.from_numpy(self.host_ends)

    @property
    def lengths(self) -> Tensor:
        """[B], on the host."""
        return self.ends.diff(prepend=self.ends.new_zeros(1))

    @property
    def starts(self) -> Tensor:
        """[B], on the host."""
        return self.ends - self.lengths

    def to(self, device: torch.device) -> "Packed":
        if self.ids.device == device:
            return self
        there: dict[str, Any] = {
            name: moved(value, device)
            for name, value in self._asdict().items()
            if isinstance(value, Tensor)
        }
        return self._replace(**there, source=self.source and self.source.to(device))

    def in_rows(self) -> "Packed":
        """For a batch of one row, on the host: a sequence a row, as a KV cache takes them. Of each,
        the last token is wanted. Padding is not computed, and what rows begin with only once.
        """
        ids, slots = self.padded()
        rows = Packed.of_rows(ids)._replace(wanted=slots[self.ends - 1])
        if ids.size(1) == 1:
            return rows
        shared, everything = self.sharing_prefixes(), torch.arange(len(slots))
        distinct = slots if shared.distinct is None else slots[shared.distinct]
        if len(distinct) == ids.numel():
            return rows
        origins = everything if shared.copied_from is None else shared.copied_from
        copied_from = slots.new_zeros(ids.numel()).index_copy_(0, slots, origins)
        return rows._replace(distinct=distinct, copied_from=copied_from)

    def padded(self) -> tuple[Tensor, Tensor]:
        """[B, T] ids with a sequence a row, and [N] where each token is in them once flattened."""
        lengths = self.lengths
        longest = int(lengths.max())
        row_starts = (torch.arange(len(lengths)) * longest).repeat_interleave(lengths)
        slots = moved(row_starts, self.ids.device) + self.positions
        ids = self.ids.new_zeros(len(lengths) * longest).index_copy_(0, slots, self.ids)
        return ids.view(-1, longest), slots
