"""Attention (Vaswani et al., 2017), by the kernel that suits the device and the type.

As in FlashAttention (Dao et al., 2022), the CPU's kernel stores no scores, and its backward pass
computes them again.
"""

import functools
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from lmkiln.ops.dropout import dropout as dropped
from lmkiln.ops.machine import native

_LONGEST_EXPLICIT = 1024  # The explicit form keeps every score, so its memory is quadratic.
_PRECOMPILED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_BIAS_MARGIN = 32  # The kernel reads whole blocks of queries and keys.


class KeyRanges(NamedTuple):
    """For sequences that are packed end to end, the keys that each query sees. All are int32."""

    query_ends: Tensor  # [B + 1]: a 0, then where each sequence's queries end.
    key_starts: Tensor  # [B]
    key_stops: Tensor
    firsts: Tensor  # [N]: a query's first key, counted within its sequence,
    stops: Tensor  # and the one after its last.

    @classmethod
    def of_batch(cls, keys: int, firsts: Tensor, stops: Tensor) -> "KeyRanges":
        """For [B, T] queries. One of `firsts` and `stops` may broadcast."""
        firsts, stops = (x.int().contiguous() for x in torch.broadcast_tensors(firsts, stops))
        rows = torch.arange(len(stops) + 1, dtype=torch.int32)
        ends = rows * keys
        return cls(rows * stops.size(1), ends[:-1], ends[1:], firsts.flatten(), stops.flatten())


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0.0,
    firsts: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    shapes_vary: bool = False,
) -> Tensor:
    """[B, T, H, D] queries, with [B, T, H/G, D] keys and values.

    A query sees no key before its entry in [B, T] `firsts`. With a sliding `window`
    (Beltagy et al., 2020), it sees at most so many keys, its own included.
    """
    scale = q.size(-1) ** -0.5 if scale is None else scale
    rows, length = q.shape[:2]
    if window and length > window:
        earliest = (torch.arange(length, device=q.device) - window + 1).clamp(min=0)
        firsts = earliest.expand(rows, -1) if firsts is None else torch.maximum(firsts, earliest)
    if native.takes(q):
        ranges = _causal(rows, length)
        ranges = ranges if firsts is None else ranges._replace(firsts=firsts.int().flatten())
        packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        return ranged_attention(*packed, ranges, scale, dropout).view(q.shape)
    mask = None
    if firsts is not None:
        positions = torch.arange(length, device=q.device)
        mask = (positions <= positions[:, None]) & (positions >= firsts[:, None, :, None])
    is_steady = torch.is_grad_enabled() and not shapes_vary
    return plain_attention(q, k, v, mask, scale, dropout, mask is None, is_steady)


def plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    dropout: float,
    is_causal: bool = False,
    is_steady: bool = False,
) -> Tensor:
    """For [B, T, H, D], by PyTorch. `mask` is true where a key is seen, or is a bias.

    cuDNN, which an H100 prefers, compiles for each shape. So it serves only one that `is_steady`.
    """
    if q.size(1) == 1 and q.size(2) > k.size(2) and not is_causal:
        # In decoding, the heads of a group become its queries, so that its keys are read once.
        groups = q[:, 0].unflatten(1, (k.size(2), -1)).transpose(1, 2)  # [B, G, H/G, D]
        return plain_attention(groups, k, v, mask, scale, dropout).transpose(1, 2).reshape(q.shape)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    is_explicit = isinstance(dropout, Tensor)  # The fused kernels take only a number.
    if q.is_cpu and not is_explicit and k.size(2) <= _LONGEST_EXPLICIT:
        # The CPU's makes poor use of bf16, and has no dropout and no gradient for a mask.
        needs_mask_grad = mask is not None and mask.requires_grad
        is_explicit = q.dtype != torch.float32 or dropout > 0 or needs_mask_grad
    # Of a GPU's kernels only FlashAttention takes groups, and the fallback keeps every score.
    if q.size(1) != k.size(1) and (is_explicit or not q.is_cpu):
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    if not is_explicit:
        options: dict[str, Any] = {"scale": scale, "enable_gqa": q.size(1) != k.size(1)}
        with nullcontext() if q.is_cpu or is_steady else sdpa_kernel(_PRECOMPILED):
            out = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal, **options)
        return out.transpose(1, 2)
    if is_causal:
        mask = torch.ones(q.size(2), k.size(2), dtype=torch.bool, device=q.device).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = q.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)
    scores = (q * scale) @ k.contiguous().mT  # [B, H, T, S]
    scores = scores if mask is None else scores + mask
    return (dropped(scores.softmax(-1), dropout) @ v).transpose(1, 2)


def ranged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ranges: KeyRanges,
    scale: float,
    dropout: float,
    bias: Tensor | None = None,
) -> Tensor:
    """For [N, H, D], where `native.takes` them. Memory is linear in the length of a sequence.

    [H, 2·L − 1] `bias` is added to the scores, by L − 1 + query − key, for lengths up to L.
    """
    if bias is not None:
        bias = F.pad(bias.float(), (_BIAS_MARGIN + 1, _BIAS_MARGIN)).contiguous()
    q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v))
    return _Attention.apply(q, k, v, bias, ranges, float(scale), dropout)


@functools.lru_cache(maxsize=8)
def _causal(rows: int, length: int) -> KeyRanges:
    return KeyRanges.of_batch(length, torch.zeros(rows, 1), torch.arange(1, length + 1)[None])


def _run(
    name: str, tensors: list[Any], log_totals: Tensor, biases: tuple[Any, Any], ctx: Any
) -> None:
    heads = tuple((None, 0, 0) if x is None else (x, *x.stride()[:2]) for x in tensors)
    q, k = tensors[:2]
    reach = 0 if biases[0] is None else biases[0].size(1) // 2
    sizes = len(ctx.ranges.query_ends) - 1, q.size(1), k.size(1), q.size(2), reach
    native.call(name, heads, log_totals, tuple(ctx.ranges), biases, sizes, ctx.scale, ctx.draw)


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
        ctx.ranges = ranges
        ctx.scale = scale
        ctx.draw = native.dropout_draw(dropout)
        out = q.new_empty(q.shape)
        log_totals = q.new_empty(q.size(1), len(q), dtype=torch.float32)
        _run("attention_forward", [q, k, v, out, *[None] * 4], log_totals, (bias, None), ctx)
        ctx.save_for_backward(q, k, v, out, log_totals, bias)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        *saved, log_totals, bias = ctx.saved_tensors
        qkv_grads = [x.new_empty(x.shape) for x in saved[:3]]
        sequences = len(ctx.ranges.query_ends) - 1
        bias_grads = None if bias is None else bias.new_zeros(sequences, *bias.shape)
        tensors = [*saved, gradients[0].contiguous(), *qkv_grads]
        _run("attention_backward", tensors, log_totals, (bias, bias_grads), ctx)
        return *qkv_grads, None if bias_grads is None else bias_grads.sum(0), None, None, None
