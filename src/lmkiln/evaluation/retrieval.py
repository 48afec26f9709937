"""Scores a search in which query n should find item n of the pool. Ties count against it."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from lmkiln.evaluation.ranking import Values

RECALLS = 1, 2, 3, 4, 5, 10

_TIE = 1e-6  # Equal functions in different rows of a matmul can differ in the last bits.
_BLOCK = 512  # Queries.


def scores_of(queries: Tensor, pool: Tensor, scale: float | None = None) -> dict[str, Values]:
    """Each query's, for unit vectors, [N, W], which may be sparse. With a `scale`, also the
    cross-entropy.
    """
    ranks, losses = [], []
    for own in torch.arange(len(pool)).split(_BLOCK):
        cosines = (pool @ queries.index_select(0, own).to_dense().T).T  # [block, N]
        ranks.append((cosines >= cosines.gather(1, own[:, None]) - _TIE).sum(1))
        losses.append(F.cross_entropy(cosines * (scale or 1), own, reduction="none"))
    rank = torch.cat(ranks).double()
    scores = {f"recall@{k}": rank <= k for k in RECALLS} | {"mrr": 1 / rank}
    scores |= {"loss": torch.cat(losses)} if scale else {}
    return {name: values.double().numpy() for name, values in scores.items()}


def tf_idf(queries: Sequence[list[str]], pool: Sequence[list[str]]) -> tuple[Tensor, Tensor]:
    """TF-IDF, as sparse unit vectors of (1 + ln count) · (1 + ln((1 + N) / (1 + n))), where n
    of the pool's N have the token.
    """
    numbers: dict[str, int] = {}
    entries = [
        (row, numbers.setdefault(token, len(numbers)), count)
        for row, tokens in enumerate([*queries, *pool])
        for token, count in Counter(tokens).items()
    ]
    rows, columns, counts = torch.tensor(entries).T
    frequencies = columns[rows >= len(queries)].bincount(minlength=len(numbers))
    idf = 1 + ((1 + len(pool)) / (1 + frequencies)).log()
    values = (1 + counts.log()) * idf[columns]
    values /= rows.bincount(values.square()).sqrt()[rows]
    with torch.sparse.check_sparse_tensor_invariants():  # Left unsaid, PyTorch warns.
        whole = torch.sparse_coo_tensor(torch.stack([rows, columns]), values)
    first, second = torch.arange(len(queries) + len(pool)).tensor_split([len(queries)])
    return whole.index_select(0, first).coalesce(), whole.index_select(0, second).coalesce()
