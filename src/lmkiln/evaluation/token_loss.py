"""The mean loss of a token, and perplexity, with their standard errors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmkiln.evaluation.names import STANDARD_ERROR

_LARGEST_LOSS = 700  # Its exponential is still finite.


class TokenLoss:
    """The tokens of a sequence are not independent, so the sequence is the unit of the standard
    error: it is that of a ratio of two sums over sequences (Cochran, 1977).
    """

    def __init__(self) -> None:
        self._products = np.zeros((3, 3))  # Summed over sequences, of 1, its nats and its tokens.

    def add(self, nats: NDArray[Any], tokens: NDArray[Any]) -> None:
        """Each is [B]: the sum over a sequence."""
        values = np.stack([np.ones(len(nats)), nats, tokens])[:, tokens > 0]
        self._products += values @ values.T

    def merge(self, other: "TokenLoss") -> None:
        self._products += other._products

    @property
    def nats(self) -> float:
        return float(self._products[0, 1])

    @property
    def tokens(self) -> int:
        return int(self._products[0, 2])

    def result(self) -> dict[str, Any]:
        """One sequence alone gives no standard error."""
        sequences, loss = self._products[0, 0], self.nats / max(1, self.tokens)
        error = None
        if sequences > 1:
            residual = np.array([0, 1, -loss])
            squares = max(0.0, residual @ self._products @ residual)
            error = math.sqrt(squares * sequences / (sequences - 1)) / self.tokens
        return {"loss": loss, "loss" + STANDARD_ERROR: error}


def perplexity(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Of their loss. Its standard error is by the delta method."""
    value, error = math.exp(min(scores["loss"], _LARGEST_LOSS)), scores["loss" + STANDARD_ERROR]
    return {"perplexity": value, "perplexity" + STANDARD_ERROR: error and value * error}
