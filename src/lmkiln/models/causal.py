"""What the causal families share: one way to be called, and to map to Hugging Face's layout."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lmkiln.models.cache import LayerCache
from lmkiln.ops.loss import OutputLayer
from lmkiln.settings import BelowOne, Count, Positive


@dataclass(frozen=True, kw_only=True)
class CausalConfig:
    """A family's subclass adds fields, and gives the defaults that `transformers` has."""

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    hf_names: ClassVar[Mapping[str, str]]  # The key in config.json for each field.
    hf_constants: ClassVar[Mapping[str, Any]]  # Keys for which only this value is implemented.
    learned_positions: ClassVar[bool] = False

    vocab_size: Count
    positions: Count  # The most that the architecture takes.
    context: Count  # The most that it is trained on, and so used with.
    layers: Count
    width: Count
    heads: Count
    feed_forward: Count | None
    tied: bool
    norm_eps: Positive
    attention_dropout: BelowOne
    residual_dropout: BelowOne
    embedding_dropout: BelowOne
    isolate_documents: bool | None = None  # Whether packed documents are hidden from each other.

    @classmethod
    def implied(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        """What `transformers` takes for keys that a config.json lacks, given those it has."""
        return {}

    @property
    def inner_width(self) -> int:
        return self.feed_forward or 4 * self.width

    @property
    def block_weights(self) -> int:
        """The size of one block's matrices."""
        raise NotImplementedError

    @property
    def weights(self) -> int:
        """The size of all matrices and token tables."""
        return self.layers * self.block_weights + (2 - self.tied) * self.vocab_size * self.width

    @property
    def flops_a_token(self) -> int:
        """Of a training step: 6 for each weight in a matmul, and attention over the context."""
        weights = self.layers * self.block_weights + self.vocab_size * self.width
        return 6 * weights + 12 * self.layers * self.width * self.context


class CausalModel(nn.Module, ABC):
    forward_changes_weights = False  # So a checkpoint can be written from them during a pass.
    config: CausalConfig
    embedding: nn.Embedding
    head: OutputLayer

    def forward(
        self,
        ids: Tensor,
        targets: Tensor | None = None,
        cache: Sequence[LayerCache] | None = None,
        begins: Tensor | None = None,
    ) -> Tensor:
        """For [B, T] ids: with `targets`, the summed loss; otherwise logits, [B, T, V].

        With a `cache`, the ids continue those in it, and only the last one's logits are computed.
        Without one, [B, T] `begins` may mark ids that begin a document and see nothing before.
        """
        start = cache[0].length if cache else 0
        places, unseen = torch.arange(start, start + ids.size(1), device=ids.device)[None], None
        if begins is not None:
            firsts = (places * begins).cummax(1).values  # [B, T]
            unseen = (places[:, None] < firsts[:, :, None])[:, None]  # [B, 1, T, T]
            places = places - firsts
        hidden = self.hidden_states(ids, places, unseen, cache or [None] * self.config.layers)
        if targets is not None:
            return self.head.loss(hidden, targets)
        return self.head(hidden[:, -1:] if cache else hidden)

    def new_cache(self, capacity: int | None = None) -> list[LayerCache]:
        return [LayerCache(capacity or self.config.context) for _ in range(self.config.layers)]

    def token_tables(self) -> dict[str, Tensor]:
        """The weights that have a row for each token."""
        return {"embedding.weight": self.embedding.weight, "head.weight": self.head.weight}

    def get_output_embeddings(self) -> nn.Module:
        """The name is `transformers`'. The optimizer asks it to tell the head from other layers."""
        return self.head

    @abstractmethod
    def hidden_states(
        self, ids: Tensor, places: Tensor, unseen: Tensor | None, cache: Sequence[LayerCache | None]
    ) -> Tensor:
        """[B, T, W], for ids at [B or 1, T] `places`. `unseen` is as attention takes it."""

    @abstractmethod
    def initialise(self) -> None:
        """Draws the weights that training starts from."""

    @abstractmethod
    def hf_views(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Views of a state dict in `transformers`' names and shapes, to save or to load into."""
