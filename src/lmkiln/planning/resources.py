"""The memory and the disk that a run needs, by arithmetic; and what would fit where it does not."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lmkiln.config.plan import PROGRAM_BYTES
from lmkiln.config.recipe import Recipe, with_settings
from lmkiln.errors import UserError
from lmkiln.models.family import Lengths
from lmkiln.ops.loss import chunk_rows
from lmkiln.planning import sizing, tuning
from lmkiln.planning.architecture import Architecture
from lmkiln.planning.costs import SequenceCost
from lmkiln.terminal import size_text

_WORD_BYTES = 46  # The list with its index, the sampler's probabilities, and Adagrad's sums.
_ID_BYTES = 32  # For each token of a step: its id, its position and its target, as they are made.
_THREAD_BYTES = 2**26  # The address space of a thread's stack and arena.
_SLACK = 1.4  # For the backward pass's own tensors, and for gaps between freed ones.
_SAFE_FRACTION = 0.8  # Of the memory, for what is advised.


@dataclass(frozen=True)
class Resources:
    cost: SequenceCost
    recipe: Recipe  # What it leaves unset is taken at its smallest.
    architecture: Architecture  # As the user gave it.

    def memory(self) -> dict[str, int]:
        """Bytes on one rank's device, by part."""
        cost, config = self.cost, self.cost.config
        train = self.recipe.train
        ranks, is_cpu = cost.hardware.ranks, cost.hardware.is_cpu
        shards = ranks if train.shard else 1
        sequences = train.micro_batch or 1
        own_batch = math.ceil(train.batch_size / ranks) if train.batch_size else sequences
        sequences = min(sequences, own_batch)
        activations = sequences * cost.activation_bytes * _SLACK
        if train.activation_checkpointing:  # One block's, and each block's input.
            inputs = 4 * sequences * sum(cost.lengths) * config.depth * config.width
            activations = activations / config.depth + inputs
        scratch = 0.0
        if self.recipe.optimizer.name == "muon":  # It makes four copies of up to half the matrices.
            scratch = 8 * min(config.hidden_weights, cost.dense_weights)
        parts = {
            "weights": cost.sparse_bytes + cost.frozen_bytes + 4 * cost.dense_weights / shards,
            "gradients": 4 * cost.dense_weights / shards,
            "optimizer": self._moment_bytes / shards + scratch,
            "activations": activations,
            "loss": self._loss_bytes(sequences * cost.lengths.outputs),
            "batch": _ID_BYTES * own_batch * sum(cost.lengths) if is_cpu else 0,
            "saving": max(0, self._saving_bytes - scratch),  # No update runs while it is in use.
            "words": _WORD_BYTES * config.vocab_size if cost.samples and is_cpu else 0,
            "program": PROGRAM_BYTES if is_cpu else 0,
        }
        if cost.lora_rank and cost.base_type == "int8":  # They are loaded in bf16 first.
            later = sum(parts[name] for name in ("gradients", "optimizer", "activations", "loss"))
            parts["loading"] = max(0, config.hidden_weights - later) if is_cpu else 0
        return {name: round(size) for name, size in parts.items()}

    @property
    def total(self) -> int:
        return sum(self.memory().values())

    @property
    def model_bytes(self) -> int:
        config = self.cost.config
        merged = (
            4 * (config.hidden_weights + config.embedding_weights) if self.cost.lora_rank else 0
        )
        return merged + self._trained_bytes

    @property
    def checkpoint_bytes(self) -> int:
        return self._trained_bytes + self._moment_bytes

    @property
    def fits(self) -> bool:
        """With room to spare."""
        return not self._shortage(_SAFE_FRACTION)

    @property
    def _trained_bytes(self) -> int:
        return self.cost.sparse_bytes + 4 * self.cost.dense_weights

    def disk(self, saves: float, epochs: float) -> int:
        """The most that the run folder holds. A new checkpoint is whole before an old one goes."""
        settings = self.recipe.checkpoint
        kept = settings.keep + (self.recipe.schedule.name == "wsd") + 1
        validations = self.recipe.train.validations or 0
        saves_start = bool(validations and self.architecture.settings.start)
        kept += validations + saves_start > 1  # The best may be an older one.
        kept += int(epochs) * settings.every_epoch
        if settings.every and settings.keep_periodic:
            kept += math.ceil(saves)
        checkpoints = math.ceil(min(saves + saves_start, kept))
        return checkpoints * self.checkpoint_bytes + 2 * self.model_bytes

    def check_memory(self) -> None:
        if not (shortage := self._shortage(1.0)):
            return
        config = self.cost.config
        fitting = (
            next((flags for flags, other in kind if not other._shortage(_SAFE_FRACTION)), None)
            for kind in self._remedies()
        )
        advice = "; or ".join(filter(None, fitting)) or "a smaller model, vocabulary or context"
        if (limit := self.cost.hardware.process_limit) and limit.name in shortage:
            advice += f"; or a higher {limit.name}"
        raise UserError(
            f"A model of {config.layers} layers, width {config.width} and {config.vocab_size:,} "
            f"tokens, at a context of {config.context:,}, {shortage}. What would fit: {advice}."
        )

    def check_disk(self, folder: Path, held: int, free: int, saves: float, epochs: float) -> None:
        """`folder` has `held` bytes of checkpoints already, on a disk with so many `free`."""
        if (needed := self.disk(saves, epochs) - held) <= free:
            return
        few = {
            "checkpoint.keep": 1,
            "checkpoint.every_epoch": False,
            "checkpoint.keep_periodic": False,
        }
        least = replace(self, recipe=with_settings(self.recipe, few)).disk(saves, epochs) - held
        flags = "--set checkpoint.keep=1"
        if self.recipe.checkpoint.every_epoch:
            flags += " --set checkpoint.every_epoch=false"
        if self.recipe.checkpoint.every and self.recipe.checkpoint.keep_periodic:
            flags += " --set checkpoint.keep_periodic=false"
        more = " more" if held else ""
        advice = flags if least <= free else "a smaller model"
        raise UserError(
            f"{folder.absolute()}: the run needs about {size_text(needed)}{more} "
            f"of disk, in checkpoints of {size_text(self.checkpoint_bytes)}, and "
            f"{size_text(free)} is free. "
            f"What would fit: another --out, or {advice}."
        )

    def _shortage(self, fraction: float) -> str | None:
        """What is lacking, if the run may take only this fraction of the memory."""
        hardware = self.cost.hardware
        parts = self.memory()
        largest = f"most of all for its {max(parts, key=parts.__getitem__)}"
        # CPU ranks share one memory, if they are on one machine.
        needed = self.total * ((hardware.is_cpu and self.recipe.train.devices) or 1)
        if hardware.memory_bytes and needed > fraction * hardware.memory_bytes:
            has = size_text(hardware.memory_bytes)
            return f"needs about {size_text(needed)}, {largest}, and the device has {has}"
        if limit := hardware.process_limit:
            more = self.total - parts["program"] + _THREAD_BYTES
            if more > fraction * limit.free:
                allowed = f"{limit.name} allows {size_text(limit.size)}"
                return f"needs about {size_text(limit.used + more)}, {largest}, and {allowed}"
        return None

    @property
    def _saving_bytes(self) -> int:
        """Tensors are written from where they are, unless their shards must be joined."""
        cost = self.cost
        if cost.lora_rank or not cost.hardware.is_cpu:  # Any copies are small, or on the host.
            return 0
        return self.model_bytes if self.recipe.train.shards_over(cost.hardware.ranks) else 0

    @property
    def _moment_bytes(self) -> int:
        """Adam keeps two fp32 moments a weight, and Muon one."""
        under_muon = self.cost.config.hidden_weights if self.recipe.optimizer.name == "muon" else 0
        return 8 * self.cost.dense_weights - 4 * min(under_muon, self.cost.dense_weights)

    def _loss_bytes(self, targets: float) -> float:
        """A chunk of logits, and a second gradient of the LM head."""
        cost, config = self.cost, self.cost.config
        if cost.samples or not targets:
            return _SLACK * 20 * cost.padding_factor * targets * (cost.samples or 0)
        rows = min(targets, chunk_rows(config.vocab_size, cost.hardware.device))
        gradient = 0 if cost.lora_rank else 4 * config.width
        return config.vocab_size * (rows * cost.hardware.activation_size + gradient)

    def _remedies(self) -> Iterator[Iterable[tuple[str, "Resources"]]]:
        """For each way to save memory, mildest first: its flags, and the resources with them."""
        cost, config = self.cost, self.cost.config

        def changed(key: str, value: object) -> Resources:
            return replace(self, recipe=with_settings(self.recipe, {key: value}))

        def sharded(count: int) -> Resources:
            hardware = replace(cost.hardware, ranks=count)
            return replace(changed("train.shard", True), cost=replace(cost, hardware=hardware))

        def smaller() -> Iterator[tuple[str, Resources]]:
            for layers, width in reversed([(2, 32), (2, 64), *sizing.SHAPES]):
                model = replace(
                    self.architecture.settings, layers=layers, width=width, context=config.context
                )
                with suppress(UserError):  # Its heads may not divide that width.
                    other = replace(self.architecture, settings=model)
                    made = other.config(1, 1, config.vocab_size)
                    made = replace(made, embedding_type=config.embedding_type)
                    flags = f"--set model.layers={layers} --set model.width={width}"
                    yield flags, replace(self, cost=replace(cost, config=made))

        def shorter() -> Iterator[tuple[str, Resources]]:
            for shift in range(1, config.context.bit_length() - 3):
                context = config.context >> shift
                lengths = Lengths(*(length / 2**shift for length in cost.lengths))
                cut = replace(cost, config=replace(config, context=context), lengths=lengths)
                yield f"--context {context}", replace(self, cost=cut)

        recomputing = "train.activation_checkpointing"
        yield [("--set train.micro_batch=1", changed("train.micro_batch", 1))]
        if batch_size := self.recipe.train.batch_size:
            halves = (batch_size >> shift for shift in range(1, batch_size.bit_length()))
            yield ((f"--batch-size {n}", changed("train.batch_size", n)) for n in halves)
        yield [(f"--set {recomputing}=true", changed(recomputing, True))]
        if self.architecture.settings.start:
            yield (
                (f"--lora {rank} --set lora.base_type={kind}", replace(self, cost=adapted))
                for kind in ("bf16", "int8")
                for rank in [cost.lora_rank or tuning.RANK]
                for adapted in [replace(cost, lora_rank=rank, base_type=kind)]
            )
        if self.architecture.defaults.fills_context:
            yield shorter()
        if cost.hardware.device == "cuda":
            yield ((f"--devices {n} --set train.shard=true", sharded(n)) for n in (2, 4, 8))
        if not self.architecture.settings.start:
            yield smaller()
