"""Two one-thread ranks against one: tokens a second, and what each rank holds under FSDP2.

The model and the global batch are the same throughout. Two unrelated runs at once, which exchange
nothing, show the most that the machine's two cores can give.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness

SPEED = {"model__layers": 4, "model__width": 256, "train__batch_size": 16, "budget__steps": 11}
MEMORY = {"model__layers": 12, "model__width": 768, "train__batch_size": 2, "budget__steps": 2}
COMMON = {
    "vocab__size": 8192,
    "data__held_out": 0,
    "train__compile": "false",
    "schedule__name": "constant",
}
WAYS = {
    "One rank": {},
    "Two ranks, DDP": {"train__devices": 2},
    "Two ranks, FSDP2": {"train__devices": 2, "train__shard": "true"},
}


def two_at_once(train: Callable[[], harness.Result]) -> harness.Result:
    runs = harness.twice_at_once(train)
    return runs[0] | {"step_seconds": 1 / sum(1 / run["step_seconds"] for run in runs)}


def speed(data: Path, rounds: int) -> None:
    train = partial(harness.run_lmkiln, data, "--context", 256, **SPEED, **COMMON)
    runners = {way: partial(train, **WAYS[way]) for way in WAYS}
    results = harness.alternate(
        runners | {"Two unrelated runs": partial(two_at_once, train)}, rounds
    )
    alone = harness.median(results["One rank"], "step_seconds")
    rows = [
        [
            way,
            harness.spread(
                [run["tokens"] / run["steps"] / run["step_seconds"] for run in runs], ",.0f"
            ),
            f"{alone / harness.median(runs, 'step_seconds'):.2f}×",
        ]
        for way, runs in results.items()
    ]
    harness.print_table(["", "Tokens/s", "Over one"], rows)


def memory(data: Path) -> None:
    """A rank's file in a checkpoint is exactly the weights and optimizer state that it holds."""
    rows = []
    for way, settings in WAYS.items():
        with tempfile.TemporaryDirectory() as folder:
            options = MEMORY | COMMON | settings | {"optimizer__name": "adamw"}
            run = harness.run_lmkiln(data, "--context", 64, out=folder, **options)
            files = sorted(Path(folder, "checkpoints/step-2").glob("rank-*"))
            held = ", ".join(f"{path.stat().st_size / 2**20:,.0f}" for path in files)
        rows.append(
            [way, f"{run['parameters']:,}", held, f"{run['peak_memory_bytes'] / 2**20:,.0f}"]
        )
    harness.print_table(
        ["", "Parameters", "Weights and state a rank, MiB", "First rank's peak MiB"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a text or JSON Lines file of some megabytes")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(harness.machine(), end="\n\n")
    os.environ["OMP_NUM_THREADS"] = "1"
    speed(arguments.data, arguments.rounds)
    memory(arguments.data)


if __name__ == "__main__":
    main()
