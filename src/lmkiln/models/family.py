"""What all families share: sizes, token tables, and a map to Hugging Face's layout."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lmkiln.ops.loss import OutputLayer
from lmkiln.ops.tables import Tie, TokenTable
from lmkiln.settings import Count, Positive


class Lengths(NamedTuple):
    """Of a row, in tokens. A decoder alone has only outputs."""

    inputs: float
    outputs: float


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ABC):
    """A family's subclass adds fields, and gives the defaults that `transformers` has."""

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    hf_names: ClassVar[Mapping[str, str]] = {  # The key in config.json for each field.
        "vocab_size": "vocab_size",
        "context": "training_context",
        "tied": "tie_word_embeddings",
        "table_type": "token_table_type",
    }
    hf_constants: ClassVar[Mapping[str, Any]]  # Keys for which only this value is implemented.
    hf_aliases: ClassVar[Mapping[str, str]] = {}  # Other names that `transformers` takes for keys.
    dropouts: ClassVar[tuple[str, ...]]  # The fields that --dropout sets.
    learned_positions: ClassVar[bool] = False

    vocab_size: Count
    context: Count  # The most that it is trained on, and so used with.
    layers: Count
    width: Count
    heads: Count
    feed_forward: Count | None
    tied: bool
    norm_eps: Positive
    table_type: Literal["fp32", "bf16"] | None = None  # Of the token tables. All else is fp32.

    @classmethod
    def implied(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        """What `transformers` takes for keys that a config.json lacks, given those it has."""
        return {}

    @classmethod
    def hf_dependents(cls, hf: Mapping[str, Any]) -> dict[str, Any]:
        """As `hf_constants`, for keys whose allowed value depends on the rest of `hf`."""
        return {}

    @classmethod
    def hf_neutral(cls, hf: Mapping[str, Any]) -> dict[str, Any]:
        """As `hf_dependents`, for keys that change nothing in a model that is already trained."""
        return {}

    @property
    def inner_width(self) -> int:
        return self.feed_forward or 4 * self.width

    @property
    def depth(self) -> int:
        return self.layers

    @property
    def most_dropout(self) -> float:
        return float(max(getattr(self, name) for name in self.dropouts))

    @property
    def copies(self) -> bool:
        """Whether a new model begins with heads that copy."""
        return False

    @property
    def table_weights(self) -> int:
        return (2 - self.tied) * self.vocab_size * self.width

    @property
    @abstractmethod
    def hidden_weights(self) -> int:
        """The size of all the blocks' matrices."""

    @abstractmethod
    def block_flops(self, row: Lengths) -> float:
        """Of training on a row: 6 for each weight that a token meets, and attention."""

    @abstractmethod
    def activations(self, row: Lengths, keeps_scores: bool) -> float:
        """The values that a row's backward pass needs."""


class TokenModel(nn.Module, ABC):
    forward_changes_weights = False  # So a checkpoint can be written from them during a pass.

    def __init__(self, config: ModelConfig, head_bias: bool = False) -> None:
        super().__init__()
        self.config = config
        dtype = torch.bfloat16 if config.table_type == "bf16" else torch.float32
        self.embedding = TokenTable(config.vocab_size, config.width, dtype)
        self.head = OutputLayer(config.width, config.vocab_size, dtype, head_bias)
        if config.tied:
            self.head.weight = self.embedding.weight
            self.head.tie = self.embedding.tie = Tie()

    def token_tables(self) -> dict[str, Tensor]:
        """The weights that have a row for each token."""
        return {"embedding.weight": self.embedding.weight, "head.weight": self.head.weight}

    def get_output_embeddings(self) -> nn.Module | None:
        """The name is `transformers`'. The optimizer asks it to tell the head from other layers."""
        return self.head

    @abstractmethod
    def initialise(self) -> None:
        """Draws the weights that training starts from."""

    @abstractmethod
    def hf_views(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Views of a state dict in `transformers`' names and shapes, to save or to load into."""
