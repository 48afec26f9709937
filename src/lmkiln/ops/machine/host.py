"""The memory of this machine, and how much of it this process may take. It imports no torch."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from lmkiln.config.plan import ProcessLimit

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def total_bytes() -> int | None:
    """In a container, its limit. None where the system does not say."""
    if sys.platform == "win32":
        return None
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # It is absent, or says "max".
            limits.append(int(Path(path).read_text(encoding="ascii")))
    return min(limits)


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
