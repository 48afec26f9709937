"""What the machine has. Choices follow from its features, so they repeat from run to run."""

import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from lmkiln.config.gpus import Gpu, gpu_matching
from lmkiln.errors import UserError
from lmkiln.ops.machine import host

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(wanted: str = "auto") -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if wanted == "auto":
        wanted = next(kind for kind in present if present[kind])
    if not present[wanted]:
        raise UserError(f'PyTorch finds no {wanted} device here. Leave the device at "auto".')
    return torch.device(wanted)


def best_precision(device: torch.device) -> str:
    if has_bf16(device):
        return "bf16"
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    return "fp16" if has_tensor_cores else "fp32"


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 matmuls are in hardware. Emulated, they are many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        names = ("avx512_bf16", "amx_bf16", "bf16")  # The last is Arm's.
        return any(features.get(name) for name in names) and _onednn_takes_bf16()
    return False  # Apple's GPUs multiply fp32 about as fast as bf16.


def _onednn_takes_bf16() -> bool:
    # Without oneDNN, as on Apple's CPUs, PyTorch does not use the instructions.
    return bool(
        torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    if precision == "fp32":
        return nullcontext()
    # Each weight is used once in a forward pass, so a cache of casts would only hold memory.
    return torch.autocast(device.type, DTYPES[precision], cache_enabled=False)


def matmul_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The type that a matmul of `tensor` computes in, here and now."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Without waiting, on CUDA. On an Apple GPU such a copy may read memory that is freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


@contextmanager
def within_cpu_quota() -> Iterator[None]:
    """PyTorch starts a thread for each core that it sees, though a quota may allow few to run."""
    before, quota = torch.get_num_threads(), host.cpu_quota()
    if not quota or quota >= before or "OMP_NUM_THREADS" in os.environ:
        yield
        return
    torch.set_num_threads(quota)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU"
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name}, {torch.get_num_threads()} thread(s)"


def known_gpu(device: torch.device) -> Gpu | None:
    return gpu_matching(torch.cuda.get_device_name(device)) if device.type == "cuda" else None


def peak_flops(device: torch.device, precision: str) -> float | None:
    """The maker's figure for dense matmuls, where it is known."""
    gpu = known_gpu(device)
    return gpu.flops(precision) if gpu else None


def nominal_flops(device: torch.device, precision: str) -> float:
    """Roughly the FLOP/s of matmuls, for choices that must not use a timer."""
    if device.type == "cpu":
        return 1.6e11 if precision == "fp32" else 6e11  # Of two cores.
    return 2e14 if device.type == "cuda" and precision != "fp32" else 1e13
