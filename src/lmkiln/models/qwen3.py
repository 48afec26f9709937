"""The default decoder, in the layout of Qwen3 (Yang et al., 2025).

It has RoPE (Su et al., 2021), RMSNorm (Zhang and Sennrich, 2019), QK-norm (Henry et al., 2020),
SwiGLU (Shazeer, 2020) and grouped-query attention (Ainslie et al., 2023).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from lmkiln.config.ranges import Deviation, Epsilon, Heads, Width
from lmkiln.config.values import BelowOne, Positive
from lmkiln.errors import UserError
from lmkiln.models.decoder import BlockInputs, Decoder, DecoderConfig
from lmkiln.models.family import even_head_size
from lmkiln.models.induction import AttentionHead, wire_induction_heads
from lmkiln.models.kv_cache import KVCache
from lmkiln.ops.activation import activate
from lmkiln.ops.attention import causal_attention
from lmkiln.ops.dropout import dropout, residual
from lmkiln.ops.embeddings import fill_normal
from lmkiln.ops.linear import Linear
from lmkiln.ops.machine.compilation import Compilable
from lmkiln.ops.norm import RMSNorm, Rotation


@dataclass(frozen=True, kw_only=True)
class Qwen3Config(DecoderConfig):
    model_type: ClassVar[str] = "qwen3"
    hf_prefix: ClassVar[str] = "Qwen3"
    hf_names: ClassVar[Mapping[str, str]] = {
        **DecoderConfig.hf_names,
        "positions": "max_position_embeddings",
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "head_size": "head_dim",
        "feed_forward": "intermediate_size",
        "norm_eps": "rms_norm_eps",
        "rope_theta": "rope_theta",
        "init_std": "initializer_range",
        "attention_dropout": "attention_dropout",
        # transformers has no such dropout, and ignores these keys.
        "residual_dropout": "residual_dropout",
        "embedding_dropout": "embedding_dropout",
        "isolate_documents": "isolate_documents",
    }
    hf_constants: ClassVar[Mapping[str, Any]] = {
        "hidden_act": "silu",
        "attention_bias": False,
        "use_sliding_window": False,
        "rope_type": "default",
        "rope_scaling": None,
    }
    # Most of a head's dimensions then rotate so slowly that they can match tokens at any distance.
    new_model_fields: ClassVar[Mapping[str, Any]] = {"rope_theta": 1e6}
    qk_norm: ClassVar[bool] = True

    kv_heads: Heads
    head_size: Width
    tied: bool = False
    norm_eps: Epsilon = 1e-6
    rope_theta: Positive = 10_000.0
    # Unset, lmkiln's own initialisation serves. Two models that differ only in this compute alike.
    init_std: Deviation | None = field(default=None, compare=False)
    attention_dropout: BelowOne = 0.0
    residual_dropout: BelowOne = 0.0
    embedding_dropout: BelowOne = 0.0

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise UserError(f"{self.heads} heads cannot share {self.kv_heads} key-value heads.")
        if self.head_size % 2:
            raise UserError(f"RoPE needs heads of an even size, not {self.head_size}.")

    @classmethod
    def sized(cls, fields: dict[str, Any]) -> Self:
        """The gated MLP has as many weights as an ungated one of four times the width."""
        sizes = {
            "kv_heads": fields["heads"],
            "head_size": even_head_size(fields),
            "feed_forward": 32 * max(1, round(fields["width"] * 8 / 3 / 32)),
        }
        return super().sized(sizes | fields)

    @classmethod
    def hf_dependents(cls, hf: Mapping[str, Any]) -> dict[str, Any]:
        """Qwen3 reads these only with use_sliding_window, which is refused."""
        unread = ("max_window_layers", "sliding_window") if cls.model_type == "qwen3" else ()
        return super().hf_dependents(hf) | {key: hf.get(key) for key in unread}

    @classmethod
    def hf_neutral(cls, hf: Mapping[str, Any]) -> dict[str, Any]:
        """A sliding_window counts as a request for one, unless use_sliding_window is false."""
        if hf.get("use_sliding_window") is False:
            return {}
        return {"sliding_window": super().hf_dependents(hf)["sliding_window"]}

    def rope_frequencies(self, device: torch.device | None = None) -> Tensor:
        """[D/2]: the angle by which each pair rotates from one position to the next."""
        size = self.head_size
        return 1 / self.rope_theta ** (torch.arange(0, size, 2, device=device) / size)

    @property
    def has_induction_heads(self) -> bool:
        return self.qk_norm and self.layers > 1 and not self.tied and not self.init_std

    @property
    def hidden_weights(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.layers * self.width * (attention + 3 * self.inner_width)


class Attention(nn.Module):
    def __init__(self, config: Qwen3Config) -> None:
        super().__init__()
        self.size = config.head_size
        self.q_proj = Linear(config.width, config.heads * self.size, bias=False)
        self.k_proj = Linear(config.width, config.kv_heads * self.size, bias=False)
        self.v_proj = Linear(config.width, config.kv_heads * self.size, bias=False)
        self.o_proj = Linear(config.heads * self.size, config.width, bias=False)
        self.q_norm = RMSNorm(self.size, config.norm_eps) if config.qk_norm else None
        self.k_norm = RMSNorm(self.size, config.norm_eps) if config.qk_norm else None

    def forward(
        self, x: Tensor, rotate: Rotation, inputs: BlockInputs, cache: KVCache | None
    ) -> Tensor:
        q, k, v = (
            layer(x).unflatten(-1, (-1, self.size))  # [B, T, H, D]
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = rotate(q, self.q_norm), rotate(k, self.k_norm)
        if cache:
            k, v = cache.extend(k, v)
        attended = causal_attention(q, k, v, inputs.dropouts.attention, inputs.firsts)
        return self.o_proj(attended.flatten(2))

    def first_head(self) -> AttentionHead:
        weights = (layer.weight for layer in (self.q_proj, self.k_proj, self.v_proj))
        return AttentionHead(*(x.detach()[: self.size] for x in (*weights, self.o_proj.weight.T)))


class FeedForward(nn.Module):
    def __init__(self, config: Qwen3Config) -> None:
        super().__init__()
        self.gate_proj = Linear(config.width, config.inner_width, bias=False)
        self.up_proj = Linear(config.width, config.inner_width, bias=False)
        self.down_proj = Linear(config.inner_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(activate("silu", self.gate_proj(x), self.up_proj(x)))


class Block(Compilable):
    """Its parts have the names that they have in `transformers`."""

    def __init__(self, config: Qwen3Config) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.width, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.width, config.norm_eps)
        self.mlp = FeedForward(config)

    def forward(
        self, x: Tensor, rotate: Rotation, inputs: BlockInputs, cache: KVCache | None
    ) -> Tensor:
        dropout_p = inputs.dropouts.residual
        x = residual(x, self.self_attn(self.input_layernorm(x), rotate, inputs, cache), dropout_p)
        return residual(x, self.mlp(self.post_attention_layernorm(x)), dropout_p)


class Qwen3(Decoder):
    config: Qwen3Config

    def __init__(self, config: Qwen3Config) -> None:
        super().__init__(config)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = RMSNorm(config.width, config.norm_eps)

    def hidden_states(
        self, ids: Tensor, positions: Tensor, inputs: BlockInputs, cache: Sequence[KVCache | None]
    ) -> Tensor:
        angles = positions[..., None, None] * self.config.rope_frequencies(ids.device)
        rotate = Rotation(angles.cos(), angles.sin())
        x = dropout(self.embedding(ids), inputs.dropouts.embedding)  # [B, T, W]
        for block, layer_cache in zip(self.blocks, cache, strict=True):
            x = block(x, rotate, inputs, layer_cache)
        return self.norm(x)

    def initialise(self) -> None:
        """Blocks start as the identity, apart from any induction heads.

        With `init_std`, every matrix is drawn with that std instead, as in `transformers`.
        """
        config = self.config
        if config.init_std:
            for matrix in (weight for weight in self.parameters() if weight.ndim == 2):
                fill_normal(matrix, config.init_std)
            return
        for name, weight in self.blocks.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                nn.init.zeros_(weight)
            elif weight.ndim == 2:
                nn.init.normal_(weight, std=weight.size(1) ** -0.5)
        # Tied, a token's own logit starts at width · std, which must stay small.
        fill_normal(self.embedding.weight, 1 / config.width if config.tied else 1)
        if config.has_induction_heads:
            first, second, *_ = (x.first_head() for x in self.modules() if isinstance(x, Attention))
            frequencies = config.rope_frequencies()
            wire_induction_heads(self.embedding.weight, first, second, frequencies, config.context)

    def initialise_in_head(self, weight: Tensor, is_bias: bool, is_lm_head: bool) -> None:
        if self.config.init_std and weight.ndim == 2:
            fill_normal(weight, self.config.init_std)
        else:
            super().initialise_in_head(weight, is_bias, is_lm_head)

    def hf_views(self, state: Mapping[str, Any]) -> dict[str, Any]:
        names = {"embedding": "model.embed_tokens", "blocks": "model.layers", "norm": "model.norm"}
        keys = (key.split(".", 1) for key in state)
        return {
            f"{names[top]}.{rest}": state[f"{top}.{rest}"] for top, rest in keys if top in names
        }
