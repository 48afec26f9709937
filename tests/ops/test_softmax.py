import gc

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from lmkiln.ops import softmax
from lmkiln.ops.dropout import dropout
from lmkiln.ops.embeddings import SparseRows, rounded_at_random
from lmkiln.ops.softmax import Sampler, exact_losses, likeliest, sampled_losses

COUNTS = np.array([5000, 0, 900, 0, *[3] * 20, *[0] * 36])
OFFSETS = (np.arange(2000) + 0.5) / 2000


def test_each_word_is_sampled_as_often_as_its_odds_say():
    sampler, seen, odds = Sampler(COUNTS, 12), np.zeros(60), np.zeros(60)
    for ids, log_odds in map(sampler.sample, OFFSETS):
        assert len(ids) == 12
        seen[ids] += 1 / len(OFFSETS)
        odds[ids] = log_odds.exp()
    assert seen == pytest.approx(odds, abs=1e-3)
    assert odds[[0, 2]] == pytest.approx(1)
    assert 0 < odds[1] < odds[4] < 1


def test_the_sampled_sum_is_unbiased():
    hidden, weight, targets = torch.randn(4, 8), torch.randn(60, 8) / 2, torch.tensor([0, 1, 5, 59])
    sampler, sparse_rows = Sampler(COUNTS, 12), SparseRows(weight)
    with torch.no_grad():
        losses = [sampled_losses(hidden, targets, sparse_rows, sampler.sample(x)) for x in OFFSETS]
    exact = F.cross_entropy(hidden @ weight.T, targets, reduction="none")
    torch.testing.assert_close(torch.stack(losses).exp().mean(0), exact.exp(), rtol=2e-3, atol=0)


def test_a_sample_of_all_words_gives_the_plain_loss_and_gradients(device):
    hidden = torch.randn(5, 8, device=device, requires_grad=True)
    weight = torch.randn(60, 8, device=device, requires_grad=True)
    targets, sparse_rows = (
        torch.tensor([0, 1, 1, 7, 59], device=device),
        SparseRows(weight.detach()),
    )
    plain = F.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    expected = torch.autograd.grad(plain, [hidden, weight])
    loss = sampled_losses(hidden, targets, sparse_rows, Sampler(COUNTS, 99).sample(0.3)).sum()
    loss.backward()
    ids, rows = sparse_rows.take_gradient()
    assert ids.tolist() == list(range(60))
    torch.testing.assert_close([loss, hidden.grad, rows], [plain, *expected])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_blocks_give_the_plain_softmax(device, dtype):
    hidden, weight = (
        torch.randn(600, 8, device=device),
        torch.randn(7000, 8, device=device).to(dtype),
    )
    targets, plain = (
        torch.randint(7000, (600,), device=device),
        (hidden @ weight.float().T).log_softmax(1),
    )
    torch.testing.assert_close(
        exact_losses(hidden, targets, weight), F.nll_loss(plain, targets, reduction="none")
    )
    barred, pairs = (
        plain[0].topk(3).indices,
        torch.stack([targets % 600, plain.argmax(1)[targets % 600]]),
    )
    plain[:, barred] = plain[pairs[0], pairs[1]] = -torch.inf
    scores, ids = likeliest(hidden, weight, 5, barred, pairs)
    torch.testing.assert_close([scores, scores], [plain.topk(5).values, plain.gather(1, ids)])


def test_random_rounding_keeps_an_update_that_bf16_would_lose():
    values = torch.tensor([1.001, -3.002]).repeat(100_000, 1)
    assert values.bfloat16()[0].tolist() == [1, -3]
    rounded = rounded_at_random(values, torch.Generator().manual_seed(0))
    torch.testing.assert_close(rounded.double().mean(0), values[0].double(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_dropout_drops_its_fraction_and_keeps_the_mean(device, probability):
    x = torch.ones(250_001, 3, device=device, requires_grad=True)
    kept = dropout(x, probability)
    kept.sum().backward()
    assert (kept == 0).float().mean(0).tolist() == pytest.approx([probability] * 3, abs=4e-3)
    assert kept.max().item() == pytest.approx(1 / (1 - probability), rel=1e-4)
    assert torch.equal(x.grad, kept)


@pytest.mark.parametrize("function", [softmax.exact_losses, softmax.likeliest_ids])
def test_no_tensor_is_kept_for_each_block_of_the_vocabulary(function, monkeypatch):
    """With 30M words, the gaps between such tensors took gigabytes."""
    blocks, alive = softmax.logit_blocks, []

    def counted(*arguments):
        for number, block in enumerate(blocks(*arguments)):
            if number in (2, 9):
                gc.collect()
                alive.append(sum(type(x) is torch.Tensor for x in gc.get_objects()))
            yield block

    monkeypatch.setattr(softmax, "logit_blocks", counted)
    ids = torch.zeros(512, dtype=torch.long)
    given = {"targets" if function is softmax.exact_losses else "barred": ids}
    function(torch.ones(512, 8), weight=torch.ones(10 * 2048, 8), **given)
    assert alive[0] == alive[1]
