"""Parameter groups, by the type of the module that owns each, never by its name."""

from typing import Literal

from torch import Tensor, nn

Kind = Literal["matrix", "embedding", "head", "vector"]
Weights = dict[str, Tensor]

_EMBEDDINGS = nn.Embedding, nn.EmbeddingBag
_NORMS = nn.LayerNorm, nn.RMSNorm  # Their gains may have several dimensions.
_CONVOLUTIONS = nn.modules.conv._ConvNd, nn.Bilinear


def stored_name(model: nn.Module, name: str) -> str:
    """What a checkpoint calls a tensor: by default its name in the module."""
    return str(getattr(model, "stored_name", str)(name))


def stored_parameters(model: nn.Module) -> Weights:
    """Each parameter once, by its stored name. If the model has stored names, the embedding and
    the head come first: the order decides how sums round, so moving a module must not change it.
    """
    weights: Weights = {stored_name(model, name): x for name, x in model.named_parameters()}
    if not hasattr(model, "stored_name"):
        return weights
    names = sorted(weights, key=lambda name: not name.startswith(("embedding.", "head.")))
    return {name: weights[name] for name in names}


def base_weights(model: nn.Module) -> set[Tensor]:
    """The frozen ones under an adapter. They are neither saved nor sharded."""
    is_adapted = not getattr(model, "stores_frozen_weights", True)
    return {weight for weight in model.parameters() if is_adapted and not weight.requires_grad}


def parameter_kinds(model: nn.Module) -> dict[Kind, Weights]:
    """The trainable ones, by name. A "matrix" is the weight of a hidden matmul or convolution."""
    heads = output_weights(model)
    embeddings = {part.weight for part in model.modules() if isinstance(part, _EMBEDDINGS)}
    if heads & embeddings:  # A tied embedding has a head's scale, and so have those added to it.
        heads |= embeddings
    matrices = {
        weight
        for part in model.modules()
        for weight in part.parameters(recurse=False)
        if _multiplies(part, weight)
    }
    kinds: dict[Kind, Weights] = {"matrix": {}, "embedding": {}, "head": {}, "vector": {}}
    for name, weight in stored_parameters(model).items():
        if not weight.requires_grad:
            continue
        if weight in heads and weight.ndim > 1:
            kinds["head"][name] = weight
        elif weight in embeddings:
            kinds["embedding"][name] = weight
        else:
            kinds["matrix" if weight in matrices else "vector"][name] = weight
    return kinds


def count_weights(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def output_weights(model: nn.Module) -> set[Tensor]:
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return set(head.parameters()) if head else set()


def _multiplies(owner: nn.Module, weight: Tensor) -> bool:
    """A parameter that a module holds beside its layers is a position embedding or the like."""
    if isinstance(owner, _CONVOLUTIONS):
        return weight.ndim > 1
    is_layer = isinstance(owner, nn.MultiheadAttention) or not any(True for _ in owner.children())
    return weight.ndim == 2 and is_layer and not isinstance(owner, _NORMS)
