"""Initial weights that form an induction head: after "A B … A", it attends to B.

The circuit is that of Elhage et al. (2021) and Olsson et al. (2022): a previous-token head, and an
induction head in the next layer. Training finds it by itself, but only after many millions of
tokens. A run that begins with it learns at once to repeat names, phrases and identifiers. These are
ordinary weights, and are trained like the others.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_GAIN = 2.0  # Over the other weights, so that the first noisy updates do not drown these.
# What is kept of the random weights. With none, the head's norm would cancel the constant's gain,
# and Adam would make steps of the rounding errors in its gradient.
_NOISE = 0.1
_LOWEST_LOCAL_FREQUENCY = 0.04  # A lower RoPE frequency cannot tell adjacent positions apart.


class AttentionHead(NamedTuple):
    """Views of its weights, each [D, W]. Its queries and keys are normalised, and then rotated."""

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor


@torch.no_grad()
def wire_induction_heads(
    embedding: Tensor,
    first: AttentionHead,
    second: AttentionHead,
    frequencies: Tensor,
    context: int,
) -> None:
    """For a unit-variance embedding, heads of successive layers, and RoPE's [D/2] `frequencies`.

    The residual stream is laid out as a constant, a tag of the token, the rest of the token, and
    the tag of the token before. Where there is no room for that, nothing changes.
    """
    size, width = first.query.shape
    pairs = min(int((frequencies * context < math.pi).sum()), (width - 1) // 6)
    if not pairs:
        return
    tag = 1 + torch.arange(2 * pairs)
    earlier_tag = torch.arange(width - 2 * pairs, width)
    rest = torch.arange(1 + 2 * pairs, width - 2 * pairs)[:size]
    embedding[:, 0] = math.sqrt(width)
    embedding[:, -2 * pairs :] = 0

    _attend_to_previous_token(first, frequencies)
    _copy_channels(first, tag, earlier_tag)

    # The slowest pairs rotate by under π over the context, so they match at any distance.
    slow = torch.arange(size).view(2, -1)[:, -pairs:].flatten()
    second.query.mul_(_NOISE)[slow, tag] = _GAIN
    second.key.mul_(_NOISE)[slow, earlier_tag] = _GAIN
    _copy_channels(second, rest, rest)


def _attend_to_previous_token(head: AttentionHead, frequencies: Tensor) -> None:
    """Query and key read the constant. The key is rotated one position ahead of the query."""
    lengths = (frequencies > _LOWEST_LOCAL_FREQUENCY) / (1 + torch.arange(len(frequencies))).sqrt()
    lengths *= 2 * _GAIN / lengths.norm()
    head.query.mul_(_NOISE)[: len(frequencies), 0] = lengths
    rotated = torch.cat([lengths * frequencies.cos(), lengths * frequencies.sin()])
    head.key.mul_(_NOISE)[:, 0] = rotated


def _copy_channels(head: AttentionHead, source: Tensor, target: Tensor) -> None:
    channels = torch.arange(len(source))
    head.value[channels] = 0
    head.value[channels, source] = 1
    head.output[channels, target] = _GAIN
