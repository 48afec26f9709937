"""UniASM and function similarity. SAMPLES is a folder with the original's test data.

quality   trains on CORPUS/train, and searches in CORPUS/test and in the elfedit listings
curve     the original's recipe on its sample records, beside its author's log
speed     a step at the original's size, beside `transformers`
search    a query among 1M functions
"""

import argparse
import csv
import json
import math
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import harness
import torch
from torch.nn import functional as F

import lmkiln
from lmkiln.infer.index import Index, IndexedFile
from lmkiln.objectives.similarity.function_index import PLACES
from lmkiln.ops.machine.hardware import has_bf16

AUTHORS = {1: (9.564, 1.932, 9.282, 1.868), 10: (5.987, 0.35, 6.805, 0.622)}
AUTHORS |= {20: (4.337, 0.095, 5.954, 0.207)}
SEARCHES = [  # The queries' build, the pool's, and its size.
    ("gcc-O0", "gcc-O2", 1000),
    ("clang-O0", "clang-O2", 1000),
    ("gcc-O0", "clang-O2", 1000),
    ("gcc-O2", "aarch64-gcc-O2", 100),
    ("gcc-O2", "aarch64-gcc-O2", 1000),
    ("clang-O0", "aarch64-gcc-O2", 100),
]


def quality(arguments: argparse.Namespace, folder: Path) -> None:
    corpus, run = arguments.corpus, arguments.out or folder / "run"
    budget = ("--steps", arguments.steps) if arguments.steps else ("--minutes", arguments.minutes)
    flags = corpus / "train", "--val", corpus / "validation", "--recipe", "similarity", *budget
    summary, model = harness.run_lmkiln(*flags, out=run, cached_tokens=False), lmkiln.load(run)
    print(f"{summary['epochs']:.0f} epochs in {summary['process_seconds']:.0f} s.\n")
    for build in sorted(corpus.glob("test/*/*")):  # Each build of all the projects, in one folder.
        (folder / build.name).mkdir(exist_ok=True)
        (folder / build.name / build.parent.name).symlink_to(build.resolve())
    results = {
        f"{queries} against {pool}, {size}": model.evaluate(
            [folder / queries, folder / pool], pool_size=size
        )
        for queries, pool, size in SEARCHES
    }
    listings = [arguments.samples / f"out-elfedit-gcc-o{level}" for level in (0, 1)]
    results["elfedit, O0 against O1"] = model.evaluate(listings)
    rows = []
    for search, scores in results.items():
        recall, queries = scores["recall@1"], scores["queries"]
        error = math.sqrt(recall * (1 - recall) / queries)
        others = (f"{scores[name]:.3f}" for name in ("recall@10", "mrr", "tfidf_recall@1"))
        rows.append([search, f"{queries:,}", f"{recall:.3f} ± {error:.3f}", *others])
    columns = ["Queries", "Recall@1", "Recall@10", "MRR", "TF-IDF's Recall@1"]
    harness.print_table(["Builds, pool size", *columns], rows)


def records(samples: Path) -> list[object]:
    return [samples / "train-86.tfrec", "--vocab", samples / "vocab.txt", "--recipe", "uniasm"]


def curve(arguments: argparse.Namespace, folder: Path) -> None:
    held = arguments.samples / "validate-10.tfrec"
    harness.run_lmkiln(*records(arguments.samples), "--val", held, out=str(folder / "run"))
    with (folder / "run/metrics.csv").open() as stream:
        log, rows = list(csv.DictReader(stream)), []
    names = "seq2seq_loss", "similarity_loss"
    for epoch, theirs in AUTHORS.items():
        steps = log[10 * epoch - 10 : 10 * epoch]
        ours = [sum(float(step[name]) for step in steps) / 10 for name in names]
        ours += [float(steps[-1][f"val_{name}"]) for name in names]
        rows.append(
            [str(epoch), *(f"{a:.3f} ({b:.3f})" for a, b in zip(ours, theirs, strict=True))]
        )
    harness.print_table(["Epoch", *names, *(f"val_{name}" for name in names)], rows)


def speed(arguments: argparse.Namespace, folder: Path) -> None:
    def peer(steps: int = 30, **options: object) -> harness.Result:
        options |= {"records": str(arguments.samples / "train-86.tfrec"), "steps": steps}
        return harness.run_python(Path(__file__).with_name("bert_peer.py"), json.dumps(options))

    best, run_best = harness.best_way(partial(peer, bf16=has_bf16(harness.CPU), trim=True))
    flags = *records(arguments.samples), "--steps", 30
    runners = {
        "transformers, defaults": partial(peer, 7),
        f"transformers, best ({best})": run_best,
        "lmkiln": partial(
            harness.run_lmkiln, *flags, data__held_out=0, checkpoint__every_epoch="false"
        ),
    }
    harness.print_speeds(harness.alternate(runners, arguments.rounds))


def search(arguments: argparse.Namespace, folder: Path) -> None:
    """On random vectors: the time of an exact search does not depend on them."""
    rows, size = [], 2**15
    for width in (256, 516):
        for number in range(-(-(10**6) // size)):
            places = [{"file": f"{number}.so", "name": f"f{n}", "address": n} for n in range(size)]
            vectors = F.normalize(torch.randn(size, width))
            Index(folder / str(width), "", PLACES).add(
                [IndexedFile(str(number), "", size)], places, vectors
            )
        seconds = {1: list[float](), 256: []}
        for count in [1] * 15 + [256] * 3:
            start = time.perf_counter()
            (index := Index(folder / str(width), "", PLACES)).nearest(vectors[:count], 10)
            seconds[count].append(1000 * (time.perf_counter() - start) / count)
        rows.append(
            [f"{len(index):,} × {width}", *(harness.spread(x, ".1f") for x in seconds.values())]
        )
    harness.print_table(["Index", "Opening it and one query, ms", "Each of 256 queries, ms"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (quality, curve, speed, search)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("samples", type=Path, nargs="?")
    parser.add_argument("corpus", type=Path, nargs="?", help="what binary_corpus.py built")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--steps", type=int, help="in place of --minutes")
    parser.add_argument("--out", help="where to keep the model")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not {"search": True, "quality": arguments.corpus}.get(arguments.part, arguments.samples):
        sys.exit(parser.format_usage())
    print(harness.machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        parts[arguments.part](arguments, Path(folder))


if __name__ == "__main__":
    main()
