"""How long a checkpoint holds training up, in the background and blocking, at 110M parameters.

The stall is the time that the loop spends in a save or waiting for one. The whole cost also counts
the cores that the writing thread takes: it is the time of the three steps after a save, less that
of three undisturbed steps.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import harness
import torch
from step_speed import SHAPES

import lmkiln
from lmkiln.models.packed import Packed
from lmkiln.models.table import build_model, config_from_hf
from lmkiln.train.checkpoint.saver import Saver

EVERY, DISTURBED, SAVES = 6, 3, 3


class Stopwatch(lmkiln.Callback):
    def __init__(self) -> None:
        self.times: list[float] = []
        self.in_saver: list[float] = [0.0]  # After each step.
        Saver.after_step = self._timed(Saver.after_step)
        Saver.release_weights = self._timed(Saver.release_weights)

    def _timed(self, method: Callable[..., None]) -> Callable[..., None]:
        def timed(*arguments: Any, **keywords: Any) -> None:
            start = time.perf_counter()
            method(*arguments, **keywords)
            self.in_saver[-1] += time.perf_counter() - start

        return timed

    def after_step(self, progress: lmkiln.Progress) -> None:
        self.times.append(time.perf_counter())
        self.in_saver.append(0.0)


class OnRows(torch.nn.Module):
    """A decoder, as `Trainer` calls one."""

    forward_changes_weights = False

    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return self.inner(Packed.of_rows(ids), targets.flatten())


def measure(background: bool) -> harness.Result:
    shape, stopwatch = SHAPES["large"], Stopwatch()
    model = OnRows(build_model(config_from_hf(shape.config, "the shape")))
    model.inner.initialise()
    steps = EVERY * SAVES + DISTURBED
    rows = [(row[:-1], row[1:]) for row in torch.randint(50_000, (steps, shape.context + 1))]
    with tempfile.TemporaryDirectory(dir=".") as folder:  # The system's may be in memory.
        settings = {"checkpoint.background": background, "train.device": "cpu"}
        options = {
            "schedule": "constant",
            "precision": "auto",
            "save_every": EVERY,
            "set": settings,
        }
        config = lmkiln.TrainConfig(out=folder, steps=steps, batch_size=1, **options)
        summary = lmkiln.Trainer(model, rows, config=config, callbacks=[stopwatch]).fit()
    seconds = [0.0, *(end - start for start, end in pairwise(stopwatch.times))]
    costs = [
        sum(seconds[save : save + DISTURBED])
        - DISTURBED * statistics.median(seconds[save - DISTURBED : save])
        for save in range(EVERY, steps, EVERY)
    ]
    return summary | {"stalls": stopwatch.in_saver[EVERY:steps:EVERY], "costs": costs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--one", choices=["blocking", "background"], help="measure just this way")
    arguments = parser.parse_args()
    if arguments.one:
        print(json.dumps(measure(arguments.one == "background")))
        return
    ways = {
        way: partial(harness.run_python, sys.argv[0], "--one", way)
        for way in ("blocking", "background")
    }
    results = harness.alternate(ways, arguments.rounds)
    rows = []
    for way, runs in results.items():
        row = [way, f"{harness.median(runs, 'step_seconds'):.2f}"]
        for key in ("stalls", "costs"):
            own, blocking = ([s for run in results[w] for s in run[key]] for w in (way, "blocking"))
            row += [
                harness.spread(own, ".2f"),
                f"{statistics.median(own) / statistics.median(blocking):.0%}",
            ]
        rows.append([*row, f"{harness.median(runs, 'peak_memory_bytes') / 2**20:,.0f}"])
    print(harness.machine(), end="\n\n")
    header = [
        "Save",
        "Step, s",
        "Stall, s",
        "Of blocking",
        "Whole cost, s",
        "Of blocking",
        "Peak MiB",
    ]
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
