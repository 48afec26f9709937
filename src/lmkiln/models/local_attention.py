"""Initial weights with which an encoder's heads attend to the neighbouring tokens.

With learned positions, masked language modelling stays at the loss of token frequencies until
some head has found its neighbours, which takes longer than a short run. Here a few dimensions of
the residual stream hold sinusoids of the position (Vaswani et al., 2017), and each head's query is
its key turned by a fixed offset. These are ordinary weights, and are trained like the others.
"""

import math

import torch
from torch import Tensor

_MOST_WAVES = 8
_HIGHEST_FREQUENCY = 2.0
_SHARPNESS = 2.0  # What one wave adds to the score of the wanted token.
_OFFSETS = -1, 1, -2, 2, -3, 3


def frequencies(context: int, width: int, head_size: int) -> Tensor:
    """The slowest wave turns by half over the context. Each takes two dimensions."""
    waves = min(_MOST_WAVES, head_size // 2, width // 8)
    return torch.logspace(math.log10(_HIGHEST_FREQUENCY), math.log10(math.pi / context), waves)


def plant_positions(positions: Tensor, tokens: Tensor, waves: Tensor) -> None:
    """In embedding matrices that have been drawn. The first dimensions become the positions'."""
    angles = torch.arange(len(positions))[:, None] * waves
    amplitude = math.sqrt(2) * tokens.std()
    positions.zero_()[:, : 2 * len(waves)] = amplitude * torch.cat([angles.cos(), angles.sin()], 1)
    tokens[:, : 2 * len(waves)] = 0


def plant_heads(query: Tensor, key: Tensor, output: Tensor, heads: int, waves: Tensor) -> None:
    """In a block's [W, W] matrices. Heads beyond those for the nearest tokens stay as they are."""
    size, head_size = 2 * len(waves), len(query) // heads
    gain = math.sqrt(_SHARPNESS * math.sqrt(head_size) / 2)
    output[:size] = 0  # The next block needs the positions too.
    for head, offset in zip(range(heads), _OFFSETS, strict=False):
        cos, sin = (waves * offset).cos().diag(), (waves * offset).sin().diag()
        turn = torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)])
        for matrix, block in (query, turn), (key, torch.eye(size)):
            own = matrix[head * head_size :][:head_size]
            own *= 0.1
            own[:size, :size] = gain * block
