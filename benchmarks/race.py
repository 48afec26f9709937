"""The bits per byte that a GPT-2 reaches in `transformers` in ten minutes, and lmkiln in 85 s.

The peer is a 4×256 GPT-2 with a BPE of 8,192, 16×256 tokens a step and no dropout. It has the steps
that fit in its time at their median pace in a trial: once at its defaults, and once at its best.
Its rate is the best of three in the first. lmkiln has only a budget, and its whole process counts.

Results are kept in WORK, so the race goes on where it stopped. The plot is WORK/race.svg.
"""

import argparse
import json
import math
from collections.abc import Callable
from functools import partial
from html import escape
from pathlib import Path

import harness
import numpy as np
from step_speed import SHAPES

import lmkiln
from lmkiln.ops.hardware import has_bf16
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.paths import find_files
from lmkiln.reports.charts import COLOURS, Line, chart
from lmkiln.store.tokens import open_store
from lmkiln.vocab.load import saved_vocabulary

SHAPE, RATES, PEER_SECONDS, OUR_SECONDS = SHAPES["small"], (5e-4, 1e-3, 2e-3), 600, (20, 40, 85)
Curve = list[tuple[float, float]]  # Bits per byte, by seconds.


def kept(path: Path, work: Callable[[], harness.Result]) -> harness.Result:
    if not path.exists():
        path.write_text(json.dumps(work()))
    return json.loads(path.read_text())


def split(corpus: str, folder: Path) -> tuple[Path, Path]:
    """Holds out every 25th document; or where there are few, the last 25th of each."""
    texts = list(Corpus(tuple(find_files(corpus))).texts())
    parts = [x for n, x in enumerate(texts) if n % 25 != 12], texts[12::25]
    if len(texts) < 100:
        parts = [x[: -len(x) // 25] for x in texts], [x[-len(x) // 25 :] for x in texts]
    paths = folder / "train.jsonl", folder / "val.jsonl"
    for path, part in zip(paths, parts, strict=True):
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in part))
    return paths


def paces(run: Callable[..., harness.Result]) -> harness.Result:
    """The peer's seconds a step, and the options that make it quickest."""
    config = SHAPE.config | {"activation_function": "gelu_pytorch_tanh", "use_cache": False}
    _, best = harness.best_way(partial(run, config=config, bf16=has_bf16(harness.CPU), steps=9))
    runners = {"defaults": partial(run, config=SHAPE.config, steps=5), "best": best}
    seconds = {
        name: harness.median(runs, "step_seconds")
        for name, runs in harness.alternate(runners, 2).items()
    }
    options = {key: best.keywords[key] for key in ("config", "bf16", "attention", "compile")}
    return {"seconds": seconds, "options": options}


def peer(train: Path, held: Path, folder: Path) -> tuple[float, dict[str, Curve]]:
    """Its rate and its curves. Both are computed in the quickest way: only their steps differ."""
    lmkiln.prepare(train, val=held, vocab_size=SHAPE.vocab_size, out=folder / "store")
    parts = open_store(folder / "store", saved_vocabulary(folder / "store")).parts
    files = {name: folder / f"{name}.npy" for name in parts}
    for name, part in parts.items():
        np.save(files[name], part.ids.astype(np.int32))
    run = partial(harness.run_peer, rows=SHAPE.rows, train=files["train"])
    found = kept(folder.with_name("paces.json"), partial(paces, run))
    steps = {name: round(PEER_SECONDS / pace) for name, pace in found["seconds"].items()}

    def trained(steps: int, lr: float) -> harness.Result:
        options = found["options"] | files | {"steps": steps, "lr": lr, "warmup": steps // 10}
        work = partial(run, **options, validations=6)
        return kept(folder / f"peer-{steps}-{lr}.json", work)

    rate = min(RATES, key=lambda lr: trained(steps["defaults"], lr)["val_loss"])
    bits = len(parts["validation"]) / parts["validation"].bytes / math.log(2)
    return rate, {
        name: [(PEER_SECONDS * n / last, x * bits) for n, x in trained(last, rate)["curve"]]
        for name, last in steps.items()
    }


def ours(train: Path, held: Path, seconds: float, folder: Path) -> harness.Result:
    flags, out = [train, "--val", held, "--minutes", seconds / 60], folder / f"run-{seconds}"

    def work() -> harness.Result:
        summary = harness.run_lmkiln(*flags, out=out, cached_tokens=False)
        return summary | {"bits": lmkiln.load(out).evaluate(held)["bits_per_byte"]}

    return kept(out.with_suffix(".json"), work)


def plot(corpora: dict[str, dict[str, Curve]]) -> str:
    """A chart for each corpus, side by side, over a legend."""
    parts = []
    for n, (corpus, curves) in enumerate(corpora.items()):
        pairs = zip(curves.values(), COLOURS, strict=False)
        drawing = chart(corpus, "seconds", [Line(*pair, has_dots=True) for pair in pairs])
        parts.append(f'<text x="{360 * n + 44}" y="16">{escape(corpus)}: bits per byte</text>')
        parts.append(f'<svg x="{360 * n}" y="20" width="360" height="220">{drawing}</svg>')
    names = zip(curves, COLOURS, strict=False)
    legend = "".join(f'<tspan dx="14" fill="{colour}">● {name}</tspan>' for name, colour in names)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {360 * len(corpora)} 266" '
        f'font-size="13" font-family="sans-serif" fill="#888">{"".join(parts)}'
        f'<text x="30" y="258">{legend}</text></svg>\n'
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("work", type=Path)
    parser.add_argument("corpora", nargs="+", help="NAME=PATH; a file, a folder or a quoted glob")
    parser.add_argument("--peer-only", action="store_true")
    arguments, rows, corpora = parser.parse_args(), [], {}
    for name, corpus in (text.split("=", 1) for text in arguments.corpora):
        (folder := arguments.work / name).mkdir(parents=True, exist_ok=True)
        train, held = split(corpus, folder)
        rate, peers = peer(train, held, folder)
        if arguments.peer_only:
            continue
        runs = [ours(train, held, seconds, folder) for seconds in OUR_SECONDS]
        curve = [(run["process_seconds"], run["bits"]) for run in runs]
        corpora[name] = {"lmkiln, a run for each point": curve}
        corpora[name] |= {f"transformers, {way}": points for way, points in peers.items()}
        cells = [f"{min(x for _, x in points):.3f}" for points in peers.values()]
        rows.append([name, f"{rate:g}", *cells, *(f"{x:.3f} in {s:.0f} s" for s, x in curve)])
    if rows:
        (arguments.work / "race.svg").write_text(plot(corpora), encoding="utf-8")
        print(harness.machine(), end="\n\n")
        budgets = (f"lmkiln, {seconds} s" for seconds in OUR_SECONDS)
        harness.print_table(["", "Peer's rate", "Its defaults", "Its best", *budgets], rows)


if __name__ == "__main__":
    main()
