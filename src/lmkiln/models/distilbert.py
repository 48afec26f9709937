"""DistilBERT (Sanh et al., 2019): BERT without token types or a pooler."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from lmkiln.models.encoder import EncoderConfig
from lmkiln.models.family import ModelConfig


@dataclass(frozen=True, kw_only=True)
class DistilBertConfig(EncoderConfig):
    model_type: ClassVar[str] = "distilbert"
    hf_prefix: ClassVar[str] = "DistilBert"
    hf_base: ClassVar[str] = "distilbert"
    hf_block: ClassVar[str] = "transformer.layer"
    hf_names: ClassVar[Mapping[str, str]] = {
        **ModelConfig.hf_names,
        "positions": "max_position_embeddings",
        "layers": "n_layers",
        "width": "dim",
        "heads": "n_heads",
        "feed_forward": "hidden_dim",
        "attention_dropout": "attention_dropout",
        "hidden_dropout": "dropout",
        "init": "initialisation",
        "init_std": "initializer_range",
    }
    hf_aliases: ClassVar[Mapping[str, str]] = {
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }
    hf_constants: ClassVar[Mapping[str, Any]] = {
        "activation": "gelu",
        "sinusoidal_pos_embds": False,
    }
    hf_layers: ClassVar[Mapping[str, str]] = {
        "query": "attention.q_lin",
        "key": "attention.k_lin",
        "value": "attention.v_lin",
        "attention_out": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "up": "ffn.lin1",
        "down": "ffn.lin2",
        "feed_forward_norm": "output_layer_norm",
    }
    hf_heads: ClassVar[Mapping[str, str]] = {
        "transform": "vocab_transform",
        "transform_norm": "vocab_layer_norm",
        "lm_head": "vocab_projector",
        "pooler": "pre_classifier",
        "classifier": "classifier",
    }
    has_base_pooler: ClassVar[bool] = False
    drops_attention_output: ClassVar[bool] = False
    pooler_activation: ClassVar[Literal["tanh", "relu"]] = "relu"

    token_types: Literal[0] = 0
