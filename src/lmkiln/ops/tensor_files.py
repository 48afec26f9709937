"""Writes and reads safetensors files, with no second copy of a large tensor in memory."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lmkiln.errors import UserError
from lmkiln.ops.embeddings import row_blocks
from lmkiln.ops.shards import local, own_rows

_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
# A user's network may have buffers of these.
_TYPES |= {"F64": torch.float64, "C64": torch.complex64, "BOOL": torch.bool, "U8": torch.uint8}
_TYPES |= {"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Raises OSError, as any other write does."""
    try:
        save_file(
            {name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"}
        )
    except SafetensorError as error:
        found = re.search(r"os error (\d+)", str(error))
        code = int(found[1]) if found and os.name == "posix" else None
        raise OSError(code, os.strerror(code) if code else str(error), str(path)) from error
    # safetensors makes its files private, whatever the umask; the folder's mode follows the umask.
    path.chmod(path.parent.stat().st_mode & 0o666)


def write_weights(path: Path, tensors: Mapping[str, Any], types: Mapping[str, torch.dtype]) -> None:
    """Writes each tensor in its type, a block of rows at a time. So anything serves as a tensor
    that has a `shape` and gives a slice of its rows.
    """
    codes = {dtype: code for code, dtype in _TYPES.items()}
    names = sorted(tensors, key=lambda name: (-types[name].itemsize, name))  # So all are aligned.
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name in names:
        shape, dtype = tensors[name].shape, types[name]
        end = start + shape.numel() * dtype.itemsize
        header[name] = {"dtype": codes[dtype], "shape": list(shape), "data_offsets": [start, end]}
        start = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            tensor = tensors[name] if tensors[name].shape else tensors[name][None]
            for rows in row_blocks(tensor.shape[0], tensor.shape[1:].numel()):
                block = _converted(tensor[rows], types[name], name)
                stream.write(block.flatten().view(torch.uint8).numpy().data)


def _converted(values: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    converted = values.detach().to("cpu", dtype).contiguous()
    if dtype == torch.float16 and converted.isinf().any() and not values.isinf().any():
        raise UserError(f"{name}: has weights that are too large for fp16. Save it in bf16.")
    return converted


@dataclass(frozen=True)
class StoredTensor:
    """Its file is never mapped: a mapping counts as memory in use, and in full under `ulimit`."""

    path: Path
    name: str
    shape: torch.Size
    offset: int  # Of its first byte in the file.
    file: Any  # Opened by safetensors, which reads a whole tensor for any slice of it.

    @property
    def dtype(self) -> torch.dtype | None:
        """None for a rare one."""
        return _TYPES.get(self.file.get_slice(self.name).get_dtype())

    def __getitem__(self, rows: slice) -> Tensor:
        dtype = self.dtype
        if dtype is None or len(self.shape) < 2:
            whole: Tensor = self.file.get_tensor(self.name)
            return whole[rows] if self.shape else whole
        wanted = range(self.shape[0])[rows]
        tensor = torch.empty(len(wanted), *self.shape[1:], dtype=dtype, device="cpu")
        with self.path.open("rb") as stream:
            stream.seek(self.offset + wanted.start * self.shape[1:].numel() * dtype.itemsize)
            size = stream.readinto(tensor.flatten().view(torch.uint8).numpy().data)
        if size != tensor.nbytes:
            raise UserError(f"{self.path}: was cut short while it was being read. Try again.")
        return tensor


@dataclass(frozen=True)
class JoinedTensor:
    """The shards of a tensor, in their files. Only the rows that are asked for are read."""

    parts: Sequence[StoredTensor]
    is_transposed: bool = False

    @property
    def dtype(self) -> torch.dtype | None:
        return self.parts[0].dtype

    @property
    def shape(self) -> torch.Size:
        first = self.parts[0].shape
        whole = [sum(part.shape[0] for part in self.parts), *first[1:]] if first else []
        return torch.Size(reversed(whole) if self.is_transposed else whole)

    def t(self) -> "JoinedTensor":
        return replace(self, is_transposed=len(self.shape) == 2 and not self.is_transposed)

    def __getitem__(self, rows: slice) -> Tensor:
        if not self.shape:
            return self.parts[0][:]
        if self.is_transposed:
            return torch.cat([part[:][:, rows] for part in self.parts]).T
        wanted, start = range(self.shape[0])[rows], 0
        pieces = []
        for part in self.parts:
            pieces.append(part[max(0, wanted.start - start) : max(0, wanted.stop - start)])
            start += part.shape[0]
        return torch.cat(pieces) if pieces[1:] else pieces[0]


def in_memory(tensors: Mapping[str, JoinedTensor | Tensor]) -> dict[str, Tensor]:
    return {name: x if isinstance(x, Tensor) else x[:] for name, x in tensors.items()}


@dataclass(frozen=True)
class Target:
    """The first rows of a tensor, to be loaded. Of a sharded one, this rank reads only its own."""

    held: Tensor
    first_row: int
    rows: int
    is_transposed: bool = False

    @classmethod
    def of(cls, tensor: Tensor, rows: int | None = None) -> "Target":
        if not tensor.ndim:
            return cls(tensor, 0, 0)
        rows = len(tensor) if rows is None else min(rows, len(tensor))
        first_row = min(own_rows(tensor).start, rows)
        return cls(local(tensor)[: rows - first_row], first_row, rows)

    @property
    def shape(self) -> torch.Size:
        whole = [self.rows, *self.held.shape[1:]] if self.held.ndim else []
        return torch.Size(reversed(whole) if self.is_transposed else whole)

    def t(self) -> "Target":
        return replace(self, is_transposed=self.held.ndim == 2 and not self.is_transposed)

    def load(self, source: StoredTensor | Tensor) -> None:
        if not self.is_transposed:
            copy_rows(self.held, source, self.first_row)
            return
        for block in row_blocks(*source.shape):
            self.held.T[block].copy_(source[block].narrow(1, self.first_row, len(self.held)))


def read_tensors(path: Path) -> dict[str, StoredTensor]:
    file = safe_open(path, "pt", backend="pread")  # It checks the header against the file.
    with path.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    tensors = {}
    for name in file.offset_keys():
        shape, (offset, _) = header[name]["shape"], header[name]["data_offsets"]
        tensors[name] = StoredTensor(path, name, torch.Size(shape), start + offset, file)
    return tensors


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
