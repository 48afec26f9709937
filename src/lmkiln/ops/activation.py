"""Activation functions."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F


def gelu(x: Tensor, exact: bool) -> Tensor:
    """By the error function, or else by GPT-2's approximation with tanh."""
    if not exact and x.device.type == "cpu" and torch.compiler.is_compiling():
        # (1 + tanh u) / 2 is sigmoid 2u, and the CPU's vector exp is far quicker than its tanh.
        wide = x.float()
        u = math.sqrt(2 / math.pi) * (wide + 0.044715 * wide * wide * wide)
        return (wide * torch.sigmoid(2 * u)).to(x.dtype)
    return F.gelu(x, approximate="none" if exact else "tanh")
