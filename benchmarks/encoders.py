"""Tuning and using an encoder, beside transformers and sentence-transformers.

    encoders.py classify banking77/    train.csv and test.csv, with a header: a text and a label
    encoders.py sts stsb/              train.csv and test.csv: two sentences and a score from 0 to 5
    encoders.py embed stsb/            the distinct sentences of test.csv

The baseline trains first. lmkiln then gets fractions of its time, with no setting but --minutes.
Times are of the whole process, and the test split is read only to score the saved models.
"""

import argparse
import csv
import json
import sys
import tempfile
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import harness
import torch

import lmkiln
from lmkiln.ops.machine import hardware

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# For STS, those of sentence-transformers' own example.
RECIPES = {
    "classify": {"epochs": 5, "batch_size": 32, "lr": 2e-4},
    "sts": {"epochs": 4, "batch_size": 16, "lr": 5e-5},
}
METRICS = {"classify": "accuracy", "sts": "spearman"}
TRIAL_STEPS = 24


def run_peer(**options: Any) -> harness.Result:
    script = Path(__file__).with_name("encoder_peer.py")
    return harness.run_python(script, json.dumps(options, default=str))


def tune(given: argparse.Namespace, folder: Path) -> None:
    train, metric = given.data / "train.csv", METRICS[given.job]
    shared = {"job": given.job, "model": given.model, "precision": given.precision}
    peer = partial(run_peer, **shared, **RECIPES[given.job], data=train, out=folder / "peer")
    way, _ = harness.best_way(partial(peer, steps=TRIAL_STEPS), given.ways)
    baseline = peer(**harness.WAYS[way])
    whole = baseline["process_seconds"]
    results = {f"Baseline, {way}": (baseline, folder / "peer")}
    for minutes in [*(whole / 60 / share for share in given.sooner), *given.minutes]:
        out = folder / f"{minutes:.2f}"
        flags = "--minutes", minutes, "--precision", given.precision, "--device", "cpu", "--json"
        command = "-m", "lmkiln", "finetune", given.model, train, "--out", out, *flags
        found = harness.run_python(
            *command, env={"LMKILN_CACHE": str(folder / f"cache-{out.name}")}
        )
        results[f"lmkiln, --minutes {minutes:.1f}"] = found, out
    rows = []
    for name, (found, model) in results.items():
        scores = lmkiln.load(model, device="cpu").evaluate(given.data / "test.csv")
        seconds, error = found["process_seconds"], scores[f"{metric}_stderr"]
        cells = f"{seconds:.0f}", f"{whole / seconds:.1f}×", f"{found['steps']:,}"
        rows.append([name, *cells, f"{scores[metric]:.4f} ± {error:.4f}"])
    harness.print_table(["", "Seconds", "Sooner", "Steps", metric.capitalize()], rows)


def embed(given: argparse.Namespace, folder: Path) -> None:
    with (given.data / "test.csv").open(encoding="utf-8", newline="") as stream:
        texts = list(dict.fromkeys(text for row in csv.reader(stream) for text in row[:2]))
    with (data := folder / "texts.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([text] for text in ("text", *texts))
    shared = {"model": given.model, "precision": given.precision, "data": data}
    peer = partial(run_peer, job="embed", **shared, out=folder / "theirs.pt")
    way, _ = harness.best_way(partial(peer, batch_size=64), given.ways)
    sizes = {str(n): partial(peer, batch_size=n, **harness.WAYS[way]) for n in (32, 64, 128, 256)}
    size, best = harness.quickest(sizes)
    own = json.dumps(shared | {"out": folder / "ours.pt"}, default=str)
    runners = {
        "Baseline at its defaults": partial(peer, batch_size=32, attention="sdpa", compile=False),
        f"Baseline, {way}, batches of {size}": best,
        "lmkiln": partial(harness.run_python, __file__, "own", own),
    }
    results = harness.alternate(runners, given.rounds)
    least = min(harness.median(runs, "step_seconds") for runs in list(results.values())[:2])
    rows = [
        [
            name,
            harness.spread([len(texts) / run["step_seconds"] for run in runs], ",.0f"),
            f"{least / harness.median(runs, 'step_seconds'):.2f}×",
            f"{harness.median(runs, 'process_seconds'):.1f}",
        ]
        for name, runs in results.items()
    ]
    harness.print_table(["", "Sentences a second", "Over best", "Whole process, s"], rows)
    gap = (torch.load(folder / "ours.pt") - torch.load(folder / "theirs.pt")).abs().max()
    print(f"{len(texts):,} sentences. The vectors differ by at most {gap:.1e}.")


def own_embedding(options: dict[str, Any]) -> None:
    """As the baseline is timed: from a list of texts, after a first pass over a few."""
    with open(options["data"], encoding="utf-8", newline="") as stream:
        texts = [text for (text,) in csv.reader(stream)][1:]
    model = lmkiln.load(options["model"], device="cpu", precision=options["precision"])
    list(model.embed(texts[::16]))
    began = time.perf_counter()
    vectors = [result["embedding"] for result in model.embed(texts)]
    seconds = time.perf_counter() - began
    torch.save(torch.tensor(vectors), options["out"])
    print(json.dumps({"step_seconds": seconds}))


def main() -> None:
    if sys.argv[1:2] == ["own"]:
        own_embedding(json.loads(sys.argv[2]))
        return
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=[*RECIPES, "embed"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--precision", default=hardware.best_precision(harness.CPU))
    parser.add_argument("--sooner", type=float, nargs="*", default=[10, 3])
    parser.add_argument("--minutes", type=float, nargs="*", default=[], help="further budgets")
    parser.add_argument("--ways", nargs="+", choices=harness.WAYS, default=list(harness.WAYS))
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (embed if given.job == "embed" else tune)(given, Path(folder))
    print(f"{harness.machine()}, sentence-transformers {version('sentence-transformers')}")


if __name__ == "__main__":
    main()
