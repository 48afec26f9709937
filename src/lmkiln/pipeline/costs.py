"""Estimates of the time and memory that a step takes."""

import math
from dataclasses import dataclass

from lmkiln.models.bert import BertConfig
from lmkiln.models.family import Lengths, ModelConfig
from lmkiln.models.t5 import T5Config
from lmkiln.ops import hardware, memory
from lmkiln.train.backend import Backend

LONG_ROW = 2  # Where rows differ in length, a micro-batch has room for this many times the mean.

_DISK_BYTES_A_SECOND = 2e8


@dataclass(frozen=True)
class Work:
    config: ModelConfig
    row: Lengths
    backend: Backend
    samples: int | None = None  # The words in the softmax, where the tables are sparse.

    @property
    def flops(self) -> float:
        """Of training on a row."""
        words = self.samples or self.config.vocab_size
        return self.config.block_flops(self.row) + 6 * self.row.outputs * words * self.config.width

    def step_seconds(self, rows: int, matmul_flops: float) -> float:
        dispatch = 0.001 * (self.config.depth + 1)
        return dispatch + rows * self.flops / self._rate(matmul_flops)

    def muon_seconds(self, matmul_flops: float) -> float:
        """Of an update, whatever the batch. Each of five Newton-Schulz iterations has three
        matmuls, which together take about 5 x width operations a weight.
        """
        return 25 * self.config.width * self.config.hidden_weights / self._rate(matmul_flops)

    def nominal_seconds(self, rows: int) -> float:
        """Of a step, without a timer."""
        flops = hardware.nominal_flops(self.backend.device, self.backend.precision)
        return self.step_seconds(rows, flops) / self.backend.nominal_devices

    def scoring_seconds(self, rows: int, matmul_flops: float) -> float:
        """Without a backward pass, and with the exact softmax."""
        exact = Work(self.config, self.row, self.backend)
        return exact.step_seconds(rows, matmul_flops) / 3

    @property
    def saving_seconds(self) -> float:
        """Sparse tables are far larger than a step's work. Other saves go on behind the steps."""
        return 2 * self.table_bytes / _DISK_BYTES_A_SECOND

    @property
    def table_bytes(self) -> int:
        """Of sparse tables."""
        size = 2 if self.config.table_type == "bf16" else 4
        return size * self.config.table_weights if self.samples else 0

    @property
    def dense_weights(self) -> int:
        return self.config.hidden_weights + (0 if self.samples else self.config.table_weights)

    @property
    def activation_bytes(self) -> float:
        """For a row."""
        config, backend, row = self.config, self.backend, self.row
        if isinstance(config, T5Config):
            row = Lengths(*(LONG_ROW * length for length in row))
        drops = getattr(config, "attention_dropout", 0)
        is_plain = backend.device.type == "cpu" and not backend.has_kernels
        keeps_scores = is_plain and bool(drops or backend.precision != "fp32")
        return config.activations(row, keeps_scores) * backend.dtype.itemsize

    def rows_that_fit(self) -> int:
        """The rows of a forward and backward pass that the device has room for."""
        config, backend = self.config, self.backend
        size = self.activation_bytes + 12 * LONG_ROW * self.row.outputs * (self.samples or 0)
        state = 16 * self.dense_weights + self.table_bytes
        budget = memory.activation_budget(backend.device, state)
        if isinstance(config, BertConfig) and backend.device.type == "cpu":
            # Further passes would each be made twice, which costs more than a larger one does.
            budget = max(
                budget, (memory.total_bytes(backend.device) or 0) // 8 // backend.ranks.size
            )
        return max(1, int(budget // size))

    def micro_batch(self, rows: int) -> int:
        """An equal share of the step's rows, because each further shape would be compiled anew."""
        fewest_passes = math.ceil(rows / self.rows_that_fit())
        even = (n for n in range(fewest_passes, 2 * fewest_passes + 1) if rows % n == 0)
        return math.ceil(rows / next(even, fewest_passes))

    def _rate(self, matmul_flops: float) -> float:
        """Narrow models fall further short of the matmul rate, and so do faster matmuls, because
        the passes over memory between them take the same time.
        """
        half_rate_width = 150 if _has_slow_matmuls(self.backend) else 250
        half_rate_width //= 3 if self.backend.has_kernels else 1
        return matmul_flops * 0.85 * self.config.width / (self.config.width + half_rate_width)


def measured_flops(backend: Backend) -> float:
    size = 768 if backend.device.type == "cpu" else 4096
    return hardware.measure_flops(backend.device, backend.precision, size)


def repays_compiling(seconds: float, backend: Backend) -> bool:
    """Compiling takes about 20 s. It saves a smaller share of a step where matmuls are slow."""
    return seconds >= (150 if _has_slow_matmuls(backend) else 75)


def _has_slow_matmuls(backend: Backend) -> bool:
    return backend.device.type == "cpu" and backend.precision == "fp32"
