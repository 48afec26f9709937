"""How much of a small model's step is spent outside kernels, with and without replaying it.

Kernels are lmkiln's own, and the few operators of PyTorch that a replay calls between them. Each
is timed as it is called, and the timers' own cost counts as outside.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness

import lmkiln
from lmkiln.ops.machine import native, replay
from lmkiln.run import job


class Timed:
    """Stands in for the library of kernels."""

    def __init__(self, library: object, seconds: Counter[str]) -> None:
        self._library, self._seconds = library, seconds

    def __getitem__(self, name: str) -> object:
        return self._library[name]

    def __getattr__(self, name: str) -> Callable[..., object]:
        setattr(self, name, timed(getattr(self._library, name), self._seconds, "kernels"))
        return getattr(self, name)


def timed(
    function: Callable[..., object], seconds: Counter[str], kind: str
) -> Callable[..., object]:
    def run(*arguments: object) -> object:
        began = time.perf_counter()
        result = function(*arguments)
        seconds[kind] += time.perf_counter() - began
        return result

    return run


def measure(data: Path, batch_size: int, context: int, replays: bool) -> harness.Result:
    seconds: Counter[str] = Counter()
    library, step, vote = Timed(native._library(), seconds), replay._step, job.Loop._vote
    native._library = lambda: library
    replay._step = lambda *given: timed(step(*given), seconds, "operators")
    job.MOST_REPLAYED_WEIGHTS *= replays
    marks = []

    def marked_vote(*arguments: object) -> object:
        marks.append((time.perf_counter(), seconds["kernels"], seconds["operators"]))
        return vote(*arguments)

    job.Loop._vote = marked_vote
    flags = {"vocab": "char", "steps": 400, "batch_size": batch_size, "context": context}
    with tempfile.TemporaryDirectory() as out:
        lmkiln.pretrain(data, out=out, **flags, set={"model.layers": 2, "model.width": 96})
    steps = [[b - a for a, b in zip(*x, strict=True)] for x in itertools.pairwise(marks)]
    return {
        "step_seconds": statistics.median(whole for whole, _, _ in steps),
        "outside": statistics.median(1 - (own + others) / whole for whole, own, others in steps),
        "operators": statistics.median(others / whole for whole, _, others in steps),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a text of a megabyte or so")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        print(json.dumps(measure(arguments.data, *arguments.one)))
        return
    print(harness.machine(), end="\n\n")
    rows = []
    for size in ([12, 64], [8, 256]):
        run = partial(harness.run_python, __file__, arguments.data, "--one")
        runners = {str(x): partial(run, json.dumps([*size, x])) for x in (False, True)}
        plain, replayed = harness.alternate(runners, arguments.rounds).values()
        times = (
            harness.spread([1e3 * x["step_seconds"] for x in y], ".1f") for y in (plain, replayed)
        )
        fractions = (f"{harness.median(replayed, key):.0%}" for key in ("outside", "operators"))
        rows.append(["{}×{}".format(*size), *times, *fractions])
    header = [
        "Batch",
        "Not replayed, ms",
        "Replayed, ms",
        "Outside kernels",
        "In PyTorch's operators",
    ]
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
