"""Writes and reads safetensors files, with no second copy of a large tensor in memory."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lmkiln.ops.embeddings import row_blocks


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Raises OSError, as any other write does."""
    try:
        save_file(
            {name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"}
        )
    except SafetensorError as error:
        raise OSError(None, str(error), str(path)) from error
    # safetensors makes its files private, whatever the umask; the folder's mode follows the umask.
    path.chmod(path.parent.stat().st_mode & 0o666)


@dataclass(frozen=True)
class StoredTensor:
    """Its file is mapped only while some rows are read: mapped pages count as memory in use."""

    path: Path
    name: str
    shape: torch.Size
    file: Any  # An open one, for a small tensor: opening a file takes a millisecond.

    def __getitem__(self, rows: slice) -> Tensor:
        with nullcontext(self.file) if self.file else safe_open(self.path, "pt") as file:
            return file.get_slice(self.name)[rows] if self.shape else file.get_tensor(self.name)


def read_tensors(path: Path) -> dict[str, StoredTensor]:
    file = safe_open(path, "pt")
    shapes = {name: torch.Size(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    return {
        name: StoredTensor(path, name, shape, file if shape.numel() < 2**20 else None)
        for name, shape in shapes.items()
    }


def copy_rows(target: Tensor, source: StoredTensor | Tensor, start: int = 0) -> None:
    """`target` stands for the source's rows from `start` on. Those that both have are copied."""
    if not target.ndim:
        target.copy_(source if isinstance(source, Tensor) else source[:])
        return
    low = max(0, start)
    high = min(source.shape[0], start + len(target))
    for block in row_blocks(high - low, target.shape[1:].numel()):
        first, stop = low + block.start, low + block.stop
        target[first - start : stop - start].copy_(source[first:stop])


def are_equal(first: StoredTensor | Tensor, second: StoredTensor | Tensor) -> bool:
    """For matrices."""
    return first.shape == second.shape and all(
        torch.equal(first[block].float(), second[block].float())
        for block in row_blocks(*first.shape)
    )
