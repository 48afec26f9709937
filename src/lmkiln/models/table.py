"""The model families, and their settings as the keys of a Hugging Face config.json."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lmkiln.config.values import Exempt, all_exempt, check, encode
from lmkiln.errors import UserError
from lmkiln.models.bert import Bert, BertConfig
from lmkiln.models.distilbert import DistilBertConfig
from lmkiln.models.encoder_heads import MaskedLMHead, PreTrainingHead
from lmkiln.models.family import Backbone, ModelConfig
from lmkiln.models.gemma3 import Gemma3, Gemma3Config
from lmkiln.models.gpt2 import GPT2, GPT2Config
from lmkiln.models.heads import Head, LMHead
from lmkiln.models.io.config_keys import check_supported, checked_keys
from lmkiln.models.llama import LlamaConfig
from lmkiln.models.mistral import MistralConfig
from lmkiln.models.model import Model
from lmkiln.models.network.model import NetworkConfig, NetworkModel
from lmkiln.models.network.tracing import Factory
from lmkiln.models.qwen2 import Qwen2Config
from lmkiln.models.qwen3 import Qwen3, Qwen3Config
from lmkiln.models.roberta import RobertaConfig, XLMRobertaConfig
from lmkiln.models.t5 import T5, T5Config


class ModelFamily(NamedTuple):
    config: type[ModelConfig]
    backbone: Callable[[Any], Backbone]
    head: type[Head] = LMHead  # That of its published checkpoints.


FAMILIES = {  # By model_type.
    "qwen3": ModelFamily(Qwen3Config, Qwen3),
    "llama": ModelFamily(LlamaConfig, Qwen3),
    "qwen2": ModelFamily(Qwen2Config, Qwen3),
    "mistral": ModelFamily(MistralConfig, Qwen3),
    "gemma3_text": ModelFamily(Gemma3Config, Gemma3),
    "gpt2": ModelFamily(GPT2Config, GPT2),
    "t5": ModelFamily(T5Config, T5),
    "bert": ModelFamily(BertConfig, Bert, PreTrainingHead),
    "roberta": ModelFamily(RobertaConfig, Bert, MaskedLMHead),
    "xlm-roberta": ModelFamily(XLMRobertaConfig, Bert, MaskedLMHead),
    "distilbert": ModelFamily(DistilBertConfig, Bert, MaskedLMHead),
}
LONGEST_IMPLIED_CONTEXT = 2048  # The default context is at most this, whatever a config allows.


def build_model(
    config: ModelConfig, head: type[Head] | None = None, factory: Factory | None = None
) -> Model[Any, Any]:
    """A model whose weights are yet to be initialised or loaded. `factory` makes a user's own."""
    if isinstance(config, NetworkConfig):
        check_buildable(config, factory)
        assert factory
        return NetworkModel(config, factory)
    family = FAMILIES[config.model_type]
    return Model(family.backbone(config), (head or family.head)(config))


def usual_head(config: ModelConfig) -> type[Head]:
    return FAMILIES[config.model_type].head if config.is_stock else Head


def check_buildable(config: ModelConfig, factory: Factory | None) -> None:
    if isinstance(config, NetworkConfig) and not factory:
        raise UserError(
            f"This model is a network of your own, made by {config.code_name}, and lmkiln runs "
            "only code that you name. Pass --model FILE.py:NAME, or in Python model=."
        )


def config_class(model_type: str) -> type[ModelConfig]:
    return NetworkConfig if model_type == NetworkConfig.model_type else FAMILIES[model_type].config


def fields_from_hf(
    hf: Mapping[str, Any], source: str, strict: bool, exempt: Exempt = all_exempt
) -> tuple[type[ModelConfig], dict[str, Any]]:
    """The family that a config.json names, and the fields that it sets, checked.

    `strict` is for --model-config: it also refuses the keys that `transformers` would ignore.
    A run's own config is exempt from limits, so they apply only where a user's comes in.
    """
    is_bert = "hidden_act" in hf and "rms_norm_eps" not in hf
    # The configs of the Chinese GPT-2 and of UniASM have no model_type.
    model_type = hf.get("model_type", "gpt2" if "n_embd" in hf else "bert" if is_bert else None)
    if model_type != NetworkConfig.model_type:
        check_supported(hf, model_type, FAMILIES, source, is_checkpoint=not strict)
    family = config_class(model_type)
    hf = checked_keys(family, hf, source, strict)
    fields = {field: hf[key] for field, key in family.hf_names.items() if key in hf}
    return family, check(
        family, fields, lambda field: f"{source}, {family.hf_names[field]}", exempt
    )


def config_from_hf(
    hf: Mapping[str, Any], source: str, strict: bool = False, exempt: Exempt = all_exempt
) -> ModelConfig:
    family, fields = fields_from_hf(hf, source, strict, exempt)
    fields = family.implied(fields) | fields
    if "positions" in fields:
        fields["context"] = min(fields["positions"], fields.get("context", LONGEST_IMPLIED_CONTEXT))
    for field in dataclasses.fields(family):
        if field.name not in fields and field.default is dataclasses.MISSING:
            raise UserError(f'{source}: "{family.hf_names[field.name]}" is missing.')
    return family(**fields)


def allowed_context(wanted: int, base: dict[str, Any] | None) -> int:
    """A model whose positions are learned, or that another has trained, keeps their number.

    `base` is the config of the model that is tuned.
    """
    if not base:
        return wanted
    family, found = fields_from_hf(base, "--from", strict=False)
    # Only in a model that lmkiln began are they no more than the context that it was trained on.
    is_own = found.get("objective") and found.get("positions") == found.get("context")
    can_grow = is_own and not family.learned_positions
    return wanted if can_grow else int(min(wanted, found.get("positions", wanted)))


def with_hf_defaults(hf: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's config.json, with what `transformers` takes for the keys that it lacks."""
    family = FAMILIES.get(str(hf.get("model_type")))
    return {**family.config.hf_defaults, **hf} if family else {**hf}


def config_to_hf(config: ModelConfig, hf_suffix: str | None = None) -> dict[str, Any]:
    """Without nulls, so that TOML can hold it."""
    fields = {
        config.hf_names[field]: _with_lists(value)
        for field, value in encode(config).items()
        if value != () and field in config.hf_names
    }
    classes = [config.hf_prefix + (hf_suffix or config.hf_suffix)]
    return config.hf_spelt({"model_type": config.model_type, "architectures": classes, **fields})


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return list(value) if isinstance(value, tuple) else value
