"""Eight learning rates: a sweep with successive halving, against eight separate commands."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness

LEARNING_RATES = [0.0025 * 2**power for power in range(8)]


def printed(*words: object) -> list[dict]:
    command = [sys.executable, "-m", "lmkiln", *map(str, words), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return list(map(json.loads, done.stdout.splitlines()))


def separately(flags: list[object], folder: Path) -> dict[float, str]:
    losses = {
        lr: printed("train", *flags, "--lr", lr, "--out", folder / str(lr))[0]["val_loss"]
        for lr in LEARNING_RATES
    }
    return {lr: f"{losses[lr]:.4f}" for lr in sorted(losses, key=losses.__getitem__)}


def swept(flags: list[object], folder: Path) -> dict[float, str]:
    grid = "lr=" + ",".join(map(str, LEARNING_RATES))
    rows = printed("sweep", *flags, "--grid", grid, "--halving", "--out", folder / "sweep")
    return {row["settings"]["lr"]: f"{row['mean']:.4f} at {row['done']:.0%}" for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--tokens", type=int, default=500_000)
    arguments = parser.parse_args()
    print(harness.machine(), end="\n\n")
    flags = [arguments.corpus, "--tokens", arguments.tokens, "--device", "cpu"]
    printed("plan", *flags)  # Both find the tokens and the kernels in the cache.
    rows = []
    for name, way in {"Eight commands": separately, "sweep --halving": swept}.items():
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            ranked = way(flags, Path(folder))
            seconds = time.perf_counter() - began
        rows.append(
            [name, f"{seconds:.0f}", str(next(iter(ranked))), *map(ranked.get, LEARNING_RATES)]
        )
    harness.print_table(["", "Seconds", "Winner", *map(str, LEARNING_RATES)], rows)


if __name__ == "__main__":
    main()
