"""Settles a model's configuration: the recipe's settings, then its config.json, then the rule."""

from dataclasses import dataclass, replace
from typing import Any

from lmkiln.errors import UserError
from lmkiln.models.bert import BertConfig
from lmkiln.models.families import FAMILIES, LONGEST_IMPLIED_CONTEXT, fields_from_hf
from lmkiln.models.family import ModelConfig
from lmkiln.models.qwen3 import Qwen3Config
from lmkiln.models.t5 import T5Config
from lmkiln.pipeline import sizing
from lmkiln.pipeline.recipe import ModelSettings, TaskSettings
from lmkiln.settings import encode

_USUAL_FAMILIES = {"causal": "qwen3", "seq2seq": "t5", "span": "t5", "similarity": "bert"}


@dataclass(frozen=True)
class Architecture:
    """A family, and those of its fields that the user has fixed."""

    family: type[ModelConfig]
    fixed: dict[str, Any]

    @classmethod
    def from_settings(cls, model: ModelSettings, task: TaskSettings) -> "Architecture":
        fixed: dict[str, Any]
        if model.config is None:
            family = FAMILIES[model.family or _USUAL_FAMILIES[task.name]]
            fixed = {} if family is T5Config else dict.fromkeys(family.dropouts, 0.0)
            if family is Qwen3Config:
                fixed["rope_theta"] = sizing.ROPE_THETA
        else:
            family, fixed = fields_from_hf(model.config, "--model-config", strict=True)
            if model.family not in (None, family.model_type):
                raise UserError(f"model.family is {model.family}, but --model-config is not.")
        tasks = [name for name, usual in _USUAL_FAMILIES.items() if usual == family.model_type]
        if task.name not in (tasks := tasks or ["causal"]):
            recipes = " or ".join(tasks)
            raise UserError(f"The model is a {family.model_type}, so it needs --recipe {recipes}.")
        if model.dropout is not None:
            fixed |= dict.fromkeys(family.dropouts, model.dropout)
        given = {key: value for key, value in encode(model).items() if key in family.hf_names}
        if family is T5Config:
            fixed |= _t5_fields(fixed, given, model, task)
        fixed |= given
        if "positions" in fixed and fixed["positions"] <= LONGEST_IMPLIED_CONTEXT:
            fixed.setdefault("context", fixed["positions"])
        return cls(family, fixed)

    def config(self, tokens: float, corpus_tokens: float, vocab_size: int) -> ModelConfig:
        """The model for a run over `tokens`. It has at least `vocab_size` rows."""
        layers, width = sizing.shape(tokens, corpus_tokens)
        context = sizing.context(tokens, corpus_tokens, copies=False)
        if self.family is BertConfig:
            layers, width = sizing.encoder_shape(tokens, corpus_tokens)
            context = sizing.FUNCTION_CONTEXT
        fields: dict[str, Any] = {"layers": layers, "width": width, "context": context}
        fields |= self.fixed
        fields.setdefault("heads", sizing.heads(fields["width"]))
        fields["vocab_size"] = max(vocab_size, fields.get("vocab_size", 0))
        head_size = 2 * max(1, fields["width"] // fields["heads"] // 2)
        if self.family is T5Config:
            defaults = {"head_size": head_size, "feed_forward": 4 * fields["width"]}
            defaults["dropout"] = sizing.dropout(tokens / corpus_tokens)
            return T5Config(**defaults | T5Config.implied(fields) | fields)
        fields["positions"] = max(fields["context"], fields.get("positions", 0))
        if issubclass(self.family, Qwen3Config):
            fields.setdefault("kv_heads", fields["heads"])
            fields.setdefault("head_size", head_size)
            fields.setdefault("feed_forward", sizing.gated_feed_forward(fields["width"]))
        if self.family is BertConfig:
            fields.setdefault("feed_forward", fields["width"])
        config = self.family(**fields)
        if isinstance(config, Qwen3Config) and config.copies and "context" not in self.fixed:
            context = sizing.context(tokens, corpus_tokens, copies=True)
            return replace(config, context=context, positions=max(context, config.positions))
        return config


def _t5_fields(
    found: dict[str, Any], given: dict[str, Any], model: ModelSettings, task: TaskSettings
) -> dict[str, Any]:
    """Those that follow from the task, or from what is `given` over what was `found`."""
    fields: dict[str, Any] = {"objective": task.name}
    if task.name == "seq2seq":  # A limit, and not a length: the rows have their own.
        is_own = found.get("objective") == "seq2seq"
        fields["context"] = found["context"] if is_own else T5Config.context
    if task.truncation:
        fields["truncation"] = task.truncation
    if model.config is not None and "dropout" not in found:
        fields["dropout"] = T5Config.dropout
    if not model.start:
        fields |= T5Config.implied(given)
        if "tied" not in given:
            del fields["scaled"]
    return fields
