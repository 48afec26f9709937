"""How fast TFRecord files are read, beside the `tfrecord` package, which checks no checksums.

A process reads every file, and times only the loops over records. Text is cut from the corpus, and
ids are its words ranked by frequency, so that they have the sizes of real token ids.
"""

import argparse
import gzip
import importlib
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from itertools import count, islice, product
from pathlib import Path
from typing import Any

from lmkiln.readers.compression import open_bytes
from lmkiln.readers.formats.tfrecord import read_tfrecord
from lmkiln.readers.records import Faults
from lmkiln.readers.sources.source import Source


def id_examples(text: bytes) -> Iterator[dict[str, Any]]:
    draw, words = random.Random(0).randrange, text.split()
    ranks = {word: rank for rank, (word, _) in enumerate(Counter(words).most_common())}
    ids = [ranks[word] % 50_000 for word in words]
    while True:
        start = draw(len(ids) - 512)
        yield {"ids": (ids[start : start + 512], "int")}


def text_examples(text: bytes, size: int, labelled: bool = False) -> Iterator[dict[str, Any]]:
    draw = random.Random(0).randrange
    for number in count():
        start = draw(len(text) - 2 * size)
        example = {"text": (text[start : start + draw(size // 2, size * 3 // 2)], "byte")}
        labels = {"url": (b"https://example.org/%d" % number, "byte"), "id": (number, "int")}
        yield example | labels if labelled else example


# The feature that is read, its type, the number of records, and what makes them.
CASES = {
    "512 ids": ("ids", "int", 4_000, id_examples),
    "2 KB of text": ("text", "byte", 20_000, partial(text_examples, size=2000)),
    "200 B of text": ("text", "byte", 30_000, partial(text_examples, size=200)),
    "200 B of text, 1 feature of 3": (
        "text",
        "byte",
        15_000,
        partial(text_examples, size=200, labelled=True),
    ),
}
COMPRESSIONS = None, "gzip"


def write_files(corpus: Path, folder: Path) -> None:
    from tfrecord.writer import TFRecordWriter

    with corpus.open(encoding="utf-8") as lines:
        text = "\n".join(json.loads(line)["text"] for line in lines).encode()
    for case, (_, _, records, examples) in CASES.items():
        writer = TFRecordWriter(str(folder / f"{case}.None"))
        for example in islice(examples(text), records):
            writer.write(example)
        writer.close()
        plain = (folder / f"{case}.None").read_bytes()
        (folder / f"{case}.gzip").write_bytes(gzip.compress(plain, 6))


def read_ours(path: Path, compression: str | None, name: str, kind: str) -> Iterator[Any]:
    with open_bytes(Source.of(path), compression) as stream:
        for _, row in read_tfrecord(stream, Faults(str(path), "record"), [name]):
            yield row[name]


def read_peer(path: Path, compression: str | None, name: str, kind: str) -> Iterator[Any]:
    from tfrecord.reader import tfrecord_loader

    for row in tfrecord_loader(str(path), None, {name: kind}, compression_type=compression):
        yield row[name]


READERS = {"lmkiln": read_ours, "tfrecord": read_peer}


def measure(reader: str, folder: Path) -> dict[str, float]:
    """Records a second, for each file."""
    sys.modules["torch"] = None  # The peer would import it, which takes longer than all reading.
    importlib.import_module("tfrecord")
    result = {}
    for (case, (name, kind, _, _)), compression in product(CASES.items(), COMPRESSIONS):
        path = folder / f"{case}.{compression}"
        start = time.perf_counter()
        records = sum(1 for _ in READERS[reader](path, compression, name, kind))
        result[path.name] = records / (time.perf_counter() - start)
    return result


def check_content(folder: Path) -> None:
    for (case, (name, kind, _, _)), compression in product(CASES.items(), COMPRESSIONS):
        path = folder / f"{case}.{compression}"
        values = [read(path, compression, name, kind) for read in READERS.values()]
        if any(bytes(ours) != bytes(peer) for ours, peer in zip(*values, strict=True)):
            sys.exit(f"The readers differ on {path.name}.")


def compare(corpus: Path, rounds: int) -> None:
    import harness  # It imports torch, which the timed processes do without.

    with tempfile.TemporaryDirectory() as folder:
        write_files(corpus, Path(folder))
        check_content(Path(folder))
        run = partial(harness.run_python, __file__, folder, "--reader")
        results = harness.alternate({reader: partial(run, reader) for reader in READERS}, rounds)
    rows = []
    for case, compression in product(CASES, COMPRESSIONS):
        key = f"{case}.{compression}"
        speeds = [harness.spread([run[key] for run in runs], ",.0f") for runs in results.values()]
        ratio = harness.median(results["lmkiln"], key) / harness.median(results["tfrecord"], key)
        rows.append([case, compression or "none", *speeds, f"{ratio:.2f}×"])
    print(f"{harness.machine()}, tfrecord {version('tfrecord')}, protobuf {version('protobuf')}\n")
    speeds = [f"{reader}, records/s" for reader in READERS]
    harness.print_table(["Records", "Compression", *speeds, "Ratio"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help='a JSONL file with a "text" field')
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--reader", choices=READERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.reader:
        print(json.dumps(measure(options.reader, options.corpus)))
    else:
        compare(options.corpus, options.rounds)
