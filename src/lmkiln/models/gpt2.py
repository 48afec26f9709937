"""GPT-2 (Radford et al., 2019): learned positions, pre-LayerNorm, GELU, and a tied LM head."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from lmkiln.config.ranges import Deviation, Epsilon, FeedForward
from lmkiln.config.values import BelowOne
from lmkiln.errors import UserError
from lmkiln.models.decoder import BlockInputs, Decoder, DecoderConfig
from lmkiln.ops.activation import Curve, activate
from lmkiln.ops.dropout import dropout, residual
from lmkiln.ops.embeddings import fill_normal
from lmkiln.ops.linear import Linear
from lmkiln.ops.machine.compilation import Compilable
from lmkiln.ops.norm import LayerNorm


@dataclass(frozen=True, kw_only=True)
class GPT2Config(DecoderConfig):
    model_type: ClassVar[str] = "gpt2"
    hf_prefix: ClassVar[str] = "GPT2"
    hf_suffix: ClassVar[str] = "LMHeadModel"
    hf_names: ClassVar[Mapping[str, str]] = {
        **DecoderConfig.hf_names,
        "positions": "n_positions",
        "layers": "n_layer",
        "width": "n_embd",
        "heads": "n_head",
        "feed_forward": "n_inner",
        "norm_eps": "layer_norm_epsilon",
        "activation": "activation_function",
        "init_std": "initializer_range",
        "attention_dropout": "attn_pdrop",
        "residual_dropout": "resid_pdrop",
        "embedding_dropout": "embd_pdrop",
        "init": "initialisation",
        "isolate_documents": "isolate_documents",
    }
    hf_constants: ClassVar[Mapping[str, Any]] = {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }
    hf_aliases: ClassVar[Mapping[str, str]] = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    learned_positions: ClassVar[bool] = True
    saves_transposed: ClassVar[bool] = True

    feed_forward: FeedForward | None = None
    tied: bool = True
    norm_eps: Epsilon = 1e-5
    activation: Literal["gelu_new", "gelu_pytorch_tanh", "gelu"] = "gelu_new"
    init_std: Deviation = 0.02
    init: Literal["scaled", "truncated"] | None = None
    attention_dropout: BelowOne = 0.1
    residual_dropout: BelowOne = 0.1
    embedding_dropout: BelowOne = 0.1

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UserError(f"A width of {self.width} does not divide into {self.heads} heads.")

    @classmethod
    def hf_neutral(cls, hf: Mapping[str, Any]) -> dict[str, Any]:
        """n_ctx, the size of the causal mask, limits nothing if it covers all positions."""
        mask, positions = hf.get("n_ctx"), hf.get("n_positions")
        covers = isinstance(mask, int) and isinstance(positions, int) and mask >= positions
        return {"n_ctx": mask if covers else positions}

    @property
    def hidden_weights(self) -> int:
        return self.layers * self.width * (4 * self.width + 2 * self.inner_width)


class Block(Compilable):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        self.config = config
        self.attention_norm = LayerNorm(config.width, config.norm_eps)
        self.qkv = Linear(config.width, 3 * config.width)
        self.attention_out = Linear(config.width, config.width)
        self.feed_forward_norm = LayerNorm(config.width, config.norm_eps)
        self.up = Linear(config.width, config.inner_width)
        self.down = Linear(config.inner_width, config.width)

    def forward(self, x: Tensor, inputs: BlockInputs) -> Tensor:
        dropout_p = inputs.dropouts.residual
        attended = self.attend(self.attention_norm(x), inputs)
        x = residual(x, self.attention_out(attended), dropout_p)
        curve: Curve = "gelu" if self.config.activation == "gelu" else "gelu_tanh"
        inner = activate(curve, self.up(self.feed_forward_norm(x)))
        return residual(x, self.down(inner), dropout_p)

    def attend(self, x: Tensor, inputs: BlockInputs) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.config.heads, -1)).unbind(2)  # [B, T, H, D]
        return inputs.attend(self, q, k, v).flatten(2)


_HF_LAYERS = {
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "feed_forward_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}


class GPT2(Decoder):
    config: GPT2Config

    def __init__(self, config: GPT2Config) -> None:
        super().__init__(config)
        self.positions = nn.Embedding(config.positions, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = LayerNorm(config.width, config.norm_eps)

    def hidden_states(self, ids: Tensor, positions: Tensor, inputs: BlockInputs) -> Tensor:
        x = self.embedding(ids)  # [B, T, W]
        x = dropout(x + self.positions(positions), inputs.dropouts.embedding)
        for block in self.blocks:
            x = block(x, inputs)
        return self.norm(x)

    def initialise(self) -> None:
        """As in the paper, layers that write to the residual stream start smaller, by depth.

        "truncated" is Keras's way instead: one standard deviation for all, cut off at twice that.
        """
        for name, weight in self.named_parameters():
            is_residual = name.endswith(("attention_out.weight", "down.weight"))
            self._draw(weight, name.endswith("bias"), is_residual)

    def initialise_in_head(self, weight: Tensor, is_bias: bool, is_lm_head: bool) -> None:
        self._draw(weight, is_bias, is_residual=False)

    def _draw(self, weight: Tensor, is_bias: bool, is_residual: bool) -> None:
        std = self.config.init_std
        if is_bias:
            nn.init.zeros_(weight)
        elif weight.ndim == 2 and self.config.init == "truncated":
            fill_normal(weight, std, is_truncated=True)
        elif is_residual:
            fill_normal(weight, std * (2 * self.config.layers) ** -0.5)
        elif weight.ndim == 2:
            fill_normal(weight, std)

    def hf_views(self, state: Mapping[str, Any]) -> dict[str, Any]:
        views = {
            "transformer.wte.weight": state["embedding.weight"],
            "transformer.wpe.weight": state["positions.weight"],
            "transformer.ln_f.weight": state["norm.weight"],
            "transformer.ln_f.bias": state["norm.bias"],
        }
        for n in range(self.config.layers):
            for ours, theirs in _HF_LAYERS.items():
                for kind in ("weight", "bias"):  # transformers keeps these matrices as [in, out].
                    tensor = state[f"blocks.{n}.{ours}.{kind}"]
                    views[f"transformer.h.{n}.{theirs}.{kind}"] = tensor.t()
        return views
