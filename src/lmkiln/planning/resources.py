"""The memory and the disk that a run needs, by arithmetic; and what would fit where it does not."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lmkiln.config.plan import PROGRAM_BYTES
from lmkiln.config.recipe import Recipe, with_settings
from lmkiln.config.training import MOST_REPLAYED_WEIGHTS, MUON_ROUND
from lmkiln.errors import UserError
from lmkiln.models.family import Lengths
from lmkiln.ops.loss import chunk_rows
from lmkiln.planning import sizing, tuning
from lmkiln.planning.architecture import Architecture
from lmkiln.planning.costs import SequenceCost
from lmkiln.planning.layout import Layout, layouts
from lmkiln.terminal import size_text

_WORD_BYTES = 46  # The list with its index, the sampler's probabilities, and Adagrad's sums.
_ID_BYTES = 32  # For each token of a step: its id, its position and its target, as they are made.
_SAVING_BYTES = 2**25  # Weights are converted and written a block of rows at a time.
_THREAD_BYTES = 2**26  # The address space of a thread's stack and arena.
# On a GPU: its driver's context, and the workspaces of cuBLAS and NCCL.
_PROGRAM_BYTES = {"cpu": PROGRAM_BYTES, "mps": PROGRAM_BYTES, "cuda": 2**30}
_FULL_TOKENS = 4096  # A GPU's micro-batch of fewer leaves it waiting, for launches or for weights.
_SLACK = 1.4  # For the backward pass's own tensors, and for gaps between freed ones.
_SAFE_FRACTION = 0.8  # Of the memory, for what is advised.


@dataclass(frozen=True)
class Resources:
    cost: SequenceCost
    recipe: Recipe  # An unset micro-batch is taken at its smallest. The layout is the cost's.
    architecture: Architecture  # As the user gave it.

    def memory(self, micro_batch: int | None = None) -> dict[str, int]:
        """Bytes on one rank's device, by part."""
        cost, config = self.cost, self.cost.config
        train = self.recipe.train
        ranks, is_cpu = cost.hardware.ranks, cost.hardware.is_cpu
        shards = cost.layout.shards
        sequences = micro_batch or train.micro_batch or 1
        own_batch = math.ceil(train.batch_size / ranks) if train.batch_size else sequences
        sequences = min(sequences, own_batch)
        parts = {
            "weights": cost.sparse_bytes + cost.frozen_bytes + 4 * cost.dense_weights / shards,
            "gradients": 4 * cost.dense_weights / shards,
            "optimizer": self._moment_bytes / shards,
            "activations": self._activation_bytes(sequences, is_whole=sequences == own_batch),
            "loss": self._loss_bytes(sequences * cost.lengths.outputs),
            "update": self._update_bytes,
            "communication": self._communication_bytes,
            "batch": _ID_BYTES * own_batch * sum(cost.lengths) if is_cpu else 0,
            "saving": min(self.model_bytes, _SAVING_BYTES) if is_cpu else 0,
            "words": _WORD_BYTES * config.vocab_size if cost.samples and is_cpu else 0,
            "program": _PROGRAM_BYTES[cost.hardware.device],
        }
        if cost.lora_rank and cost.base_type == "int8":  # They are loaded in bf16 first.
            later = sum(parts[name] for name in ("gradients", "optimizer", "activations", "loss"))
            parts["loading"] = max(0, config.hidden_weights - later) if is_cpu else 0
        return {name: round(size) for name, size in parts.items()}

    def laid_out(self) -> "Resources":
        """In the quickest layout that fits, or else in the one that takes least memory."""
        cost = self.cost
        options = [
            replace(self, cost=replace(cost, layout=layout))
            for layout in layouts(self.recipe.train, cost.hardware, bool(cost.lora_rank))
        ]
        filling = math.ceil(_FULL_TOKENS / sum(cost.lengths))
        wanted = self.recipe.train.micro_batch or (1 if cost.hardware.is_cpu else filling)
        fitting = (x for x in options if not x._shortage(_SAFE_FRACTION, wanted))
        least = min(x.total for x in options)
        # A little memory is not worth time.
        frugal = [x for x in options if x.total < 1.05 * least]
        barely = (x for x in frugal if not x._shortage(1.0))
        return next(fitting, None) or next(barely, frugal[-1])

    def micro_batch(self, sequences: int) -> int:
        """For a rank that has so many in a step. On a GPU, the largest that fits."""
        if self.cost.hardware.is_cpu:
            return self.cost.micro_batch(sequences)
        sizes = range(1, sequences + 1)
        most = bisect_left(sizes, True, key=lambda size: bool(self._shortage(_SAFE_FRACTION, size)))
        return self.cost.micro_batch(sequences, max(1, most))

    @property
    def total(self) -> int:
        return sum(self.memory().values())

    @property
    def model_bytes(self) -> int:
        config = self.cost.config
        if not self.cost.lora_rank:
            return self._trained_bytes
        size = 2 if config.weight_type in ("bf16", "fp16") else 4  # The merged model's.
        return size * (config.hidden_weights + config.embedding_weights) + self._trained_bytes

    @property
    def host_bytes(self) -> int:
        """On a machine with GPUs: a save copies their state to it, and a model that is not sharded
        is loaded there first.
        """
        cost, config = self.cost, self.cost.config
        ranks, shards = cost.hardware.host_ranks, cost.layout.shards
        saved = self.checkpoint_bytes * min(ranks, shards) // shards
        built = 0 if shards > 1 and not cost.lora_rank else cost.frozen_bytes + self._trained_bytes
        if cost.lora_rank and cost.base_type == "int8":  # It is loaded in bf16.
            built = built * ranks + config.hidden_weights
        return max(saved, built) + ranks * _PROGRAM_BYTES["cuda"]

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
            self._check_host()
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

    def _check_host(self) -> None:
        if (held := self.cost.hardware.host_memory_bytes) and self.host_bytes > held:
            raise UserError(
                f"Loading and saving need about {size_text(self.host_bytes)} of the machine's own "
                f"memory, and it has {size_text(held)}. Ask for more, as with Slurm's --mem=0."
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

    def _shortage(self, fraction: float, micro_batch: int | None = None) -> str | None:
        """What is lacking, if the run may take only this fraction of the memory."""
        hardware = self.cost.hardware
        parts = self.memory(micro_batch)
        total = sum(parts.values())
        largest = f"most of all for its {max(parts, key=parts.__getitem__)}"
        needed = total * (hardware.host_ranks if hardware.is_cpu else 1)  # They share its memory.
        if hardware.memory_bytes and needed > fraction * hardware.memory_bytes:
            has = size_text(hardware.memory_bytes)
            return f"needs about {size_text(needed)}, {largest}, and the device has {has}"
        if limit := hardware.process_limit:
            more = total - parts["program"] + _THREAD_BYTES
            if more > fraction * limit.free:
                allowed = f"{limit.name} allows {size_text(limit.size)}"
                return f"needs about {size_text(limit.used + more)}, {largest}, and {allowed}"
        return None

    def _activation_bytes(self, sequences: int, is_whole: bool) -> float:
        cost, config = self.cost, self.cost.config
        hardware, (shards, recomputed) = cost.hardware, cost.layout
        # A CPU's heap also keeps what a block's backward pass and a validation have freed.
        slack = _SLACK + (2.5 / config.depth if hardware.is_cpu else 0)
        is_small = cost.dense_weights <= MOST_REPLAYED_WEIGHTS and hardware.ranks == 1
        repeats = is_whole and self.architecture.defaults.fills_context
        if is_small and repeats and hardware.has_kernels:
            slack += 1  # A replayed step keeps its memory, so validation needs its own.
        kept = sequences * cost.activation_bytes * slack
        is_cast = hardware.precision != "fp32" and not (hardware.has_kernels or cost.lora_rank)
        if is_cast and (shards == 1 or cost.gathered_size == 4):  # Autocast's copies of weights.
            kept += 2 * config.hidden_weights
        inputs = 4 * sequences * sum(cost.lengths) * config.depth * config.width
        return kept * min(1, 1 - recomputed + 1 / config.depth) + inputs * recomputed

    @property
    def _update_bytes(self) -> float:
        """Muon makes four copies of a stack of matrices. One stack has up to half of them."""
        cost, config = self.cost, self.cost.config
        if self.recipe.optimizer.name != "muon":
            return 0
        shards = cost.layout.shards
        matrix = config.width * config.inner_width
        stack = max(MUON_ROUND, matrix) * (cost.hardware.ranks if shards == 1 else 1)
        own_half = min(config.hidden_weights, cost.dense_weights) / 2 / shards
        return 16 * min(stack, max(own_half, matrix * (shards > 1)))

    @property
    def _communication_bytes(self) -> float:
        """FSDP2 holds the embeddings and two blocks whole, with their gradients, and copies each
        as it is sent. DDP's buckets are a second place for the gradients, until they are sent.
        """
        cost, config = self.cost, self.cost.config
        if cost.layout.shards == 1 or cost.lora_rank:
            return 4 * cost.dense_weights * (cost.hardware.ranks > 1)
        embeddings = 0 if cost.samples else config.embedding_weights
        return cost.gathered_size * (3 * embeddings + 6 * config.hidden_weights / config.depth)

    @property
    def _moment_bytes(self) -> int:
        """Adam keeps two fp32 moments a weight, and Muon one."""
        under_muon = self.cost.config.hidden_weights if self.recipe.optimizer.name == "muon" else 0
        return 8 * self.cost.dense_weights - 4 * min(under_muon, self.cost.dense_weights)

    def _loss_bytes(self, targets: float) -> float:
        """A chunk of logits, and a second gradient of the LM head."""
        cost, config = self.cost, self.cost.config
        if cost.samples or not targets:
            return _SLACK * 20 * targets * (cost.samples or 0)
        rows = min(targets, chunk_rows(config.vocab_size, cost.hardware.device))
        gradient = 0 if cost.lora_rank else 4 * config.width
        # Uncompiled, a GPU's softmax has two copies of the chunk in fp32.
        is_fused = cost.hardware.is_cpu or self.recipe.train.compile
        logit = cost.hardware.activation_size + (0 if is_fused else 8)
        return config.vocab_size * (rows * logit + gradient)

    def _remedies(self) -> Iterator[Iterable[tuple[str, "Resources"]]]:
        """For each way to save memory, mildest first: its flags, and the resources with them."""
        cost, config = self.cost, self.cost.config

        def changed(key: str, value: object) -> Resources:
            return replace(self, recipe=with_settings(self.recipe, {key: value}))

        def sharded(count: int) -> Resources:
            hardware = replace(cost.hardware, ranks=count)
            return laid_out(cost.layout._replace(shards=count), hardware=hardware)

        def laid_out(layout: Layout, **others: Any) -> Resources:
            return replace(self, cost=replace(cost, layout=layout, **others))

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

        yield [("--set train.micro_batch=1", changed("train.micro_batch", 1))]
        if batch_size := self.recipe.train.batch_size:
            halves = (batch_size >> shift for shift in range(1, batch_size.bit_length()))
            yield ((f"--batch-size {n}", changed("train.batch_size", n)) for n in halves)
        recomputing = laid_out(cost.layout._replace(recomputed=1.0))
        yield [("--set train.activation_checkpointing=true", recomputing)]
        if config.is_stock and self.architecture.settings.start:
            yield (
                (f"--lora {rank} --set lora.base_type={kind}", replace(self, cost=adapted))
                for kind in ("bf16", "int8")
                for rank in [cost.lora_rank or tuning.RANK]
                for adapted in [replace(cost, lora_rank=rank, base_type=kind)]
            )
        if cost.lora_rank and (ranks := cost.hardware.ranks) > 1:
            yield [("--lora 0", laid_out(Layout(ranks, 1.0), lora_rank=0))]
        if self.architecture.defaults.fills_context:
            yield shorter()
        if cost.hardware.device == "cuda":
            counts = (2**power for power in range(1, 11) if 2**power >= cost.hardware.ranks)
            yield ((f"--devices {n} --set train.shard=true", sharded(n)) for n in counts)
        if config.is_stock and not self.architecture.settings.start:
            yield smaller()
