"""How quickly this machine multiplies, by the matmul that training would use."""

import os
import platform
import time
from contextlib import suppress

import torch

from lmkiln.cache import cache_folder, fingerprint, keep
from lmkiln.ops.linear import product
from lmkiln.ops.machine import hardware, native

_REMEMBERED_SECONDS = 24 * 3600
_UNDISTURBED = 0.8  # Of its threads' time, that a timing must have had to be remembered.


def measure_flops(device: torch.device, precision: str, size: int, seconds: float = 0.4) -> float:
    """The most FLOP/s at which square matrices of `size` were multiplied in `seconds`.

    A timing of a few milliseconds can fall on a busy moment, and find half as many.
    """
    matrix = torch.ones(size, size, device=device, dtype=hardware.DTYPES[precision])
    out = torch.empty_like(matrix)
    times: list[float] = []
    while sum(times[1:]) < seconds:
        start = time.perf_counter()
        product(matrix, matrix, matrix.dtype, out)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def usual_flops(device: torch.device, precision: str) -> float:
    """A CPU's are kept for a day, so that `plan` and `train` choose the same size."""
    if device.type != "cpu":
        return measure_flops(device, precision, 4096)
    machine = platform.node(), hardware.describe(device), precision, native.obstacle()
    path = cache_folder(fingerprint(machine)) / "flops.txt"
    with suppress(OSError, ValueError):
        if 0 <= time.time() - os.path.getmtime(path) < _REMEMBERED_SECONDS:
            return float(path.read_bytes())
    began, used = time.perf_counter(), time.process_time()
    flops = measure_flops(device, precision, 768)
    threads = (time.process_time() - used) / (time.perf_counter() - began)
    if threads > _UNDISTURBED * torch.get_num_threads():
        keep(path, repr(flops).encode())
    return flops
