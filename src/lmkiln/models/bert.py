"""BERT as UniASM uses it: under the UniLM mask, for a vector of a row and for its next tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from lmkiln.errors import UserError
from lmkiln.models.family import Lengths, ModelConfig, TokenModel
from lmkiln.ops.activation import activate
from lmkiln.ops.compilation import Compilable
from lmkiln.ops.dropout import dropout, residual
from lmkiln.ops.hardware import matmul_dtype
from lmkiln.ops.linear import Linear
from lmkiln.ops.loss import IGNORED
from lmkiln.ops.norm import LayerNorm
from lmkiln.ops.ragged import Ragged
from lmkiln.settings import BelowOne, Count, Positive


@dataclass(frozen=True, kw_only=True)
class BertConfig(ModelConfig):
    model_type: ClassVar[str] = "bert"
    architecture: ClassVar[str] = "BertForPreTraining"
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

    positions: Count
    tied: bool = True
    norm_eps: Positive = 1e-12
    attention_dropout: BelowOne = 0.0
    hidden_dropout: BelowOne = 0.0
    init: Literal["scaled", "truncated"] | None = None
    # Two models that differ only in this compute alike.
    init_std: Positive | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UserError(f"A width of {self.width} does not divide into {self.heads} heads.")
        if not self.tied:
            raise UserError("lmkiln's BERT has only a tied output layer.")
        if self.context < 5:
            raise UserError(f"A context of {self.context} has no room for two functions.")

    @property
    def hidden_weights(self) -> int:
        return self.layers * self.width * (4 * self.width + 2 * self.inner_width)

    def _whole_layers(self, row: Lengths) -> float:
        """For a vector alone, the last layer has only keys and values to compute."""
        return self.layers - (0.25 if row.outputs else 0.85)

    def block_flops(self, row: Lengths) -> float:
        a_token = 6 * self.hidden_weights / self.layers + 16 * self.width * sum(row)
        return sum(row) * self._whole_layers(row) * a_token

    def activations(self, row: Lengths, keeps_scores: bool) -> float:
        a_token = 16 * self.width + 2 * self.inner_width + keeps_scores * self.heads * sum(row)
        return sum(row) * (self._whole_layers(row) + 0.25) * a_token


class Output(Compilable):
    """All of a block that follows its attention. Each place goes through it alone."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.attention_out = Linear(config.width, config.width)
        self.attention_norm = LayerNorm(config.width, config.norm_eps, is_residual=True)
        self.up = Linear(config.width, config.inner_width)
        self.down = Linear(config.inner_width, config.width)
        self.feed_forward_norm = LayerNorm(config.width, config.norm_eps, is_residual=True)

    def forward(self, x: Tensor, attended: Tensor, share: float) -> Tensor:
        x = self.attention_norm(residual(x, self.attention_out(attended), share))
        return self.feed_forward_norm(residual(x, self.down(activate("gelu", self.up(x))), share))


