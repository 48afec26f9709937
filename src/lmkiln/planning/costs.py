"""Estimates of the time and memory that a step takes."""

import math
from dataclasses import dataclass

from lmkiln.config.plan import Hardware
from lmkiln.models.family import Lengths, ModelConfig
from lmkiln.planning.layout import Layout
from lmkiln.planning.tuning import adapter_weights

_PLAIN = Layout()
_OF_BANDWIDTH = 0.75  # What a collective reaches of a link's.
_DISK_BYTES_A_SECOND = 2e8
_CORE_BYTES_A_SECOND = 8e9  # To and from memory.
_TOKENS_A_READ = 640  # With so many, reading and packing a matrix is a small part of its matmul.


@dataclass(frozen=True)
class SequenceCost:
    config: ModelConfig
    lengths: Lengths
    hardware: Hardware
    samples: int | None = None  # The tokens in the softmax, where the embeddings are sparse.
    repeats_micro_batches: bool = False
    lora_rank: int = 0
    base_type: str = "fp32"  # Of the frozen matrices, under LoRA.
    layout: Layout = _PLAIN

    @property
    def flops(self) -> float:
        """Of the forward and backward passes on one sequence."""
        classes = self.config.predicts_tokens * (self.samples or self.config.vocab_size)
        head_flops = 6 * self.lengths.outputs * classes * self.config.width
        whole = self.config.block_flops(self.lengths) + head_flops
        # A frozen matrix has two matmuls of the three. Attention has all, and the adapter more.
        return whole * (0.72 if self.lora_rank else 1)

    def step_seconds(self, sequences: int, matmul_flops: float) -> float:
        flops = sequences * self.flops * (1 + self.layout.recomputed / 3)
        return self._seconds(flops, matmul_flops)

    def exchange_seconds(self, micro_batches: int) -> float:
        """For which the GPUs of a step pass weights and gradients round their rings."""
        hardware, shards = self.hardware, self.layout.shards
        if hardware.is_cpu or hardware.ranks == 1:
            return 0.0

        def ring(ranks: int, size: float) -> float:
            across_hosts = min(hardware.link_bytes, hardware.network_bytes * hardware.host_ranks)
            bandwidth = hardware.link_bytes if ranks <= hardware.host_ranks else across_hosts
            return size * (ranks - 1) / ranks / (_OF_BANDWIDTH * bandwidth)

        if shards == 1:  # An all-reduce goes round twice.
            return 2 * ring(hardware.ranks, 4 * self.dense_weights)
        size = self.gathered_size * self.dense_weights
        copies = hardware.ranks // shards
        between = 2 * size / shards * (copies - 1) / copies / hardware.network_bytes
        # The weights are gathered for each of the two passes, and the gradients scattered.
        return micro_batches * (3 * ring(shards, size) + between / _OF_BANDWIDTH)

    @property
    def gathered_size(self) -> int:
        """The bytes of a weight or a gradient, as FSDP2 sends it."""
        return 2 if self.hardware.precision == "bf16" else 4

    def muon_seconds(self, matmul_flops: float) -> float:
        """Of an update, whatever the batch. Each of five Newton-Schulz iterations has three
        matmuls, which together take about 5 x width operations a weight.
        """
        flops = 25 * self.config.width * self.config.hidden_weights
        return flops / self._achieved_flops(matmul_flops)

    @property
    def traffic_seconds(self) -> float:
        """Of a step on a CPU, whatever the batch: each pass reads the weights, and the update goes
        over those that are trained, their gradients and their moments.
        """
        moved = 2 * self.frozen_bytes + 40 * self.dense_weights
        return moved / (_CORE_BYTES_A_SECOND * self.hardware.threads)

    @property
    def handling_seconds(self) -> float:
        """To load a trained model, and to save it and sample from it at the start and the end."""
        weights = self.config.hidden_weights + self.config.embedding_weights
        return 3 * 4 * weights / _DISK_BYTES_A_SECOND

    def nominal_seconds(self, sequences: int) -> float:
        """Of a step, without a timer."""
        hardware = self.hardware
        return self.step_seconds(sequences, hardware.nominal_flops) / hardware.nominal_devices

    def scoring_seconds(self, sequences: int, targets: float, matmul_flops: float) -> float:
        """Without a backward pass, and with the exact softmax for `targets` tokens of each."""
        config = self.config
        targets *= config.predicts_tokens
        flops = config.block_flops(self.lengths) + 6 * targets * config.vocab_size * config.width
        return self._seconds(sequences * flops, matmul_flops) / 3

    @property
    def saving_seconds(self) -> float:
        """Saving sparse embeddings blocks training. Other saves run in the background."""
        return 2 * self.sparse_bytes / _DISK_BYTES_A_SECOND

    @property
    def sparse_bytes(self) -> int:
        """Of the sparse embedding matrix and LM head."""
        size = 2 if self.config.embedding_type == "bf16" else 4
        return size * self.config.embedding_weights if self.samples else 0

    @property
    def dense_weights(self) -> int:
        """Those that are trained."""
        if self.lora_rank:
            return adapter_weights(self.config, self.lora_rank)
        return self.config.hidden_weights + (0 if self.samples else self.config.embedding_weights)

    @property
    def frozen_bytes(self) -> int:
        """int8 is for the blocks' matrices. The embeddings are then in bf16."""
        if not self.lora_rank:
            return 0
        size = {"fp32": 4, "bf16": 2, "int8": 1}[self.base_type]
        return size * self.config.hidden_weights + max(2, size) * self.config.embedding_weights

    @property
    def activation_bytes(self) -> float:
        """For a sequence."""
        hardware = self.hardware
        drops = getattr(self.config, "attention_dropout", 0)
        is_plain = hardware.is_cpu and not hardware.has_kernels
        keeps_scores = is_plain and bool(drops or hardware.precision != "fp32")
        return self.config.activations(self.lengths, keeps_scores) * hardware.activation_size

    def most_that_fit(self) -> int:
        """The sequences of a micro-batch that the device has room for."""
        hardware = self.hardware
        memory = hardware.memory_bytes or 0
        sampled_logits = 24 * self.lengths.outputs * (self.samples or 0)
        if not hardware.is_cpu:
            budget: float = (
                memory - 16 * self.dense_weights - self.sparse_bytes - self.frozen_bytes
            ) // 2
        else:
            budget = 2**27 * max(2, hardware.threads)  # Beyond this, a CPU gains nothing,
            # except that a large model's weights are read again for each micro-batch,
            for_reuse = self.activation_bytes * _TOKENS_A_READ / sum(self.lengths)
            budget = max(budget, min(for_reuse, memory // hardware.ranks // 16))
            if self.repeats_micro_batches:  # or that each further micro-batch costs double.
                limit = hardware.process_limit
                own = min(memory // hardware.ranks, limit.size if limit else memory)
                budget = max(budget, own // 8)
        return max(1, int(budget // (self.activation_bytes + sampled_logits)))

    def micro_batch(self, sequences: int, most: int | None = None) -> int:
        """A size that divides `sequences` if one is near, since each shape is compiled anew."""
        fewest = math.ceil(sequences / (most or self.most_that_fit()))
        even = (n for n in range(fewest, 2 * fewest + 1) if sequences % n == 0)
        return math.ceil(sequences / next(even, fewest))

    def _seconds(self, flops: float, matmul_flops: float) -> float:
        dispatch = 0.001 * (self.config.depth + 1)
        return dispatch + flops / self._achieved_flops(matmul_flops)

    def _achieved_flops(self, matmul_flops: float) -> float:
        """Narrow models fall further short of the matmul FLOP/s, and so do faster matmuls, because
        the passes over memory between them take the same time.
        """
        half_speed_width = 150 if _has_slow_matmuls(self.hardware) else 250
        half_speed_width //= 3 if self.hardware.has_kernels else 1
        return matmul_flops * 0.85 * self.config.width / (self.config.width + half_speed_width)


def repays_compiling(seconds: float, hardware: Hardware) -> bool:
    """Compiling takes about 20 s. It saves a smaller fraction of a step where matmuls are slow."""
    return seconds >= (150 if _has_slow_matmuls(hardware) else 75)


def _has_slow_matmuls(hardware: Hardware) -> bool:
    return hardware.is_cpu and hardware.precision == "fp32"
