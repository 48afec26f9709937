"""The default decoder, in the layout of Qwen3 (Yang et al., 2025).

It has RoPE (Su et al., 2021), RMSNorm (Zhang and Sennrich, 2019), QK-norm (Henry et al., 2020),
SwiGLU (Shazeer, 2020) and grouped-query attention (Ainslie et al., 2023).
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from lmkiln.config.ranges import Context, Deviation, Epsilon, Heads, Width
from lmkiln.config.values import BelowOne, Positive
from lmkiln.errors import UserError
from lmkiln.models.decoder import BlockInputs, Decoder, DecoderConfig
from lmkiln.models.family import even_head_size
from lmkiln.models.induction import AttentionHead, wire_induction_heads
from lmkiln.ops.activation import Curve, activate
from lmkiln.ops.dropout import dropout, residual
from lmkiln.ops.embeddings import fill_normal
from lmkiln.ops.linear import Linear, project
from lmkiln.ops.machine.compilation import Compilable
from lmkiln.ops.norm import RMSNorm, Rotation
from lmkiln.ops.shards import edited_whole, local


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
    # In these, the families that share this layout differ:
    qk_norm: ClassVar[bool] = True
    qkv_bias: ClassVar[bool] = False
    activation: ClassVar[Curve] = "silu"
    norm_class: ClassVar[type[RMSNorm]] = RMSNorm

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
    def attention_scale(self) -> float:
        return float(self.head_size**-0.5)

    @property
    def has_induction_heads(self) -> bool:
        return self.qk_norm and self.layers > 1 and not self.tied and not self.init_std

    @property
    def hidden_weights(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.layers * self.width * (attention + 3 * self.inner_width)


@dataclass(frozen=True, kw_only=True)
class SlidingLayersConfig(Qwen3Config):
    """Of a family in which each layer may or may not have the sliding window."""

    sliding_window: Context | None = None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()

    def __post_init__(self) -> None:
        """Gives each layer its type. If there are now more layers, the given types repeat."""
        super().__post_init__()
        given = self.layer_types or [
            "sliding_attention" if self.slides_by_default(layer) else "full_attention"
            for layer in range(self.layers)
        ]
        types = tuple(given[layer % len(given)] for layer in range(self.layers))
        if "sliding_attention" in types and not self.sliding_window:
            raise UserError("config.json: layer_types has sliding_attention, but no window is set.")
        object.__setattr__(self, "layer_types", types)

    @abstractmethod
    def slides_by_default(self, layer: int) -> bool:
        """Where no `layer_types` are given."""

    @classmethod
    def hf_dependents(cls, hf: Mapping[str, Any]) -> dict[str, Any]:
        own = {key: hf.get(key) for key in ("sliding_window", "layer_types")}
        if isinstance(types := hf.get("layer_types"), list):
            own["num_hidden_layers"] = len(types)
        return super().hf_dependents(hf) | own

    @classmethod
    def hf_neutral(cls, hf: Mapping[str, Any]) -> dict[str, Any]:
        return {"use_sliding_window": hf.get("use_sliding_window")}

    @property
    def windows(self) -> list[int | None]:
        slides = (kind == "sliding_attention" for kind in self.layer_types)
        return [self.sliding_window if has_window else None for has_window in slides]


class Attention(nn.Module):
    def __init__(self, config: Qwen3Config, window: int | None) -> None:
        super().__init__()
        self.size = config.head_size
        self.window = window
        self.scale = config.attention_scale
        self.q_proj = Linear(config.width, config.heads * self.size, bias=config.qkv_bias)
        self.k_proj = Linear(config.width, config.kv_heads * self.size, bias=config.qkv_bias)
        self.v_proj = Linear(config.width, config.kv_heads * self.size, bias=config.qkv_bias)
        self.o_proj = Linear(config.heads * self.size, config.width, bias=False)
        self.q_norm = config.norm_class(self.size, config.norm_eps) if config.qk_norm else None
        self.k_norm = config.norm_class(self.size, config.norm_eps) if config.qk_norm else None

    def forward(self, x: Tensor, rotate: Rotation, inputs: BlockInputs) -> Tensor:
        projected = project(x, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (part.unflatten(-1, (-1, self.size)) for part in projected)  # [B, T, H, D]
        q, k = rotate(q, self.q_norm), rotate(k, self.k_norm)
        return self.o_proj(inputs.attend(self, q, k, v, self.window, self.scale).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: Qwen3Config) -> None:
        super().__init__()
        self.activation = config.activation
        self.gate_proj = Linear(config.width, config.inner_width, bias=False)
        self.up_proj = Linear(config.width, config.inner_width, bias=False)
        self.down_proj = Linear(config.inner_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = project(x, self.gate_proj, self.up_proj)
        return self.down_proj(activate(self.activation, gate, up))


class Block(Compilable):
    """Its parts have the names that they have in `transformers`."""

    def __init__(self, config: Qwen3Config, window: int | None) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.width, config.norm_eps)
        self.self_attn = Attention(config, window)
        self.post_attention_layernorm = RMSNorm(config.width, config.norm_eps)
        self.mlp = FeedForward(config)

    def forward(self, x: Tensor, rotate: Rotation, inputs: BlockInputs) -> Tensor:
        dropout_p = inputs.dropouts.residual
        x = residual(x, self.self_attn(self.input_layernorm(x), rotate, inputs), dropout_p)
        return residual(x, self.mlp(self.post_attention_layernorm(x)), dropout_p)


class Qwen3(Decoder):
    config: Qwen3Config
    block_class: ClassVar[type[nn.Module]] = Block

    def __init__(self, config: Qwen3Config) -> None:
        super().__init__(config)
        self.blocks = nn.ModuleList(self.block_class(config, window) for window in config.windows)
        self.norm = config.norm_class(config.width, config.norm_eps)

    def hidden_states(self, ids: Tensor, positions: Tensor, inputs: BlockInputs) -> Tensor:
        rotate = Rotation.at(positions, self.config.rope_frequencies(ids.device))
        x = dropout(self.embedding(ids), inputs.dropouts.embedding)  # [B, T, W]
        for block in self.blocks:
            x = block(x, rotate, inputs)
        return self.norm(x)

    def initialise(self) -> None:
        """Blocks start as the identity, apart from any induction heads.

        With `init_std`, every matrix is drawn with that std instead, as in `transformers`.
        """
        config = self.config
        for name, weight in self.blocks.named_parameters():
            if name.endswith(".bias"):
                nn.init.zeros_(weight)
        if config.init_std:
            for matrix in (weight for weight in self.parameters() if weight.ndim == 2):
                fill_normal(matrix, config.init_std)
            return
        for name, weight in self.blocks.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                nn.init.zeros_(weight)
            elif weight.ndim == 2:
                fill_normal(weight, weight.size(1) ** -0.5)
        # Tied, a token's own logit starts at width · std, which must stay small.
        fill_normal(self.embedding.weight, 1 / config.width if config.tied else 1)
        if config.has_induction_heads:
            self._wire_induction_heads()

    def _wire_induction_heads(self) -> None:
        config = self.config
        attentions = [part for part in self.modules() if isinstance(part, Attention)][:2]
        layers = (layer for x in attentions for layer in (x.q_proj, x.k_proj, x.v_proj, x.o_proj))
        with edited_whole([layer.weight for layer in layers]) as matrices:
            first, second = (
                AttentionHead(*(x[: config.head_size] for x in (query, key, value, output.T)))
                for query, key, value, output in (matrices[:4], matrices[4:])
            )
            embedding, frequencies = local(self.embedding.weight), config.rope_frequencies()
            wire_induction_heads(embedding, first, second, frequencies, config.context)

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
