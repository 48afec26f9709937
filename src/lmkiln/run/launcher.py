"""`--devices N`: starts N ranks on this machine, and sees that they end together.

Run as a module, it is one of those ranks. Its work comes on standard input, which then stays open:
when that closes, the launcher has died, and so does the rank.
"""

import gc
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

from lmkiln import signals
from lmkiln.errors import UserError, explaining_memory
from lmkiln.ops.machine import host
from lmkiln.terminal import is_verbose, logger
from lmkiln.train.distributed import watchdog

T = TypeVar("T")

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 2  # For the other ranks to end by themselves, once one has failed.


def launch(work: Callable[[], T], count: int, timeout: float) -> T:
    """Calls `work` in `count` processes, and returns the first one's result.

    One that stays stopped for `timeout` seconds ends them all, even before they have met.
    """
    log_level = logging.INFO if is_verbose() else logger.getEffectiveLevel()
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as name, ExitStack() as stack:
        folder = Path(name)
        ranks = [stack.enter_context(_start(rank, count, folder)) for rank in range(count)]
        stack.callback(_send, ranks, None)

        def forward(number: int) -> None:
            request(number)
            if os.name == "posix":  # On Windows, Ctrl-C reaches every process of the console.
                _send(ranks, number)
                _send(ranks, signal.SIGCONT)  # One that was stopped could not act on it.

        request = signals.StopRequest()
        with signals.handling(forward), signals.suspending(partial(_send, ranks)):
            for process in ranks:
                assert process.stdin
                with suppress(BrokenPipeError):
                    pickle.dump((work, log_level), process.stdin)
                    process.stdin.flush()
            failed = _wait(ranks, timeout)
        outcomes = {
            int(path.name): pickle.loads(path.read_bytes())
            for path in sorted(folder.glob("[0-9]*"))
        }
    if failed is None and not isinstance(outcomes[0], BaseException):
        result: T = outcomes[0]
        return result
    if error := next((o for o in outcomes.values() if isinstance(o, BaseException)), None):
        raise error
    if request.signal:  # It came before training began.
        signals.leave(request.signal)
    assert failed is not None
    status = ranks[failed].returncode
    cause = f"was ended by {signal.Signals(-status).name}" if status < 0 else "failed"
    raise UserError(f"Rank {failed} {cause}, so all were stopped. Run it again to resume.")


def _start(rank: int, count: int, folder: Path) -> subprocess.Popen[bytes]:
    defaults = {"OMP_NUM_THREADS": str(max(1, host.cores() // count))}
    identity = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(count)}
    identity["LOCAL_WORLD_SIZE"] = str(count)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "lmkiln.run.launcher", str(folder / str(rank))],
        stdin=subprocess.PIPE,
        env={
            **defaults,
            **os.environ,
            **identity,
            "LMKILN_RENDEZVOUS": (folder / "store").as_uri(),
        },
        process_group=0 if os.name == "posix" else None,  # So that Ctrl-C comes once, through us.
    )


def _send(ranks: list[subprocess.Popen[bytes]], number: int | None) -> None:
    for process in ranks:
        if number is None:
            process.kill()
        else:
            process.send_signal(number)


def _wait(ranks: list[subprocess.Popen[bytes]], timeout: float) -> int | None:
    """The rank that failed first, if any did."""
    stopped_polls = [0] * len(ranks)
    while True:
        statuses = [process.poll() for process in ranks]
        if failures := [(status, rank) for rank, status in enumerate(statuses) if status]:
            deadline = time.monotonic() + _GRACE_SECONDS
            while time.monotonic() < deadline and any(process.poll() is None for process in ranks):
                time.sleep(_POLL_SECONDS)
            return min(failures)[1]  # One that was killed, rather than those that lost it.
        if None not in statuses:
            return None
        for rank, process in enumerate(ranks):
            stopped_polls[rank] = stopped_polls[rank] + 1 if _is_stopped(process) else 0
            if stopped_polls[rank] * _POLL_SECONDS > timeout:
                raise watchdog.hung(f"Rank {rank}", timeout)
        time.sleep(_POLL_SECONDS)


def _is_stopped(process: subprocess.Popen[bytes]) -> bool:
    if sys.platform != "linux" or process.returncode is not None:
        return False
    with suppress(ChildProcessError):  # It has just ended.
        return bool(os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
    return False


def _run_rank(outcome_path: Path) -> None:
    def die_with_launcher() -> None:
        os.read(0, 1)
        os._exit(1)

    signals.write_in_background()
    gc.set_threshold(50_000)  # As the command does, to import torch sooner.
    watchdog.end_process = partial(_leave, outcome_path, 1)
    status = 1
    try:
        work, log_level = pickle.load(sys.stdin.buffer)
        logger.setLevel(log_level)
        threading.Thread(target=die_with_launcher, daemon=True).start()
        with explaining_memory():
            outcome = work()
        status = 0
    except (UserError, OSError, KeyboardInterrupt, SystemExit) as error:
        outcome = error
    except RuntimeError as error:
        if not watchdog.is_broken_connection(error):
            raise
        sys.exit(1)  # Another rank has died, which the launcher reports.
    _leave(outcome_path, status, outcome)


def _leave(outcome_path: Path, status: int, outcome: object) -> NoReturn:
    draft = outcome_path.with_name(f"_{outcome_path.name}")
    draft.write_bytes(pickle.dumps(outcome))
    draft.rename(outcome_path)
    with suppress(OSError):  # The terminal may have gone.
        sys.stdout.flush()
    os._exit(status)  # All is written, and Gloo's threads can abort a Python that is shutting down.


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]))
