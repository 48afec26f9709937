"""BERT (Devlin et al., 2019): learned positions, token types, and post-LayerNorm."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lmkiln.models import local_attention
from lmkiln.models.encoder import EncoderConfig
from lmkiln.models.family import Backbone, ModelConfig
from lmkiln.models.packed import Packed
from lmkiln.ops.activation import activate
from lmkiln.ops.dropout import dropout, residual
from lmkiln.ops.embeddings import fill_identity, fill_normal
from lmkiln.ops.linear import Linear, project
from lmkiln.ops.machine.compilation import Compilable
from lmkiln.ops.machine.hardware import matmul_dtype
from lmkiln.ops.norm import LayerNorm
from lmkiln.ops.ragged import Ragged
from lmkiln.ops.shards import edited_whole


@dataclass(frozen=True, kw_only=True)
class BertConfig(EncoderConfig):
    model_type: ClassVar[str] = "bert"
    hf_prefix: ClassVar[str] = "Bert"
    hf_suffix: ClassVar[str] = "ForPreTraining"
    hf_base: ClassVar[str] = "bert"
    hf_block: ClassVar[str] = "encoder.layer"
    hf_names: ClassVar[Mapping[str, str]] = {
        **ModelConfig.hf_names,
        "positions": "max_position_embeddings",
        "token_types": "type_vocab_size",
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "heads": "num_attention_heads",
        "feed_forward": "intermediate_size",
        "norm_eps": "layer_norm_eps",
        "attention_dropout": "attention_probs_dropout_prob",
        "hidden_dropout": "hidden_dropout_prob",
        "init": "initialisation",
        "init_std": "initializer_range",
    }
    hf_constants: ClassVar[Mapping[str, Any]] = {
        "hidden_act": "gelu",
        "position_embedding_type": "absolute",
        "is_decoder": False,
    }
    hf_layers: ClassVar[Mapping[str, str]] = {
        "query": "attention.self.query",
        "key": "attention.self.key",
        "value": "attention.self.value",
        "attention_out": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "feed_forward_norm": "output.LayerNorm",
    }
    hf_heads: ClassVar[Mapping[str, str]] = {
        "transform": "cls.predictions.transform.dense",
        "transform_norm": "cls.predictions.transform.LayerNorm",
        "lm_head": "cls.predictions",
        "pooler": "bert.pooler.dense",
        "classifier": "classifier",
    }


class Output(Compilable):
    """All of a block that follows its attention. It acts on each position separately."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.drops_attention_output = config.drops_attention_output
        self.attention_out = Linear(config.width, config.width)
        self.attention_norm = LayerNorm(config.width, config.norm_eps, is_residual=True)
        self.up = Linear(config.width, config.inner_width)
        self.down = Linear(config.inner_width, config.width)
        self.feed_forward_norm = LayerNorm(config.width, config.norm_eps, is_residual=True)

    def forward(self, x: Tensor, attended: Tensor, dropout_p: float) -> Tensor:
        attention_p = dropout_p if self.drops_attention_output else 0.0
        x = self.attention_norm(residual(x, self.attention_out(attended), attention_p))
        inner = activate("gelu", self.up(x))
        return self.feed_forward_norm(residual(x, self.down(inner), dropout_p))


