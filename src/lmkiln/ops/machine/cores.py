"""Shares the processor's cores with other processes, while any want them.

GNU OpenMP's threads spin for milliseconds as they wait for each other. That is quickest on an idle
machine, but on a busy one they spin for a thread that has no core, hundreds of times in a step.
The spin is fixed as the library loads, with one exception: it all but ends while OpenMP has more
threads than there are processors. So spare, sleeping teams of threads serve as a switch. No work
is divided differently, so no result changes.
"""

import atexit
import math
import os
import sys
import threading
import time
from contextlib import suppress

import torch

_INTERVAL_SECONDS, _LEASE_SECONDS = 0.25, 2.0
_CROWDED = 0.15  # The fraction of its time that a thread waits for a core. On a shared one, 1/3.
_MOST_TEAMS = 3  # Enough for a run that has half of the processors.


class _Watch:
    def __init__(self) -> None:
        self._checked = 0.0  # When the waits were last read.
        self._until = 0.0  # When the spare teams end.
        self._waits: dict[str, float] = {}
        self._leaders: list[threading.Thread] = []  # Each keeps one spare OpenMP team alive.
        self._closing = threading.Event()

    def check(self) -> None:
        """Call it often while computing. The switch goes off by itself."""
        now = time.monotonic()
        if (elapsed := now - self._checked) < _INTERVAL_SECONDS:
            return
        teams = _teams_needed()
        before = self._waits
        self._checked = now
        self._waits = _waits() if teams else {}
        if any(x - before.get(key, x) > _CROWDED * elapsed for key, x in self._waits.items()):
            self._until = now + _LEASE_SECONDS
            self._leaders = [leader for leader in self._leaders if leader.is_alive()]
            for _ in range(teams - len(self._leaders)):
                leader = threading.Thread(target=self._lead, name="lmkiln-spare", daemon=True)
                with suppress(RuntimeError):  # The system allows no more threads.
                    leader.start()
                    self._leaders.append(leader)

    def close(self) -> None:
        """A thread that is in torch as Python ends would abort the process."""
        self._checked = math.inf
        self._closing.set()
        for leader in self._leaders:
            leader.join()

    def _lead(self) -> None:
        torch.ones(2**17, device="cpu")  # Large enough to start a team, which ends with its leader.
        while (left := self._until - time.monotonic()) > 0 and not self._closing.wait(left):
            pass


watch = _Watch()
atexit.register(watch.close)


def _teams_needed() -> int:
    """0 if the user has chosen how threads wait."""
    if sys.platform != "linux" or "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ:
        return 0
    threads = torch.get_num_threads()
    processors = len(os.sched_getaffinity(0))
    if not 1 < threads <= processors:
        return 0
    teams = (processors - threads) // (threads - 1) + 1  # OpenMP does not count their leaders.
    return teams if teams <= _MOST_TEAMS else 0


def _waits() -> dict[str, float]:
    """For each of this process's threads, the seconds that it was ready but had no core."""
    waits = {}
    with suppress(OSError):  # There is no /proc.
        for thread in os.listdir("/proc/self/task"):  # pathlib would take twice as long.
            with (
                suppress(OSError, IndexError),  # It has just ended, or the kernel keeps no count.
                open(f"/proc/self/task/{thread}/schedstat", "rb", buffering=0) as counts,
            ):
                waits[thread] = int(counts.read(64).split()[1]) / 1e9
    return waits
