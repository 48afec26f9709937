"""Sparse updates of the embedding matrix and LM head, whose cost does not grow with their size."""

import math

import torch
from torch import Tensor, nn

from lmkiln.config.training import DECAYED_ROWS
from lmkiln.ops.embeddings import SparseRows, TokenEmbedding, added_up, rounded_at_random
from lmkiln.ops.loss import OutputLayer
from lmkiln.ops.softmax import Sampler
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.optim.parameters import stored_parameters


def make_sparse(model: nn.Module, sampler: Sampler) -> None:
    """Takes the embedding matrix and LM head out of autograd, and samples the head's softmax."""
    records: dict[Tensor, SparseRows] = {}
    for part in model.modules():
        if isinstance(part, TokenEmbedding | OutputLayer):
            weight = part.weight.requires_grad_(False)
            part.sparse_rows = records.setdefault(weight, SparseRows(weight))
        if isinstance(part, OutputLayer):
            part.sampler = sampler


class SparseEmbeddings:
    """A model's sparsely trained matrices. Every rank has them whole, and makes the same update."""

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._ranks = ranks
        self._heads = [x for x in model.modules() if isinstance(x, OutputLayer) and x.sampler]
        parts = (x for x in model.modules() if isinstance(x, TokenEmbedding | OutputLayer))
        records = {x.weight: x.sparse_rows for x in parts if x.sparse_rows}
        self.records = {
            name: records[x] for name, x in stored_parameters(model).items() if x in records
        }
        self.gradients: dict[str, tuple[Tensor, Tensor]] = {}  # Ids, and their rows' gradients.
        self.generator = torch.Generator()

    def begin(self, seed: int) -> None:
        """`seed` is the step's. So its sample is the same however the step is divided."""
        self.generator.manual_seed(seed)
        for head in self._heads:
            assert head.sampler
            offset = torch.rand((), dtype=torch.float64, generator=self.generator)
            head.sample = head.sampler.sample(offset.item())

    def exchange(self) -> list[Tensor]:
        """Totals the step's gradients over all ranks. Each sends only the rows that it touched."""
        for name, record in self.records.items():
            ids, rows = record.take_gradient()
            if self._ranks.size > 1:  # Each has scaled its loss for DDP, which takes a mean.
                ids, rows = added_up(*self._ranks.concatenate(ids, rows / self._ranks.size))
            self.gradients[name] = ids, rows
        return [rows for _, rows in self.gradients.values()]

    def clear(self) -> None:
        self.gradients.clear()
        for record in self.records.values():
            record.clear()


class RowAdagrad:
    """Row-wise Adagrad (Duchi et al., 2011): one sum of squares for each row.

    Weight decay visits one block of rows in each step, and applies a whole cycle's decay at once.
    """

    def __init__(
        self, embeddings: SparseEmbeddings, lrs: dict[str, float], eps: float, decay: float = 0.0
    ) -> None:
        self._embeddings = embeddings
        self._lrs = lrs
        self._eps = eps
        self._decay = decay
        self._steps = torch.zeros((), dtype=torch.long)
        self._squares = {
            name: record.weight.new_zeros(len(record.weight), dtype=torch.float32)
            for name, record in embeddings.records.items()
        }

    def step(self, multiplier: float, divisor: Tensor) -> None:
        if not (self._embeddings.gradients and divisor.isfinite()):
            return
        for name, (ids, gradient) in self._embeddings.gradients.items():
            weight = self._embeddings.records[name].weight
            gradient = gradient / divisor
            squares = self._squares[name][ids] + gradient.square().mean(1)
            self._squares[name][ids] = squares
            row_lrs = multiplier * self._lrs[name] / (squares.sqrt() + self._eps)
            rows = weight[ids].float().addcmul_(gradient, row_lrs[:, None], value=-1)
            weight[ids] = self._stored(rows, weight)
            if self._decay:
                blocks = math.ceil(len(weight) / DECAYED_ROWS)
                block = weight[int(self._steps) % blocks * DECAYED_ROWS :][:DECAYED_ROWS]
                kept = math.exp(-multiplier * self._decay * blocks)
                block.copy_(self._stored(block.float() * kept, weight))
        self._steps += 1

    def _stored(self, rows: Tensor, weight: Tensor) -> Tensor:
        is_bf16 = weight.dtype == torch.bfloat16
        return rounded_at_random(rows, self._embeddings.generator) if is_bf16 else rows

    def state(self) -> dict[str, Tensor]:
        state = {f"{name}:square": squares for name, squares in self._squares.items()}
        return state and state | {"tables:step": self._steps}
