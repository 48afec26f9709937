"""How much of this machine's memory and processors this process may use. It imports no torch."""

import functools
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lmkiln.config.plan import ProcessLimit

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_MEMORY_LIMITS = "memory.max", "memory.high", "memory.limit_in_bytes"  # The last is version 1's.


def total_bytes() -> int | None:
    """Under a container, Slurm or systemd, their limit. None where the system does not say."""
    if sys.platform == "win32":
        return None
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for group in _groups("memory"):
        limits += [limit for name in _MEMORY_LIMITS for limit in _numbers(group / name)]
    by_cpu = _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE")
    if mebibytes := _slurm("MEM_PER_NODE") or by_cpu:
        limits.append(mebibytes * 2**20)
    return min(limits)


def cores() -> int:
    """The processors that it may keep busy."""
    return min(visible_cores(), cpu_quota() or sys.maxsize)


def threads() -> int:
    """For work outside PyTorch, which keeps to OMP_NUM_THREADS as that does."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(given)) if given.isdecimal() else cores()


def visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@functools.cache
def cpu_quota() -> int | None:
    """In processors, rounded up. Under a quota a process sees them all, and is then throttled."""
    quotas = [_slurm("CPUS_PER_TASK")]
    for group in _groups("cpu"):
        files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # Version 2's, and version 1's.
        match [number for name in files for number in _numbers(group / name)]:
            case [quota, period]:
                quotas.append(math.ceil(quota / period))
    return min(filter(None, quotas), default=None)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, whose limits all hold."""
    with suppress(OSError):  # It is not Linux.
        for line in _MEMBERSHIP.read_text(encoding="utf-8").splitlines():
            _, controllers, place = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(place.lstrip("/"))
                yield from (_CGROUPS / controllers / path for path in (own, *own.parents))


def _numbers(path: Path) -> list[int]:
    """Without "max" and -1, which say that there is no limit."""
    try:
        return [int(word) for word in path.read_text(encoding="ascii").split() if word.isdigit()]
    except OSError:
        return []


def _slurm(name: str) -> int:
    """Not every cluster enforces these by control groups. 0 is no limit."""
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdigit() else 0


def process_limit() -> ProcessLimit | None:
    """Of RLIMIT_DATA and RLIMIT_AS, the one that leaves less. Only Linux enforces them."""
    if sys.platform != "linux":
        return None
    import resource

    kinds = {
        "ulimit -d": (resource.RLIMIT_DATA, "VmData"),
        "ulimit -v": (resource.RLIMIT_AS, "VmSize"),
    }
    limits = []
    for name, (kind, counter) in kinds.items():
        size, _ = resource.getrlimit(kind)
        if size != resource.RLIM_INFINITY:
            limits.append(ProcessLimit(name, size, used=status_bytes(counter) or 0))
    return min(limits, key=lambda limit: limit.free, default=None)


def status_bytes(key: str) -> int | None:
    """One of Linux's counters of this process's memory."""
    match = re.search(rf"{key}:\s*(\d+) kB".encode(), Path("/proc/self/status").read_bytes())
    return int(match[1]) * 1024 if match else None
