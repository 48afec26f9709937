"""Hashes of a user's examples. How much is read depends on the data alone, never on a timer."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lmkiln.ops.order import shuffled
from lmkiln.train.seeding import own_randomness, reseed

# A hash for each item or key of the examples, so that a random one does not hide the others.
Fields = dict[str, str]

# The most examples and bytes that are read: of a dataset in memory, and of any other.
_IN_MEMORY = 2**20, 2**32
_ON_DEMAND = 2**15, 2**27
_BLOCK_BYTES = 2**22
_NUMBERS = {int, float, bool}


def dataset_fields(dataset: Any, collate: Callable[[list[Any]], Any]) -> Fields:
    """Of a map-style dataset. Past the limits, of examples from all through it."""
    most_examples, most_bytes = _IN_MEMORY if _is_in_memory(dataset) else _ON_DEMAND
    if arrays := _arrays(dataset):
        return {str(n): _array_hash(array, most_bytes) for n, array in enumerate(arrays)}
    read = list.__getitem__ if isinstance(dataset, list) else type(dataset).__getitem__
    examples = (read(dataset, index) for index in _spread(len(dataset), most_examples))
    return example_fields(examples, collate, most_bytes)


def example_fields(
    examples: Iterable[Any], collate: Callable[[list[Any]], Any], most_bytes: float = _ON_DEMAND[1]
) -> Fields:
    """They are read under a fixed seed. `collate` sees into objects of unknown kinds."""
    hashes = defaultdict[str, Hash](Hash)
    size = 0
    with own_randomness():
        reseed("fingerprint")
        for example in examples:
            is_whole = True
            for name, value in _fields(example):
                size -= hashes[name].size
                is_whole &= hashes[name].add(value)
                size += hashes[name].size
            if not is_whole:
                size -= hashes["collated"].size
                hashes["collated"].add(collate([example]))
                size += hashes["collated"].size
            if size > most_bytes:
                break
    return {name: str(found) for name, found in hashes.items()}


class Hash:
    """Of numbers, text, tensors, arrays and nests of them."""

    def __init__(self) -> None:
        self._state = xxhash.xxh3_64()
        self.size = 0  # In bytes.

    def add(self, value: Any) -> bool:
        """False if the value holds an object of which only the type could be hashed."""
        if isinstance(value, Tensor):
            dense = value.detach().to_dense().cpu().resolve_conj().reshape(-1)
            self._write(f"{value.dtype}{tuple(value.shape)}".encode())
            if dense.stride() != (1,):
                dense = dense.clone(memory_format=torch.contiguous_format)
            self._write(dense.view(torch.uint8).numpy().data)
        elif isinstance(value, np.ndarray | np.generic):
            if value.dtype.hasobject:
                return self.add(value.tolist())
            self._write(f"{value.dtype.str}{value.shape}".encode() + value.tobytes())
        elif isinstance(value, Mapping):
            return self.add(sorted(value.items(), key=lambda item: str(item[0])))
        elif isinstance(value, tuple | list) and not set(map(type, value)) <= _NUMBERS:
            self._write(f"[{len(value)}".encode())
            results = [self.add(item) for item in value]
            return all(results)
        elif value is None or isinstance(value, str | bytes | int | float | tuple | list):
            self._write(repr(value).encode() + b",")
        else:  # Its repr may hold an address.
            self._write(type(value).__qualname__.encode())
            return False
        return True

    def _write(self, content: bytes | memoryview) -> None:
        self._state.update(content)
        self.size += len(content)

    def __str__(self) -> str:
        return self._state.hexdigest()


def hash_of(value: Any) -> str:
    found = Hash()
    found.add(value)
    return str(found)


def _fields(example: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(example, Mapping):
        return [(hash_of(str(key))[:6], value) for key, value in example.items()]
    if isinstance(example, tuple | list) and len(example) <= 8:  # A longer one is a sequence.
        return [(str(number), value) for number, value in enumerate(example)]
    return [("0", example)]


def _is_in_memory(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _is_in_memory(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return all(map(_is_in_memory, dataset.datasets))
    return isinstance(dataset, list) or type(dataset) is tuple or bool(_arrays(dataset))


def _arrays(dataset: Any) -> tuple[Any, ...]:
    """The tensors or arrays whose rows are the examples, if that is all that it is."""
    if type(dataset) is TensorDataset:
        return dataset.tensors
    return (dataset,) if isinstance(dataset, Tensor | np.ndarray) else ()


def _array_hash(array: Any, most_bytes: int) -> str:
    row_bytes = array.itemsize * math.prod(array.shape[1:])
    rows = max(1, _BLOCK_BYTES // max(1, row_bytes))
    found = Hash()
    for block in _spread(math.ceil(len(array) / rows), len(array)):
        found.add(array[block * rows : (block + 1) * rows])
        if found.size > most_bytes:
            break
    return str(found)


def _spread(count: int, most: int) -> Iterator[int]:
    """Indices below `count`, each once, in a fixed order of which any beginning is a sample."""
    positions = range(min(count, most))
    blocks = (positions[start : start + 2**12] for start in positions[:: 2**12])
    return itertools.chain.from_iterable(shuffled(x, count, 0)[1].tolist() for x in blocks)
