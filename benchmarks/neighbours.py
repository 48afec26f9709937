"""A short run on a busy machine, beside the same run with OpenMP's usual spinning throughout."""

import argparse
import subprocess
import sys
from functools import partial
from pathlib import Path

import harness

FLAGS = "--vocab", "char", "--context", 64, "--tokens", 100_000
WAYS = {"spinning": {"GOMP_SPINCOUNT": "300000"}, "lmkiln": {}}  # That count is GNU's default.


def alone(train: harness.Runner) -> harness.Result:
    return train()


def beside_a_busy_program(train: harness.Runner) -> harness.Result:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as program:
        try:
            return train()
        finally:
            program.kill()


def beside_another_run(train: harness.Runner) -> harness.Result:
    return max(harness.twice_at_once(train), key=lambda run: run["train_seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(harness.machine(), end="\n\n")
    train, rows, losses = partial(harness.run_lmkiln, arguments.text, *FLAGS), [], set()
    for case in alone, beside_a_busy_program, beside_another_run:
        runners = {way: partial(case, partial(train, env=env)) for way, env in WAYS.items()}
        results = harness.alternate(runners, arguments.rounds).values()
        losses |= {run["val_loss"] for runs in results for run in runs}
        times = [harness.spread([run["train_seconds"] for run in runs], ".1f") for runs in results]
        spinning, own = (harness.median(runs, "train_seconds") for runs in results)
        rows.append(
            [case.__name__.replace("_", " ").capitalize(), *times, f"{spinning / own:.2f}×"]
        )
    if len(losses) > 1:
        sys.exit(f"The runs differ: {losses}")
    harness.print_table(["", "Always spinning, s", "lmkiln, s", "Speed"], rows)


if __name__ == "__main__":
    main()
