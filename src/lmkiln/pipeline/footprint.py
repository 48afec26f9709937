"""The memory and the disk that a run needs, by arithmetic; and what would fit where it does not."""

import math
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lmkiln.errors import UserError
from lmkiln.files import nearest_existing
from lmkiln.models.gpt2 import GPT2Config
from lmkiln.models.t5 import T5Config
from lmkiln.ops import memory
from lmkiln.ops.loss import chunk_rows
from lmkiln.pipeline import sizing
from lmkiln.pipeline.architecture import Architecture
from lmkiln.pipeline.costs import LONG_ROW, Work
from lmkiln.pipeline.recipe import ModelSettings, Recipe, with_settings
from lmkiln.pipeline.run_folder import RunFolder
from lmkiln.terminal import size_text

_WORD_BYTES = 46  # The list with its index, the sampler's odds, and Adagrad's sums.
_PROGRAM_BYTES = 300 * 2**20  # Python and PyTorch's CPU build.
_SLACK = 1.4  # For the backward pass's own tensors, and for gaps between freed ones.
_SAFE_SHARE = 0.8  # Of the memory, for what is advised.


@dataclass(frozen=True)
class Footprint:
    work: Work
    recipe: Recipe
    given: ModelSettings  # As the user gave them.

    def memory(self) -> dict[str, int]:
        """Bytes on one rank's device, by part."""
        work, train, config = self.work, self.recipe.train, self.work.config
        ranks, rows = work.backend.ranks.size, train.micro_batch or 1
        rows = min(rows, math.ceil((train.batch_size or rows * ranks) / ranks))
        share, is_cpu = (ranks if train.shard else 1), work.backend.device.type == "cpu"
        activations = rows * work.activation_bytes * _SLACK
        if train.activation_checkpointing:  # One block's, and each block's input.
            inputs = 4 * rows * sum(work.row) * config.depth * config.width
            activations = activations / config.depth + inputs
        scratch = 0.0
        if self.recipe.optimizer.name == "muon":  # It makes four copies of up to half the matrices.
            scratch = 8 * config.hidden_weights
        if isinstance(config, GPT2Config) and is_cpu:  # Its matrices are saved transposed.
            scratch = max(scratch, 4 * config.hidden_weights)
        parts = {
            "weights": work.table_bytes + 4 * work.dense_weights / share,
            "gradients": 4 * work.dense_weights / share,
            "optimizer": self._moment_bytes / share + scratch,
            "activations": activations,
            "loss": self._loss_bytes(rows * work.row.outputs),
            "words": _WORD_BYTES * config.vocab_size * bool(work.samples and is_cpu),
            "program": _PROGRAM_BYTES * is_cpu,
        }
        return {name: round(size) for name, size in parts.items()}

    @property
    def total(self) -> int:
        return sum(self.memory().values())

    @property
    def model_bytes(self) -> int:
        return self.work.table_bytes + 4 * self.work.dense_weights

    @property
    def checkpoint_bytes(self) -> int:
        return self.model_bytes + self._moment_bytes

    def disk(self, saves: float, epochs: float) -> int:
        """The most that the run folder holds. A new checkpoint is whole before an old one goes."""
        settings = self.recipe.checkpoint
        kept = settings.keep + (self.recipe.schedule.name == "wsd") + 1
        validations = self.recipe.train.validations or 0
        saves_start = bool(validations and self.given.start)
        kept += validations + saves_start > 1  # The best may be an older one.
        kept += int(epochs) * settings.every_epoch
        checkpoints = math.ceil(min(saves + saves_start, kept))
        return checkpoints * self.checkpoint_bytes + 2 * self.model_bytes

    def check_memory(self) -> None:
        backend, config = self.work.backend, self.work.config
        if not (total := memory.total_bytes(backend.device)) or self._needed <= total:
            return
        fitting = (
            next((flags for flags, other in kind if other._needed <= _SAFE_SHARE * total), None)
            for kind in self._remedies()
        )
        largest = max(parts := self.memory(), key=parts.__getitem__)
        advice = "; or ".join(filter(None, fitting)) or "a smaller model or vocabulary"
        raise UserError(
            f"A model of {config.layers} layers, width {config.width} and {config.vocab_size:,} "
            f"tokens needs about {size_text(self._needed)}, most of all for its {largest}, and the "
            f"device has {size_text(total)}. What would fit: {advice}."
        )

    def check_disk(self, folder: Path, saves: float, epochs: float) -> None:
        held = sum(path.stat().st_size for path in RunFolder(folder).checkpoints.glob("*/*"))
        free = shutil.disk_usage(nearest_existing(folder)).free
        if (needed := self.disk(saves, epochs) - held) <= free:
            return
        few = {"checkpoint.keep": 1, "checkpoint.every_epoch": False}
        least = replace(self, recipe=with_settings(self.recipe, few)).disk(saves, epochs) - held
        flags = "--set checkpoint.keep=1"
        flags += " --set checkpoint.every_epoch=false" * self.recipe.checkpoint.every_epoch
        advice = flags if least <= free else "a smaller model"
        raise UserError(
            f"{folder.absolute()}: the run needs about {size_text(needed)}{' more' * bool(held)} "
            f"of disk, in checkpoints of {size_text(self.checkpoint_bytes)}, and "
            f"{size_text(free)} is free. "
            f"What would fit: another --out, or {advice}."
        )

    @property
    def _needed(self) -> int:
        """CPU ranks share one memory, if they are on one machine."""
        is_shared = self.work.backend.device.type == "cpu"
        return self.total * ((is_shared and self.recipe.train.devices) or 1)

    @property
    def _moment_bytes(self) -> int:
        single = self.work.config.hidden_weights * (self.recipe.optimizer.name == "muon")
        return 8 * self.work.dense_weights - 4 * single

    def _loss_bytes(self, targets: float) -> float:
        """A chunk of logits, and a second gradient of the output layer."""
        work, config = self.work, self.work.config
        if work.samples or not targets:
            longest = LONG_ROW if isinstance(config, T5Config) else 1
            return _SLACK * 20 * longest * targets * (work.samples or 0)
        rows = min(targets, chunk_rows(config.vocab_size, work.backend.device))
        return config.vocab_size * (rows * work.backend.dtype.itemsize + 4 * config.width)

    def _remedies(self) -> Iterator[Iterable[tuple[str, "Footprint"]]]:
        """For each kind, from its mildest on: flags, and the run with them."""
        work, config = self.work, self.work.config

        def changed(key: str, value: object) -> Footprint:
            return replace(self, recipe=with_settings(self.recipe, {key: value}))

        def sharded(count: int) -> Footprint:
            backend = replace(work.backend, ranks=replace(work.backend.ranks, size=count))
            return replace(changed("train.shard", True), work=replace(work, backend=backend))

        def smaller() -> Iterator[tuple[str, Footprint]]:
            for layers, width in reversed([(2, 32), (2, 64), *sizing.SHAPES]):
                model = replace(self.given, layers=layers, width=width, context=config.context)
                with suppress(UserError):  # Its heads may not divide that width.
                    other = Architecture.from_settings(model, self.recipe.task)
                    made = other.config(1, 1, config.vocab_size)
                    made = replace(made, table_type=config.table_type)
                    flags = f"--set model.layers={layers} --set model.width={width}"
                    yield flags, replace(self, work=replace(work, config=made))

        recomputing = "train.activation_checkpointing"
        yield [("--set train.micro_batch=1", changed("train.micro_batch", 1))]
        yield [(f"--set {recomputing}=true", changed(recomputing, True))]
        if work.backend.device.type == "cuda":
            yield ((f"--devices {n} --set train.shard=true", sharded(n)) for n in (2, 4, 8))
        if not self.given.start:
            yield smaller()
