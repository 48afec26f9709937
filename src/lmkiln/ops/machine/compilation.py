"""Compilation, block by block: equal blocks share one graph, so depth adds no compile time."""

import functools
import importlib.util
import os
import shutil
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from lmkiln.terminal import warn


class Compilable(nn.Module):
    """Marks the parts of a model that are worth compiling."""


def obstacle(device: torch.device) -> str | None:
    """Why nothing can be compiled here, if that is so."""
    if device.type == "mps":
        return "PyTorch's compiler is a prototype on Apple GPUs"
    if device.type == "cuda":
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed"
        if torch.cuda.get_device_capability(device) < (7, 0):
            return "this GPU is too old for Triton"
        compiler = os.environ.get("CC", "gcc")
    else:
        compiler = os.environ.get(
            "CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
        )
    if shutil.which(compiler) is None:
        return f"there is no C++ compiler ({compiler} was not found)"
    return None


class TrainingCompiler:
    """Compiles a model's `Compilable` parts, or else all of it, for training steps alone.

    Validation and sampling stay uncompiled: each of their shapes would cost another compilation.
    If compiling fails, it says so once and all parts run uncompiled.

    Where `dropout_varies`, probabilities are passed as tensors. Each float would get its own graph.
    """

    def __init__(
        self, model: nn.Module, shapes_vary: bool = False, dropout_varies: bool = False
    ) -> None:
        self.active = True
        self._dropout_varies = dropout_varies
        self._shapes_vary = shapes_vary
        parts: list[nn.Module] = [part for part in model.modules() if isinstance(part, Compilable)]
        for part in parts or [model]:
            part.forward = self._wrap(part)

    def _wrap(self, part: nn.Module) -> Callable[..., Any]:
        from torch._dynamo.exc import ShortenTraceback  # Importing the compiler takes seconds.

        plain = part.forward
        compiled = torch.compile(plain, dynamic=self._shapes_vary)

        def forward(*arguments: Any, **keywords: Any) -> Any:
            if self.active and part.training:
                given = arguments
                if self._dropout_varies:
                    device = arguments[0].device
                    given = tree_map_only(float, lambda x: _as_tensor(x, device), arguments)
                try:
                    return compiled(*given, **keywords)
                except ShortenTraceback as error:  # Any failure of the backend, Triton's too.
                    self.active = False
                    cause = getattr(error, "inner_exception", error)
                    reason = str(cause).strip().partition("\n")[0]
                    warn(f"Running uncompiled, which is slower: compiling failed ({reason}).")
            return plain(*arguments, **keywords)

        return forward


@functools.cache
def _as_tensor(value: float, device: torch.device) -> torch.Tensor:
    return torch.full((), value, device=device)
