"""The parts of lmkiln's own decoder, for a network of your own.

Each is a plain `torch.nn.Module`, which uses lmkiln's kernels on a CPU and PyTorch's elsewhere.
"""

import torch
from torch import Tensor, nn

from lmkiln.ops import linear, norm
from lmkiln.ops.activation import Curve, activate
from lmkiln.ops.attention import causal_attention
from lmkiln.ops.loss import OutputLayer

__all__ = ["Attention", "GatedMLP", "LMHead", "LayerNorm", "Linear", "RMSNorm"]


class Linear(linear.Linear):
    """`torch.nn.Linear`, with its initialisation."""

    reset_parameters = nn.Linear.reset_parameters


class RMSNorm(norm.RMSNorm):
    """Over the last dimension. Under autocast its output is in the type of the next matmul."""

    def __init__(self, size: int, eps: float = 1e-6) -> None:
        super().__init__(size, eps)


class LayerNorm(norm.LayerNorm):
    """Over the last dimension. Under autocast its output is in the type of the next matmul."""

    def __init__(self, size: int, eps: float = 1e-5) -> None:
        super().__init__(size, eps)


class Attention(nn.Module):
    """Causal self-attention over [B, T, width], with RoPE (Su et al., 2021). It starts as zero.

    `kv_heads` gives grouped-query attention, and `window` a sliding window. A `rope_theta` of None
    turns RoPE off.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        qk_norm: bool = True,
        rope_theta: float | None = 10_000.0,
        window: int | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        kv_heads = kv_heads or heads
        if width % (2 * heads) or heads % kv_heads:
            raise ValueError(
                f"A width of {width} must divide into {heads} heads of an even size, "
                f"and those among {kv_heads} key-value heads."
            )
        self.head_size = width // heads
        self.rope_theta = rope_theta
        self.window = window
        self.dropout = dropout
        self.q_proj = _projection(width, width)
        self.k_proj = _projection(width, kv_heads * self.head_size)
        self.v_proj = _projection(width, kv_heads * self.head_size)
        self.o_proj = _projection(width, width, is_zero=True)
        self.q_norm = RMSNorm(self.head_size) if qk_norm else None
        self.k_norm = RMSNorm(self.head_size) if qk_norm else None

    def forward(self, x: Tensor) -> Tensor:
        projected = linear.project(x, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (part.unflatten(-1, (-1, self.head_size)) for part in projected)  # [B, T, H, D]
        if self.rope_theta:
            exponents = torch.arange(0, self.head_size, 2, device=x.device) / self.head_size
            positions = torch.arange(x.size(1), device=x.device)[None]
            rotate = norm.Rotation.at(positions, self.rope_theta**-exponents)
            q, k = rotate(q, self.q_norm), rotate(k, self.k_norm)
        elif self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        dropout = self.dropout if self.training else 0.0
        attended = causal_attention(q, k, v, dropout, window=self.window)
        out: Tensor = self.o_proj(attended.flatten(2))
        return out


class GatedMLP(nn.Module):
    """SwiGLU (Shazeer, 2020), or the same with another `activation`. It starts as zero.

    By default it has as many weights as an ungated MLP of four times the width.
    """

    def __init__(self, width: int, inner: int | None = None, activation: Curve = "silu") -> None:
        super().__init__()
        inner = inner or 32 * max(1, round(width * 8 / 3 / 32))
        self.activation = activation
        self.gate_proj = _projection(width, inner)
        self.up_proj = _projection(width, inner)
        self.down_proj = _projection(inner, width, is_zero=True)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = linear.project(x, self.gate_proj, self.up_proj)
        out: Tensor = self.down_proj(activate(self.activation, gate, up))
        return out


class LMHead(OutputLayer):
    """Gives logits. Its `loss(hidden, targets)` is their summed cross-entropy, computed in chunks
    so that they never exist whole. It starts as zero, and so as a uniform guess.
    """

    def __init__(self, width: int, vocab_size: int, bias: bool = False) -> None:
        super().__init__(width, vocab_size, bias=bias)

    def reset_parameters(self) -> None:
        for weight in self.parameters():
            nn.init.zeros_(weight)


def _projection(inputs: int, outputs: int, is_zero: bool = False) -> linear.Linear:
    layer = linear.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=0.0 if is_zero else inputs**-0.5)
    return layer
