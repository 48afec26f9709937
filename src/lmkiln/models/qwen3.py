"""The default decoder, in the Qwen3 layout: rotary positions, RMSNorm, QK-norm and SwiGLU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmkiln.errors import UserError
from lmkiln.models.cache import LayerCache
from lmkiln.models.causal import CausalConfig, CausalModel
from lmkiln.ops.attention import causal_attention
from lmkiln.ops.compilation import Compilable
from lmkiln.ops.loss import OutputLayer
from lmkiln.ops.norm import rms_norm, rotate
from lmkiln.settings import BelowOne, Count, Positive


@dataclass(frozen=True, kw_only=True)
class Qwen3Config(CausalConfig):
    model_type: ClassVar[str] = "qwen3"
    architecture: ClassVar[str] = "Qwen3ForCausalLM"
    hf_names: ClassVar[Mapping[str, str]] = {
        "vocab_size": "vocab_size",
        "positions": "max_position_embeddings",
        "context": "training_context",
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "head_size": "head_dim",
        "feed_forward": "intermediate_size",
        "tied": "tie_word_embeddings",
        "norm_eps": "rms_norm_eps",
        "rope_theta": "rope_theta",
        "attention_dropout": "attention_dropout",
        # transformers has no such dropout, and passes over these two keys.
        "residual_dropout": "residual_dropout",
        "embedding_dropout": "embedding_dropout",
    }
    hf_constants: ClassVar[Mapping[str, Any]] = {
        "hidden_act": "silu",
        "attention_bias": False,
        "use_sliding_window": False,
        "rope_type": "default",
        "rope_scaling": None,
    }

    kv_heads: Count
    head_size: Count
    tied: bool = False
    norm_eps: Positive = 1e-6
    rope_theta: Positive = 10_000.0
    attention_dropout: BelowOne = 0.0
    residual_dropout: BelowOne = 0.0
    embedding_dropout: BelowOne = 0.0

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise UserError(f"{self.heads} heads cannot share {self.kv_heads} key-value heads.")
        if self.head_size % 2:
            raise UserError(f"Rotary positions need heads of an even size, not {self.head_size}.")

    @property
    def block_weights(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.width * (attention + 3 * self.inner_width)


class Block(Compilable):
    def __init__(self, config: Qwen3Config) -> None:
        super().__init__()
        self.config = config
        width, size = config.width, config.head_size
        self.attention_norm = nn.Parameter(torch.ones(width))
        self.qkv = nn.Linear(width, (config.heads + 2 * config.kv_heads) * size, bias=False)
        self.q_norm = nn.Parameter(torch.ones(size))
        self.k_norm = nn.Parameter(torch.ones(size))
        self.attention_out = nn.Linear(config.heads * size, width, bias=False)
        self.feed_forward_norm = nn.Parameter(torch.ones(width))
        self.gate_up = nn.Linear(width, 2 * config.inner_width, bias=False)
        self.down = nn.Linear(config.inner_width, width, bias=False)
        self.dropout = nn.Dropout(config.residual_dropout)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: LayerCache | None) -> Tensor:
        eps = self.config.norm_eps
        attended = self.attend(rms_norm(x, self.attention_norm, eps), cos, sin, cache)
        x = x + self.dropout(self.attention_out(attended))
        gate, up = self.gate_up(rms_norm(x, self.feed_forward_norm, eps)).chunk(2, dim=-1)
        x = x + self.dropout(self.down(F.silu(gate) * up))
        return x

    def attend(self, x: Tensor, cos: Tensor, sin: Tensor, cache: LayerCache | None) -> Tensor:
        config = self.config
        heads, kv_heads = config.heads, config.kv_heads
        qkv = self.qkv(x).unflatten(-1, (-1, config.head_size))  # [B, T, H + 2·KV, D]
        qk, v = qkv.split([heads + kv_heads, kv_heads], dim=2)
        gains = torch.cat([self.q_norm.expand(heads, -1), self.k_norm.expand(kv_heads, -1)])
        qk = rotate(rms_norm(qk, gains, config.norm_eps), cos, sin).to(v.dtype)
        q, k = qk.split([heads, kv_heads], dim=2)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # [B, H, T, D]
        if cache:
            k, v = cache.extend(k, v)
        dropout = config.attention_dropout if self.training else 0.0
        return causal_attention(q, k, v, dropout).transpose(1, 2).flatten(2)


class Qwen3(CausalModel):
    config: Qwen3Config

    def __init__(self, config: Qwen3Config) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        self.dropout = nn.Dropout(config.embedding_dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.Parameter(torch.ones(config.width))
        self.head = OutputLayer(config.width, config.vocab_size)
        if config.tied:
            self.head.weight = self.embedding.weight

    def hidden_states(self, ids: Tensor, start: int, cache: Sequence[LayerCache | None]) -> Tensor:
        size = self.config.head_size
        rates = 1 / self.config.rope_theta ** (torch.arange(0, size, 2, device=ids.device) / size)
        places = torch.arange(start, start + ids.size(1), device=ids.device)
        angles = places[:, None, None] * rates  # [T, 1, D/2]
        cos, sin = angles.cos(), angles.sin()
        x = self.dropout(self.embedding(ids))  # [B, T, W]
        for block, layer_cache in zip(self.blocks, cache, strict=True):
            x = block(x, cos, sin, layer_cache)
        return rms_norm(x, self.norm, self.config.norm_eps)

    def initialise(self) -> None:
        """Every block starts as the identity, and the prediction as uniform."""
        for name, weight in self.blocks.named_parameters():
            if name.endswith(("attention_out.weight", "down.weight")):
                nn.init.zeros_(weight)
            elif weight.ndim == 2:
                nn.init.normal_(weight, std=weight.size(1) ** -0.5)
        nn.init.zeros_(self.head.weight)
        # Tied, a token's own logit starts at width · std, which must stay small.
        nn.init.normal_(self.embedding.weight, std=1 / self.config.width if self.config.tied else 1)

    def hf_views(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        config = self.config
        views = {
            "model.embed_tokens.weight": state["embedding.weight"],
            "model.norm.weight": state["norm"],
        }
        if not config.tied:
            views["lm_head.weight"] = state["head.weight"]
        sizes = [n * config.head_size for n in (config.heads, config.kv_heads, config.kv_heads)]
        for n in range(config.layers):
            q, k, v = state[f"blocks.{n}.qkv.weight"].split(sizes)
            gate, up = state[f"blocks.{n}.gate_up.weight"].chunk(2)
            layer = {
                "input_layernorm": state[f"blocks.{n}.attention_norm"],
                "self_attn.q_proj": q,
                "self_attn.k_proj": k,
                "self_attn.v_proj": v,
                "self_attn.q_norm": state[f"blocks.{n}.q_norm"],
                "self_attn.k_norm": state[f"blocks.{n}.k_norm"],
                "self_attn.o_proj": state[f"blocks.{n}.attention_out.weight"],
                "post_attention_layernorm": state[f"blocks.{n}.feed_forward_norm"],
                "mlp.gate_proj": gate,
                "mlp.up_proj": up,
                "mlp.down_proj": state[f"blocks.{n}.down.weight"],
            }
            views |= {f"model.layers.{n}.{name}.weight": view for name, view in layer.items()}
        return views
