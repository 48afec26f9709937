"""Qwen2 and Qwen2.5 (Yang et al., 2024): Llama with biases on the queries, keys and values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from lmkiln.config.values import Natural
from lmkiln.models.llama import LlamaConfig
from lmkiln.models.qwen3 import SlidingLayersConfig


@dataclass(frozen=True, kw_only=True)
class Qwen2Config(SlidingLayersConfig):
    model_type: ClassVar[str] = "qwen2"
    hf_prefix: ClassVar[str] = "Qwen2"
    hf_names: ClassVar[Mapping[str, str]] = {
        **SlidingLayersConfig.hf_names,
        "sliding_window": "sliding_window",
        "layer_types": "layer_types",
        "use_sliding_window": "use_sliding_window",
        "full_layers": "max_window_layers",
    }
    hf_constants: ClassVar[Mapping[str, Any]] = {
        "hidden_act": "silu",
        "use_mrope": False,
        "rope_type": "default",
        "rope_scaling": None,
    }
    hf_defaults: ClassVar[Mapping[str, Any]] = {"sliding_window": 4096}
    hf_forces_tokenizer: ClassVar[bool] = True
    qk_norm: ClassVar[bool] = False
    qkv_bias: ClassVar[bool] = True

    use_sliding_window: bool = False
    full_layers: Natural = 28  # Those after them have the window.

    @classmethod
    def implied(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        return LlamaConfig.implied(fields)

    @classmethod
    def hf_respelt(cls, hf: Mapping[str, Any], source: str) -> dict[str, Any]:
        """Published configs name a window that they do not use."""
        return {**hf} if hf.get("use_sliding_window") else {**hf, "sliding_window": None}

    def hf_additions(self) -> dict[str, Any]:
        return {"sliding_window": self.sliding_window}

    def slides_by_default(self, layer: int) -> bool:
        return self.sliding_window is not None and layer >= self.full_layers
