"""The type in which a checkpoint holds its weights. In memory, they are trained in fp32."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lmkiln.models.family import ModelConfig, WeightType
from lmkiln.ops.tensor_files import StoredTensor

DTYPES: dict[WeightType, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


def with_stored_types(
    config: ModelConfig, tensors: Mapping[str, StoredTensor | Tensor]
) -> ModelConfig:
    """By most of the matrices, whatever config.json says. A checkpoint may keep some tensors in
    fp32 all the same, as `transformers` does with the last layer of T5's MLPs.
    """
    counts = Counter(tensor.dtype for tensor in tensors.values() if len(tensor.shape) == 2)
    most = max(DTYPES, key=lambda name: counts[DTYPES[name]])
    if most == "fp32":
        return replace(config, weight_type=None, fp32_weights=())
    wide = {_pattern(name) for name, tensor in tensors.items() if tensor.dtype == torch.float32}
    return replace(config, weight_type=most, fp32_weights=tuple(sorted(wide)))


def saved_types(config: ModelConfig, tensors: Mapping[str, Tensor]) -> dict[str, torch.dtype]:
    """For tensors by their names in `transformers`."""
    if config.weight_type is None:
        return {name: tensor.dtype for name, tensor in tensors.items()}
    wide = config.fp32_weights  # A model that was saved without its head has shorter names.
    usual = DTYPES[config.weight_type]
    return {name: torch.float32 if _pattern(name).endswith(wide) else usual for name in tensors}


def declared_type(hf: Mapping[str, Any]) -> WeightType | None:
    """What a config.json says, for a model whose tensors are not at hand."""
    narrow: dict[str, WeightType] = {"bfloat16": "bf16", "float16": "fp16"}
    return narrow.get(str(hf.get("dtype") or hf.get("torch_dtype")))


def hf_dtype(config: ModelConfig) -> str:
    """What config.json calls it."""
    return str(DTYPES[config.weight_type or "fp32"]).removeprefix("torch.")


def _pattern(name: str) -> str:
    """It stands for that tensor of every layer."""
    return re.sub(r"\.\d+(?=\.)", ".*", f".{name}")
