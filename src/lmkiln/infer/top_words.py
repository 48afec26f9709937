"""The likeliest words of a huge vocabulary, by approximate maximum inner product search.

FAISS (Douze et al., 2024) holds the LM head in an inverted file of 4-bit product quantisation
codes. Its candidates are scored again with the real weights. The rows of the largest norms are the
likeliest answers and the worst quantised, so they are searched exactly. How many lists are searched
is calibrated against the exact answers, when the index is built.
"""

import functools
import importlib.util
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from lmkiln.cache import cache_folder, fingerprint, writing
from lmkiln.errors import UserError
from lmkiln.files import atomic
from lmkiln.ops.embeddings import row_blocks
from lmkiln.ops.softmax import Projection, likeliest
from lmkiln.terminal import say, warn

# As `likeliest`, with the LM head bound.
TopWords = Callable[[Tensor, int, Tensor, Tensor | None], tuple[Tensor, Tensor]]

INDEXED_WORDS = 10**6  # Among fewer, an exact search takes a few milliseconds.

_QUERIES = 256
_RECALL = 0.99  # Of the calibration's exact top 10. Other queries then keep well over 0.95.
_CANDIDATES, _MOST_CANDIDATES = 512, 2**14
_SAMPLED_WORDS = 2**14  # That estimate the rest of the softmax's denominator.
_EXACT_ROWS = 2**17
_TRAINING_ROWS = 64  # For each list.


class WordIndex:
    """`queries` gives [N, W] states like those that will be searched with."""

    def __init__(self, weight: Tensor, queries: Callable[[], Tensor]) -> None:
        import faiss

        faiss.omp_set_num_threads(torch.get_num_threads())
        self._weight = weight = weight.detach()
        # The first words are usually the commonest, so they are sampled more densely.
        edges = np.unique(np.geomspace(1, len(weight) + 1, _SAMPLED_WORDS).round().astype(int)) - 1
        self._sampled_ids = torch.from_numpy((edges[:-1] + edges[1:]) // 2)
        self._sampled_rows = weight[self._sampled_ids].float()
        self._log_strides = torch.from_numpy(np.diff(edges)).float().log()
        self._largest_ids = _largest(weight, min(_EXACT_ROWS, len(weight) // 16))
        self._largest_rows = weight[self._largest_ids].float()
        path = cache_folder(fingerprint(["word index", _digest(weight)])) / "words.faiss"
        with suppress(RuntimeError):  # It is missing or damaged.
            self._index: Any = faiss.read_index(str(path))
            return
        say(f"Indexing {len(weight):,} words, once. --exact searches without an index.")
        self._index = _built(weight)
        self._calibrate(queries())
        _keep(self._index, path)

    def __call__(
        self, hidden: Tensor, count: int, barred: Tensor, barred_pairs: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The probabilities' denominator is an estimate."""
        most_barred = 0 if barred_pairs is None else barred_pairs[0].bincount(minlength=1).max()
        wanted = _CANDIDATES + 8 * count + int(most_barred)
        if wanted > _MOST_CANDIDATES:
            return likeliest(hidden, self._weight, count, barred, barred_pairs)
        states = hidden.float()
        ids = torch.from_numpy(self._index.search(_vectors(states), wanted)[1])  # -1 is none.
        pairs = zip(ids.clamp(min=0), states, strict=True)
        logits = torch.stack([self._weight[own].float() @ state for own, state in pairs])
        slots = torch.searchsorted(self._largest_ids, ids).clamp(max=len(self._largest_ids) - 1)
        logits[(ids < 0) | (self._largest_ids[slots] == ids)] = -torch.inf
        large, slots = (states @ self._largest_rows.T).topk(min(wanted, len(self._largest_ids)))
        logits, ids = torch.cat([logits, large], 1), torch.cat([ids, self._largest_ids[slots]], 1)
        owners = torch.arange(len(ids))[:, None] << 32
        others = states @ self._sampled_rows.T + self._log_strides
        others[torch.isin(owners + self._sampled_ids, owners + ids)] = -torch.inf
        total = logits.logsumexp(1).logaddexp(others.logsumexp(1))
        logits[torch.isin(ids, barred)] = -torch.inf
        if barred_pairs is not None:
            logits[torch.isin(owners + ids, barred_pairs[0] << 32 | barred_pairs[1])] = -torch.inf
        best, columns = logits.topk(count)
        if best.isinf().any():
            return likeliest(hidden, self._weight, count, barred, barred_pairs)
        return best - total[:, None], ids.gather(1, columns)

    def _calibrate(self, queries: Tensor) -> None:
        none = torch.empty(0, dtype=torch.long)
        _, exact = likeliest(queries, self._weight, 10, none)
        while True:
            _, found = self(queries, 10, none, None)
            recall = (exact[:, :, None] == found[:, None]).any(2).float().mean().item()
            if recall >= _RECALL or self._index.nprobe >= self._index.nlist:
                break
            self._index.nprobe = min(self._index.nlist, math.ceil(1.5 * self._index.nprobe))
        if recall < 0.95:
            warn(f"The index finds only {recall:.0%} of the exact top 10. --exact finds all.")


def calibration_words(vocab_size: int) -> NDArray[np.int64]:
    """Inputs of one word each give queries that hold no user's data. Common words come first in a
    list, and are in most inputs, so they are drawn more often.
    """
    return np.unique(np.geomspace(8, vocab_size - 1, _QUERIES).astype(np.int64))


def exact_top_words(weight: Projection) -> TopWords:
    return lambda hidden, *arguments: likeliest(hidden, weight, *arguments)


def can_index(weight: Any) -> bool:
    """A GPU searches exactly, in the time that a CPU's index takes."""
    is_many = isinstance(weight, Tensor) and weight.is_cpu and len(weight) >= INDEXED_WORDS
    return is_many and _has_faiss()


@functools.cache
def _has_faiss() -> bool:
    if importlib.util.find_spec("faiss"):
        return True
    say("A search among so many words is far quicker after: pip install faiss-cpu")
    return False


def _built(weight: Tensor) -> Any:
    import faiss

    rows, width = weight.shape
    lists = min(1024, math.isqrt(rows) // 2)
    pairs = -(-width // 2)  # Each has a code of 4 bits.
    index: Any = faiss.index_factory(
        2 * pairs, f"IVF{lists},PQ{pairs}x4fs", faiss.METRIC_INNER_PRODUCT
    )
    index.train(_vectors(weight[:: max(1, rows // (_TRAINING_ROWS * lists))]))
    for block in row_blocks(rows, width):
        index.add(_vectors(weight[block]))
    index.nprobe = max(1, lists // 64)
    return index


def _largest(weight: Tensor, count: int) -> Tensor:
    """The sorted ids of the rows with the largest norms."""
    norms = torch.empty(len(weight))
    for block in row_blocks(*weight.shape):
        norms[block] = weight[block].float().norm(dim=1)
    return norms.topk(count).indices.sort().values


def _vectors(rows: Tensor) -> NDArray[np.float32]:
    """Of an even width."""
    return F.pad(rows.float(), (0, rows.size(1) % 2)).numpy()


def _digest(weight: Tensor) -> str:
    return f"{weight.shape} {xxhash.xxh3_128_hexdigest(weight.view(torch.uint8).numpy().data)}"


def _keep(index: Any, path: Path) -> None:
    """It can be built again, so a full cache is no error."""
    import faiss

    with suppress(UserError, RuntimeError), writing(path), atomic(path) as draft:
        faiss.write_index(index, str(draft))
