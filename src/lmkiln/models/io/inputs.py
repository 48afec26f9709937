"""How a saved tokenizer must make a model's inputs, for `transformers` to give the same results."""

from dataclasses import replace
from typing import Any

from lmkiln.models.encoder import EncoderConfig
from lmkiln.models.encoder_heads import MaskedLMHead
from lmkiln.models.family import ModelConfig
from lmkiln.models.model import Model
from lmkiln.tokenizer.framing import Framing
from lmkiln.tokenizer.tokenizer import Tokenizer


def framing_of(config: ModelConfig) -> Framing:
    """A decoder that another has trained to classify keeps its own."""
    if config.kind == "decoder":
        return "joined" if config.labels and config.objective else None
    return "pair" if config.kind == "encoder" else "end"


def tokenizer_to_save(tokenizer: Tokenizer, model: Model[Any, Any]) -> Tokenizer:
    config = model.config
    if not config.pooling:
        tokenizer = tokenizer.with_configs(replace(tokenizer.configs, sentence={}))
    if config.kind != "encoder" and not config.labels:
        return tokenizer
    settings: dict[str, Any] = {"model_max_length": config.context}  # For `truncation=True`.
    if isinstance(config, EncoderConfig) and config.token_types < 2:
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    if config.objective or isinstance(model.head, MaskedLMHead):
        # Only to fill a mask in must a text be able to spell a special token.
        settings["split_special_tokens"] = not isinstance(model.head, MaskedLMHead)
    if framing_of(config) != "joined":
        return tokenizer.with_settings(settings)
    # `transformers` reads the last token that is not padding, and the EOS never comes last.
    padding = tokenizer.roles["eos_token" if tokenizer.filler_id is None else "pad_token"]
    generation = {**tokenizer.configs.generation, "pad_token_id": tokenizer.special[padding]}
    settings |= {"pad_token": padding, "padding_side": "right", "chat_template": None}
    return tokenizer.with_configs(replace(tokenizer.configs, generation=generation)).with_settings(
        settings
    )
