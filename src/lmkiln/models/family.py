"""What a model family is: a config, and a backbone with its map to Hugging Face's layout."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from lmkiln.config.values import Count, Positive
from lmkiln.models.packed import Packed
from lmkiln.ops.embeddings import TokenEmbedding, fill_normal


class Lengths(NamedTuple):
    """Of an example, in tokens. A decoder alone has only outputs."""

    inputs: float
    outputs: float


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ABC):
    """A family's subclass adds fields, and gives the defaults that `transformers` has."""

    model_type: ClassVar[str]
    kind: ClassVar[str]  # Of backbone: decoder, encoder or encoder-decoder.
    hf_prefix: ClassVar[str]  # Its classes in `transformers` are this, then the head's name,
    hf_suffix: ClassVar[str]  # which for its usual head is this.
    hf_names: ClassVar[Mapping[str, str]] = {  # The key in config.json for each field.
        "vocab_size": "vocab_size",
        "context": "training_context",
        "tied": "tie_word_embeddings",
        "embedding_type": "token_table_type",
        "objective": "training_objective",
    }
    hf_constants: ClassVar[Mapping[str, Any]]  # Keys for which only this value is implemented.
    hf_aliases: ClassVar[Mapping[str, str]] = {}  # Other names that `transformers` takes for keys.
    dropouts: ClassVar[tuple[str, ...]]  # The fields that --dropout sets.
    learned_positions: ClassVar[bool] = False
    new_model_fields: ClassVar[Mapping[str, Any]] = {}  # lmkiln's choices, where it has no config.
    # For estimates of memory:
    pads_batches: ClassVar[bool] = False  # Whether it computes on padding, up to the longest.
    saves_transposed: ClassVar[bool] = False  # Whether saving copies its matrices.

    vocab_size: Count
    context: Count  # The most that it is trained on, and so used with.
    layers: Count
    width: Count
    heads: Count
    feed_forward: Count | None
    tied: bool
    norm_eps: Positive
    embedding_type: Literal["fp32", "bf16"] | None = None  # Of the embeddings and the LM head.
    objective: str | None = None  # That which lmkiln last trained it for.

    @classmethod
    def sized(cls, fields: dict[str, Any]) -> Self:
        """A new model's config. `fields` has at least the vocabulary size, the context, the layers,
        the width and the heads, from which its other sizes follow.
        """
        positions = max(fields["context"], fields.get("positions", 0))
        return cls(**fields | {"positions": positions})

    @classmethod
    def following(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of a config.json that change with those that the user has `given` over it."""
        return {}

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
    def embedding_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.embedding_type == "bf16" else torch.float32

    @property
    def has_induction_heads(self) -> bool:
        """Whether a new model begins with them."""
        return False

    @property
    def embedding_weights(self) -> int:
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


def even_head_size(fields: Mapping[str, Any]) -> int:
    return int(2 * max(1, fields["width"] // fields["heads"] // 2))


class Backbone(nn.Module, ABC):
    """Token ids to hidden states."""

    scales_output = False  # Whether a tied LM head has the scale of an embedding, for that reason.

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = TokenEmbedding(config.vocab_size, config.width, config.embedding_dtype)

    @abstractmethod
    def forward(self, batch: Packed) -> Tensor:
        """[N, W], or those of the batch's `wanted` tokens."""

    @abstractmethod
    def set_dropout(self, probability: float) -> None: ...

    @abstractmethod
    def initialise(self) -> None:
        """Draws the weights that training starts from."""

    def initialise_in_head(self, weight: Tensor, is_bias: bool, is_lm_head: bool) -> None:
        """The same for a weight of the head. An LM head of zeros begins with a uniform guess."""
        if is_bias or is_lm_head:
            nn.init.zeros_(weight)
        elif weight.ndim == 2:
            fill_normal(weight, weight.size(1) ** -0.5)

    def update_scales(self) -> dict[Tensor, float]:
        """For matrices whose Muon updates must be smaller than the others'."""
        return {}

    def stored_name(self, name: str) -> str:
        """What a checkpoint calls one of its tensors. A renamed module keeps its name here."""
        return name

    @abstractmethod
    def hf_views(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Views of its part of a stored state, in `transformers`' names and shapes."""
