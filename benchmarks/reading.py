"""How `lmkiln inspect` scales in each container, and how soon it refuses an archive bomb."""

import argparse
import itertools
import json
import resource
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import harness
import openpyxl
import pyarrow as pa
from pyarrow import ipc

from lmkiln.config.reading import Reading
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.sources.discovery import find_sources

Texts = Sequence[str]

_TEXT_LENGTH = 1000
_MEMORY_CAP = 2**30


def write_lines(path: Path, texts: Texts) -> None:
    with path.open("w") as stream:
        stream.writelines(json.dumps({"text": text}) + "\n" for text in texts)


def write_columns(path: Path, texts: Texts) -> None:
    columns = {"id": dict(enumerate(range(len(texts)))), "text": dict(enumerate(texts))}
    path.write_text(json.dumps(columns))


def write_arrow(path: Path, texts: Texts) -> None:
    table = pa.table({"text": texts})
    with ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)


def write_archive(path: Path, texts: Texts) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for start in range(0, len(texts), 1000):
            write_lines(Path(folder, f"{start}.jsonl"), texts[start : start + 1000])
        kind = "zip" if path.suffix == ".zip" else "gztar"
        shutil.make_archive(str(path.with_name("data")), kind, folder)


def write_workbook(path: Path, texts: Texts) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in [("id", "text"), *enumerate(texts)]:
        sheet.append(row)
    book.save(path)


WRITERS: dict[str, Callable[[Path, Texts], None]] = {
    "data.jsonl": write_lines,
    "data.json": write_columns,
    "data.arrow": write_arrow,
    "data.zip": write_archive,
    "data.tar.gz": write_archive,
    "data.xlsx": write_workbook,
}


def write_bomb(path: Path, size: int) -> None:
    zeros = itertools.repeat(bytes(2**24), size // 2**24)
    if path.name.endswith(".tar.gz"):
        with tarfile.open(path, "w:gz", compresslevel=1) as tar, open("/dev/zero", "rb") as stream:
            entry = tarfile.TarInfo("a.txt")
            entry.size = size
            tar.addfile(entry, stream)
        return
    name = "xl/workbook.xml" if path.suffix == ".xlsx" else "a.txt"
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open(name, "w", force_zip64=True) as member,
    ):
        member.writelines(zeros)


def inspect(path: Path) -> harness.Result:
    with tempfile.TemporaryDirectory() as cache:
        return harness.run_command("inspect", path, "--json", env={"LMKILN_CACHE": cache})


def seconds_to_refuse(path: Path) -> float:
    started = time.perf_counter()
    ended = subprocess.run(
        [sys.executable, "-m", "lmkiln", "inspect", path],
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP)),
    )
    if ended.returncode != 2 or b"the limit" not in ended.stderr:
        sys.exit(f"{path.name} was not refused: {ended.stderr.decode()}")
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a corpus of text")
    parser.add_argument("--megabytes", type=int, default=30, help="of the smaller size")
    arguments = parser.parse_args()
    print(harness.machine(), end="\n\n")
    text = " ".join(Corpus(tuple(find_sources(arguments.data, Reading()))).texts())
    pieces = [text[start : start + _TEXT_LENGTH] for start in range(0, len(text), _TEXT_LENGTH)]
    count = arguments.megabytes * 10**6 // _TEXT_LENGTH
    texts = [f"{n} {piece}" for n, piece in zip(range(10 * count), itertools.cycle(pieces))]
    rows = []
    for name, write in WRITERS.items():
        results = []
        for size in (count, 10 * count):
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder, name), texts[:size])
                results.append(inspect(path))
            assert results[-1]["documents"] == size
        seconds = [f"{result['process_seconds']:.1f}" for result in results]
        peaks = [f"{result['peak_memory_bytes'] / 2**20:,.0f}" for result in results]
        rows.append([name, *seconds, *peaks])
    harness.print_table(["", "1×, s", "10×, s", "1×, peak MiB", "10×, peak MiB"], rows)
    rows = []
    for name in ("bomb.zip", "bomb.tar.gz", "bomb.xlsx"):
        with tempfile.TemporaryDirectory() as folder:
            write_bomb(path := Path(folder, name), 2**32)
            rows.append([name, f"{seconds_to_refuse(path):.1f}"])
    harness.print_table(["4 GiB of zeros", "Refused after, s"], rows)


if __name__ == "__main__":
    main()
