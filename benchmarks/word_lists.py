"""The `t5-words` model with long word lists, on random rows of 64 input and 16 output tokens.

speed   1M words, beside `transformers` with the original's settings
huge    30M words: loading the list, training, resuming and predicting, beside 100,000 words
rows    preparing 0.8M and 8M rows
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import harness
import numpy as np

INPUTS, OUTPUTS, RESERVED = 64, 16, 6
_LOADING = """
import json, sys, time
from lmkiln.tokenizer.load import Listing, load_tokenizer
start = time.perf_counter()
load_tokenizer(sys.argv[1], Listing("#", ["cls", "sep", "unk", "mask", "0", "1"]))
print(json.dumps({"seconds": time.perf_counter() - start}))
"""


def word(numbers: np.ndarray) -> list[str]:
    """Distinct item ids of ten digits, in no order."""
    return list(map(str, (10**9 + numbers * 7_654_321 % 8_999_999_999).tolist()))


def write_words(folder: Path, count: int) -> Path:
    folder.mkdir()
    for number, start in enumerate(range(0, count, 10**6)):
        words = word(np.arange(start, min(count, start + 10**6)))
        (folder / f"part-{number:05}").write_text("\n".join(words) + "\n")
    return folder


def write_rows(
    path: Path, count: int, words: int, lengths: tuple[int, int] = (INPUTS, OUTPUTS)
) -> Path:
    """A length includes the end token."""
    draw, split, size = np.random.default_rng(0), lengths[0] - 1, sum(lengths) - 2
    with path.open("w") as stream:
        for start in range(0, count, 10_000):
            found = word(draw.integers(words, size=min(10_000, count - start) * size))
            for row in (found[at : at + size] for at in range(0, len(found), size)):
                fields = {"input": "#".join(row[:split]), "output": "#".join(row[split:])}
                stream.write(json.dumps(fields) + "\n")
    return path


def data_flags(folder: Path, words: int, rows: int = 2000) -> list[object]:
    listed = write_words(folder / f"words-{words}", words)
    return [
        write_rows(folder / f"{words}.jsonl", rows, words),
        "--recipe",
        "t5-words",
        "--vocab",
        listed,
    ]


def gibibytes(run: harness.Result) -> str:
    return f"{run['peak_memory_bytes'] / 2**30:.2f}"


def speed(folder: Path, rounds: int) -> None:
    words, peer = 10**6, Path(__file__).with_name("t5_peer.py")
    runners = {
        "transformers": partial(harness.run_python, peer, words + RESERVED, INPUTS, OUTPUTS, 4),
        "lmkiln": partial(harness.run_lmkiln, *data_flags(folder, words), "--steps", 40),
    }
    results = harness.alternate(runners, rounds)
    if len({run["parameters"] for runs in results.values() for run in runs}) > 1:
        sys.exit(f"The models differ: {results}")
    slow = harness.median(results["transformers"], "step_seconds")
    rows = [
        [
            name,
            harness.spread([run["step_seconds"] for run in runs], ".3f"),
            f"{slow / harness.median(runs, 'step_seconds'):.1f}×",
            gibibytes(runs[0]),
        ]
        for name, runs in results.items()
    ]
    harness.print_table(["1M words", "Step, s", "Speed", "Peak GiB"], rows)


def huge(folder: Path, words: int) -> None:
    needed = words * (5 * 2 * 72 * 2 + 150)  # Two checkpoints, a model, a draft and a kept model.
    if (free := shutil.disk_usage(folder).free) < needed:
        sys.exit(f"{folder} has {free / 2**30:.0f} GiB free, and this needs {needed / 2**30:.0f}.")
    flags, run = data_flags(folder, words), folder / "run"
    small = partial(harness.run_lmkiln, *data_flags(folder, 100_000), "--steps", 60)
    first, second = (harness.run_python("-c", _LOADING, flags[-1])["seconds"] for _ in range(2))
    print(f"Loading {words:,} words: {first:.1f} s the first time, {second:.2f} s after.\n")
    train = partial(harness.run_command, "train", *flags, "--out", run, "--json")
    train = partial(train, "--set", "data.held_out=0.01", "--set", "train.device=cpu")
    row = write_rows(folder / "row.jsonl", 1, words)
    results = {
        "100,000 words: train, before": small(),
        f"{words:,} words: train": train("--steps", 60),
        "Resume, for more steps": train("--steps", 120),
        "Predict a top 10": harness.run_command("predict", run, row, "--top-k", 10, "--json"),
        "100,000 words: train, after": small(),
    }
    rows = [
        [name, f"{x['process_seconds']:.0f}", f"{x.get('step_seconds', 0) or '':.5}", gibibytes(x)]
        for name, x in results.items()
    ]
    harness.print_table(["", "Process, s", "Step, s", "Peak GiB"], rows)


def many_rows(folder: Path, most: int) -> None:
    listed, table = write_words(folder / "words", 10**6), []
    harness.run_python("-c", _LOADING, listed)
    for count in (most // 10, most):
        data = write_rows(folder / "rows.jsonl", count, 10**6, lengths=(9, 2))
        flags = "--recipe", "t5-words", "--vocab", listed, "--out", folder / f"store-{count}"
        run = harness.run_command("prepare", data, *flags, "--json")
        table.append([f"{count:,}", f"{run['process_seconds']:.0f}", gibibytes(run)])
    harness.print_table(["Rows", "Process, s", "Peak GiB"], table)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=["speed", "huge", "rows"])
    parser.add_argument("--words", type=int, default=30_000_000)
    parser.add_argument("--rows", type=int, default=8_000_000)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    print(harness.machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as name:
        os.environ["LMKILN_CACHE"] = f"{name}/cache"
        work, size = {
            "speed": (speed, options.rounds),
            "huge": (huge, options.words),
            "rows": (many_rows, options.rows),
        }[options.part]
        work(Path(name), size)


if __name__ == "__main__":
    main()
