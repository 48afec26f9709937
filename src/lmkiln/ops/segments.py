"""Causal attention within sequences that are packed end to end, with no mask over all of them.

Sequences of like length are padded into a batch, for which PyTorch has its fused causal kernels.
So time and memory follow the sequences' own lengths, and padding at most doubles a sequence.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lmkiln.ops.attention import causal_attention
from lmkiln.ops.machine.hardware import moved

_SHORTEST_GROUP = 64  # Tokens. Below this, a further kernel launch costs more than the padding.


def length_classes(lengths: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """The sequences of each, which differ by a factor of two at most. Empty ones are in none."""
    classes = np.ceil(np.log2(lengths.clip(min=_SHORTEST_GROUP)))
    return [np.flatnonzero((classes == x) & (lengths > 0)) for x in np.unique(classes[lengths > 0])]


def padded_groups(
    ends: NDArray[np.int64], classes: list[NDArray[np.int64]], device: torch.device
) -> tuple[list[Tensor], Tensor]:
    """For each class, its [sequences, longest] tokens, with a sequence's last as its padding; and
    [N] where each token is among those of all the groups.
    """
    lengths = np.diff(ends, prepend=0)
    groups = []
    slots = np.empty(ends[-1], dtype=np.int64)
    filled = 0
    for own in classes:
        columns = np.arange(lengths[own].max())
        tokens = (ends - lengths)[own, None] + columns
        is_real = columns < lengths[own, None]
        slots[tokens[is_real]] = filled + np.flatnonzero(is_real)
        filled += tokens.size
        groups.append(moved(torch.from_numpy(np.minimum(tokens, ends[own, None] - 1)), device))
    return groups, moved(torch.from_numpy(slots), device)


def gathered(x: Tensor, tokens: Tensor) -> Tensor:
    """[sequences, longest, H, D], for a group's `tokens` of [B, T, H, D]."""
    return x.flatten(0, 1).index_select(0, tokens.flatten()).unflatten(0, tokens.shape)


class Segments:
    def __init__(
        self,
        ends: NDArray[np.int64],
        device: torch.device,
        distinct: Tensor | None,
        copied_from: Tensor | None,
    ) -> None:
        """The arguments are as in `Packed`."""
        classes = length_classes(np.diff(ends, prepend=0))
        self._groups, self._slots = padded_groups(ends, classes, device)
        if distinct is not None and copied_from is not None:
            self._groups = [copied_from[tokens] for tokens in self._groups]
            self._slots = self._slots[distinct]

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        window: int | None,
        scale: float | None,
    ) -> Tensor:
        """As `causal_attention`. It is never compiled, since its shapes change with each batch."""
        is_compiling = torch.compiler.is_compiling()
        attend = torch.compiler.disable(self._attend) if is_compiling else self._attend
        attended: Tensor = attend([q, k, v], dropout, window, scale)
        return attended

    def _attend(
        self, qkv: list[Tensor], dropout: float, window: int | None, scale: float | None
    ) -> Tensor:
        attended = []
        for tokens in self._groups:
            q, k, v = (gathered(x, tokens) for x in qkv)
            rows = causal_attention(q, k, v, dropout, None, window, scale, shapes_vary=True)
            attended.append(rows.flatten(0, 1))
        return torch.cat(attended).index_select(0, self._slots).view(qkv[0].shape)
