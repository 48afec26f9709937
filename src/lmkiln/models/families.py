"""The model families, and their settings as the keys of a Hugging Face config.json."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from lmkiln.errors import UserError, suggest
from lmkiln.models.bert import Bert, BertConfig
from lmkiln.models.config_keys import checked_keys
from lmkiln.models.family import ModelConfig, TokenModel
from lmkiln.models.gpt2 import GPT2, GPT2Config
from lmkiln.models.llama import LlamaConfig
from lmkiln.models.qwen3 import Qwen3, Qwen3Config
from lmkiln.models.t5 import T5, T5Config
from lmkiln.settings import check, encode

_MODELS: dict[type[ModelConfig], Callable[[Any], TokenModel]] = {
    Qwen3Config: Qwen3,
    LlamaConfig: Qwen3,
    GPT2Config: GPT2,
    T5Config: T5,
    BertConfig: Bert,
}
FAMILIES = {config.model_type: config for config in _MODELS}
LONGEST_IMPLIED_CONTEXT = 2048  # A config.json that allows more says what may be, not what to do.


def build_model(config: ModelConfig) -> TokenModel:
    """A model whose weights are yet to be initialised or loaded."""
    return _MODELS[type(config)](config)


def fields_from_hf(
    hf: Mapping[str, Any], source: str, strict: bool
) -> tuple[type[ModelConfig], dict[str, Any]]:
    """The family that a config.json names, and the fields that it sets, checked.

    `strict` is for --model-config: it also refuses the keys that `transformers` would pass over.
    """
    is_bert = "hidden_act" in hf and "rms_norm_eps" not in hf
    # The originals' files name none.
    model_type = hf.get("model_type", "gpt2" if "n_embd" in hf else "bert" if is_bert else None)
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        advice = suggest(str(model_type), FAMILIES)
        raise UserError(f"{source}: lmkiln has no model_type {model_type!r}. {advice}")
    family = FAMILIES[model_type]
    hf = checked_keys(family, hf, source, strict)
    fields = {field: hf[key] for field, key in family.hf_names.items() if key in hf}
    return family, check(family, fields, lambda field: f"{source}, {family.hf_names[field]}")


def config_from_hf(hf: Mapping[str, Any], source: str, strict: bool = False) -> ModelConfig:
    family, fields = fields_from_hf(hf, source, strict)
    fields = family.implied(fields) | fields
    if "positions" in fields:
        fields["context"] = min(fields["positions"], fields.get("context", LONGEST_IMPLIED_CONTEXT))
    for field in dataclasses.fields(family):
        if field.name not in fields and field.default is dataclasses.MISSING:
            raise UserError(f'{source}: "{family.hf_names[field.name]}" is missing.')
    return family(**fields)


def config_to_hf(config: ModelConfig) -> dict[str, Any]:
    return {
        "model_type": config.model_type,
        "architectures": [config.architecture],
        **{config.hf_names[field]: value for field, value in encode(config).items()},
    }
