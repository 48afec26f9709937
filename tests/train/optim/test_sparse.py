import math

import pytest
import torch

from lmkiln.ops.embeddings import SparseRows, TokenEmbedding
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.optim.sparse import RowAdagrad, SparseEmbeddings


@pytest.fixture
def table():
    table = TokenEmbedding(20_000, 4, dtype=torch.float32).requires_grad_(False)
    table.sparse_rows = SparseRows(table.weight.normal_())
    return table


def train(table, batches, decay):
    tables = SparseEmbeddings(table, Ranks())
    optimizer = RowAdagrad(tables, {"weight": 0.1}, 1e-8, decay)
    for ids, pull in batches:
        (table(ids) * pull).sum().backward()
        tables.exchange()
        optimizer.step(0.5, torch.tensor(0.5))
        tables.clear()


def test_the_rows_that_are_read_follow_the_dense_formula(table):
    batches = [(torch.randint(5, (3, 2)), torch.randn(3, 2, 4)) for _ in range(4)]
    dense, squares = table.weight.clone().requires_grad_(), torch.zeros(20_000, 1)
    for ids, pull in batches:
        (gradient,) = torch.autograd.grad(2 * (dense[ids] * pull).sum(), dense)
        squares += gradient.square().mean(1, keepdim=True)
        dense = dense - 0.05 * gradient / (squares.sqrt() + 1e-8)
    train(table, batches, decay=0)
    torch.testing.assert_close(table.weight, dense)


def test_after_whole_rounds_every_row_has_had_its_decay(table):
    before = table.weight.clone()
    train(table, [(torch.tensor([0]), 0.0)] * 6, decay=0.1)
    torch.testing.assert_close(table.weight, before * math.exp(-0.5 * 0.1 * 6))
