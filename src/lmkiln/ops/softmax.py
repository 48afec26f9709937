"""The softmax over a huge vocabulary: sampled, or exact in blocks of the vocabulary.

Sampled softmax is from Bengio and Senécal (2003) and Jean et al. (2015).
The plain formula is `(hidden @ weight.T).log_softmax(-1)`.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from lmkiln.ops.embeddings import SparseRows
from lmkiln.ops.int8 import Matrix
from lmkiln.ops.linear import frozen_linear, linear
from lmkiln.ops.machine import native
from lmkiln.ops.machine.hardware import moved

Projection = Matrix | Callable[[Tensor], Tensor]  # An LM head's matrix, or what gives its logits.

_UNIFORM_FRACTION = 0.1  # Of the sample, so that a token that is never a target is counted too.
_FLATTENING = 0.75  # The power of the token counts, as in word2vec (Mikolov et al., 2013).


class Sample(NamedTuple):
    ids: Tensor  # [K], distinct.
    log_odds: Tensor  # [K]: the log of the probability that each had of being in the sample.


class Sampler:
    """Draws `size` distinct tokens, with probabilities that grow with their counts, up to 1.

    This is systematic sampling (Madow, 1949): the probabilities are laid end to end, and cut at
    whole steps from a random offset.
    """

    def __init__(self, counts: NDArray[np.int64], size: int) -> None:
        self._size = size = min(size, len(counts))
        odds = np.power(counts, _FLATTENING)
        odds += _UNIFORM_FRACTION / (1 - _UNIFORM_FRACTION) * max(1.0, odds.sum()) / len(odds)
        largest = np.sort(np.partition(odds, -size)[-size:])[::-1]
        # With the n largest certain, the others share what is left of the sample.
        scales = (size - np.arange(size)) / (odds.sum() - np.cumsum(largest) + largest)
        scale = scales[np.argmax(largest * scales <= 1 + 1e-9)]
        odds *= scale  # In place: there is one for each of millions of words.
        self._ends = np.cumsum(np.minimum(odds, 1, out=odds), out=odds)

    def sample(self, offset: float) -> Sample:
        """`offset` is uniform, from 0 to 1."""
        cuts = self._ends.searchsorted(offset + np.arange(self._size), side="right")
        ids = np.unique(cuts.clip(max=len(self._ends) - 1))
        odds = self._ends[ids] - np.where(ids > 0, self._ends[ids - 1], 0)
        return Sample(torch.from_numpy(ids), torch.from_numpy(np.log(odds)).float())


def sampled_losses(hidden: Tensor, targets: Tensor, lm_head: SparseRows, sample: Sample) -> Tensor:
    """[N], for [N, W] states. The target's term of the softmax's sum is exact. Each other token of
    the sample is divided by its probability, so the sum is an unbiased estimate of the true one.
    """
    ids, log_odds = (moved(part, hidden.device) for part in sample)
    target_logits = (hidden.float() * lm_head.rows(targets)).sum(-1)  # Autocast leaves it fp32.
    others = linear(hidden, lm_head.rows(ids)).float() - log_odds
    others = others.masked_fill(ids == targets[:, None], torch.finfo(others.dtype).min)
    return F.softplus(others.logsumexp(-1) - target_logits)


def logit_blocks(hidden: Tensor, weight: Projection) -> Iterator[tuple[int, Tensor]]:
    """The first id of each block, and its [N, block] logits in fp32. It has no gradients.

    A caller should keep no new tensor for each block: each would pin a block's room in the heap.
    """
    if callable(weight):
        yield 0, weight(hidden).float()
        return
    values = 2**20 if hidden.device.type == "cpu" else 2**27  # A CPU's fit its cache.
    is_copied = not native.takes(hidden)  # To another type.
    step = max(2048, values // (max(hidden.shape) if is_copied else len(hidden)))
    for start in range(0, len(weight), step):
        yield start, frozen_linear(hidden, weight[start : start + step], None, torch.float32)


def exact_losses(hidden: Tensor, targets: Tensor, weight: Matrix) -> Tensor:
    """[N], without gradients."""
    target_logits = hidden.new_zeros(len(hidden), dtype=torch.float32)
    for start, logits in logit_blocks(hidden, weight):
        if not start:
            step = logits.size(1)
            totals = logits.new_empty(-(-len(weight) // step), len(hidden))
        columns = (targets - start).clamp(0, logits.size(1) - 1)
        in_block = columns == targets - start
        picked = logits.gather(1, columns[:, None])[:, 0]
        target_logits = torch.where(in_block, picked, target_logits)
        totals[start // step] = logits.logsumexp(-1)
    return totals.logsumexp(0) - target_logits


class TargetRanks(NamedTuple):
    """Each is [N]."""

    losses: Tensor
    above: Tensor  # The other tokens whose logit is at least the target's.
    own_above: Tensor  # Those of them that are the row's own.


def target_ranks(
    hidden: Tensor, targets: Tensor, weight: Matrix, barred: Tensor, own: Tensor | None = None
) -> TargetRanks:
    """`barred` ids have no rank. [2, M] `own` are distinct pairs of a row and an id."""
    wanted = (hidden.float() * weight[targets].to(torch.float32)).sum(1, keepdim=True)
    total = torch.full_like(wanted[:, 0], -torch.inf)
    above, own_above = torch.zeros_like(targets), torch.zeros_like(targets)
    for start, logits in logit_blocks(hidden, weight):
        stop = start + logits.size(1)
        total = total.logaddexp(logits.logsumexp(-1))
        _bar(logits, start, barred)
        (rows,) = ((targets >= start) & (targets < stop)).nonzero(as_tuple=True)
        logits[rows, targets[rows] - start] = -torch.inf
        is_above = logits >= wanted
        above += is_above.count_nonzero(1)
        if own is not None:
            rows, ids = own[:, (own[1] >= start) & (own[1] < stop)]
            own_above.index_add_(0, rows, is_above[rows, ids - start].long())
    return TargetRanks(total - wanted[:, 0], above, own_above)


def _bar(logits: Tensor, start: int, ids: Tensor) -> None:
    """In the block of logits that begins at the id `start`."""
    logits[:, ids[(ids >= start) & (ids < start + logits.size(1))] - start] = -torch.inf


def likeliest_ids(hidden: Tensor, weight: Projection, barred: Tensor) -> Tensor:
    """[N]: of the tokens that are not `barred`, the first with the largest logit."""
    best = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
    best_ids = torch.zeros_like(best, dtype=torch.long)
    for start, logits in logit_blocks(hidden, weight):
        _bar(logits, start, barred)
        values, columns = _maxima(logits)
        best_ids = torch.where(values > best, columns + start, best_ids)
        best = best.maximum(values)
    return best_ids[:, 0]


def _maxima(logits: Tensor) -> tuple[Tensor, Tensor]:
    """[N, 1] each: a row's largest logit, and the first column that has it."""
    if logits.is_cpu:  # NumPy's is vectorised.
        columns = torch.from_numpy(logits.numpy().argmax(1))[:, None]
    else:
        columns = logits.argmax(1, keepdim=True)
    return logits.gather(1, columns), columns


