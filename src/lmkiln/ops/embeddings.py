"""Embedding matrices: lookups, weight tying, and sparse gradients for very large vocabularies."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmkiln.ops.accumulation import held_gradient
from lmkiln.ops.int8 import Int8Matrix
from lmkiln.ops.mixing import Mixing
from lmkiln.ops.shards import edited_whole, local, own_rows

_BLOCK_VALUES = 2**22


class SparseRows:
    """A matrix's sparse gradient: the rows that a step has read, as leaves of the graph."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self._read: list[tuple[Tensor, Tensor]] = []

    def rows(self, ids: Tensor) -> Tensor:
        """[..., W], in fp32."""
        rows = F.embedding(ids, self.weight).float()
        if torch.is_grad_enabled():
            self._read.append((ids, rows.requires_grad_()))
        return rows

    def take_gradient(self) -> tuple[Tensor, Tensor]:
        """Distinct ids, and the gradient of their rows. It is then forgotten."""
        read = [
            (ids.flatten(), x.grad.flatten(0, -2)) for ids, x in self._read if x.grad is not None
        ]
        self.clear()
        return added_up(torch.cat([ids for ids, _ in read]), torch.cat([x for _, x in read]))

    def clear(self) -> None:
        self._read.clear()


def added_up(ids: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each id once, with the sum of its rows. The order of the sums never varies."""
    distinct, inverse = ids.unique(return_inverse=True)
    sums = rows.new_zeros(len(distinct), rows.size(1))
    if rows.device.type == "cpu":
        return distinct, sums.index_add_(0, inverse, rows)
    return distinct, sums.index_put_((inverse,), rows, accumulate=True)


class Tie:
    """Weight tying (Press and Wolf, 2017) with one gradient buffer.

    The LM head's backward pass comes first and makes a dense gradient, to which the lookup adds its
    rows. Autograd would make a second dense gradient for the lookup, and add the two.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.gradient: Callable[[], Tensor | None] = lambda: None

    def offer(self, gradient: Tensor) -> None:
        """Holds it by a weak reference: if autograd frees it, nothing must be added to it."""
        self.gradient = weakref.ref(gradient)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, tie: Tie) -> Tensor:
        tie.forget()
        ctx.ids = ids.flatten()
        ctx.weight = weight
        ctx.tie = tie
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rows = gradients[0].flatten(0, -2)
        gradient = ctx.tie.gradient()
        if gradient is None and (gradient := held_gradient(ctx.weight)) is None:
            return None, rows.new_zeros(ctx.weight.shape).index_add_(0, ctx.ids, rows), None
        gradient.index_add_(0, ctx.ids, rows)
        return None, None, None


class TrainedRows(nn.Module):
    """A few rows of a frozen matrix that are trained nonetheless."""

    ids: Tensor  # [K], sorted.

    def __init__(self, weight: Tensor, ids: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("ids", torch.tensor(sorted(ids)))
        self.values = nn.Parameter(weight.detach()[self.ids].float())  # [K, W]

    def write_into(self, weight: Tensor) -> Tensor:
        """So that one matmul serves for all rows. Returns the values, which get their gradient."""
        weight.data[self.ids] = self.values.detach().to(weight.dtype)
        return self.values

    def looked_up(self, ids: Tensor, frozen: Tensor) -> Tensor:
        """`frozen` are the rows of all `ids` in the matrix."""
        slots = torch.searchsorted(self.ids, ids.contiguous()).clamp(max=len(self.ids) - 1)
        is_trained = (self.ids[slots] == ids)[..., None]
        return torch.where(is_trained, F.embedding(slots, self.values), frozen)


class TokenEmbedding(nn.Embedding):
    def __init__(self, vocab_size: int, width: int, dtype: torch.dtype) -> None:
        super().__init__(vocab_size, width, dtype=dtype)
        self.tie: Tie | None = None
        self.sparse_rows: SparseRows | None = None
        self.mixing: Mixing | None = None  # Where its rows are trained through shared parts.
        self.trained_rows: TrainedRows | None = None

    def reset_parameters(self) -> None:
        """The model initialises or loads it. Until then it takes no memory."""

    def forward(self, ids: Tensor) -> Tensor:
        if isinstance(self.weight, Int8Matrix):
            return self.weight[ids].to(torch.float32)
        if self.sparse_rows:
            return self.sparse_rows.rows(ids)
        if self.trained_rows:
            return self.trained_rows.looked_up(ids, F.embedding(ids, self.weight).float())
        # A GPU's index_add_ has no fixed order.
        if self.weight.is_cpu and (self.tie or self.weight.grad is not None):
            return _Lookup.apply(ids, self.weight, self.tie or Tie()).float()
        return F.embedding(ids, self.weight).float()


def row_blocks(rows: int, width: int) -> Iterator[slice]:
    """Parts of a matrix that are small enough to copy."""
    step = max(1, _BLOCK_VALUES // max(1, width))
    return (slice(start, min(rows, start + step)) for start in range(0, rows, step))


def fill_normal(matrix: Tensor, std: float, is_truncated: bool = False) -> None:
    """The values depend neither on the device nor on how the matrix is sharded. Each block of a
    large one has its own seed, so that a rank draws only its own. Truncation is at twice `std`.
    """
    blocks = list(row_blocks(*matrix.shape))
    seed = int(torch.randint(2**62, ())) if blocks[1:] else None
    own, held = own_rows(matrix), local(matrix)
    for number, block in enumerate(blocks):
        rows = range(max(block.start, own.start), min(block.stop, own.stop))
        if seed is not None and not rows:
            continue
        generator = None if seed is None else torch.Generator().manual_seed(seed + number)
        drawn = torch.empty(block.stop - block.start, matrix.size(1), dtype=torch.float32)
        if is_truncated:
            nn.init.trunc_normal_(drawn, std=std, a=-2 * std, b=2 * std, generator=generator)
        else:
            drawn.normal_(std=std, generator=generator)
        if rows:
            wanted = drawn.narrow(0, rows.start - block.start, len(rows))
            held.narrow(0, rows.start - own.start, len(rows)).copy_(wanted)


def fill_identity(weight: Tensor, scale: float = 1.0) -> None:
    with edited_whole([weight]) as (matrix,):
        nn.init.eye_(matrix).mul_(scale)


def rounded_at_random(values: Tensor, generator: torch.Generator) -> Tensor:
    """Stochastic rounding of fp32 to bf16. It is unbiased, so small updates add up."""
    noise = torch.randint(2**16, values.shape, generator=generator, dtype=torch.int32)
    bits = values.view(torch.int32) + noise.to(values.device)
    return (bits & -(2**16)).view(torch.float32).bfloat16()
