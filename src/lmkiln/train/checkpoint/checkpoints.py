"""Checkpoints on disk. A folder `step-N` is renamed into place when it is whole and durable.

rank-R.safetensors  The rows that rank R held, and its callbacks' tensors. What is not sharded
                        is in rank 0's. Of several sharded copies, only the first is saved.
state.json          The format, whose it is, why it was saved, and each rank's other state.
checksums.json      The 64-bit XXH3 hash of each of the others.
"""

import itertools
import json
import re
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from lmkiln.config.training import CheckpointSettings
from lmkiln.errors import UserError
from lmkiln.files import check_format, flush, read_json, remove, write_json
from lmkiln.ops.tensor_files import JoinedTensor, StoredTensor, copy_rows, read_tensors
from lmkiln.terminal import warn

FORMAT = 2  # Version 1 does not say whose it is.


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name.rpartition("-")[2])

    @property
    def draft(self) -> Path:
        """The temporary folder that the ranks write. Its name is fixed, so all ranks know it."""
        return self.path.with_name(f".{self.path.name}.tmp")

    def commit(self, state: Mapping[str, Any], checksums: Mapping[str, str]) -> None:
        """`checksums` are those of the ranks' files, which are already durable in the draft."""
        path = self.draft / "state.json"
        path.write_text(json.dumps({"format": FORMAT, **state}), encoding="utf-8")
        write_json(self.draft / "checksums.json", {**checksums, path.name: seal(path)})
        self.draft.rename(self.path)
        flush(self.path.parent)

    def state(self) -> dict[str, Any]:
        return read_json(self.path / "state.json")

    def tags(self) -> list[str]:
        try:
            return list(self.state().get("tags", []))
        except UserError:
            return []

    def owner(self) -> dict[str, Any]:
        """What identifies its run, data and tokenizer. Empty in version 1."""
        return dict(self.state().get("owner", {}))

    def damage(self) -> str | None:
        """What is wrong with the files, if anything is."""
        try:
            checksums = read_json(self.path / "checksums.json")
            for name in {*checksums, "state.json", *(path.name for path in self._shards())}:
                if checksum(self.path / name) != checksums.get(name):
                    return f"{name} does not match its checksum"
        except (UserError, FileNotFoundError):
            return "a file is missing or cannot be read"
        if (found := self.state()["format"]) != 1:
            check_format(self.path, found, FORMAT)
        return None

    def load_into(self, tensors: Mapping[str, Tensor], first_rows: Mapping[str, int]) -> None:
        """Fills each tensor with its rows, from however many ranks' files hold them."""
        shards = self._open()
        self._check_holds(shards, tensors, first_rows)
        for name, tensor in tensors.items():
            start = first_rows.get(name, 0)  # From the start of the next file's rows.
            for stored in [shard[name] for shard in shards if name in shard]:
                copy_rows(tensor, stored, start)
                start -= stored.shape[0] if stored.shape else 0

    def check_tensors(
        self, tensors: Mapping[str, Tensor], first_rows: Mapping[str, int], others: str
    ) -> None:
        """Raises unless it holds exactly these, apart from names that begin with `others`."""
        shards = self._open()
        self._check_holds(shards, tensors, first_rows)
        stored = {name for shard in shards for name in shard if not name.startswith(others)}
        if unused := stored - tensors.keys():
            raise self.mismatch(f"holds the tensor {min(unused)}, which this run has no use for")

    def mismatch(self, fault: str) -> UserError:
        return UserError(
            f"{self.path}: {fault}. Use the model and callbacks that it was saved with, restore "
            "the checkpoint, or begin a new run in another folder."
        )

    def tensors(self, prefix: str) -> dict[str, JoinedTensor]:
        """Those whose names begin with `prefix`, named without it. None has been read yet."""
        shards = self._open()
        names = sorted({name for shard in shards for name in shard if name.startswith(prefix)})
        return {
            name.removeprefix(prefix): JoinedTensor([x[name] for x in shards if name in x])
            for name in names
        }

    def _check_holds(
        self,
        shards: list[dict[str, StoredTensor]],
        tensors: Mapping[str, Tensor],
        first_rows: Mapping[str, int],
    ) -> None:
        shapes = {name: [x[name].shape for x in shards if name in x] for name in tensors}
        filled = {(x.data_ptr(), x.shape) for name, x in tensors.items() if shapes[name]}
        for name, tensor in tensors.items():
            if not shapes[name]:  # A tied weight is stored under one of its names.
                if (tensor.data_ptr(), tensor.shape) not in filled:
                    raise self.mismatch(f"lacks the tensor {name}")
            elif not _fits(shapes[name], tensor, first_rows.get(name)):
                raise self.mismatch(f"its tensor {name} has another shape than the model's")

    def _shards(self) -> list[Path]:
        paths = self.path.glob("rank-*.safetensors")
        return sorted(paths, key=lambda path: (len(path.name), path.name))

    def _open(self) -> list[dict[str, StoredTensor]]:
        if not (paths := self._shards()):
            raise UserError(f"{self.path}: not on this machine. All ranks need the run folder.")
        return list(map(read_tensors, paths))


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.folder / f"step-{step}")

    def all(self) -> list[Checkpoint]:
        """The oldest first."""
        paths = (path for path in self.folder.glob("*") if re.fullmatch(r"step-\d+", path.name))
        return sorted(map(Checkpoint, paths), key=lambda checkpoint: checkpoint.step)

    def earlier(self) -> list[Checkpoint]:
        """The best of shorter budgets, from past the step that the longer one went back to."""
        return list(map(Checkpoint, sorted(self.folder.glob("earlier-*-step-*"))))

    def set_aside(self, checkpoint: Checkpoint) -> None:
        """Makes it one of `earlier`, which frees its step's name."""
        paths = (self.folder / f"earlier-{n}-{checkpoint.path.name}" for n in itertools.count(1))
        checkpoint.path.rename(next(path for path in paths if not path.exists()))
        flush(self.folder)

    def newest_whole(self) -> Checkpoint | None:
        """Sets damaged ones aside, with a notice. If all are, changes nothing and raises."""
        damaged = []
        for checkpoint in reversed(self.all()):
            if damage := checkpoint.damage():
                damaged.append((checkpoint.path, damage))
                continue
            for path, damage in damaged:
                warn(f"{path} is damaged: {damage}. Falling back to step {checkpoint.step:,}.")
                shutil.rmtree(aside := path.with_name(f"damaged-{path.name}"), ignore_errors=True)
                path.rename(aside)
            return checkpoint
        if damaged:
            path, damage = damaged[0]
            raise UserError(
                f"{path} is damaged: {damage}, and no earlier checkpoint is whole. Restore one, or "
                f"remove {self.folder} to train from the start."
            )
        return None

    def prune(self, settings: CheckpointSettings, best_step: int | None) -> None:
        checkpoints = self.all()
        tags = {checkpoint: checkpoint.tags() for checkpoint in checkpoints}
        stable = [checkpoint for checkpoint in checkpoints if "stable" in tags[checkpoint]]
        for checkpoint in checkpoints[: -settings.keep]:
            if not (
                checkpoint.step == best_step
                or checkpoint in stable[-1:]
                or "epoch" in tags[checkpoint]
                or (settings.keep_periodic and "periodic" in tags[checkpoint])
            ):
                remove(checkpoint.path)


def _fits(shapes: Collection[torch.Size], tensor: Tensor, first_row: int | None) -> bool:
    """Whether parts of these shapes make up the tensor; with `first_row`, that it is a shard of."""
    if any(len(shape) != tensor.ndim or shape[1:] != tensor.shape[1:] for shape in shapes):
        return False
    if not tensor.ndim:
        return True
    rows = sum(shape[0] for shape in shapes)
    return rows == len(tensor) if first_row is None else rows >= first_row + len(tensor)


def seal(path: Path) -> str:
    """Makes a file durable, and returns its checksum."""
    flush(path)
    return checksum(path)


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    block = memoryview(bytearray(2**22))
    with path.open("rb", buffering=0) as stream:
        while size := stream.readinto(block):
            digest.update(block[:size])
    return digest.hexdigest()
