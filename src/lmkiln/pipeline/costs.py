"""Estimates of the time and memory that a step takes."""

import math

from lmkiln.errors import UserError
from lmkiln.models.causal import CausalConfig
from lmkiln.ops import hardware, memory
from lmkiln.train.backend import Backend


def step_seconds(config: CausalConfig, rows: int, matmul_flops: float, backend: Backend) -> float:
    """Narrow models fall further short of the matmul rate, and so do faster matmuls, because the
    passes over memory between them take the same time.
    """
    half_rate_width = 150 if backend.device.type == "cpu" and backend.precision == "fp32" else 500
    share = 0.85 * config.width / (config.width + half_rate_width)
    dispatch = 0.001 * (config.layers + 1)
    return dispatch + rows * config.context * config.flops_a_token / (share * matmul_flops)


def measured_flops(backend: Backend) -> float:
    size = 768 if backend.device.type == "cpu" else 4096
    return hardware.measure_flops(backend.device, backend.precision, size)


def repays_compiling(seconds: float, backend: Backend) -> bool:
    """Compiling takes about 20 s. It saves a smaller share of a step where matmuls are slow."""
    slow_matmuls = backend.device.type == "cpu" and backend.precision == "fp32"
    return seconds >= (150 if slow_matmuls else 75)


def check_room(config: CausalConfig, backend: Backend, sharded: bool) -> None:
    """Refuses a model whose weights, gradients and one moment alone exceed the device's memory."""
    needed = 12 * config.weights // (backend.ranks.size if sharded else 1)
    if (total := memory.total_bytes(backend.device)) and needed > total:
        raise UserError(
            f"A model of {config.layers} layers and width {config.width} needs over "
            f"{needed / 2**30:,.0f} GiB, and the device has {total / 2**30:,.0f}. Set a smaller "
            "model.width and model.layers, or train.shard=true with several devices."
        )


def rows_that_fit(config: CausalConfig, backend: Backend) -> int:
    """The rows of a forward and backward pass that the device has room for."""
    values = 12 * config.width + 3 * config.inner_width  # For a token, in a layer.
    if backend.device.type == "cpu" and (config.attention_dropout or backend.precision != "fp32"):
        values += config.heads * config.context * (3 if config.attention_dropout else 1)  # Scores.
    row_bytes = config.context * config.layers * values * backend.dtype.itemsize
    return max(1, memory.activation_budget(backend.device, 16 * config.weights) // row_bytes)


def micro_batch(config: CausalConfig, rows: int, backend: Backend) -> int:
    """An equal share of the step's rows, because each further shape would be compiled anew."""
    fewest_passes = math.ceil(rows / rows_that_fit(config, backend))
    even = (n for n in range(fewest_passes, 2 * fewest_passes + 1) if rows % n == 0)
    return math.ceil(rows / next(even, fewest_passes))
