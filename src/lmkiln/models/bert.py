"""BERT (Devlin et al., 2019): learned positions, token types, and post-LayerNorm."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from lmkiln.config.ranges import Context, Deviation, Epsilon
from lmkiln.config.values import BelowOne
from lmkiln.errors import UserError
from lmkiln.models.family import Backbone, Lengths, ModelConfig
from lmkiln.models.packed import Packed
from lmkiln.ops.activation import activate
from lmkiln.ops.dropout import dropout, residual
from lmkiln.ops.embeddings import fill_normal
from lmkiln.ops.linear import Linear
from lmkiln.ops.machine.compilation import Compilable
from lmkiln.ops.machine.hardware import matmul_dtype
from lmkiln.ops.norm import LayerNorm
from lmkiln.ops.ragged import Ragged
from lmkiln.ops.shards import edited_whole


@dataclass(frozen=True, kw_only=True)
class BertConfig(ModelConfig):
    model_type: ClassVar[str] = "bert"
    kind: ClassVar[str] = "encoder"
    hf_prefix: ClassVar[str] = "Bert"
    hf_suffix: ClassVar[str] = "ForPreTraining"
    hf_names: ClassVar[Mapping[str, str]] = {
        **ModelConfig.hf_names,
        "positions": "max_position_embeddings",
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
        "type_vocab_size": 2,
        "position_embedding_type": "absolute",
        "is_decoder": False,
    }
    dropouts: ClassVar[tuple[str, ...]] = ("attention_dropout", "hidden_dropout")
    learned_positions: ClassVar[bool] = True

    positions: Context
    tied: bool = True
    norm_eps: Epsilon = 1e-12
    attention_dropout: BelowOne = 0.0
    hidden_dropout: BelowOne = 0.0
    # "mean" is for sets of tokens. Its position embeddings are zero, and are never trained.
    init: Literal["scaled", "truncated", "mean"] | None = None
    # Two models that differ only in this compute alike.
    init_std: Deviation | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UserError(f"A width of {self.width} does not divide into {self.heads} heads.")
        if not self.tied:
            raise UserError("lmkiln's BERT has only a tied LM head.")

    @classmethod
    def sized(cls, fields: dict[str, Any]) -> Self:
        return super().sized({"feed_forward": fields["width"]} | fields)

    @property
    def hidden_weights(self) -> int:
        return self.layers * self.width * (4 * self.width + 2 * self.inner_width)

    def _whole_layers(self, lengths: Lengths) -> float:
        """The last layer computes keys and values, but the rest only for the wanted tokens."""
        return self.layers - (0.25 if lengths.outputs else 0.85)

    def block_flops(self, lengths: Lengths) -> float:
        per_token = 6 * self.hidden_weights / self.layers + 16 * self.width * sum(lengths)
        return sum(lengths) * self._whole_layers(lengths) * per_token

    def activations(self, lengths: Lengths, keeps_scores: bool) -> float:
        scores = self.heads * sum(lengths) if keeps_scores else 0
        per_token = 16 * self.width + 2 * self.inner_width + scores
        return sum(lengths) * (self._whole_layers(lengths) + 0.25) * per_token


class Output(Compilable):
    """All of a block that follows its attention. It acts on each position separately."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.attention_out = Linear(config.width, config.width)
        self.attention_norm = LayerNorm(config.width, config.norm_eps, is_residual=True)
        self.up = Linear(config.width, config.inner_width)
        self.down = Linear(config.inner_width, config.width)
        self.feed_forward_norm = LayerNorm(config.width, config.norm_eps, is_residual=True)

    def forward(self, x: Tensor, attended: Tensor, dropout_p: float) -> Tensor:
        x = self.attention_norm(residual(x, self.attention_out(attended), dropout_p))
        inner = activate("gelu", self.up(x))
        return self.feed_forward_norm(residual(x, self.down(inner), dropout_p))


class Block(nn.Module):
    def __init__(self, config: BertConfig) -> None:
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
        querying = cast[ragged.firsts] if firsts_only else cast
        q, k, v = (
            part.unflatten(1, (self.config.heads, -1))
            for part in (self.query(querying), self.key(cast), self.value(cast))
        )
        attended = ragged.attend(q, k, v, dropouts[0]).flatten(1)
        if wanted is not None:
            x = x[wanted]
            attended = attended if firsts_only else attended[wanted]
        return self.output(x, attended, dropouts[1])


_HF_NAMES = {
    "embedding": "bert.embeddings.word_embeddings",
    "segments": "bert.embeddings.token_type_embeddings",
    "positions": "bert.embeddings.position_embeddings",
    "norm": "bert.embeddings.LayerNorm",
}
_HF_LAYERS = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "attention_out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "feed_forward_norm": "output.LayerNorm",
}


def _fill_identity(weight: Tensor, scale: float) -> None:
    with edited_whole([weight]) as (matrix,):
        nn.init.eye_(matrix).mul_(scale)


class Bert(Backbone):
    config: BertConfig

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.segments = nn.Embedding(2, config.width)
        self.positions = nn.Embedding(config.positions, config.width)
        self.positions.requires_grad_(config.init != "mean")
        self.norm = LayerNorm(config.width, config.norm_eps, is_residual=True)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.dropouts = config.attention_dropout, config.hidden_dropout

    def forward(self, batch: Packed) -> Tensor:
        ragged = Ragged(batch.positions, batch.ends, batch.visible)
        dropouts = self.dropouts if self.training else (0.0, 0.0)
        types = torch.zeros_like(batch.ids) if batch.token_types is None else batch.token_types
        x = self.embedding(batch.ids) + self.segments(types) + self.positions(batch.positions)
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
        if self.config.init == "mean":
            nn.init.zeros_(self.positions.weight)
            for block in self.blocks:
                assert isinstance(block, Block)
                fill_normal(block.query.weight, 0.1 * self.config.width**-0.5)
                _fill_identity(block.value.weight, 1.0)
                _fill_identity(block.output.attention_out.weight, 1.0)

    def initialise_in_head(self, weight: Tensor, is_bias: bool, is_lm_head: bool) -> None:
        self._draw(weight, is_bias, starts_at_zero=False)
        if self.config.init == "mean" and weight.ndim == 2:
            _fill_identity(weight, 0.5)  # Where the pooler's tanh is nearly linear.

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
        views = {}
        for name, tensor in state.items():
            *path, layer, kind = name.split(".")
            if path[:1] == ["blocks"]:
                views[f"bert.encoder.layer.{path[1]}.{_HF_LAYERS[layer]}.{kind}"] = tensor
            elif not path and layer in _HF_NAMES:
                views[f"{_HF_NAMES[layer]}.{kind}"] = tensor
        return views
