"""Tensors of which this process may hold only some rows, as under FSDP2."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Tensor) -> Tensor:
    """This rank's rows of a sharded tensor, or a plain tensor itself, detached."""
    tensor = tensor.detach()
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def chunk(count: int, number: int, chunks: int) -> range:
    """One of the parts of `count` things, as `torch.chunk` and FSDP2 cut them."""
    each = -(-count // chunks)
    return range(count)[number * each : (number + 1) * each]


def shard_count(tensor: Any) -> int:
    """A mesh's last dimension is that of the shards."""
    return int(tensor.device_mesh.shape[-1]) if is_sharded(tensor) else 1


def own_rows(tensor: Any) -> range:
    number = tensor.device_mesh.get_coordinate()[-1] if is_sharded(tensor) else 0
    return chunk(len(tensor), number, shard_count(tensor))


@contextmanager
def edited_whole(tensors: Sequence[Any]) -> Iterator[list[Tensor]]:
    """Yields the tensors whole, on the CPU. Every rank must make the same changes to them."""
    wholes = [(x.detach().full_tensor() if is_sharded(x) else x.detach()).cpu() for x in tensors]
    yield wholes
    for tensor, whole in zip(tensors, wholes, strict=True):
        if is_sharded(tensor) or not tensor.is_cpu:
            rows = own_rows(tensor)
            local(tensor).copy_(whole[rows.start : rows.stop])
