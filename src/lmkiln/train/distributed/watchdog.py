"""Finds a rank that has died or hung, so that the job ends with its name instead of waiting.

A thread on each rank writes a heartbeat to PyTorch's store, and reads those of all. Time is counted
in these rounds, so a job that is suspended as a whole, or a laptop that sleeps, loses no rank.
"""

import itertools
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

from lmkiln.errors import UserError
from lmkiln.terminal import logger, printable

_ROUND_SECONDS = 2.0
_FEWEST_ROUNDS = 20  # In a timeout.
_MISSED_ROUNDS = 3  # After a broken connection, a rank that is silent for so many is dead.
_launches = itertools.count()


class LostRankError(UserError):
    """A rank died, or hung."""


class Pulse:
    """What this process is doing."""

    def __init__(self) -> None:
        self._meetings = 0  # Collectives on the host that it has entered.
        self._stage = 0  # Forward and backward passes that it has begun since the last.
        self._slow_work: list[None] = []  # An item for each thread in work that may take any time.
        self._writer: int | None = None  # The CPU clock of a thread that is saving.

    def meet(self) -> None:
        self._meetings += 1
        self._stage = 0

    def advance(self) -> None:
        self._stage += 1

    @contextmanager
    def taking_long(self) -> Iterator[None]:
        self._slow_work.append(None)
        try:
            yield
        finally:
            self._slow_work.pop()

    @contextmanager
    def saving(self) -> Iterator[None]:
        """A save may take any time too, but one that uses no CPU time at all is stuck."""
        if hasattr(time, "pthread_getcpuclockid"):
            self._writer = time.pthread_getcpuclockid(threading.get_ident())
        try:
            yield
        finally:
            self._writer = None

    @property
    def position(self) -> tuple[int, int] | None:
        """How far it is, if the ranks should now be keeping pace."""
        return None if self._slow_work else (self._meetings, self._stage)

    @property
    def saving_time(self) -> float | None:
        with suppress(OSError):  # The thread has just ended.
            return None if (clock := self._writer) is None else time.clock_gettime(clock)
        return None


def hung(culprit: str, timeout: float) -> LostRankError:
    return LostRankError(
        f"{culprit} has made no progress for {timeout:g} s, so all were stopped. "
        "Run it again to resume. If it was only slow, raise train.timeout."
    )


def _exit(error: LostRankError) -> NoReturn:
    logger.error("Error: %s", printable(str(error)), extra={"style": "red"})
    os._exit(2)


pulse = Pulse()
end_process: Callable[[LostRankError], NoReturn] = _exit  # The main thread is stuck, so it must.


class _Beat(NamedTuple):
    host: str
    life: float | None  # It changes while the rank is alive. None once it has finished.
    position: list[int] | None


class Watchdog:
    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        """Every rank makes one, and they then meet before any is `watching`."""
        self._store, self._rank, self._timeout = store, rank, timeout
        launch = next(_launches)
        self._keys = [f"lmkiln/heartbeat/{launch}/{other}" for other in range(size)]
        # The store's work grows with the square of the ranks.
        self._seconds = min(_ROUND_SECONDS * max(1, size / 64), timeout / _FEWEST_ROUNDS)
        self._beats: list[_Beat] = []
        self._silent = [0] * size  # For how many rounds each rank's heartbeat has not changed.
        self._stalled = 0  # For how many no rank has moved.
        self._unanswered = 0  # For how many the store has not answered.
        self._ended = threading.Event()
        self._has_failed = False  # It then falls silent, so that the others name it.
        self._write(0)

    @contextmanager
    def watching(self) -> Iterator[None]:
        beating = threading.Thread(target=self._beat, name="lmkiln-heartbeat", daemon=True)
        beating.start()
        threading.Thread(target=self._judge, name="lmkiln-watchdog", daemon=True).start()
        try:
            yield
        except Exception as error:
            self._has_failed = True
            if isinstance(error, RuntimeError) and is_broken_connection(error):
                time.sleep((_MISSED_ROUNDS + 2) * self._seconds)
                if dead := self._silent_ones(_MISSED_ROUNDS):
                    raise LostRankError(f"{dead} has ended. Run it again to resume.") from error
            raise
        finally:
            self._ended.set()
            beating.join(self._seconds)

    def _write(self, life: float | None) -> None:
        beat = socket.gethostname(), life, pulse.position
        self._store.set(self._keys[self._rank], json.dumps(beat))

    def _beat(self) -> None:
        with suppress(RuntimeError):  # The store has gone, which `_judge` notices.
            for count in itertools.count(1):
                self._write(pulse.saving_time or count)
                self._compare([_Beat(*json.loads(x)) for x in self._store.multi_get(self._keys)])
                if self._ended.wait(self._seconds):
                    break
            if not self._has_failed:
                self._write(None)

    def _compare(self, beats: list[_Beat]) -> None:
        for rank, (old, new) in enumerate(zip(self._beats, beats, strict=False)):
            is_silent = new.life is not None and new.life == old.life
            self._silent[rank] = self._silent[rank] + 1 if is_silent else 0
        is_same = [x.position for x in beats] == [x.position for x in self._beats]
        self._stalled = self._stalled + 1 if is_same else 0
        self._beats = beats
        self._unanswered = 0

    def _judge(self) -> None:
        """In a thread of its own, since a call to the store may itself hang."""
        rounds = round(self._timeout / self._seconds)
        while not self._ended.wait(self._seconds):
            self._unanswered += 1
            if culprit := self._silent_ones(rounds) or self._laggards(rounds):
                time.sleep(2 * self._seconds)  # So that the others come to the same verdict.
                end_process(hung(culprit, self._timeout))

    def _silent_ones(self, rounds: int) -> str:
        """Those that fell silent first. The others may only have followed them."""
        if self._unanswered >= rounds:
            return f"{self._named([0])}, or the store on its machine,"
        longest = max(self._silent)
        silent = [rank for rank, count in enumerate(self._silent) if count >= longest - 1]
        return self._named(silent) if longest >= rounds else ""

    def _laggards(self, rounds: int) -> str:
        """If all ranks are at one place, they are only slow."""
        positions = [beat.position for beat in self._beats if beat.position]
        if self._stalled < rounds or len(positions) < len(self._keys):
            return ""
        last = min(positions)
        laggards = [rank for rank, position in enumerate(positions) if position == last]
        return self._named(laggards) if last != max(positions) else ""

    def _named(self, ranks: Sequence[int]) -> str:
        host = f" on {self._beats[ranks[0]].host}" if self._beats else ""
        more = f", like {len(ranks) - 1} more," if ranks[1:] else ""
        return f"Rank {ranks[0]}{host}{more}"


def is_broken_connection(error: RuntimeError) -> bool:
    return "gloo/transport" in str(error) or type(error).__name__.startswith("Dist")
