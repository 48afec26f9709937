"""Settles a model's config: the recipe's settings, then its config.json, then the sizing rule."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lmkiln.config.recipe import ModelSettings
from lmkiln.config.values import encode
from lmkiln.errors import UserError
from lmkiln.models.family import ModelConfig
from lmkiln.models.table import FAMILIES, LONGEST_IMPLIED_CONTEXT, fields_from_hf
from lmkiln.planning import sizing
from lmkiln.planning.defaults import PlanningDefaults


@dataclass(frozen=True)
class Architecture:
    settings: ModelSettings
    usual_family: str
    defaults: PlanningDefaults = field(default_factory=PlanningDefaults)
    decided: dict[str, Any] = field(default_factory=dict)  # Fields that the data has decided.

    @property
    def family(self) -> type[ModelConfig]:
        return self._described[0]

    @property
    def chooses_dropout(self) -> bool:
        return self.settings.config is None and self.settings.dropout is None

    @cached_property
    def fixed(self) -> dict[str, Any]:
        """The fields that the sizing rule does not choose."""
        settings = self.settings
        family, found = self._described
        fixed = found | self.defaults.model_fields(settings, found)
        if settings.dropout is not None:
            fixed |= dict.fromkeys(family.dropouts, settings.dropout)
        given = {key: value for key, value in encode(settings).items() if key in family.hf_names}
        fixed |= given if settings.start else family.following(given) | given
        if "positions" in fixed and fixed["positions"] <= LONGEST_IMPLIED_CONTEXT:
            fixed.setdefault("context", fixed["positions"])
        return fixed | self.decided

    def config(self, tokens: float, corpus_tokens: float, vocab_size: int) -> ModelConfig:
        """The model for a run over `tokens`. Its vocabulary has at least `vocab_size` ids."""
        defaults = self.defaults
        family = self.family
        layers, width = defaults.shape(tokens, corpus_tokens)
        context = defaults.context(tokens, corpus_tokens, has_induction_heads=False)
        fields: dict[str, Any] = {"layers": layers, "width": width, "context": context}
        if self.chooses_dropout:
            fields |= dict.fromkeys(family.dropouts, defaults.dropout(tokens / corpus_tokens))
        fields |= self.fixed
        if ratio := defaults.feed_forward_ratio:
            fields.setdefault("feed_forward", ratio * fields["width"])
        fields.setdefault("heads", sizing.heads(fields["width"]))
        fields["vocab_size"] = max(vocab_size, fields.get("vocab_size", 0))
        config = family.sized(fields)
        if config.has_induction_heads and "context" not in self.fixed:
            fields["context"] = defaults.context(tokens, corpus_tokens, has_induction_heads=True)
            return family.sized(fields)
        return config

    @cached_property
    def _described(self) -> tuple[type[ModelConfig], dict[str, Any]]:
        """The family, and the fields of any config.json."""
        named = self.settings.family
        if named is not None and named not in FAMILIES:
            raise UserError(f"model.family: expected {' or '.join(FAMILIES)}, not {named!r}.")
        if self.settings.config is None:
            family = FAMILIES[named or self.usual_family].config
            return family, dict(family.new_model_fields)
        family, found = fields_from_hf(self.settings.config, "--model-config", strict=True)
        if named not in (None, family.model_type):
            raise UserError(f"model.family is {named}, but --model-config is not.")
        return family, found
