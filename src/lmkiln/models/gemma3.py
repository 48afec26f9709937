"""The text model of Gemma 3 (Gemma Team, 2025).

It is the default decoder with GeGLU (Shazeer, 2020), scaled embeddings, a norm after each branch
as well as before it, and a sliding window in most layers. Those have a RoPE base of their own.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from lmkiln.config.ranges import Context, Layers, Width
from lmkiln.config.values import Positive, check
from lmkiln.errors import UserError
from lmkiln.models.decoder import BlockInputs
from lmkiln.models.qwen3 import Attention, FeedForward, Qwen3, Qwen3Config, SlidingLayersConfig
from lmkiln.ops.activation import Curve
from lmkiln.ops.dropout import dropout, residual
from lmkiln.ops.embeddings import fill_normal
from lmkiln.ops.machine.compilation import Compilable
from lmkiln.ops.norm import RMSNorm, Rotation, ZeroCentredRMSNorm

_USUAL_PERIOD = 6  # Five layers with a window, then one without.


@dataclass(frozen=True)
class LinearScaling:
    """Position interpolation (Chen et al., 2023)."""

    factor: Positive


@dataclass(frozen=True, kw_only=True)
class Gemma3Config(SlidingLayersConfig):
    model_type: ClassVar[str] = "gemma3_text"
    hf_prefix: ClassVar[str] = "Gemma3"
    hf_names: ClassVar[Mapping[str, str]] = {
        **Qwen3Config.hf_names,
        "sliding_window": "sliding_window",
        "layer_types": "layer_types",
        "period": "sliding_window_pattern",
        "query_scalar": "query_pre_attn_scalar",
        "local_rope_theta": "rope_local_base_freq",
        "rope_scaling": "rope_scaling",
    }
    hf_constants: ClassVar[Mapping[str, Any]] = {
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": False,
    }
    hf_defaults: ClassVar[Mapping[str, Any]] = {  # Its published configs may leave these out.
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
    }
    activation: ClassVar[Curve] = "gelu_tanh"
    norm_class: ClassVar[type[RMSNorm]] = ZeroCentredRMSNorm

    tied: bool = True
    sliding_window: Context | None = 4096
    # Every so many layers, one has no window. `layer_types` has the last word.
    period: Layers | None = field(default=None, compare=False)
    query_scalar: Width = 256  # Scores are divided by its square root.
    rope_theta: Positive = 1e6  # This and the scaling are for the layers without a window.
    rope_scaling: dict[str, Any] | None = None
    local_rope_theta: Positive = 10_000.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if scaling := self.rope_scaling:
            factor = {"factor": scaling.get("factor")}
            check(LinearScaling, factor, lambda key: f"config.json, rope_scaling.{key}")

    @classmethod
    def sized(cls, fields: dict[str, Any]) -> Self:
        head_size = super().sized(fields).head_size
        return super().sized({"query_scalar": head_size} | fields)

    @classmethod
    def hf_respelt(cls, hf: Mapping[str, Any], source: str) -> dict[str, Any]:
        """`transformers` 5 has rope_parameters for each type of layer."""
        nested = hf.get("rope_parameters") or {}
        try:
            local = dict(nested.get("sliding_attention") or {})
            full = {**(nested.get("full_attention") or {}), **(hf.get("rope_scaling") or {})}
        except (AttributeError, TypeError, ValueError) as error:
            raise UserError(f"{source}: expected objects for the RoPE settings.") from error
        if (kind := local.get("rope_type", "default")) != "default":
            raise UserError(f"{source}: lmkiln has no {kind} RoPE for sliding_attention layers.")
        theta = local.get("rope_theta", hf.get("rope_local_base_freq"))
        return {**hf, "rope_parameters": full, "rope_scaling": None, "rope_local_base_freq": theta}

    @classmethod
    def hf_dependents(cls, hf: Mapping[str, Any]) -> dict[str, Any]:
        allowed = super().hf_dependents(hf) | {"rope_type": "default"}
        if hf["rope_type"] == "linear":
            allowed |= {"rope_type": "linear", "partial_rotary_factor": 1}
        return allowed

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % (self.period or _USUAL_PERIOD) != 0

    def rope_frequencies(self, device: torch.device | None = None) -> Tensor:
        factor: float = self.rope_scaling["factor"] if self.rope_scaling else 1
        return super().rope_frequencies(device) / factor

    def local_rope_frequencies(self, device: torch.device) -> Tensor:
        size = self.head_size
        return 1 / self.local_rope_theta ** (torch.arange(0, size, 2, device=device) / size)

    @property
    def attention_scale(self) -> float:
        return float(self.query_scalar**-0.5)

    @property
    def has_induction_heads(self) -> bool:
        return False


class Block(Compilable):
    """Its parts have the names that they have in `transformers`."""

    def __init__(self, config: Qwen3Config, window: int | None) -> None:
        super().__init__()
        width, eps = config.width, config.norm_eps
        self.input_layernorm = ZeroCentredRMSNorm(width, eps)
        self.self_attn = Attention(config, window)
        self.post_attention_layernorm = ZeroCentredRMSNorm(width, eps, is_residual=True)
        self.pre_feedforward_layernorm = ZeroCentredRMSNorm(width, eps)
        self.mlp = FeedForward(config)
        self.post_feedforward_layernorm = ZeroCentredRMSNorm(width, eps, is_residual=True)

    def forward(self, x: Tensor, rotate: Rotation, inputs: BlockInputs) -> Tensor:
        dropout_p = inputs.dropouts.residual
        attended = self.self_attn(self.input_layernorm(x), rotate, inputs)
        x = residual(x, self.post_attention_layernorm(attended), dropout_p)
        mixed = self.mlp(self.pre_feedforward_layernorm(x))
        return residual(x, self.post_feedforward_layernorm(mixed), dropout_p)


class Gemma3(Qwen3):
    config: Gemma3Config
    block_class = Block

    def hidden_states(self, ids: Tensor, positions: Tensor, inputs: BlockInputs) -> Tensor:
        config = self.config
        rotate_full = Rotation.at(positions, config.rope_frequencies(ids.device))
        rotate_local = Rotation.at(positions, config.local_rope_frequencies(ids.device))
        x = self.embedding(ids) * config.width**0.5  # [B, T, W]
        x = dropout(x, inputs.dropouts.embedding)
        for block, window in zip(self.blocks, config.windows, strict=True):
            x = block(x, rotate_local if window else rotate_full, inputs)
        return self.norm(x)

    def initialise(self) -> None:
        """Blocks start as the identity, by a gain of zero in the norm after each branch."""
        config = self.config
        if config.init_std:
            super().initialise()
            return
        for name, weight in self.blocks.named_parameters():
            if ".post_" in name:
                nn.init.constant_(weight, -1)
            elif weight.ndim == 2:
                fill_normal(weight, weight.size(1) ** -0.5)
        fill_normal(self.embedding.weight, 1 / config.width if config.tied else config.width**-0.5)