class Block(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        self.query, self.key, self.value = (Linear(config.width, config.width) for _ in range(3))
        self.output = Output(config)

    def forward(self, x: Tensor, ragged: Ragged, wanted: Tensor | None) -> Tensor:
        """[N, W]; or only the `wanted` places, which begin with each row's first."""
        config, low = self.config, x.to(matmul_dtype(x))
        firsts_only = wanted is not None and len(wanted) == len(ragged.firsts)
        asking = low[ragged.firsts] if firsts_only else low
        q, k, v = (
            part.unflatten(1, (config.heads, -1))
            for part in (self.query(asking), self.key(low), self.value(low))
        )
        attended = ragged.attend(q, k, v, config.attention_dropout * self.training).flatten(1)
        if wanted is not None:
            x, attended = x[wanted], attended if firsts_only else attended[wanted]
        return self.output(x, attended, config.hidden_dropout * self.training)


_HF_NAMES = {
    "embedding": "bert.embeddings.word_embeddings",
    "segments": "bert.embeddings.token_type_embeddings",
    "positions": "bert.embeddings.position_embeddings",
    "norm": "bert.embeddings.LayerNorm",
    "pooler": "bert.pooler.dense",
    "transform": "cls.predictions.transform.dense",
    "transform_norm": "cls.predictions.transform.LayerNorm",
    "head": "cls.predictions",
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


class Bert(TokenModel):
    config: BertConfig

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, head_bias=True)
        self.segments = nn.Embedding(2, config.width)
        self.positions = nn.Embedding(config.positions, config.width)
        self.norm = LayerNorm(config.width, config.norm_eps, is_residual=True)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.pooler = Linear(config.width, config.width)
        self.transform = Linear(config.width, config.width)
        self.transform_norm = LayerNorm(config.width, config.norm_eps, is_residual=True)

    def forward(
        self, ids: Tensor, segments: Tensor, lengths: Sequence[int], targets: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """For [B, L] rows of so many tokens: their vectors, [B, W], and the loss of any `targets`.

        The first segment sees all of itself. The second sees the first, and its own past.
        """
        ragged = Ragged(segments.cumsum(1), lengths)
        if targets is None:
            hidden, loss = self.hidden_states(ids, segments, ragged, ragged.firsts), None
        else:
            targets = ragged.take(targets)
            predicting = (targets != IGNORED).nonzero()[:, 0]
            wanted = torch.cat([ragged.firsts, predicting])
            hidden, rest = self.hidden_states(ids, segments, ragged, wanted).split(
                [len(ids), len(predicting)]
            )
            loss = self.head.loss(self.for_head(rest), targets[predicting])
        return self.pooler(hidden).float().tanh(), loss

    def hidden_states(
        self, ids: Tensor, segments: Tensor, ragged: Ragged, wanted: Tensor | None = None
    ) -> Tensor:
        x = self.embedding(ragged.take(ids))  # [N, W]
        x = self.norm(x + self.segments(ragged.take(segments)) + self.positions(ragged.places))
        x = dropout(x, self.config.hidden_dropout * self.training)
        for number, block in enumerate(self.blocks, start=1):
            x = block(x, ragged, wanted if number == len(self.blocks) else None)
        return x

    def for_head(self, hidden: Tensor) -> Tensor:
        return self.transform_norm(activate("gelu", self.transform(hidden)))

    def token_tables(self) -> dict[str, Tensor]:
        return super().token_tables() | {"head.bias": self.head.bias}

    def initialise(self) -> None:
        """With `init_std`, every matrix is drawn with that deviation, as in `transformers`.

        "truncated" is Keras's way: the same, by default with 0.02, and cut off at twice that.
        """
        std = self.config.init_std or 0.02
        for name, weight in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(weight)
            elif weight.ndim == 2 and self.config.init == "truncated":
                nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)
            elif weight.ndim == 2 and self.config.init_std:
                nn.init.normal_(weight, std=std)
            elif name.endswith(("down.weight", "segments.weight")):
                nn.init.zeros_(weight)
            elif weight.ndim == 2:
                nn.init.normal_(weight, std=weight.size(1) ** -0.5)
        if mixing := self.embedding.mixing:
            parts = self.embedding.weight.std() * torch.randn(mixing.parts, self.config.width)
            self.embedding.weight.data.copy_(mixing.mix(parts.detach()))

    def hf_views(self, state: Mapping[str, Any]) -> dict[str, Any]:
        views = {}
        for name, tensor in state.items():
            *path, layer, kind = name.split(".")
            if path:
                views[f"bert.encoder.layer.{path[1]}.{_HF_LAYERS[layer]}.{kind}"] = tensor
            elif name != "head.weight":
                views[f"{_HF_NAMES[layer]}.{kind}"] = tensor
        # UniASM has no head for the next sentence. transformers would draw one at random.
        views["cls.seq_relationship.weight"] = torch.zeros(2, self.config.width)
        views["cls.seq_relationship.bias"] = torch.zeros(2)
        return views
