"""Dropout. The plain formula is `F.dropout`."""

import torch
from torch import Tensor
from torch.nn import functional as F


def dropout(x: Tensor, share: float) -> Tensor:
    """On a CPU, drawing the numbers is most of the work, so each draw decides four values.

    There `share` is rounded to a multiple of 1/65,536.
    """
    if not share or x.device.type != "cpu":
        return F.dropout(x, share) if share else x
    dropped = min(round(share * 2**16), 2**16 - 1)
    bits = _random_shorts(x.numel()).view(x.shape)
    return x * ((bits >= dropped - 2**15).to(x.dtype) * (2**16 / (2**16 - dropped)))


def _random_shorts(count: int) -> Tensor:
    longs = torch.randint(-(2**63), 2**63 - 1, ((count + 3) // 4,))
    return longs.view(torch.int16)[:count]
