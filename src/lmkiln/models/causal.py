"""What the causal families share: one way to be called, and to map to Hugging Face's layout."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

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
    head: OutputLayer

    def forward(
        self, ids: Tensor, targets: Tensor | None = None, cache: Sequence[LayerCache] | None = None
    ) -> Tensor:
        """For [B, T] ids: with `targets`, the summed loss; otherwise logits, [B, T, V].

        With a `cache`, the ids continue those in it, and only the last one's logits are computed.
        """
        start = cache[0].length if cache else 0
        hidden = self.hidden_states(ids, start, cache or [None] * self.config.layers)
        if targets is not None:
            return self.head.loss(hidden, targets)
        return self.head(hidden[:, -1:] if cache else hidden)

    def new_cache(self) -> list[LayerCache]:
        return [LayerCache(self.config.context) for _ in range(self.config.layers)]

    def get_output_embeddings(self) -> nn.Module:
        """The name is `transformers`'. The optimizer asks it to tell the head from other layers."""
        return self.head

    @abstractmethod
    def hidden_states(self, ids: Tensor, start: int, cache: Sequence[LayerCache | None]) -> Tensor:
        """[B, T, W], for ids whose first is at position `start`."""

    @abstractmethod
    def initialise(self) -> None:
        """Draws the weights that training starts from."""

    @abstractmethod
    def hf_views(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Views of a state dict in `transformers`' names and shapes, to save or to load into."""
