"""The weights in a user's module: hashing them, finding them in a run, and leaving the best."""

from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from lmkiln.errors import UserError
from lmkiln.files import atomic
from lmkiln.models.io.weight_files import WEIGHTS
from lmkiln.ops.shards import is_sharded, local, own_rows
from lmkiln.ops.tensor_files import copy_rows, in_memory, read_tensors, write_tensors
from lmkiln.run.folder import RunFolder
from lmkiln.train.checkpoint.checkpoints import Checkpoints
from lmkiln.train.checkpoint.state import MODEL
from lmkiln.train.progress import Callback, Progress
from lmkiln.train.supervised.fingerprints import hash_of
from lmkiln.train.supervised.wrappers import plain_name


def fingerprint(model: nn.Module, buffers: bool = False) -> str:
    tensors = named_tensors(model) if buffers else dict(model.named_parameters())
    return hash_of({name: local(tensor) for name, tensor in tensors.items()})


def are_saved_in(model: nn.Module, folder: RunFolder) -> bool:
    """Whether the module's parameters are those of one of the run's models or checkpoints."""
    parameters = {name: local(weight) for name, weight in model.named_parameters()}
    return any(
        all(_same(saved.get(_key(model, name, saved)), x) for name, x in parameters.items())
        for saved in _saved_weights(folder)
    )


def save(model: nn.Module, weights: Mapping[str, Any], path: Path) -> None:
    """Under the keys of the plain network, however the model is wrapped."""
    path.parent.mkdir(exist_ok=True)
    with atomic(path) as draft:
        write_tensors(draft, {plain_name(model, name): x for name, x in in_memory(weights).items()})


def load(model: nn.Module, path: Path) -> None:
    """From a file of whole tensors. Every rank calls it, and takes its rows of sharded ones."""
    saved = read_tensors(path)
    for name, tensor in named_tensors(model).items():
        first_row = own_rows(tensor).start if is_sharded(tensor) else 0
        copy_rows(local(tensor), saved[_key(model, name, saved)], first_row)


class BestWeights(Callback):
    """For a run that saves nothing: a copy, on the host, of this rank's best validated weights."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._copies: dict[str, Tensor] = {}

    def start(self, progress: Progress) -> None:
        self.after_step(progress)  # The starting weights may have been validated.

    def after_step(self, progress: Progress) -> None:
        if progress.best_step != progress.step:
            return
        self._copies.clear()
        if progress.done < 1:
            for name, tensor in named_tensors(self._model).items():
                self._copies[name] = local(tensor).to("cpu", copy=True)

    def restore(self) -> None:
        """Where no copy was needed, the last weights are the best."""
        tensors = named_tensors(self._model)
        for name, copy in self._copies.items():
            local(tensors[name]).copy_(copy)


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Each parameter and persistent buffer once, as a checkpoint holds them."""
    persistent = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
    return {**dict(model.named_parameters()), **buffers}


def _key(model: nn.Module, name: str, saved: Container[str]) -> str:
    """A checkpoint, and a model that an earlier lmkiln saved, have the wrappers' names too."""
    return name if name in saved else plain_name(model, name)


def _same(saved: Tensor | None, live: Tensor) -> bool:
    return saved is not None and saved.dtype == live.dtype and torch.equal(saved, live.cpu())


def _saved_weights(folder: RunFolder) -> Iterator[Mapping[str, Tensor]]:
    """Damaged files are passed over."""
    for path in (folder.model / WEIGHTS, *folder.path.glob(f"previous/*/model/{WEIGHTS}")):
        with suppress(OSError, SafetensorError):
            yield {name: stored[:] for name, stored in read_tensors(path).items()}
    for checkpoint in Checkpoints(folder.checkpoints).all():
        with suppress(OSError, SafetensorError, UserError):
            yield in_memory(checkpoint.tensors(MODEL))
