"""A model's weights as one safetensors file, or as several with an index."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from lmkiln.errors import UserError
from lmkiln.files import atomic, flush, read_json, write_json
from lmkiln.ops.tensor_files import write_weights

WEIGHTS, SHARDS = "model.safetensors", "model.safetensors.index.json"

_FILE_BYTES = 2**31  # A file is larger only if it holds one tensor.


def write_weight_files(
    folder: Path, tensors: Mapping[str, Any], types: Mapping[str, torch.dtype]
) -> None:
    """They replace any that are there. While several are being renamed the folder has no index, so
    a kill cannot leave a model that is partly old and partly new.
    """
    sizes = {name: tensor.shape.numel() * types[name].itemsize for name, tensor in tensors.items()}
    groups = _grouped(sizes)
    count = len(groups)
    files = [f"model-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)]
    files = files if count > 1 else [WEIGHTS]
    with ExitStack() as renaming:
        for file, names in zip(files, groups, strict=True):
            draft = renaming.enter_context(atomic(folder / file))
            write_weights(draft, {name: tensors[name] for name in names}, types)
            flush(draft)
        (folder / SHARDS).unlink(missing_ok=True)
    if count > 1:
        weight_map = {name: x for x, names in zip(files, groups, strict=True) for name in names}
        metadata = {"total_size": sum(sizes.values())}
        write_json(folder / SHARDS, {"metadata": metadata, "weight_map": weight_map})
    for path in [folder / WEIGHTS, *folder.glob("model-*-of-*.safetensors")]:
        if path.name not in files:
            path.unlink(missing_ok=True)


def _grouped(sizes: Mapping[str, int]) -> list[list[str]]:
    groups: list[list[str]] = [[]]
    filled = 0
    for name, size in sizes.items():
        if filled and filled + size > _FILE_BYTES:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += size
    return groups


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UserError(f'{index}: "weight_map" is missing.')
    return sorted({Path(str(name)).name for name in weight_map.values()})
