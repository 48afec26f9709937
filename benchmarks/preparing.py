"""`lmkiln prepare`: beside an earlier version, beside `datasets`, and as the corpus grows."""

import argparse
import itertools
import json
import os
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import harness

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


def prepare(
    data: Path,
    *flags: object,
    out: Path | None = None,
    env: dict[str, str] | None = None,
    cores: int | None = None,
) -> harness.Result:
    allowed = os.sched_getaffinity(0)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, allowed)
        os.sched_setaffinity(0, sorted(allowed)[:cores])
        arguments = "prepare", data, *flags, "--out", out or f"{folder}/store", "--json"
        return harness.run_command(
            *arguments, env={"LMKILN_CACHE": f"{folder}/cache", **(env or {})}
        )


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


def against_version(corpora: list[Path], source: Path, rounds: int) -> None:
    """Each learns its own tokenizer, with an empty cache."""
    rows = []
    for data in corpora:
        runners = {
            "earlier": partial(prepare, data, env={"PYTHONPATH": str(source)}),
            "one core": partial(prepare, data, env={"OMP_NUM_THREADS": "1"}, cores=1),
            "lmkiln": partial(prepare, data),
        }
        results = harness.alternate(runners, rounds).values()
        earlier, _, now = (harness.median(runs, "process_seconds") for runs in results)
        times = (
            harness.spread([run["process_seconds"] for run in runs], ".1f") for runs in results
        )
        size = sum(path.stat().st_size for path in [data, *data.rglob("*")] if path.is_file())
        rows.append([data.name, f"{size / 1e6:.0f}", *times, f"{earlier / now:.1f}×"])
    harness.print_table(["Corpus", "MB", "Earlier, s", "On one core, s", "Now, s", "Speed"], rows)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+", help="corpora; without --earlier, one file")
    parser.add_argument("--earlier", type=Path, help="the src folder of a version to compare with")
    parser.add_argument("--megabytes", type=int, default=1000, help="to which the file is repeated")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    print(harness.machine(), end="\n\n")
    if arguments.earlier:
        against_version(arguments.data, arguments.earlier, arguments.rounds)
        return
    with tempfile.TemporaryDirectory() as name:
        folder, (data,), megabytes = Path(name), arguments.data, arguments.megabytes
        scaling(folder, list(Corpus((Source.of(data),)).texts()), megabytes)
        prepare(data, *_BPE, out=folder / "store")
        repeated, tokenizer = folder / f"{megabytes // 10}.jsonl", folder / "store/tokenizer.json"
        against_datasets(repeated, tokenizer, arguments.rounds)


if __name__ == "__main__":
    main()
