"""How long a checkpoint holds training up, in the background and blocking, at 110M parameters.

A save's stall is the time of the three steps after it, less that of three undisturbed steps. So it
counts waiting, and also the cores and memory that the writing thread takes from training.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise

import harness
import torch
from step_speed import SHAPES

import lmkiln
from lmkiln.models.families import build_model, config_from_hf

EVERY, DISTURBED, SAVES = 6, 3, 3


class Stopwatch(lmkiln.Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def after_step(self, progress: lmkiln.Progress) -> None:
        self.times.append(time.perf_counter())


def measure(background: bool) -> harness.Result:
    shape, stopwatch = SHAPES["large"], Stopwatch()
    model = build_model(config_from_hf(shape.config, "the shape"))
    model.initialise()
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
    stalls = [
        sum(seconds[save : save + DISTURBED])
        - DISTURBED * statistics.median(seconds[save - DISTURBED : save])
        for save in range(EVERY, steps, EVERY)
    ]
    return summary | {"stalls": stalls}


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
    stalls = {way: [s for run in runs for s in run["stalls"]] for way, runs in results.items()}
    rows = [
        [
            way,
            f"{harness.median(runs, 'step_seconds'):.2f}",
            harness.spread(stalls[way], ".2f"),
            f"{statistics.median(stalls[way]) / statistics.median(stalls['blocking']):.0%}",
            f"{harness.median(runs, 'peak_memory_bytes') / 2**20:,.0f}",
        ]
        for way, runs in results.items()
    ]
    print(harness.machine(), end="\n\n")
    harness.print_table(["Save", "Step, s", "Stall, s", "Of blocking", "Peak MiB"], rows)


if __name__ == "__main__":
    main()
