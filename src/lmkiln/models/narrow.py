"""Holds a model's matrices in fewer bits. Generation reads them all for each token."""

from typing import Any

import torch
from torch import Tensor

from lmkiln.models.model import Model
from lmkiln.ops.embeddings import TokenEmbedding, row_blocks
from lmkiln.ops.int8 import Int8Matrix
from lmkiln.ops.linear import Linear
from lmkiln.ops.machine import memory


def hold_matrices_in(model: Model[Any, Any], dtype: torch.dtype) -> None:
    """For a model that is yet to be loaded, and whose matrices will be frozen."""
    for module in model.modules():
        if isinstance(module, Linear | TokenEmbedding):
            module.weight.data = torch.empty_like(module.weight, dtype=dtype)


@torch.no_grad()
def quantise(model: Model[Any, Any]) -> None:
    """To int8, for inference on the device where it is. Each old matrix is freed in its turn."""
    owners: dict[Tensor, list[Any]] = {}  # Tied matrices have several.
    for module in model.modules():
        if isinstance(module, Linear | TokenEmbedding):
            owners.setdefault(module.weight, []).append(module)
    matrices = list(map(Int8Matrix.empty_like, owners))
    if model.device.type == "cpu":
        memory.move_to_huge_pages(part for x in matrices for part in (x.values, x.scales))
    while matrices:
        matrix, (weight, modules) = matrices.pop(), owners.popitem()
        for block in row_blocks(*weight.shape):
            matrix[block].fill(weight[block])
        for module in modules:
            del module.weight
            module.weight = matrix
