"""Recommendation from an event table.

quality   SASRec's protocol on TABLE: a file with a user's items on each line, or an event table
index     the index beside the exact search, for the model RUN and the users in TABLE
huge      the same, once it has trained a model of --items items on made-up events
sorting   prepares made-up tables of --events events, and of a tenth as many
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
import pyarrow as pa
from pyarrow import csv

import lmkiln
from lmkiln.cache import layout_folder
from lmkiln.config.reading import Reading
from lmkiln.data.events.histories import EventLog
from lmkiln.infer import top_words
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.sources.source import Source

_TOPIC_ITEMS, _USER_EVENTS = 100, 20


def histories_in(path: Path, limit: int | None = None) -> list[list[str]]:
    if path.suffix == ".txt":
        return [line.split() for line in path.read_text().splitlines()[:limit]]
    log = EventLog(Corpus((Source.of(path),), Reading()))
    found = (items for x in log for items in np.split(x.column("item"), x.ends[:-1]))
    return [items.tolist() for items in itertools.islice(found, limit)]


def as_events(histories: list[list[str]]) -> list[dict[str, object]]:
    return [
        {"user": user, "item": item, "time": position}
        for user, items in enumerate(histories)
        for position, item in enumerate(items)
    ]


def quality(options: argparse.Namespace, folder: Path) -> None:
    """A user's last item is for the test, the one before for validation, the rest for training."""
    histories = histories_in(options.table)
    for name, dropped in {"train": 2, "validation": 1, "test": 0}.items():
        kept = [x[: len(x) - dropped] if len(x) >= 3 else x * (name == "train") for x in histories]
        csv.write_csv(pa.Table.from_pylist(as_events(kept)), folder / f"{name}.csv")
    out = options.run or folder / "run"
    run = harness.run_lmkiln(folder / "train.csv", "--minutes", options.minutes, out=str(out))
    print(f"{run['epochs']:.0f} epochs in {run['process_seconds']:.0f} s.\n")
    rows = []
    for split in ["validation", "test"][: 1 + options.test]:
        scores = lmkiln.load(out).evaluate(folder / f"{split}.csv", exclude_input=True)
        for model, prefix in {"lmkiln": "", "most popular": "popular_"}.items():
            names = (f"{prefix}{x}{y}@10" for x in ("sampled_", "") for y in ("hit", "ndcg"))
            cells = (f"{scores[x]:.4f} ± {scores[f'{x}_stderr']:.4f}" for x in names)
            rows.append([f"{split}, {scores['users']:,} users", model, *cells])
    among = [f"{x}, {y}" for y in ("100 sampled", "all items") for x in ("Hit@10", "NDCG@10")]
    harness.print_table(["", "", *among], rows)


def index(options: argparse.Namespace, folder: Path) -> None:
    """The time for one user is that of a whole call of `recommend`."""
    top_words.INDEXED_WORDS = 0
    model, histories = lmkiln.load(options.run), histories_in(options.table, options.users)

    def predicted(exact: bool) -> tuple[list[dict[str, float]], float]:
        start = time.perf_counter()
        found = list(model.predict(as_events(histories), exclude_input=True, exact=exact))
        seconds = time.perf_counter() - start
        return [{x["word"]: x["score"] for x in user["top"]} for user in found], seconds

    def seconds_for(items: list[str], exact: bool) -> float:
        start = time.perf_counter()
        model.recommend(items, exclude_input=True, exact=exact)
        return time.perf_counter() - start

    building = seconds_for(histories[0], exact=False)
    size = sum(path.stat().st_size for path in layout_folder().rglob("*.faiss"))
    print(f"{model}\nThe index took {building:.0f} s, and has {size / 2**20:,.0f} MiB.\n")
    wanted, rows = [], []
    for exact in (True, False):
        found, seconds = predicted(exact)
        wanted = wanted or found
        pairs = list(zip(found, wanted, strict=True))
        recalls = [len(x.keys() & y.keys()) / len(y) for x, y in pairs]
        errors = [abs(x[word] / y[word] - 1) for x, y in pairs for word in x.keys() & y.keys()]
        singles = [1000 * seconds_for(x, exact) for x in histories[:30]]
        error = statistics.stdev(recalls) / len(recalls) ** 0.5
        rows.append(
            [
                "Exact" if exact else "Index",
                f"{statistics.fmean(recalls):.4f} ± {error:.4f}",
                f"{statistics.median(errors):.1%}",
                harness.spread(singles, ".0f"),
                f"{1000 * seconds / len(histories):.1f}",
            ]
        )
    header = ["", "Recall", "Error of a score", "One user, ms", f"Each of {len(histories):,}, ms"]
    harness.print_table(header, rows)


def write_events(path: Path, count: int, items: int) -> Path:
    """A user keeps to two topics. Topics, and the items of each, have Zipf's distribution."""
    draw, topics = np.random.default_rng(0), items // _TOPIC_ITEMS
    schema = pa.schema([("user", pa.int64()), ("item", pa.int64()), ("time", pa.timestamp("s"))])
    with csv.CSVWriter(path, schema) as writer:
        for start in range(0, count, 10**6):
            size = min(10**6, count - start)
            users = draw.integers(count // _USER_EVENTS, size=size)
            liked = (2 * users + draw.integers(2, size=size)) * 0.6180339887498949 % 1
            topic = (topics**liked).astype(int) - 1
            ranks = (_TOPIC_ITEMS ** draw.random(size)).astype(int) - 1
            times = draw.integers(1_700_000_000, 1_730_000_000, size=size)
            writer.write(pa.table([users, topic * _TOPIC_ITEMS + ranks, times], schema=schema))
    return path


def huge(options: argparse.Namespace, folder: Path) -> None:
    options.table = write_events(folder / "events.csv", options.events, options.items)
    options.run = options.run or folder / "run"
    with (folder / "items.txt").open("w") as stream:
        stream.writelines(f"{item}\n" for item in range(options.items))
    flags = "--vocab", folder / "items.txt", "--minutes", options.minutes, "--out", options.run
    run = harness.run_command("train", options.table, *flags, "--json")
    facts = "process_seconds", "epochs", "peak_memory_bytes", "val_hit@10", "val_popular_hit@10"
    print({name: run[name] for name in facts})
    index(options, folder)


def sorting(options: argparse.Namespace, folder: Path) -> None:
    rows = []
    for count in (options.events // 10, options.events):
        table = write_events(folder / "events.csv", count, 10**6)
        run = harness.run_command("prepare", table, "--out", folder / str(count), "--json")
        sizes = table.stat().st_size, run["peak_memory_bytes"]
        seconds = f"{run['process_seconds']:.0f}"
        rows.append([f"{count:,}", seconds, *(f"{x / 2**20:,.0f}" for x in sizes)])
    harness.print_table(["Events", "Process, s", "CSV, MiB", "Peak MiB"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (quality, index, huge, sorting)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("table", type=Path, nargs="?")
    parser.add_argument("--run", type=Path, help="the model, or where to keep it")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--test", action="store_true", help="score the test items too")
    parser.add_argument("--users", type=int, default=1000)
    parser.add_argument("--items", type=int, default=30_000_000)
    parser.add_argument("--events", type=int, default=10_000_000)
    options = parser.parse_args()
    print(harness.machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as name:
        os.environ["LMKILN_CACHE"] = f"{name}/cache"
        parts[options.part](options, Path(name))


if __name__ == "__main__":
    main()
