"""What a model family is: a config, and a backbone with its map to Hugging Face's layout."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from lmkiln.config.ranges import (
    Context,
    Cosine,
    Epsilon,
    FeedForward,
    Heads,
    Layers,
    VocabSize,
    Width,
)
from lmkiln.models.packed import Packed
from lmkiln.ops.embeddings import TokenEmbedding, fill_normal

WeightType = Literal["fp32", "bf16", "fp16"]
ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True)
class Pooling:
    """From a text's hidden states to its vector, in the terms of sentence-transformers."""

    modes: tuple[PoolingMode, ...] = ("mean",)  # Their vectors are joined.
    normalises: bool = False
    includes_prompt: bool = True
    other_modules: tuple[str, ...] = ()  # Those that follow, and that lmkiln lacks.


class Lengths(NamedTuple):
    """Of an example, in tokens. A decoder alone has only outputs."""

    inputs: float
    outputs: float


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ABC):
    """A family's subclass adds fields, and gives the defaults that `transformers` has."""

    model_type: ClassVar[str]
    kind: ClassVar[str]  # Of backbone: decoder, encoder or encoder-decoder.
    hf_prefix: ClassVar[str]  # How its class names begin in `transformers`, as in Qwen3.
    hf_suffix: ClassVar[str]  # How the name ends with its usual head, as in ForCausalLM.
    hf_names: ClassVar[Mapping[str, str]] = {  # The key in config.json for each field.
        "vocab_size": "vocab_size",
        "context": "training_context",
        "tied": "tie_word_embeddings",
        "embedding_type": "token_table_type",
        "objective": "training_objective",
        "weight_type": "weight_type",  # These two are in a run's plan. In a folder, tensors tell.
        "fp32_weights": "fp32_weights",
        "input_field": "training_input_field",
        "output_field": "training_output_field",
        "match_thresholds": "match_thresholds",
        "labels": "id2label",
        "problem_type": "problem_type",
        "pooling": "pooling",  # In a run's plan. A folder has the files of sentence-transformers.
    }
    hf_constants: ClassVar[Mapping[str, Any]]  # Keys for which only this value is implemented.
    hf_aliases: ClassVar[Mapping[str, str]] = {}  # Other names that `transformers` takes for keys.
    # What `transformers` takes for a key that a checkpoint lacks, which is not what null means.
    hf_defaults: ClassVar[Mapping[str, Any]] = {}
    hf_forces_tokenizer: ClassVar[bool] = False  # Whether AutoTokenizer ignores the saved class.
    dropouts: ClassVar[tuple[str, ...]]  # The fields that --dropout sets.
    learned_positions: ClassVar[bool] = False
    is_stock: ClassVar[bool] = True  # Otherwise it is a user's network, which only its code opens.
    new_model_fields: ClassVar[Mapping[str, Any]] = {}  # lmkiln's choices, where it has no config.
    # For estimates of memory:
    saves_transposed: ClassVar[bool] = False  # Whether its files have the matrices transposed.

    vocab_size: VocabSize
    context: Context  # The longest sequence that it is trained on, and so used with.
    layers: Layers
    width: Width
    heads: Heads
    feed_forward: FeedForward | None
    tied: bool
    norm_eps: Epsilon
    embedding_type: Literal["fp32", "bf16"] | None = None  # Of the embeddings and the LM head.
    objective: str | None = None  # The one that lmkiln last trained it with.
    weight_type: WeightType | None = None  # That of its saved weights. By default as in memory.
    fp32_weights: tuple[str, ...] = ()  # The names of those that are saved in fp32 all the same.
    input_field: str | None = None  # These two, if they were named for training.
    output_field: str | None = None
    match_thresholds: tuple[Cosine, ...] = ()  # Of its vectors, for pools of 1, 2, 4, … items.
    labels: tuple[str, ...] = ()  # Of a classifier.
    problem_type: ProblemType | None = None
    pooling: Pooling | None = None  # Of a model that embeds texts.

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
    def hf_respelt(cls, hf: Mapping[str, Any], source: str) -> dict[str, Any]:
        """A config.json with any spellings of the family's own turned into those of `hf_names`."""
        return {**hf}

    def check_padding(self, pad_id: int | None) -> None:
        """Refuses a tokenizer with whose padding `transformers` would compute something else."""
        return

    def hf_spelt(self, hf: dict[str, Any]) -> dict[str, Any]:
        """The inverse of `hf_respelt`, where a key means something else than its field."""
        return hf

    def hf_additions(self) -> dict[str, Any]:
        """Keys that a saved config.json needs besides the fields that are set."""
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
    def predicts_tokens(self) -> bool:
        return not (self.labels or self.pooling)

    @property
    def inner_width(self) -> int:
        return self.feed_forward or 4 * self.width

    @property
    def depth(self) -> int:
        return self.layers

    @property
    def summary(self) -> str:
        return (
            f"{self.model_type}, {self.depth} layers, width {self.width}, {self.heads} heads, "
            f"feed-forward {self.inner_width}, context {self.context}"
        )

    @property
    def most_dropout(self) -> float:
        return float(max(getattr(self, name) for name in self.dropouts))

    @property
    def embedding_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.embedding_type == "bf16" else torch.float32

    @property
    def has_induction_heads(self) -> bool:
        """Whether a new model is initialised with induction heads."""
        return False

    @property
    def embedding_weights(self) -> int:
        matrices = 1 if self.tied else 2
        return matrices * self.vocab_size * self.width

    @property
    @abstractmethod
    def hidden_weights(self) -> int:
        """The number of weights in the blocks' matrices."""

    @abstractmethod
    def block_flops(self, lengths: Lengths) -> float:
        """The FLOPs of training on an example: 6 for each weight and token, plus attention."""

    @abstractmethod
    def activations(self, lengths: Lengths, keeps_scores: bool) -> float:
        """How many values an example's backward pass needs."""


def even_head_size(fields: Mapping[str, Any]) -> int:
    return int(2 * max(1, fields["width"] // fields["heads"] // 2))


class Backbone(nn.Module, ABC):
    """Token ids to hidden states."""

    scales_output = False  # Whether it scales its output down for a tied LM head, as T5 does.

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = TokenEmbedding(config.vocab_size, config.width, config.embedding_dtype)

    @property
    def replay_key(self) -> Hashable:
        """All but the batch's shape that its path depends on; None if it cannot be replayed."""
        return None

    @abstractmethod
    def forward(self, batch: Packed) -> Tensor:
        """[N, W], or those of the batch's `wanted` tokens."""

    @abstractmethod
    def set_dropout(self, probability: float) -> None: ...

    @abstractmethod
    def initialise(self) -> None:
        """Draws the weights that training starts from."""

    def initialise_in_head(self, weight: Tensor, is_bias: bool, is_lm_head: bool) -> None:
        """Initialises a weight of the head. A zero LM head predicts a uniform distribution."""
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
