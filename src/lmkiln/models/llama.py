"""Llama (Touvron et al., 2023): the default decoder without QK-norm, and Llama 3's RoPE scaling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from lmkiln.config.ranges import Context
from lmkiln.config.values import NonNegative, Positive, check
from lmkiln.errors import UserError
from lmkiln.models.io.config_keys import LLAMA3_ROPE
from lmkiln.models.qwen3 import Qwen3Config


@dataclass(frozen=True)
class Llama3Scaling:
    factor: Positive
    low_freq_factor: NonNegative
    high_freq_factor: Positive
    original_max_position_embeddings: Context


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(Qwen3Config):
    model_type: ClassVar[str] = "llama"
    hf_prefix: ClassVar[str] = "Llama"
    hf_names: ClassVar[Mapping[str, str]] = {**Qwen3Config.hf_names, "rope_scaling": "rope_scaling"}
    hf_constants: ClassVar[Mapping[str, Any]] = {
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
    }
    new_model_fields: ClassVar[Mapping[str, Any]] = {}
    qk_norm: ClassVar[bool] = False

    rope_scaling: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (scaling := self.rope_scaling):
            return
        if scaling.get("rope_type") != "llama3" or not all(key in scaling for key in LLAMA3_ROPE):
            raise UserError(f"lmkiln has only the llama3 rope_scaling, not {scaling}.")
        factors = {key: scaling[key] for key in LLAMA3_ROPE}
        check(Llama3Scaling, factors, lambda key: f"config.json, rope_scaling.{key}")

    @classmethod
    def implied(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        if not {"heads", "width"} <= fields.keys():
            return {}
        return {"kv_heads": fields["heads"], "head_size": fields["width"] // fields["heads"]}

    @classmethod
    def hf_dependents(cls, hf: Mapping[str, Any]) -> dict[str, Any]:
        allowed = super().hf_dependents(hf) | {"rope_type": "default"}
        if hf["rope_type"] == "llama3":  # Only with scaling does `transformers` read the factor.
            allowed |= {"rope_type": "llama3", "partial_rotary_factor": 1}
        return allowed

    def rope_frequencies(self, device: torch.device | None = None) -> Tensor:
        """Low frequencies are divided by the factor, high ones kept, and the rest interpolated."""
        plain = super().rope_frequencies(device)
        if not self.rope_scaling:
            return plain
        factor, low, high, context = (self.rope_scaling[key] for key in LLAMA3_ROPE)
        kept = ((context * plain / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        return (1 - kept) * plain / factor + kept * plain
