"""How alike the functions of two binaries are: by a model's vectors, or else by TF-IDF."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from lmkiln.asm.calibration import FEWEST_FUNCTIONS, Vectors, calibrate, threshold_for
from lmkiln.asm.diff.bodies import Body
from lmkiln.asm.function import Function

_BUCKETS = 1024
_CALIBRATED_ON = 1024  # Functions.
_UNCALIBRATED = 0.7  # The threshold where there are too few functions to calibrate on.

Embed = Callable[[Sequence[Function]], Vectors]


@dataclass(frozen=True)
class Similarity:
    embed: Embed
    thresholds: Sequence[float]  # By pool size. If there are none, `unrelated` gives them.
    unrelated: Sequence[Function]  # Different functions, as those of one binary are.

    def threshold(self, pool_size: int) -> float:
        return threshold_for(self._thresholds, pool_size)

    @cached_property
    def _thresholds(self) -> Sequence[float]:
        sample = self.unrelated[:: 1 + len(self.unrelated) // _CALIBRATED_ON]
        if self.thresholds or len(sample) < FEWEST_FUNCTIONS:
            return self.thresholds or [_UNCALIBRATED]
        return calibrate(self.embed(sample), np.arange(len(sample)))


def hashed_tf_idf(bodies: Sequence[Body]) -> Embed:
    """TF-IDF with the document frequencies of `bodies`. Tokens are hashed into a dense vector with
    random signs (Weinberger et al., 2009), so its size does not depend on the vocabulary.
    """
    frequencies = Counter(token for body in bodies for token in set(_terms(body.function)))

    def embed(functions: Sequence[Function]) -> Vectors:
        vectors = np.zeros((len(functions), _BUCKETS), np.float32)
        for vector, function in zip(vectors, functions, strict=True):
            for token, count in Counter(_terms(function)).items():
                idf = 1 + math.log((1 + len(bodies)) / (1 + frequencies[token]))
                sign, bucket = divmod(xxhash.xxh32_intdigest(token.encode()), _BUCKETS)
                vector[bucket] += (-1) ** (sign % 2) * (1 + math.log(count)) * idf
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        return vectors

    return embed


def _terms(function: Function) -> list[str]:
    return (function.features or function.text).split()
