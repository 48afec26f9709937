"""Processes that each take one run after another, on GPUs or cores of their own.

Run as a module, it is one of them. It ends when its standard input closes, and so with the sweep.
"""

import gc
import logging
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any, NoReturn

from lmkiln import signals
from lmkiln.errors import UserError
from lmkiln.terminal import logger

Work = Callable[[], Any]


class Workers:
    def __init__(self, environments: Sequence[Mapping[str, str]]) -> None:
        self._all = list(map(_Worker, environments))
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        self._request = signals.StopRequest()
        for worker in self._all:
            self._idle.put(worker)

    def __len__(self) -> int:
        return len(self._all)

    @contextmanager
    def running(self) -> Iterator[None]:
        """A signal has every run save, and then ends the program."""

        def forward(number: int) -> None:
            self._request(number)
            if os.name == "posix":  # On Windows, Ctrl-C reaches every process of the console.
                self._send(number)

        try:
            with signals.handling(forward), signals.suspending(self._send):
                yield
        finally:
            for worker in self._all:
                worker.end()

    def results(self, work: Mapping[str, Work]) -> Iterator[tuple[str, Any]]:
        """By name, as they come. What has failed gives a `UserError`."""
        threads = ThreadPoolExecutor(len(self), "lmkiln-sweep")
        try:
            names = {threads.submit(self._call, own): name for name, own in work.items()}
            for future in as_completed(names):
                if not self._request.signal:
                    yield names[future], future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        if self._request.signal:
            signals.leave(self._request.signal)

    def _call(self, work: Work) -> Any:
        worker = self._idle.get()
        try:
            return None if self._request.signal else worker.call(work)
        finally:
            self._idle.put(worker)

    def _send(self, number: int) -> None:
        for worker in self._all:
            if process := worker.process:
                process.send_signal(number)


class _Worker:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self.process: subprocess.Popen[bytes] | None = None

    def call(self, work: Work) -> Any:
        self.process = process = self.process or subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **self._environment},
            process_group=0 if os.name == "posix" else None,  # So that Ctrl-C comes once.
        )
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError, EOFError, ValueError, pickle.UnpicklingError):
            pickle.dump(pickle.dumps(work), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        self.end()
        return UserError(f"Its process ended with status {process.returncode}.")

    def end(self) -> None:
        process, self.process = self.process, None
        if process:
            process.kill()
            with suppress(BrokenPipeError), process:
                pass


def _serve() -> NoReturn:
    waiting: SimpleQueue[bytes] = SimpleQueue()

    def read() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                waiting.put(pickle.load(sys.stdin.buffer))
        os._exit(1)

    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A user's network may print.
    signals.write_in_background()
    gc.set_threshold(50_000)  # As the command does, to import torch sooner.
    logger.setLevel(logging.ERROR)  # The sweep has given the warnings once.
    threading.Thread(target=read, daemon=True).start()
    try:
        while True:
            try:
                result = pickle.loads(waiting.get())()
            except (UserError, OSError) as error:
                result = UserError(str(error))
            pickle.dump(result, replies)
            replies.flush()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    _serve()