class Block(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.query, self.key, self.value = (Linear(config.width, config.width) for _ in range(3))
        self.output = Output(config)

    def forward(
        self, x: Tensor, ragged: Ragged, batch: Packed | None, dropouts: tuple[float, float]
    ) -> Tensor:
        """[N, W], or the tokens that `batch` wants. `dropouts` are of attention, and the rest."""
        cast = x.to(matmul_dtype(x))
        wanted, firsts_only = (batch.wanted, batch.wants_firsts) if batch else (None, False)
        if firsts_only:
            parts = self.query(cast[ragged.firsts]), *project(cast, self.key, self.value)
        else:
            parts = project(cast, self.query, self.key, self.value)
        q, k, v = (part.unflatten(1, (self.config.heads, -1)) for part in parts)
        attended = ragged.attend(q, k, v, dropouts[0]).flatten(1)
        if wanted is not None:
            x = x[wanted]
            attended = attended if firsts_only else attended[wanted]
        return self.output(x, attended, dropouts[1])


_HF_EMBEDDINGS = {
    "embedding": "word_embeddings",
    "segments": "token_type_embeddings",
    "positions": "position_embeddings",
    "norm": "LayerNorm",
}


class Bert(Backbone):
    config: EncoderConfig

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.segments = (
            nn.Embedding(config.token_types, config.width) if config.token_types else None
        )
        self.positions = nn.Embedding(config.first_position + config.positions, config.width)
        self.positions.requires_grad_(config.init != "mean")
        self.norm = LayerNorm(config.width, config.norm_eps, is_residual=True)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.dropouts = config.attention_dropout, config.hidden_dropout

    def forward(self, batch: Packed) -> Tensor:
        ragged = Ragged(batch.positions, batch.ends, batch.visible)
        dropouts = self.dropouts if self.training else (0.0, 0.0)
        x = self.embedding(batch.ids)
        if self.segments:
            types = batch.token_types if self.config.token_types > 1 else None
            x = x + self.segments(torch.zeros_like(batch.ids) if types is None else types)
        x = x + self.positions(self.config.first_position + batch.positions)
        x = dropout(self.norm(x), dropouts[1])  # [N, W]
        for number, block in enumerate(self.blocks, start=1):
            x = block(x, ragged, batch if number == len(self.blocks) else None, dropouts)
        return x

    def set_dropout(self, probability: float) -> None:
        self.dropouts = probability, probability

    def initialise(self) -> None:
        """With `init_std`, every matrix is drawn with that std, as in `transformers`.

        "truncated" is Keras's way: the same, by default with 0.02, and cut off at twice that.
        With "mean", attention starts nearly uniform and passes its values on unchanged, so the
        pooled vector starts as the mean of the tokens' embeddings.
        """
        for name, weight in self.named_parameters():
            starts_at_zero = name.endswith(("down.weight", "segments.weight"))
            self._draw(weight, name.endswith("bias"), starts_at_zero)
        if self.config.init == "local":
            self._plant_local_attention()
        if self.config.init == "mean":
            nn.init.zeros_(self.positions.weight)
            for block in self.blocks:
                assert isinstance(block, Block)
                fill_normal(block.query.weight, 0.1 * self.config.width**-0.5)
                fill_identity(block.value.weight, 1.0)
                fill_identity(block.output.attention_out.weight, 1.0)

    def _plant_local_attention(self) -> None:
        config = self.config
        waves = local_attention.frequencies(
            config.context, config.width, config.width // config.heads
        )
        with edited_whole([self.positions.weight, self.embedding.weight]) as (positions, tokens):
            local_attention.plant_positions(positions, tokens, waves)
        for block in self.blocks:
            assert isinstance(block, Block)
            layers = block.query, block.key, block.output.attention_out
            with edited_whole([layer.weight for layer in layers]) as (query, key, output):
                local_attention.plant_heads(query, key, output, config.heads, waves)

    def initialise_in_head(self, weight: Tensor, is_bias: bool, is_lm_head: bool) -> None:
        self._draw(weight, is_bias, starts_at_zero=False)
        if self.config.init == "mean" and weight.ndim == 2:
            fill_identity(weight, 0.5)  # Where the pooler's tanh is nearly linear.

    def _draw(self, weight: Tensor, is_bias: bool, starts_at_zero: bool) -> None:
        std = self.config.init_std or 0.02
        if is_bias:
            nn.init.zeros_(weight)
        elif weight.ndim == 2 and self.config.init == "truncated":
            fill_normal(weight, std, is_truncated=True)
        elif weight.ndim == 2 and self.config.init_std:
            fill_normal(weight, std)
        elif starts_at_zero:
            nn.init.zeros_(weight)
        elif weight.ndim == 2:
            fill_normal(weight, weight.size(1) ** -0.5)

    def hf_views(self, state: Mapping[str, Any]) -> dict[str, Any]:
        config, views = self.config, {}
        for name, tensor in state.items():
            *path, layer, kind = name.split(".")
            if path[:1] == ["blocks"]:
                module = f"{config.hf_block}.{path[1]}.{config.hf_layers[layer]}"
            elif not path and layer in _HF_EMBEDDINGS:
                module = f"embeddings.{_HF_EMBEDDINGS[layer]}"
            else:
                continue
            views[f"{config.hf_base}.{module}.{kind}"] = tensor
        return views
