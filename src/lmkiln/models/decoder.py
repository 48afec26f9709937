"""The config fields and the forward pass that all decoder-only families have in common."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from lmkiln.config.ranges import Context
from lmkiln.config.values import BelowOne
from lmkiln.models.family import Backbone, Lengths, ModelConfig
from lmkiln.models.packed import Packed
from lmkiln.ops.attention import causal_attention
from lmkiln.ops.cached_attention import SlotCache
from lmkiln.ops.machine import native
from lmkiln.ops.norm import LayerNorm, RMSNorm
from lmkiln.ops.segments import Segments


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(ModelConfig):
    kind: ClassVar[str] = "decoder"
    hf_suffix: ClassVar[str] = "ForCausalLM"
    dropouts: ClassVar[tuple[str, ...]] = (
        "attention_dropout",
        "residual_dropout",
        "embedding_dropout",
    )

    positions: Context  # The longest sequence that the architecture takes.
    attention_dropout: BelowOne
    residual_dropout: BelowOne
    embedding_dropout: BelowOne
    isolate_documents: bool | None = None  # Whether packed documents are hidden from each other.

    @classmethod
    def hf_dependents(cls, hf: Mapping[str, Any]) -> dict[str, Any]:
        """All layers have full attention. `transformers`' cache obeys these in any family."""
        window, positions = hf.get("sliding_window"), hf.get(cls.hf_names["positions"])
        covers = isinstance(window, int) and isinstance(positions, int) and window >= positions
        layers = len(hf["layer_types"]) if isinstance(hf.get("layer_types"), list) else 1
        return {
            "is_causal": True,
            "sliding_window": window if covers else None,
            "layer_types": ["full_attention"] * layers,
        }

    @property
    def windows(self) -> list[int | None]:
        """For each layer, how many tokens a query sees, if it has a sliding window."""
        return [None] * self.layers

    def block_flops(self, lengths: Lengths) -> float:
        # A query sees half of a sequence on average, and nearly all of a short window.
        spans = (min(lengths.outputs, 2 * (window or lengths.outputs)) for window in self.windows)
        attention = 12 * self.width * sum(spans)
        return lengths.outputs * (6 * self.hidden_weights + attention)

    def activations(self, lengths: Lengths, keeps_scores: bool) -> float:
        values = 12.0 * self.width + 3 * self.inner_width  # For a token, in a layer.
        if keeps_scores:
            values += self.heads * lengths.outputs * (3 if self.attention_dropout else 1)
        return lengths.outputs * self.layers * values


class Dropouts(NamedTuple):
    attention: float = 0.0
    residual: float = 0.0
    embedding: float = 0.0


class BlockInputs(NamedTuple):
    """The inputs that are the same for every block of a forward pass."""

    firsts: Tensor | None  # [B, T]: where each token's sequence begins, if a row holds several.
    dropouts: Dropouts
    distinct: Tensor | None = None  # As in `Packed`. The blocks then have only those tokens.
    copied_from: Tensor | None = None
    segments: Segments | None = None  # In place of those three, without lmkiln's kernels.
    cached: tuple[SlotCache, Tensor] | None = None  # In decoding, with the [B, T] positions.

    def attend(
        self,
        layer: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None = None,
        scale: float | None = None,
    ) -> Tensor:
        """Causal attention within each sequence, for [B, T, H, D] of that `layer`."""
        dropout_p = self.dropouts.attention
        if self.segments is not None:
            return self.segments.attend(q, k, v, dropout_p, window, scale)
        if self.copied_from is not None:
            q, k, v = (x[0].index_select(0, self.copied_from)[None] for x in (q, k, v))
        if self.cached:
            cache, positions = self.cached
            q, k, v = (x.reshape(*positions.shape, *x.shape[2:]) for x in (q, k, v))
            attended = cache.attend(layer, (q, k, v), positions, window, scale)
        else:
            attended = causal_attention(q, k, v, dropout_p, self.firsts, window, scale)
        if self.distinct is None:
            return attended
        return attended.flatten(0, 1).index_select(0, self.distinct)[None]


class Decoder(Backbone):
    config: DecoderConfig
    norm: RMSNorm | LayerNorm  # The last.

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self.dropouts = Dropouts(*(getattr(config, name) for name in config.dropouts))

    @property
    def replay_key(self) -> Hashable:
        return self.dropouts

    def set_dropout(self, probability: float) -> None:
        self.dropouts = Dropouts(probability, probability, probability)

    def forward(self, batch: Packed, cache: SlotCache | None = None) -> Tensor:
        """With a `cache`, each row of the batch is one sequence, and continues its slot there."""
        ids = batch.ids.view(batch.rows, -1)  # [B, T]
        positions = batch.positions.view(batch.rows, -1)
        inputs = BlockInputs(None, self.dropouts if self.training else Dropouts())
        sharing = batch.distinct, batch.copied_from
        if cache:
            inputs = BlockInputs(None, inputs.dropouts, *sharing, cached=(cache, positions))
        elif batch.is_ragged and not native.takes(self.norm.weight):
            inputs = inputs._replace(segments=Segments(batch.host_ends, ids.device, *sharing))
        elif len(batch.ends) == batch.rows:
            positions = positions[:1]  # All rows have the same.
        else:
            firsts = torch.arange(ids.size(1), device=ids.device) - positions
            inputs = BlockInputs(firsts, inputs.dropouts, *sharing)
        wanted = batch.wanted
        if batch.copied_from is not None:
            ids, positions = batch.ids[None, batch.distinct], batch.positions[None, batch.distinct]
            wanted = batch.copied_from if wanted is None else batch.copied_from[wanted]
        hidden = self.hidden_states(ids, positions, inputs)
        return (
            hidden.flatten(0, 1) if wanted is None else hidden.flatten(0, 1).index_select(0, wanted)
        )

    @abstractmethod
    def hidden_states(self, ids: Tensor, positions: Tensor, inputs: BlockInputs) -> Tensor:
        """[B, T, W], for ids at [B or 1, T] `positions`."""
