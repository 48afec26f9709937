"""The order of examples: a pure function of seed and position, in constant time and memory."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 6


def shuffled(
    positions: Sequence[int], size: int, seed: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The epoch and the example at each position. Each epoch holds each of `size` examples once.

    An epoch's order is a Feistel network over the next power of four. A result that falls outside
    `size` is fed through again (cycle walking: Black and Rogaway, 2002), so it stays one to one.
    """
    epochs, indices = np.divmod(np.array(positions, dtype=np.int64), size)
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = _mix(noise(epochs, seed) + np.arange(_ROUNDS, dtype=np.uint64)[:, None])
    examples = indices.astype(np.uint64)
    pending = np.arange(len(examples))
    while len(pending):
        left, right = examples[pending] >> half, examples[pending] & mask
        for key in keys[:, pending]:
            left, right = right, left ^ (_mix(right + key) & mask)
        examples[pending] = (left << half) | right
        pending = pending[examples[pending] >= size]
    return epochs, examples.astype(np.int64)


def shuffled_sources(
    positions: Sequence[int], ends: Sequence[int], weights: Sequence[float], seed: int
) -> NDArray[np.int64]:
    """The example at each position, of sources that end at `ends`. With `weights`, each has its
    fraction of the positions, and goes through epochs of its own.
    """
    if not weights:
        return shuffled(positions, ends[-1], seed)[1]
    sources, examples = mixed(positions, weights)
    for source, (start, stop) in enumerate(zip([0, *ends], ends, strict=False)):
        own = sources == source
        examples[own] = start + shuffled(examples[own].tolist(), stop - start, seed)[1]
    return examples


def ranges(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """The indices of each span in turn."""
    offsets = np.repeat(starts + lengths - lengths.cumsum(), lengths)
    return np.asarray(offsets + np.arange(len(offsets)))


def epoch_cuts(epochs: NDArray[np.int64], size: int, seed: int) -> NDArray[np.int64]:
    """For each epoch, a random offset below `size`."""
    return (noise(epochs, seed) % np.uint64(size)).astype(np.int64)


def noise(values: NDArray[np.int64], seed: int) -> NDArray[np.uint64]:
    """64 random bits for each value, the same in every process and version."""
    return _mix(_mix(np.array([seed], dtype=np.uint64)) + values.astype(np.uint64))


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The output function of the SplitMix64 generator (Steele et al., 2014)."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def mixed(
    positions: Sequence[int], weights: Sequence[float]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The source at each position, and how many earlier positions that source has had.

    Each source in turn takes its fraction, evenly spaced, of the positions that are left.
    """
    indices = np.array(positions, dtype=np.int64)
    sources = np.full(len(indices), len(weights) - 1)
    for source, weight in enumerate(weights[:-1]):
        left = np.flatnonzero(sources >= source)
        fraction = weight / sum(weights[source:])
        before, after = (
            np.floor((indices[left] + n) * fraction + 0.5).astype(np.int64) for n in (0, 1)
        )
        sources[left[after > before]] = source
        indices[left] = np.where(after > before, before, indices[left] - before)
    return sources, indices
