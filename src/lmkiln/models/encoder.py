"""The config fields that all encoder families have in common. They differ mostly in their names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

from lmkiln.config.ranges import Context, Deviation, Epsilon
from lmkiln.config.values import BelowOne
from lmkiln.errors import UserError
from lmkiln.models.family import Lengths, ModelConfig


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(ModelConfig):
    kind: ClassVar[str] = "encoder"
    hf_suffix: ClassVar[str] = "ForMaskedLM"
    dropouts: ClassVar[tuple[str, ...]] = ("attention_dropout", "hidden_dropout")
    learned_positions: ClassVar[bool] = True
    hf_base: ClassVar[str]  # The backbone's module in `transformers`, as in "bert".
    hf_block: ClassVar[str]  # The list of blocks in that.
    hf_layers: ClassVar[Mapping[str, str]]  # Those of a block, by lmkiln's names.
    hf_heads: ClassVar[Mapping[str, str]]  # The heads' layers, likewise.
    has_base_pooler: ClassVar[bool] = True  # Whether AutoModel expects one.
    drops_attention_output: ClassVar[bool] = True
    pooler_activation: ClassVar[Literal["tanh", "relu"]] = "tanh"

    positions: Context  # The longest sequence that the architecture takes.
    token_types: Literal[0, 1, 2] = 2
    tied: bool = True
    norm_eps: Epsilon = 1e-12
    attention_dropout: BelowOne = 0.0
    hidden_dropout: BelowOne = 0.0
    # "mean" is for sets of tokens. Its position embeddings are zero, and are never trained.
    # "local" begins with heads that attend to the neighbouring tokens.
    init: Literal["scaled", "truncated", "mean", "local"] | None = None
    # Two models that differ only in this compute alike.
    init_std: Deviation | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UserError(f"A width of {self.width} does not divide into {self.heads} heads.")
        if not self.tied:
            raise UserError(f"lmkiln's {self.model_type} has only a tied LM head.")

    @classmethod
    def sized(cls, fields: dict[str, Any]) -> Self:
        return super().sized({"feed_forward": 4 * fields["width"]} | fields)

    @property
    def first_position(self) -> int:
        """The row of the position embeddings that a sequence begins at."""
        return 0

    @property
    def hidden_weights(self) -> int:
        return self.layers * self.width * (4 * self.width + 2 * self.inner_width)

    def _whole_layers(self, lengths: Lengths) -> float:
        """The last layer computes keys and values, but the rest only for the wanted tokens."""
        if self.pooling and self.pooling.modes != ("cls",):
            return self.layers
        return self.layers - (0.25 if lengths.outputs and self.predicts_tokens else 0.85)

    def block_flops(self, lengths: Lengths) -> float:
        per_token = 6 * self.hidden_weights / self.layers + 16 * self.width * sum(lengths)
        return sum(lengths) * self._whole_layers(lengths) * per_token

    def activations(self, lengths: Lengths, keeps_scores: bool) -> float:
        scores = self.heads * sum(lengths) if keeps_scores else 0
        per_token = 16 * self.width + 2 * self.inner_width + scores
        return sum(lengths) * (self._whole_layers(lengths) + 0.25) * per_token
