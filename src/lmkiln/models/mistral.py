"""Mistral (Jiang et al., 2023): Llama with a sliding window in every layer, or in none."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from lmkiln.config.ranges import Context
from lmkiln.models.llama import LlamaConfig


@dataclass(frozen=True, kw_only=True)
class MistralConfig(LlamaConfig):
    model_type: ClassVar[str] = "mistral"
    hf_prefix: ClassVar[str] = "Mistral"
    hf_names: ClassVar[Mapping[str, str]] = {
        **LlamaConfig.hf_names,
        "sliding_window": "sliding_window",
    }
    hf_defaults: ClassVar[Mapping[str, Any]] = {"sliding_window": 4096, "num_key_value_heads": 8}

    sliding_window: Context | None = None

    @classmethod
    def hf_dependents(cls, hf: Mapping[str, Any]) -> dict[str, Any]:
        """With layer_types, `transformers` takes it for another family, Ministral."""
        windows = {"sliding_window": hf.get("sliding_window"), "layer_types": None}
        return super().hf_dependents(hf) | windows

    @classmethod
    def hf_neutral(cls, hf: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    def hf_additions(self) -> dict[str, Any]:
        return {"sliding_window": self.sliding_window}

    @property
    def windows(self) -> list[int | None]:
        return [self.sliding_window] * self.layers