def target_log_probs(
    hidden: Tensor, rows: Tensor, targets: Tensor, weight: Projection
) -> tuple[Tensor, Tensor]:
    """[M] each: the log-probability of each of the `targets` in its one of the `rows` of `hidden`,
    and whether it is the likeliest there. A row's logits are computed once for all its targets.
    """
    total = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
    best, best_ids = total.clone(), torch.zeros_like(total, dtype=torch.long)
    target_logits = total.new_zeros(len(targets))
    for start, logits in logit_blocks(hidden, weight):
        own = (targets - start).clamp(0, logits.size(1) - 1)
        target_logits = torch.where(own == targets - start, logits[rows, own], target_logits)
        values, columns = _maxima(logits)
        best_ids = torch.where(values > best, columns + start, best_ids)
        best = best.maximum(values)
        total = total.logaddexp(logits.sub_(values).exp_().sum(1, keepdim=True).log_() + values)
    return target_logits - total[rows, 0], best_ids[rows, 0] == targets


def likeliest(
    hidden: Tensor,
    weight: Projection,
    count: int,
    barred: Tensor,
    barred_pairs: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The log-probabilities and the ids, [N, count], of the likeliest tokens, best first.

    `barred` are ids that no row gets, and [2, M] `barred_pairs` are rows with an id that they do
    not get. Both still count in the softmax. Where too few are left, the rest have -inf.
    """
    best = hidden.new_full((len(hidden), count), -torch.inf, dtype=torch.float32)
    best_ids = torch.zeros_like(best, dtype=torch.long)
    total = best[:, 0].clone()
    for start, logits in logit_blocks(hidden, weight):
        total = total.logaddexp(logits.logsumexp(-1))
        stop = start + logits.size(1)
        _bar(logits, start, barred)
        if barred_pairs is not None:
            rows, ids = barred_pairs[:, (barred_pairs[1] >= start) & (barred_pairs[1] < stop)]
            logits[rows, ids - start] = -torch.inf
        if (logits.amax(-1) <= best[:, -1]).all():  # Far quicker than finding the top.
            continue
        values, columns = logits.topk(min(count, logits.size(1)))
        best, kept = torch.cat([best, values], 1).topk(count)
        best_ids = torch.cat([best_ids, columns + start], 1).gather(1, kept)
    return best - total[:, None], best_ids
