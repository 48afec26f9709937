"""MinHash (Broder, 1997) with locality-sensitive hashing (Indyk and Motwani, 1998).

A text is the set of its shingles: every 16 consecutive bytes. Its signature has the least hash of a
shingle in each of 64 bins, which is one permutation hashing (Li, Owen and Zhang, 2012). Two texts
with a Jaccard similarity of J agree in one of the 16 bands of 4 bins with a probability of about
1 - (1 - J^4)^16: 99% at 0.7, and 0.2% at 0.1.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lmkiln.data.split.fingerprints import Hashes, Numbers, mixed, sliding

SHINGLE = 16  # Bytes, without white space: 3 or 4 English words, 5 Chinese characters, or 8 ids.
BANDS = 16

_BINS = 64
_EMPTY = np.uint64(2**64 - 1)
_SAMPLE = 2**14  # Shingles. A longer text is compared by a sample, with an error of about 0.004.


def shingle_hashes(text: bytes) -> Hashes:
    """Of the shingle that begins at each byte."""
    words = sliding(text, "<u8")
    return mixed(mixed(words[:-8].copy()) ^ words[8:])


def signatures(texts: Sequence[bytes]) -> Hashes:
    """[N, bins]. The signature of a text in overlapping pieces is the minimum of theirs."""
    lengths = np.fromiter(map(len, texts), np.int64)
    hashes = shingle_hashes(b"".join([*texts, bytes(SHINGLE - 1)]))
    across_ends = np.cumsum(lengths)[:, None] - np.arange(1, SHINGLE)
    hashes[across_ends] = _EMPTY
    cells = np.repeat(np.arange(len(texts)) * _BINS, lengths)
    cells += (hashes & np.uint64(_BINS - 1)).view(np.int64)
    least = np.full(len(texts) * _BINS, _EMPTY)
    np.minimum.at(least, cells, hashes)
    return least.reshape(-1, _BINS)


def band_keys(signatures: Hashes, groups: Hashes) -> Hashes:
    """[N, bands]. Texts of different groups share no key."""
    keys = mixed(np.add.outer(groups, np.arange(1, BANDS + 1, dtype=np.uint64)))
    for bins in np.split(signatures, _BINS // BANDS, axis=1):
        keys = mixed(keys ^ bins)
    return keys


@dataclass(frozen=True)
class Shingles:
    """Those of one text whose hashes are at most `limit`, in the text's order."""

    hashes: Hashes
    offsets: Numbers
    distinct: Hashes  # Sorted.
    limit: int

    @staticmethod
    def of(pieces: Iterable[bytes], length: int) -> "Shingles | None":
        """`pieces` overlap by a byte less than a shingle.

        None where most shingles are repeats: such texts can have one set and little in common.
        """
        limit = int(_EMPTY) * min(_SAMPLE, length) // length
        hashes, offsets = [], []
        start = count = 0
        for piece in pieces:
            own = shingle_hashes(piece)
            sampled = np.flatnonzero(own <= limit)
            hashes.append(own[sampled])
            offsets.append(start + sampled)
            start += len(own)
            count += len(sampled)
            if count > 4 * _SAMPLE:
                return None
        joined = np.concatenate(hashes)
        ordered = np.sort(joined)
        distinct = np.append(ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]])
        if 2 * len(distinct) <= min(_SAMPLE, length - SHINGLE):
            return None
        return Shingles(joined, np.concatenate(offsets), distinct, limit)

    def jaccard(self, other: "Shingles") -> float:
        limit = np.uint64(min(self.limit, other.limit))
        own = self.distinct[: self.distinct.searchsorted(limit, "right")]
        others = int(other.distinct.searchsorted(limit, "right"))
        shared = int(np.count_nonzero(other._has(own)))
        return shared / (len(own) + others - shared)

    def gaps(self, other: "Shingles", length: int) -> Numbers:
        """The length of each run of this text's bytes that no shingle of `other` covers."""
        covered = np.concatenate([[-SHINGLE], self.offsets[other._has(self.hashes)], [length]])
        gaps: Numbers = np.diff(covered) - SHINGLE
        return gaps.compress(gaps > 0)

    def _has(self, hashes: Hashes) -> NDArray[np.bool_]:
        found = self.distinct.take(self.distinct.searchsorted(hashes), mode="clip")
        return np.equal(found, hashes)
