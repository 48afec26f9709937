"""Tells a new draw of a run's random initialisation from weights that a user has chosen.

A script that sets no seed builds other weights at each launch. Its stopped run may replace them,
since nothing is lost. Weights that were loaded, trained or edited must not pass for such a draw.
"""

import math
import statistics
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lmkiln.ops.order import shuffled
from lmkiln.train.supervised.fingerprints import hash_of

Description = dict[str, dict[str, Any]]  # For each tensor, as JSON.

_SAMPLE = 64
_FEWEST = 32  # The statistics of a smaller tensor say nothing.
_STANDARD_ERRORS = 6


def is_unseeded() -> bool:
    """PyTorch begins with a seed of 64 random bits. Those that people choose fit in 32."""
    return torch.initial_seed() >= 2**32


def describe(tensors: Mapping[str, Tensor]) -> Description:
    return {name: _describe(tensor) for name, tensor in tensors.items() if tensor.numel()}


def is_another_draw(old: Description, new: Description) -> bool:
    """Whether every tensor is as it was, or is an independent draw from the same distribution."""
    if old.keys() != new.keys():
        return False
    changed = [(old[name], new[name]) for name in new if old[name]["hash"] != new[name]["hash"]]
    if any(before["writes"] != now["writes"] for before, now in changed):
        return False
    large = [(before, now) for before, now in changed if now["size"] >= _FEWEST]
    return bool(large) and all(_is_redrawn(before, now) for before, now in large)


def _describe(tensor: Tensor) -> dict[str, Any]:
    values = tensor.detach().to_dense().real.flatten().float()
    std, mean = torch.std_mean(values, correction=0)
    _, indices = shuffled(range(min(_SAMPLE, len(values))), len(values), 0)
    return {
        "hash": hash_of(tensor),
        "writes": tensor._version,  # Loading or training in place adds to it.
        "size": len(values),
        "mean": mean.nan_to_num().item(),
        "std": std.nan_to_num().item(),
        "sample": values[indices.tolist()].nan_to_num().tolist(),
    }


def _is_redrawn(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    std = min(old["std"], new["std"])
    tolerance = _STANDARD_ERRORS * std / math.sqrt(new["size"])
    same_mean = abs(old["mean"] - new["mean"]) < math.sqrt(2) * tolerance
    same_std = abs(old["std"] - new["std"]) < tolerance
    if not (same_mean and same_std):
        return False
    # Independent values differ by 1.4 standard deviations; a fine-tuned copy differs by far less.
    differences = [a - b for a, b in zip(old["sample"], new["sample"], strict=True)]
    return bool(statistics.pstdev(differences) > std / 2)
