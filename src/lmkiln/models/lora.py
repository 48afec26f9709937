"""LoRA as a transform of a loaded model, and the merging of its updates into whole weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lmkiln.models.model import Model
from lmkiln.ops.embeddings import TokenEmbedding, TrainedRows
from lmkiln.ops.linear import Linear
from lmkiln.ops.lora import LoRALinear
from lmkiln.ops.loss import OutputLayer
from lmkiln.ops.shards import local, own_rows

# How the stored names of a layer's tensors end, in place of "weight".
A, B, ROW_IDS, ROW_VALUES = "lora_a", "lora_b", "trained_rows.ids", "trained_rows.values"


def add_lora(
    model: Model[Any, Any], rank: int, scale: float, tokens: Sequence[int], quantises: bool = False
) -> None:
    """Freezes the model, and adapts every linear layer of its backbone.

    The embeddings of `tokens`, and their rows of the LM head, are trained in full.
    """
    model.requires_grad_(False)
    if model.head.is_trained_with_adapter:
        model.head.requires_grad_()
    model.stores_frozen_weights = False
    for parent in list(model.backbone.modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, Linear):
                setattr(parent, name, LoRALinear(layer, rank, scale, quantises))
    by_weight: dict[Tensor, TrainedRows] = {}  # Tied matrices share theirs.
    for module in list(model.modules()) if tokens else ():
        if isinstance(module, TokenEmbedding | OutputLayer):
            if module.weight not in by_weight:
                by_weight[module.weight] = TrainedRows(module.weight, tokens)
            module.trained_rows = by_weight[module.weight]


@dataclass(frozen=True)
class MergedWeight:
    """A frozen matrix with what was learnt for it. Only the rows that are asked for are made."""

    weight: Tensor
    row_scales: Tensor | None = None
    update: tuple[Tensor, Tensor] | None = None  # B times the scale, and A.
    trained_rows: tuple[Tensor, Tensor] | None = None  # Ids, and their values.
    is_transposed: bool = False

    dtype = torch.float32
    ndim = 2

    @property
    def shape(self) -> torch.Size:
        return self.weight.T.shape if self.is_transposed else self.weight.shape

    def t(self) -> "MergedWeight":
        return replace(self, is_transposed=not self.is_transposed)

    def own_part(self) -> "MergedWeight":
        """This rank's rows, where the weight is sharded."""
        own, update, trained = own_rows(self.weight), self.update, self.trained_rows
        return replace(
            self,
            weight=local(self.weight),
            update=(update[0][own.start : own.stop], update[1]) if update else None,
            trained_rows=(trained[0] - own.start, trained[1]) if trained else None,
        )

    def __getitem__(self, block: slice) -> Tensor:
        rows, columns = (slice(None), block) if self.is_transposed else (block, slice(None))
        merged = self.weight.detach()[rows, columns].to("cpu", torch.float32, copy=True)
        if self.row_scales is not None:
            merged *= self.row_scales[rows].cpu()
        if self.update:
            merged.addmm_(self.update[0][rows], self.update[1][:, columns])
        if self.trained_rows:
            ids, values = self.trained_rows
            wanted = range(len(self.weight))[rows]
            inside = (ids >= wanted.start) & (ids < wanted.stop)
            merged[ids[inside] - wanted.start] = values[inside][:, columns]
        return merged.T if self.is_transposed else merged


def frozen_weights(model: Model[Any, Any]) -> dict[str, Tensor]:
    """By their stored names. Unlike a state dict, this may be asked for during a step."""
    return {
        model.stored_name(name): weight
        for name, weight in model.named_parameters(remove_duplicate=False)
        if not name.endswith((A, B, ROW_VALUES))
    }


def merged_state(
    model: Model[Any, Any], learnt: Mapping[str, Tensor], scale: float
) -> dict[str, Any]:
    """The stored state of the plain model. `learnt` is what a checkpoint has of the adapter.

    `model` has the frozen weights, with or without an adapter of its own.
    """
    layers = {model.stored_name(f"{name}.weight"): x for name, x in model.named_modules() if name}
    state: dict[str, Any] = {}
    for name, weight in frozen_weights(model).items():
        stem = name.removesuffix("weight")
        state[name] = weight.detach()
        if name in learnt:
            state[name] = learnt[name]
        elif stem + A in learnt:
            update = scale * learnt[stem + B].cpu(), learnt[stem + A].cpu()
            state[name] = MergedWeight(weight, getattr(layers[name], "row_scales", None), update)
        elif stem + ROW_IDS in learnt:
            rows = learnt[stem + ROW_IDS].cpu(), learnt[stem + ROW_VALUES].cpu()
            state[name] = MergedWeight(weight, trained_rows=rows)
        elif weight.dtype != torch.float32:  # It is saved in the base's type, not the one held.
            state[name] = MergedWeight(weight)
    return state


@torch.no_grad()
def merge_into(model: Model[Any, Any], learnt: Mapping[str, Tensor], scale: float) -> None:
    """Adds an adapter to the weights of a plain model."""
    weights = frozen_weights(model)
    for name, merged in merged_state(model, learnt, scale).items():
        if isinstance(merged, MergedWeight):
            local(merged.weight).copy_(merged.own_part()[:])
        elif name in learnt:
            own = own_rows(weights[name])
            local(weights[name]).copy_(merged[own.start : own.stop])
