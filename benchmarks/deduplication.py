"""What `--deduplicate` adds to `lmkiln prepare`, and how its search alone scales.

The corpus of ten times the size is the given one, and nine more with each text's words shuffled.
"""

import argparse
import json
import random
import resource
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import harness

from lmkiln.readers.corpus import Corpus
from lmkiln.readers.sources.source import Source

_SEARCH = """
import json, pathlib, sys
from lmkiln.data.dedup.duplicates import duplicate_documents
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.sources.source import Source
found = duplicate_documents("benchmark", Corpus((Source.of(pathlib.Path(sys.argv[1])),)))
peak = int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
print(json.dumps({"duplicates": found.count, "peak_memory_bytes": 1024 * peak}))
"""


def write_corpus(path: Path, texts: Iterable[str]) -> Path:
    with path.open("w", encoding="utf-8") as stream:
        stream.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    return path


def shuffled(text: str, draw: random.Random) -> str:
    words = text.split() if " " in text else list(text)
    draw.shuffle(words)
    return (" " if " " in text else "").join(words)


def measured(run: Callable[..., harness.Result], *arguments: object) -> harness.Result:
    """With a cache of its own, and with its `cpu_seconds`."""
    with tempfile.TemporaryDirectory() as cache:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        result = run(*arguments, env={"LMKILN_CACHE": cache})
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return result | {"cpu_seconds": seconds}


def prepare(data: Path, *flags: str) -> harness.Result:
    with tempfile.TemporaryDirectory() as out:
        return measured(harness.run_command, "prepare", data, *flags, "--out", out, "--json")


def search(data: Path) -> harness.Result:
    return measured(harness.run_python, "-c", _SEARCH, data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a corpus of many documents")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=10**6, help="of one text; 0 for none")
    arguments = parser.parse_args()
    print(harness.machine(), end="\n\n")
    texts, draw = list(Corpus((Source.of(arguments.data),)).texts()), random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        once = write_corpus(folder / "once.jsonl", texts)
        more = (shuffled(text, draw) for _ in range(9) for text in texts)
        tenfold = write_corpus(folder / "tenfold.jsonl", [*texts, *more])
        runners = {
            "prepare": partial(prepare, once),
            "prepare --deduplicate": partial(prepare, once, "--deduplicate"),
            "The search": partial(search, once),
            "The search, 10× the corpus": partial(search, tenfold),
        }
        results = harness.alternate(runners, arguments.rounds)
        text = "".join(texts)[:300]
        for count in filter(None, (arguments.repeats // 10, arguments.repeats)):
            same = write_corpus(folder / "same.jsonl", [text] * count)
            results[f"The search, one text {count:,} times"] = [search(same)]
            near = write_corpus(folder / "near.jsonl", (f"{text} {n}" for n in range(count)))
            results[f"The search, {count:,} near duplicates of it"] = [search(near)]
    rows = [
        [
            name,
            harness.spread([run["cpu_seconds"] for run in runs], ".1f"),
            f"{harness.median(runs, 'peak_memory_bytes') / 2**20:,.0f}",
            f"{runs[0]['duplicates']:,}",
        ]
        for name, runs in results.items()
    ]
    harness.print_table(["", "CPU, s", "Peak MiB", "Duplicates"], rows)


if __name__ == "__main__":
    main()
