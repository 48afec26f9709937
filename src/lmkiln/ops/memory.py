"""How much memory there is, how much was used, and keeping it from one step to the next."""

import ctypes
import os
import platform
import re
import sys
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # From glibc's malloc.h.


def tune_allocator(frugal: bool) -> None:
    """Tells glibc what to do with freed blocks, for the rest of the process.

    It keeps them all: every step allocates the same large tensors, and would otherwise fault their
    pages in anew. If `frugal`, it gives large ones back, as FSDP2's passing buffers would pile up.
    """
    if platform.libc_ver()[0] == "glibc":
        options = {_M_MMAP_THRESHOLD: 2**23} if frugal else {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def total_bytes(device: torch.device) -> int | None:
    """None where the system does not say."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else None


def activation_budget(device: torch.device, state_bytes: int) -> int:
    """Bytes that the activations of a micro-batch may take, beside weights and optimizer state."""
    if device.type == "cpu":
        return 2**27 * max(2, torch.get_num_threads())  # Beyond this, a CPU gains nothing.
    return ((total_bytes(device) or 0) - state_bytes) // 2


def peak_bytes(device: torch.device) -> int | None:
    """The most that the device held; for a CPU, the process. None where the system does not say."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # Linux's getrusage would count the parent process's peak too.
        match = re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())
        return int(match[1]) * 1024 if match else None
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None
