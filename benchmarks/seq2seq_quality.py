"""Trains the `seq2seq` recipe on a public task, and scores it. No choice looks at the test rows.

scan      a folder with train.jsonl and test.jsonl
multi30k  a folder with train.jsonl, val.jsonl and test2016.jsonl
softmax   a folder with sequences.txt, a user's items a line, and test.jsonl: the sampled softmax
          beside the exact one, at equal steps
"""

import argparse
import json
import tempfile
from pathlib import Path

import harness

import lmkiln

# As in SASRec, the model sees a user's last 50 items.
_HISTORY = "--context", 51, "--set", "task.truncation=keep_last"


def train(out: Path, *flags: object) -> None:
    run = harness.run_lmkiln(*flags, "--recipe", "seq2seq", out=str(out))
    facts = ("process_seconds", "steps", "epochs", "parameters", "val_loss", "best_step")
    print({name: round(run[name], 3) for name in facts}, flush=True)


def show(name: str, scores: dict[str, float]) -> None:
    print(name, {key: round(value, 4) for key, value in scores.items()}, flush=True)


def scan(data: Path, folder: Path, budget: list[object]) -> None:
    train(folder / "run", data / "train.jsonl", *budget)
    show("greedy", lmkiln.load(folder / "run").evaluate(data / "test.jsonl"))


def multi30k(data: Path, folder: Path, budget: list[object]) -> None:
    train(folder / "run", data / "train.jsonl", "--val", data / "val.jsonl", *budget)
    for beams in (1, 5):
        scores = lmkiln.load(folder / "run").evaluate(data / "test2016.jsonl", beams=beams)
        show(f"{beams} beam(s)", scores)


def write_games(data: Path, folder: Path) -> list[object]:
    """A user's last item is for the test, the one before for validation, the rest for training."""
    users = [line.split() for line in (data / "sequences.txt").read_text().splitlines()]
    ends = {"train": [], "val": []}
    for items in users:
        known = len(items) - 2 * (len(items) >= 3)
        ends["train"] += [(items, end) for end in range(1, known)]
        ends["val"] += [(items, known)] * (len(items) >= 3)
    for name, rows in ends.items():
        lines = (json.dumps({"input": x[max(0, n - 50) : n], "output": x[n]}) for x, n in rows)
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    # The catalogue, as SASRec has it. Items that only the test has get no training.
    (folder / "items.txt").write_text("\n".join(sorted({x for items in users for x in items})))
    paths = folder / "train.jsonl", "--val", folder / "val.jsonl", "--vocab", folder / "items.txt"
    return [*paths, *_HISTORY]


def softmax(data: Path, folder: Path, budget: list[object]) -> None:
    flags = write_games(data, folder)
    for name, more in (("exact", ["--set", "tables.samples=1000000"]), ("sampled", [])):
        train(folder / name, *flags, *budget, *more)  # A sample of every word is exact.
        show(name, lmkiln.load(folder / name).evaluate(data / "test.jsonl"))


def main() -> None:
    tasks = {work.__name__: work for work in (scan, multi30k, softmax)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("task", choices=tasks)
    parser.add_argument("data", type=Path)
    parser.add_argument("budget", nargs=argparse.REMAINDER, help="such as --minutes 10")
    options = parser.parse_args()
    print(harness.machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        tasks[options.task](options.data, Path(folder), options.budget)


if __name__ == "__main__":
    main()
