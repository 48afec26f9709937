"""Attention, by the kernel that suits the device and the type."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lmkiln.ops.dropout import dropout as drop

_LONGEST_EXPLICIT = 1024  # The explicit form keeps every score, so its memory is quadratic.


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, unseen: Tensor | None = None
) -> Tensor:
    """[B, H, T, D] queries, which are the last T of the [B, H/G, S, D] keys and values.

    [B, 1, T, S] `unseen` is true where a query must not see an earlier key.
    """
    # The CPU's fused kernel is the quicker in fp32. It makes poor use of bf16, and has no dropout.
    explicit = q.device.type == "cpu" and (q.dtype != torch.float32 or dropout > 0)
    if explicit and k.size(2) <= _LONGEST_EXPLICIT:
        return explicit_attention(q, k, v, dropout, unseen)
    return fused_attention(q, k, v, dropout, unseen)


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, unseen: Tensor | None = None
) -> Tensor:
    queries, keys = q.size(2), k.size(2)
    masked = unseen is not None or 1 < queries < keys
    return F.scaled_dot_product_attention(
        q,
        k,
        v,
        attn_mask=~_hidden(q, k, unseen) if masked else None,
        dropout_p=dropout,
        is_causal=queries == keys and not masked,
        enable_gqa=q.size(1) != k.size(1),
    )


def explicit_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, unseen: Tensor | None = None
) -> Tensor:
    """Two batched matmuls around a softmax, which compilation turns into one pass."""
    if (group := q.size(1) // k.size(1)) > 1:
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    hidden = _hidden(q, k, unseen)
    mask = q.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)
    scores = (q * q.size(-1) ** -0.5) @ k.contiguous().mT + mask  # [B, H, T, S]
    return F.dropout(scores.softmax(-1), dropout) @ v


def biased_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout: float) -> Tensor:
    """softmax(q·kᵀ + bias)·v, as in T5. The CPU's fused kernel has no gradient for a bias."""
    if q.device.type == "cpu":
        return drop((q @ k.mT + bias).softmax(-1), dropout) @ v
    return F.scaled_dot_product_attention(q, k, v, bias.clamp(min=-3e4), dropout, scale=1.0)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout: float) -> Tensor:
    """softmax(q·kᵀ / √D + bias)·v, for a constant bias."""
    if q.device.type == "cpu" and (q.dtype != torch.float32 or dropout):
        return biased_attention(q * q.size(-1) ** -0.5, k.contiguous(), v, bias, dropout)
    return F.scaled_dot_product_attention(q, k, v, bias, dropout)


def _hidden(q: Tensor, k: Tensor, unseen: Tensor | None) -> Tensor:
    """[..., T, S]: true where the key comes after the query, or is `unseen`."""
    places = torch.arange(k.size(2), device=q.device)
    future = places > places[-q.size(2) :, None]
    return future if unseen is None else future | unseen
