"""Starting weights with which a decoder copies: after "A B … A", it looks at B.

Training finds this pair of heads by itself, but only after many millions of tokens. A run that
begins with them learns at once to repeat names, phrases and identifiers. They are ordinary weights,
and are trained like the others.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_GAIN = 2.0  # Over the other weights, so that the first noisy updates do not drown these.
# What is kept of the random weights. With none, the head's norm would cancel the constant's gain,
# and Adam would make steps of the rounding errors in its gradient.
_NOISE = 0.1
_SLOWEST_NEAR_RATE = 0.04  # A pair that turns more slowly cannot tell neighbours apart.


class Head(NamedTuple):
    """Views of its weights, each [D, W]. Its queries and keys are normalised, and then turned."""

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor


@torch.no_grad()
def wire_induction_heads(
    embedding: Tensor, first: Head, second: Head, rates: Tensor, context: int
) -> None:
    """For an embedding of unit variance, and heads of successive layers with [D/2] rotary `rates`.

    The residual stream is laid out as a constant, a tag of the token, the rest of the token, and
    the tag of the token before. Where there is no room for that, nothing changes.
    """
    size, width = first.query.shape
    pairs = min(int((rates * context < math.pi).sum()), (width - 1) // 6)
    if not pairs:
        return
    tag, earlier_tag = 1 + torch.arange(2 * pairs), torch.arange(width - 2 * pairs, width)
    rest = torch.arange(1 + 2 * pairs, width - 2 * pairs)[:size]
    embedding[:, 0], embedding[:, -2 * pairs :] = math.sqrt(width), 0

    _look_one_back(first, rates)
    _move(first, tag, earlier_tag)

    # The slowest pairs make under half a turn in a row, so they match at any distance.
    slow = torch.arange(size).view(2, -1)[:, -pairs:].flatten()
    second.query.mul_(_NOISE)[slow, tag] = _GAIN
    second.key.mul_(_NOISE)[slow, earlier_tag] = _GAIN
    _move(second, rest, rest)


def _look_one_back(head: Head, rates: Tensor) -> None:
    """Both read the constant. The key is turned one place ahead, so the last token's fits best."""
    lengths = (rates > _SLOWEST_NEAR_RATE) / (1 + torch.arange(len(rates))).sqrt()
    lengths *= 2 * _GAIN / lengths.norm()
    head.query.mul_(_NOISE)[: len(rates), 0] = lengths
    head.key.mul_(_NOISE)[:, 0] = torch.cat([lengths * rates.cos(), lengths * rates.sin()])


def _move(head: Head, source: Tensor, target: Tensor) -> None:
    channels = torch.arange(len(source))
    head.value[channels] = 0
    head.value[channels, source] = 1
    head.output[channels, target] = _GAIN
