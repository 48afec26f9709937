"""Causal attention, by the kernel that suits the device and the type."""

import torch
from torch import Tensor
from torch.nn import functional as F

_LONGEST_EXPLICIT = 1024  # The explicit form keeps every score, so its memory is quadratic.


def causal_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0) -> Tensor:
    """[B, H, T, D] queries, which are the last T of the [B, H/G, S, D] keys and values."""
    # The CPU's fused kernel is the quicker in fp32. It makes poor use of bf16, and has no dropout.
    explicit = q.device.type == "cpu" and (q.dtype != torch.float32 or dropout > 0)
    if explicit and k.size(2) <= _LONGEST_EXPLICIT:
        return explicit_attention(q, k, v, dropout)
    return fused_attention(q, k, v, dropout)


def fused_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    queries, keys = q.size(2), k.size(2)
    return F.scaled_dot_product_attention(
        q,
        k,
        v,
        attn_mask=~_future(q, k) if 1 < queries < keys else None,
        dropout_p=dropout,
        is_causal=queries == keys,
        enable_gqa=q.size(1) != k.size(1),
    )


def explicit_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    """Two batched matmuls around a softmax, which compilation turns into one pass."""
    if (group := q.size(1) // k.size(1)) > 1:
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    mask = q.new_zeros(q.size(2), k.size(2)).masked_fill(_future(q, k), -torch.inf)
    scores = (q * q.size(-1) ** -0.5) @ k.contiguous().mT + mask  # [B, H, T, S]
    return F.dropout(scores.softmax(-1), dropout) @ v


def _future(q: Tensor, k: Tensor) -> Tensor:
    """[T, S]: true where the key comes after the query."""
    places = torch.arange(k.size(2), device=q.device)
    return places > places[-q.size(2) :, None]
