"""Applies a function to the units of a corpus, in several processes if they come in chunks.

`multiprocessing` would fork a process that has threads, or run the user's script again.
"""

import itertools
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeVar

from lmkiln.data.split.units import TextChunk, Units
from lmkiln.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Chunks:
    """The results do not depend on the number of `workers`. With none, this process does all."""

    chunks: Iterable[TextChunk]
    workers: int


def mapped(function: Callable[[Units], T], batches: Iterable[Units] | Chunks) -> Iterator[T]:
    """In order."""
    if not isinstance(batches, Chunks):
        yield from map(function, batches)
        return
    if not batches.workers:
        yield from map(function, itertools.chain.from_iterable(batches.chunks))
        return
    idle: SimpleQueue[_Worker] = SimpleQueue()

    def work(chunk: TextChunk) -> list[T]:
        try:
            return (worker := idle.get()).results(chunk)
        finally:
            idle.put(worker)

    pending: deque[Future[list[T]]] = deque()
    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(batches.workers, "lmkiln-split"))
        pickled = pickle.dumps(function)
        for _ in range(batches.workers):
            idle.put(worker := _Worker(pickled))
            stack.callback(worker.end)
        for chunk in batches.chunks:
            pending.append(threads.submit(work, chunk))
            if len(pending) > 2 * batches.workers:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


class _Worker:
    """It ends with its input, and so with this process."""

    def __init__(self, function: bytes) -> None:
        self._unsent = function
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={
                **os.environ,
                "OPENBLAS_NUM_THREADS": "1",
                "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            },
            process_group=0 if os.name == "posix" else None,  # Ctrl-C is for this process.
        )

    def results(self, chunk: TextChunk) -> list[Any]:
        given, found = self._process.stdin, self._process.stdout
        assert given and found
        try:
            given.write(self._unsent)
            self._unsent = b""
            pickle.dump(chunk, given)
            given.flush()
            return list(pickle.load(found))
        except (BrokenPipeError, EOFError, pickle.UnpicklingError) as error:
            raise UserError(
                "A process that scans the corpus has ended, perhaps for lack of memory. "
                "Run it again, with OMP_NUM_THREADS=1 for one process."
            ) from error

    def end(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


def _serve() -> None:
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        function = pickle.load(sys.stdin.buffer)
        while True:
            chunk = pickle.load(sys.stdin.buffer)
            pickle.dump(list(map(function, chunk)), sys.stdout.buffer)
            sys.stdout.buffer.flush()
    os._exit(0)  # There is no one to flush to.


if __name__ == "__main__":
    _serve()
