"""How `lmkiln prepare` scales, what its split costs, how it compares with `datasets`, and how soon
a second run starts.

The corpora are the given one, repeated: as JSON Lines, and as one line of text without an end.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import harness

from lmkiln.data.corpus_stats import Sources
from lmkiln.data.counts import Counts
from lmkiln.data.schemas.documents import DocumentDataset, Documents
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.sources.source import Source

_BPE = "--vocab-size", 16_384
_PEER = """
import json, sys, tempfile
import datasets
from tokenizers import Tokenizer
data, vocabulary, processes = sys.argv[1:]
tokenizer = Tokenizer.from_file(vocabulary)
def encode(rows):
    found = tokenizer.encode_batch_fast(rows["text"], add_special_tokens=False)
    return {"ids": [encoding.ids for encoding in found]}
with tempfile.TemporaryDirectory() as cache:
    rows = datasets.Dataset.from_json(data, cache_dir=cache)
    rows = rows.map(encode, batched=True, remove_columns=["text"], num_proc=int(processes) or None)
    print(json.dumps({"documents": len(rows)}))
"""


def write_corpus(path: Path, texts: list[str], size: int) -> Path:
    with path.open("wb") as stream:
        for number, text in enumerate(itertools.cycle(texts)):
            if stream.tell() >= size:
                break
            if path.suffix == ".jsonl":
                stream.write(json.dumps({"text": f"{number} {text}"}).encode() + b"\n")
            else:
                stream.write(text.replace("\n", " ").encode())
    return path


def prepare(data: Path, *flags: object, out: Path | None = None) -> harness.Result:
    with tempfile.TemporaryDirectory() as folder:
        arguments = "prepare", data, *flags, "--out", out or f"{folder}/store", "--json"
        return harness.run_command(*arguments, env={"LMKILN_CACHE": f"{folder}/cache"})


def scaling(folder: Path, texts: list[str], megabytes: int) -> None:
    rows = []
    for name, suffix in (("JSON Lines", "jsonl"), ("One line", "txt")):
        small, large = (
            prepare(write_corpus(folder / f"{size}.{suffix}", texts, size * 10**6), *_BPE)
            for size in (megabytes // 10, megabytes)
        )
        seconds = small["process_seconds"], large["process_seconds"]
        peaks = small["peak_memory_bytes"], large["peak_memory_bytes"]
        rows.append(
            [
                name,
                *(f"{x:.1f}" for x in seconds),
                f"{seconds[1] / seconds[0]:.1f}×",
                *(f"{x / 2**20:,.0f}" for x in peaks),
            ]
        )
    sizes = f"{megabytes // 10:,} MB", f"{megabytes:,} MB"
    header = ["", *(f"{size}, s" for size in sizes), "Ratio", *(f"{x}, peak MiB" for x in sizes)]
    harness.print_table(header, rows)


def split_cost(data: Path, rounds: int) -> None:
    """The corpus statistics include the split. Without one, they would only count the corpus."""

    def timed(work: Callable[[], object]) -> harness.Result:
        with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, LMKILN_CACHE=cache):
            start = time.perf_counter()
            work()
            return {"process_seconds": time.perf_counter() - start}

    runners = {
        "prepare": partial(prepare, data),
        "statistics": partial(
            timed,
            lambda: DocumentDataset(Documents(), Sources((Corpus((Source.of(data),)),))).stats,
        ),
        "count": partial(
            timed, lambda: deque(Counts().count(Corpus((Source.of(data),))), maxlen=0)
        ),
    }
    results = harness.alternate(runners, rounds).values()
    whole, scanning, counting = (harness.median(runs, "process_seconds") for runs in results)
    split = scanning - counting
    print(f"The split takes {split:.2f} s of {whole:.1f} s: it adds {split / (whole - split):.0%}.")


def against_datasets(data: Path, tokenizer: Path, rounds: int) -> None:
    peer = partial(harness.run_python, "-c", _PEER, data, tokenizer)
    runners = {
        "datasets, one process": partial(peer, 0),
        f"datasets, {os.cpu_count()} processes": partial(peer, os.cpu_count()),
        "lmkiln": partial(prepare, data, "--vocab", tokenizer),
    }
    results = harness.alternate(runners, rounds)
    if len({run["documents"] for runs in results.values() for run in runs}) > 1:
        sys.exit(f"They read different documents: {results}")
    *peers, _ = (harness.median(runs, "process_seconds") for runs in results.values())
    rows = [
        [
            name,
            harness.spread([run["process_seconds"] for run in runs], ".1f"),
            f"{min(peers) / harness.median(runs, 'process_seconds'):.2f}×",
        ]
        for name, runs in results.items()
    ]
    harness.print_table(["", "Process, s", "Speed over datasets' best"], rows)


def seconds_to_first_step(data: Path, tokenizer: Path, out: Path) -> float:
    """Of the whole process, imports included."""
    command = [sys.executable, "-m", "lmkiln", "train", data, "--vocab", tokenizer, "--out", out]
    env = {**os.environ, "LMKILN_CACHE": str(out.with_name("cache"))}
    start, metrics = time.perf_counter(), out / "metrics.csv"
    with subprocess.Popen([*command, "--steps", "300"], env=env, stderr=subprocess.DEVNULL) as run:
        while not (metrics.exists() and metrics.stat().st_size):
            if run.poll() is not None:
                sys.exit("Training failed.")
            time.sleep(0.01)
        run.kill()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a corpus of many documents")
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    print(harness.machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as name:
        folder, megabytes = Path(name), arguments.megabytes
        split_cost(arguments.data, 2 * arguments.rounds + 1)
        scaling(folder, list(Corpus((Source.of(arguments.data),)).texts()), megabytes)
        prepare(arguments.data, *_BPE, out=folder / "store")
        data, tokenizer = folder / f"{megabytes // 10}.jsonl", folder / "store/tokenizer.json"
        against_datasets(data, tokenizer, arguments.rounds)
        first, second = (seconds_to_first_step(data, tokenizer, folder / run) for run in "ab")
        print(f"To the end of the first step on {megabytes // 10:,} MB: {first:.1f} s in a first")
        print(f"run, and {second:.1f} s in a second.")


if __name__ == "__main__":
    main()
