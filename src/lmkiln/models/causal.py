"""What the causal families share: one way to be called."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lmkiln.models.cache import LayerCache
from lmkiln.models.family import Lengths, ModelConfig, TokenModel
from lmkiln.settings import BelowOne, Count


@dataclass(frozen=True, kw_only=True)
class CausalConfig(ModelConfig):
    dropouts: ClassVar[tuple[str, ...]] = (
        "attention_dropout",
        "residual_dropout",
        "embedding_dropout",
    )

    positions: Count  # The most that the architecture takes.
    attention_dropout: BelowOne
    residual_dropout: BelowOne
    embedding_dropout: BelowOne
    isolate_documents: bool | None = None  # Whether packed documents are hidden from each other.

    @classmethod
    def hf_dependents(cls, hf: Mapping[str, Any]) -> dict[str, Any]:
        """Each layer sees all that came before. `transformers`' cache obeys these in any family."""
        window, positions = hf.get("sliding_window"), hf.get(cls.hf_names["positions"])
        covers = isinstance(window, int) and isinstance(positions, int) and window >= positions
        layers = len(hf["layer_types"]) if isinstance(hf.get("layer_types"), list) else 1
        return {
            "is_causal": True,
            "sliding_window": window if covers else None,
            "layer_types": ["full_attention"] * layers,
        }

    def block_flops(self, row: Lengths) -> float:
        return row.outputs * (6 * self.hidden_weights + 12 * self.layers * self.width * row.outputs)

    def activations(self, row: Lengths, keeps_scores: bool) -> float:
        values = 12.0 * self.width + 3 * self.inner_width  # For a token, in a layer.
        if keeps_scores:
            values += self.heads * row.outputs * (3 if self.attention_dropout else 1)
        return row.outputs * self.layers * values


class Dropouts(NamedTuple):
    attention: float = 0.0
    residual: float = 0.0
    embedding: float = 0.0


class Pass(NamedTuple):
    """What every block of a forward pass is told."""

    firsts: Tensor | None  # [B, T]: where each id's document begins, if they are kept apart.
    dropouts: Dropouts


class CausalModel(TokenModel):
    config: CausalConfig

    def __init__(self, config: CausalConfig) -> None:
        super().__init__(config)
        self.dropouts = Dropouts(*(getattr(config, name) for name in config.dropouts))

    def set_dropout(self, share: float) -> None:
        self.dropouts = Dropouts(share, share, share)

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
        places, firsts = torch.arange(start, start + ids.size(1), device=ids.device)[None], None
        if begins is not None:
            firsts = (places * begins).cummax(1).values  # [B, T]
            places = places - firsts
        given = Pass(firsts, self.dropouts if self.training else Dropouts())
        hidden = self.hidden_states(ids, places, given, cache or [None] * self.config.layers)
        if targets is not None:
            return self.head.loss(hidden, targets)
        return self.head(hidden[:, -1:] if cache else hidden)

    def new_cache(self, capacity: int) -> list[LayerCache]:
        return [LayerCache(capacity) for _ in range(self.config.layers)]

    @abstractmethod
    def hidden_states(
        self, ids: Tensor, places: Tensor, given: Pass, cache: Sequence[LayerCache | None]
    ) -> Tensor:
        """[B, T, W], for ids at [B or 1, T] `places`."""
