"""Settles a model's configuration: the recipe's settings, then its config.json, then the rule."""

from dataclasses import dataclass
from typing import Any

from lmkiln.errors import UserError
from lmkiln.models.causal import CausalConfig
from lmkiln.models.families import FAMILIES, LONGEST_IMPLIED_CONTEXT, fields_from_hf
from lmkiln.models.qwen3 import Qwen3Config
from lmkiln.pipeline import sizing
from lmkiln.pipeline.recipe import ModelSettings
from lmkiln.settings import encode

_DROPOUTS = ("attention_dropout", "residual_dropout", "embedding_dropout")


@dataclass(frozen=True)
class Architecture:
    """A family, and those of its fields that the user has fixed."""

    family: type[CausalConfig]
    fixed: dict[str, Any]

    @classmethod
    def from_settings(cls, model: ModelSettings) -> "Architecture":
        fixed: dict[str, Any]
        if model.config is None:
            family, fixed = FAMILIES[model.family or "qwen3"], dict.fromkeys(_DROPOUTS, 0.0)
        else:
            family, fixed = fields_from_hf(model.config, "--model-config")
            if model.family not in (None, family.model_type):
                raise UserError(f"model.family is {model.family}, but --model-config is not.")
        if model.dropout is not None:
            fixed |= dict.fromkeys(_DROPOUTS, model.dropout)
        fixed |= {key: value for key, value in encode(model).items() if key in family.hf_names}
        if "positions" in fixed and fixed["positions"] <= LONGEST_IMPLIED_CONTEXT:
            fixed.setdefault("context", fixed["positions"])
        return cls(family, fixed)

    def config(self, tokens: float, corpus_tokens: float, vocab_size: int) -> CausalConfig:
        """The model for a run over `tokens`. It has at least `vocab_size` rows."""
        layers, width = sizing.shape(tokens, corpus_tokens)
        context = sizing.context(tokens, corpus_tokens)
        fields: dict[str, Any] = {"layers": layers, "width": width, "context": context}
        fields |= self.fixed
        fields.setdefault("heads", sizing.heads(fields["width"]))
        fields["vocab_size"] = max(vocab_size, fields.get("vocab_size", 0))
        fields["positions"] = max(fields["context"], fields.get("positions", 0))
        if issubclass(self.family, Qwen3Config):
            fields.setdefault("kv_heads", fields["heads"])
            fields.setdefault("head_size", 2 * max(1, fields["width"] // fields["heads"] // 2))
            fields.setdefault("feed_forward", sizing.gated_feed_forward(fields["width"]))
        return self.family(**fields)
