"""How much memory there is, how much was used, and keeping it from one step to the next."""

import ctypes
import mmap
import platform
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from lmkiln.ops.machine import host

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # From glibc's malloc.h.
_MADV_HUGEPAGE = 14
# Where glibc's own thresholds end up, once it has seen large blocks.
_USUAL = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26}


@contextmanager
def keeping_freed(expected_bytes: int, frugal: bool = False) -> Iterator[None]:
    """Has glibc keep freed blocks: every step allocates the same large tensors, and would otherwise
    fault their pages in anew. If `frugal`, it gives large ones back, as FSDP2's temporary buffers
    would pile up. Afterwards all goes back to the system, which matters in a notebook.

    The next `expected_bytes` of the heap get huge pages, which spare matmuls many TLB misses.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    if (limit := host.process_limit()) and 2 * expected_bytes > limit.free:
        frugal = True  # The limit counts all that the heap has kept.
    libc = ctypes.CDLL(None)
    options = {_M_MMAP_THRESHOLD: 2**23} if frugal else {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
    for option, value in options.items():
        libc.mallopt(option, value)
    libc.malloc.restype = ctypes.c_void_p
    size = ctypes.c_size_t(expected_bytes)
    if start := not frugal and libc.malloc(size):  # Untouched, it takes no memory.
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), size, _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
    try:
        yield
    finally:
        for option, value in _USUAL.items():
            libc.mallopt(option, value)
        release_freed()


def release_freed() -> None:
    """Gives back what `keeping_freed` has kept so far."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def total_bytes(device: torch.device) -> int | None:
    """In a container, its limit. None where the system does not say."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return host.total_bytes()


def move_to_huge_pages(weights: Iterable[torch.Tensor]) -> None:
    """For weights that are yet to be filled. Generation reads them all for each token, which is
    quicker with fewer TLB misses. They become views of one block, and the allocator is left alone.
    """
    if sys.platform != "linux" or host.process_limit():  # It would count both places.
        return
    tensors = list(weights)
    sizes = [-(-tensor.nbytes // 64) * 64 for tensor in tensors]
    block = torch.empty(sum(sizes), dtype=torch.uint8)
    start = block.data_ptr() - block.data_ptr() % mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(len(block)), _MADV_HUGEPAGE)
    for tensor, own in zip(tensors, block.split(sizes), strict=True):
        tensor.data = own[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)


def peak_bytes(device: torch.device) -> int | None:
    """The most that the device held; for a CPU, the process. None where the system does not say."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # Linux's getrusage would count the parent process's peak too.
        return host.status_bytes("VmHWM")
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None


def held_bytes() -> int:
    """By this process, now; where the system does not say, what one with PyTorch usually holds."""
    return (host.status_bytes("VmRSS") if sys.platform == "linux" else None) or 250 * 2**20
