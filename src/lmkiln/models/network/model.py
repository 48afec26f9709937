"""The config, the backbone and the head that stand around a user's network."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmkiln.config.ranges import Epsilon, FeedForward, Heads
from lmkiln.config.values import BelowOne, Natural
from lmkiln.models.decoder import DecoderConfig
from lmkiln.models.family import Backbone, Lengths
from lmkiln.models.heads import LMHead
from lmkiln.models.model import Model
from lmkiln.models.network import tracing
from lmkiln.models.network.tracing import Factory
from lmkiln.models.packed import Packed
from lmkiln.ops.cached_attention import SlotCache
from lmkiln.ops.loss import IGNORED
from lmkiln.ops.machine.compilation import Compilable
from lmkiln.ops.machine.hardware import moved
from lmkiln.ops.shards import is_sharded
from lmkiln.ops.softmax import Projection

_TRIAL_VOCAB_SIZE, _TRIAL_CONTEXT = 509, 64  # A prime is the size of no other layer.
_USUAL_WIDTH = 128
_TOKENS_A_CALL = 4096  # Without gradients.


@dataclass(frozen=True, kw_only=True)
class NetworkConfig(DecoderConfig):
    """Its sizes are read off the network, and serve only for planning."""

    model_type: ClassVar[str] = "lmkiln-network"
    hf_prefix: ClassVar[str] = "Network"
    hf_names: ClassVar[Mapping[str, str]] = {
        **DecoderConfig.hf_names,
        "positions": "max_position_embeddings",
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "isolate_documents": "isolate_documents",
        "other_weights": "other_weights",
        "keeps_logits": "keeps_logits",
        "code_name": "network_name",
        "code_hash": "network_hash",
    }
    hf_constants: ClassVar[Mapping[str, Any]] = {}
    is_stock: ClassVar[bool] = False
    learned_positions: ClassVar[bool] = True  # It may have them.

    other_weights: Natural  # Than those of the embedding matrix and the LM head.
    keeps_logits: bool
    code_name: str
    code_hash: str
    heads: Heads = 1
    feed_forward: FeedForward | None = None
    norm_eps: Epsilon = 1e-6
    attention_dropout: BelowOne = 0.0
    residual_dropout: BelowOne = 0.0
    embedding_dropout: BelowOne = 0.0

    @property
    def hidden_weights(self) -> int:
        return self.other_weights

    @property
    def summary(self) -> str:
        return f"{self.code_name}, width {self.width}, context {self.context}"

    def activations(self, lengths: Lengths, keeps_scores: bool) -> float:
        logits = 3 * self.vocab_size * lengths.outputs * self.keeps_logits
        return super().activations(lengths, keeps_scores) + logits


def described(factory: Factory, context: int | None) -> dict[str, Any]:
    """Keys of a config.json, from a trial network. One that is not causal is refused."""
    sizes = _TRIAL_VOCAB_SIZE, context or _TRIAL_CONTEXT
    network = tracing.built(factory, *sizes)
    found = tracing.trace(network, *sizes)
    tracing.check(network, *sizes)
    head = network.get_submodule(found.head_name) if found.head_name else None
    matrices = [x for part in (head, found.embedding) if part for x in part.parameters()]
    stacks = (x for x in network.modules() if isinstance(x, nn.ModuleList | nn.Sequential))
    depths = (sum(any(True for _ in layer.parameters()) for layer in stack) for stack in stacks)
    return {
        "model_type": NetworkConfig.model_type,
        "num_hidden_layers": max([1, *depths]),
        "hidden_size": matrices[0].size(1) if matrices else _USUAL_WIDTH,
        "tie_word_embeddings": head is None or len(set(matrices)) < len(matrices),
        "other_weights": sum(x.numel() for x in {*network.parameters()} - {*matrices}),
        "keeps_logits": tracing.without_head(network, found, sizes[1]) is None,
    }


class _Call(Compilable):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, ids: Tensor) -> Tensor:
        states: Tensor = tracing.logits_of(self.network(ids))
        return states


class Network(Backbone):
    """Its states are the logits themselves, where the LM head could not be taken out."""

    config: NetworkConfig

    def __init__(self, config: NetworkConfig, network: nn.Module, needs_full_context: bool) -> None:
        super().__init__(config)
        del self.embedding  # The network has its own.
        self.call = _Call(network)
        self._needs_full_context = needs_full_context

    @property
    def replay_key(self) -> Hashable:
        return () if getattr(self.call.network, "static_graph", False) else None

    def forward(self, batch: Packed, cache: SlotCache | None = None) -> Tensor:
        """A `cache` holds only ids: each new token computes its whole sequence again."""
        if cache:
            return self._last_states(batch, cache)
        if batch.is_ragged or (not self.training and self._is_sharded):
            states = self._by_length(batch)
        else:
            states = self._states(batch.ids.view(batch.rows, -1)).flatten(0, 1)
        return states if batch.wanted is None else states.index_select(0, batch.wanted)

    def set_dropout(self, probability: float) -> None:
        """That is the network's own affair."""

    def initialise(self) -> None:
        """It drew its weights as it was built."""

    def stored_name(self, name: str) -> str:
        return name.removeprefix("call.network.")

    def hf_views(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return dict(state)

    @property
    def _is_sharded(self) -> bool:
        return any(map(is_sharded, self.parameters()))

    def _states(self, ids: Tensor) -> Tensor:
        """[B, T, W] for [B, T]. No token sees the padding after it."""
        length = ids.size(1)
        if not self._needs_full_context:
            states: Tensor = self.call(ids)
            return states
        padded = F.pad(ids, (0, self.config.positions - length))
        is_whole = torch.is_grad_enabled() or self._is_sharded
        parts = [padded] if is_whole else padded.split(self._rows_a_call(padded.size(1)))
        return torch.cat([self.call(part)[:, :length].clone() for part in parts])

    def _rows_a_call(self, length: int) -> int:
        return max(1, _TOKENS_A_CALL // length)

    def _by_length(self, batch: Packed) -> Tensor:
        """The network has no mask between sequences, so each gets a row, among those of like
        length. Under FSDP2 every rank must make as many calls.
        """
        lengths, starts, device = batch.lengths, batch.starts, batch.ids.device
        parts, tokens = [], []
        for power in range(self.config.positions.bit_length() + 1):
            members = (2**power // 2 < lengths) & (lengths <= 2**power)
            if members.any():
                columns = torch.arange(int(lengths[members].max()))
                real = moved(columns < lengths[members, None], device)
                indices = moved(starts[members, None] + columns, device) * real
                parts.append(self._states(batch.ids[indices])[real])
                tokens.append(indices[real])
            elif self._is_sharded:
                parts.append(self._states(batch.ids[None, :1])[0, :0])
        return torch.cat(parts)[torch.cat(tokens).argsort()]

    def _last_states(self, batch: Packed, cache: SlotCache) -> Tensor:
        new = (x.view(batch.rows, -1) for x in (batch.ids, batch.positions))
        ids, lasts = cache.with_ids(self, *new), batch.positions[batch.wanted]
        rows = self._rows_a_call(ids.size(1))
        parts = zip(ids.split(rows), lasts.split(rows), strict=True)
        return torch.cat([self._states(part)[range(len(part)), own] for part, own in parts])


class _GivenLogits(nn.Identity):
    """An `OutputLayer` for states that are logits already."""

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -self.log_probs(logits, targets).sum()

    def log_probs(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -F.cross_entropy(logits.float(), targets, ignore_index=IGNORED, reduction="none")


class NetworkHead(LMHead):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        self.add_module("output", _GivenLogits())

    @property
    def projection(self) -> Projection:
        """The layer may have a bias, or spare rows."""
        return lambda states: self.output(states)[:, : self.config.vocab_size]


class NetworkModel(Model[Network, NetworkHead]):
    """Its tensors are stored under the names that they have in the network."""

    forward_changes_weights = True
    idle_parameters = None

    def __init__(self, config: NetworkConfig, factory: Factory) -> None:
        sizes = config.vocab_size, config.positions
        network = tracing.built(factory, *sizes)
        found = tracing.trace(network, *sizes)
        output = tracing.without_head(network, found, config.positions)
        super().__init__(Network(config, network, found.needs_full_context), NetworkHead(config))
        if output:
            self.head.output = output
        self._trace = found
        self.train()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def initialise(self) -> None:
        """The network drew its weights as it was built."""

    def stored_name(self, name: str) -> str:
        owner, _, inner = name.partition(".")
        if owner == "head":
            return f"{self._trace.head_name}.{inner.removeprefix('output.')}"
        return self.backbone.stored_name(inner)

    def hf_views(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Each tensor once, however many names it has."""
        kept = self.state_dict().keys()
        distinct = (name for name, _ in (*self.named_parameters(), *self.named_buffers()))
        return {x: state[x] for name in distinct if name in kept for x in [self.stored_name(name)]}

    def token_matrices(self) -> dict[str, Tensor]:
        layers = filter(None, [self._trace.embedding, self.get_output_embeddings()])
        weights = {x for layer in layers for x in layer.parameters()}
        return {
            self.stored_name(name): weight
            for name, weight in self.named_parameters()
            if weight in weights and len(weight) == self.config.vocab_size
        }

    def get_output_embeddings(self) -> nn.Module | None:
        """Without a last layer of its own, it must multiply by its embedding matrix."""
        if not isinstance(self.head.output, _GivenLogits):
            return self.head.output
        name = self._trace.head_name
        return self.backbone.call.network.get_submodule(name) if name else self._trace.embedding
