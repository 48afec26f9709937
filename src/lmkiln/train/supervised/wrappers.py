"""Sees through the modules that `torch.compile` and PyTorch's parallelism wrap a network in."""

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

PARALLEL = DataParallel, DistributedDataParallel


def unwrapped(module: nn.Module) -> nn.Module:
    inner = (child for name, child in module.named_children() if _wraps(module, name))
    child = next(inner, None)
    return module if child is None else unwrapped(child)


def plain_name(model: nn.Module, name: str) -> str:
    """What a tensor would be called if neither the model nor any part of it were wrapped."""
    *path, leaf = name.split(".")
    kept, module = [], model
    for part in path:
        if not _wraps(module, part):
            kept.append(part)
        module = getattr(module, part)
    return ".".join([*kept, leaf])


def _wraps(module: nn.Module, child: str) -> bool:
    return child == "_orig_mod" or (child == "module" and isinstance(module, PARALLEL))
