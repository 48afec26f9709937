"""FSDP2 (after ZeRO: Rajbhandari et al., 2020) and activation checkpointing, block by block."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lmkiln.train.backend import Backend
from lmkiln.train.optim.parameters import base_weights
from lmkiln.train.optim.sparse import SparseEmbeddings


def shard(model: nn.Module, backend: Backend, shards: int) -> None:
    """Cuts each weight into `shards`. With more ranks than that, each group of so many holds a
    copy, and only gradients pass between the groups: hybrid sharding (Zhao et al., 2023).

    A model on the meta device then gets memory for this rank's shards, which it must fill. It is
    one of lmkiln's, so under bf16 its weights and gradients travel in that type.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # A second to import.

    is_empty = next(model.parameters()).is_meta
    is_narrow = is_empty and backend.precision == "bf16"
    policy = MixedPrecisionPolicy(torch.bfloat16 if is_narrow else None, cast_forward_inputs=False)
    whole: set[Any] = {x.weight for x in SparseEmbeddings(model, backend.ranks).records.values()}
    for weight in whole if is_empty else ():  # Their owners know them by identity.
        filled = torch.empty_like(weight, device=backend.device)
        torch.utils.swap_tensors(weight, nn.Parameter(filled, requires_grad=False))
    whole |= base_weights(model)
    mesh = backend.ranks.mesh(backend.device, shards)
    for part in (*_blocks(model), model):
        fully_shard(part, mesh=mesh, mp_policy=policy, ignored_params=whole)
    if is_empty:
        model.to_empty(device=backend.device)


@contextmanager
def root_unsharded(model: Any) -> Iterator[None]:
    """Within it, the parts of a sharded model can be called without its own `forward`, as decoding
    does. Blocks still gather their weights one at a time. It is for work without gradients.
    """
    model.forward = lambda: None  # FSDP2 takes the first module that is called for the root.
    try:
        with torch.no_grad():
            model()
    finally:
        del model.forward
    model.unshard()
    yield
    model.reshard()


def recompute_activations(model: nn.Module, fraction: float) -> None:
    """Activation checkpointing (Chen et al., 2016) of an evenly spread fraction of the blocks."""
    from torch.utils.checkpoint import checkpoint

    def run(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*arguments, **keywords)
        return checkpoint(forward, *arguments, use_reentrant=False, **keywords)

    for number, block in enumerate(_blocks(model)):
        if math.ceil(fraction * (number + 1)) > math.ceil(fraction * number):
            block.forward = functools.partial(run, block.forward)


def _blocks(model: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of layers that have weights."""
    for child in model.children():
        if not isinstance(model, nn.ModuleList | nn.Sequential) or isinstance(child, nn.ModuleList):
            yield from _blocks(child)
        elif any(True for _ in child.parameters()):
            yield child
