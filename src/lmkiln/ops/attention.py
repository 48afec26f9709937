"""Attention, by the kernel that suits the device and the type."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lmkiln.ops.machine import native

_LONGEST_EXPLICIT = 1024  # The explicit form keeps every score, so its memory is quadratic.
_BIAS_MARGIN = 32  # The kernel reads whole blocks of queries and keys.


class KeyRanges(NamedTuple):
    """For rows that are laid end to end, the keys that each query sees. All are int32."""

    query_ends: Tensor  # [B + 1]: a 0, then where each row's queries end.
    key_ends: Tensor
    firsts: Tensor  # [N]: a query's first key, counted within its row,
    stops: Tensor  # and the one after its last.

    @classmethod
    def of_batch(cls, keys: int, firsts: Tensor, stops: Tensor) -> "KeyRanges":
        """For [B, T] queries. One of `firsts` and `stops` may broadcast."""
        firsts, stops = (x.int().contiguous() for x in torch.broadcast_tensors(firsts, stops))
        rows = torch.arange(len(stops) + 1, dtype=torch.int32)
        return cls(rows * stops.size(1), rows * keys, firsts.flatten(), stops.flatten())


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, firsts: Tensor | None = None
) -> Tensor:
    """[B, T, H, D] queries, which are the last T of the [B, S, H/G, D] keys and values.

    A query sees no key before its place in [B, T] `firsts`.
    """
    rows, queries, keys = len(q), q.size(1), k.size(1)
    if queries == keys and native.takes(q):
        ranges = _causal(rows, keys)
        ranges = ranges if firsts is None else ranges._replace(firsts=firsts.int().flatten())
        laid = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        return ranged_attention(*laid, ranges, q.size(-1) ** -0.5, dropout).view(q.shape)
    mask = None
    if firsts is not None or 1 < queries < keys:
        places = torch.arange(keys, device=q.device)
        mask = places <= places[-queries:, None]
        mask = mask if firsts is None else mask & (places >= firsts[:, None, :, None])
    return plain_attention(q, k, v, mask, q.size(-1) ** -0.5, dropout, mask is None and queries > 1)


def plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    dropout: float,
    is_causal: bool = False,
) -> Tensor:
    """For [B, T, H, D], by PyTorch. `mask` is true where a key is seen, or is a bias."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    is_grouped = q.size(1) != k.size(1)
    # The CPU's fused kernel makes poor use of bf16, and has no dropout and no gradient for a mask.
    is_slow = q.dtype != torch.float32 or dropout or (mask is not None and mask.requires_grad)
    if not (q.is_cpu and is_slow and k.size(2) <= _LONGEST_EXPLICIT):
        options: dict[str, Any] = {"scale": scale, "enable_gqa": is_grouped}
        return F.scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal, **options
        ).transpose(1, 2)
    if is_grouped:
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    if is_causal:
        mask = torch.ones(q.size(2), k.size(2), dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = q.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)
    scores = (q * scale) @ k.contiguous().mT  # [B, H, T, S]
    scores = scores if mask is None else scores + mask
    return (F.dropout(scores.softmax(-1), dropout) @ v).transpose(1, 2)


def ranged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ranges: KeyRanges,
    scale: float,
    dropout: float,
    bias: Tensor | None = None,
) -> Tensor:
    """For [N, H, D], where `native.takes` them. Memory is linear in the length of a row.

    [H, 2·L − 1] `bias` is added to the scores, by L − 1 + query − key, for rows of up to L.
    """
    if bias is not None:
        bias = F.pad(bias.float(), (_BIAS_MARGIN + 1, _BIAS_MARGIN)).contiguous()
    q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v))
    return _Attention.apply(q, k, v, bias, ranges, float(scale), dropout)


@functools.lru_cache(maxsize=8)
def _causal(rows: int, length: int) -> KeyRanges:
    return KeyRanges.of_batch(length, torch.zeros(rows, 1), torch.arange(1, length + 1)[None])


def _run(name: str, tensors: list[Any], totals: Tensor, biases: tuple[Any, Any], ctx: Any) -> None:
    heads = tuple((None, 0, 0) if x is None else (x, *x.stride()[:2]) for x in tensors)
    (q, k), reach = tensors[:2], 0 if biases[0] is None else biases[0].size(1) // 2
    sizes = len(ctx.ranges.query_ends) - 1, q.size(1), k.size(1), q.size(2), reach
    places = tuple(x.data_ptr() for x in ctx.ranges)
    native.call(name, heads, totals, places, biases, sizes, ctx.scale, ctx.draw)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        ranges: KeyRanges,
        scale: float,
        dropout: float,
    ) -> Tensor:
        ctx.ranges, ctx.scale, ctx.draw = ranges, scale, native.dropout_draw(dropout)
        out, totals = q.new_empty(q.shape), q.new_empty(q.size(1), len(q), dtype=torch.float32)
        _run("attention_forward", [q, k, v, out, *[None] * 4], totals, (bias, None), ctx)
        ctx.save_for_backward(q, k, v, out, totals, bias)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        *given, totals, bias = ctx.saved_tensors
        own = [x.new_empty(x.shape) for x in given[:3]]
        by_row = (
            bias if bias is None else bias.new_zeros(len(ctx.ranges.query_ends) - 1, *bias.shape)
        )
        tensors = [*given, gradients[0].contiguous(), *own]
        _run("attention_backward", tensors, totals, (bias, by_row), ctx)
        return *own, None if by_row is None else by_row.sum(0), None, None, None
