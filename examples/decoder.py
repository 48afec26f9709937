"""A decoder to copy and change. It is the architecture of lmkiln's own, from the same fast parts.

    lmkiln train novels/ --model decoder.py:build --out run --minutes 10
    lmkiln generate run --model decoder.py:build --prompt "It was"

Any module from ids to logits will do, as long as no position sees a later one. To compare several,
give each a function, and sweep over them:

    lmkiln sweep novels/ --grid model=decoder.py:build,decoder.py:deep --seeds 3 --out sweep
"""

from dataclasses import dataclass

from torch import Tensor, nn

from lmkiln.nn import Attention, GatedMLP, LMHead, RMSNorm


@dataclass(frozen=True)
class Shape:
    layers: int = 3
    width: int = 128
    head_size: int = 32


class Block(nn.Module):
    """Pre-norm (Xiong et al., 2020). Both branches start as zero, so it starts as the identity."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(shape.width)
        self.attention = Attention(shape.width, heads=shape.width // shape.head_size)
        self.mlp_norm = RMSNorm(shape.width)
        self.mlp = GatedMLP(shape.width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))  # [B, T, W]
        return x + self.mlp(self.mlp_norm(x))


class Decoder(nn.Module):
    # A promise that `forward` calls the same operators whatever the ids and the step. On a CPU,
    # lmkiln then replays a small model's steps without their Python. Remove it if you branch on a
    # tensor's values, draw from Python's `random`, or keep a counter.
    static_graph = True

    def __init__(self, vocab_size: int, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape.width)
        self.head = LMHead(shape.width, vocab_size)

    def forward(self, ids: Tensor) -> Tensor:
        """[B, T] ids to [B, T, V] logits.

        As long as the last layer's output is returned as it is, training computes its loss in
        chunks, and the logits never exist whole.
        """
        x = self.embedding(ids)  # Positions come from RoPE, within attention.
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def build(vocab_size: int, context: int) -> nn.Module:
    """lmkiln chooses both sizes for the budget, unless --vocab-size and --context give them.

    No sequence is longer than `context`. Only learned positions would need to know it.
    """
    return Decoder(vocab_size, Shape())


def deep(vocab_size: int, context: int) -> nn.Module:
    return Decoder(vocab_size, Shape(layers=6, width=96))
