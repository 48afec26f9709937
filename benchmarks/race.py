"""The bits per byte that a GPT-2 reaches in `transformers` in ten minutes, and lmkiln in 85 s.

The peer is a 4×256 GPT-2 with a BPE of 8,192, 16×256 tokens a step and no dropout, at its best
settings. It has the steps that fit in its time at their median pace, and nothing else counts. Its
rate is tuned on runs a third as long. lmkiln has only a budget, and its whole process counts.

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
from lmkiln.config.reading import Reading
from lmkiln.data.store.store import open_store
from lmkiln.ops.machine.hardware import best_precision
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.sources.discovery import find_sources
from lmkiln.reports.charts import COLOURS, Line, chart
from lmkiln.tokenizer.load import saved_tokenizer

SHAPE, PEER_SECONDS, OUR_SECONDS = SHAPES["small"], 600, (20, 40, 85)
Curve = list[tuple[float, float]]  # Bits per byte, by seconds.


def kept(path: Path, work: Callable[[], harness.Result]) -> harness.Result:
    if not path.exists():
        path.write_text(json.dumps(work()))
    return json.loads(path.read_text())


def split(corpus: str, folder: Path) -> tuple[Path, Path]:
    """Holds out every 25th document; or where there are few, the last 25th of each."""
    texts = list(Corpus(tuple(find_sources(corpus, Reading()))).texts())
    parts = [x for n, x in enumerate(texts) if n % 25 != 12], texts[12::25]
    if len(texts) < 100:
        parts = [x[: -len(x) // 25] for x in texts], [x[-len(x) // 25 :] for x in texts]
    paths = folder / "train.jsonl", folder / "val.jsonl"
    for path, part in zip(paths, parts, strict=True):
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in part))
    return paths


def pace(run: Callable[..., harness.Result]) -> harness.Result:
    """The options that make the peer quickest, and its seconds a step with them and without."""
    config = SHAPE.config | {"activation_function": "gelu_pytorch_tanh", "use_cache": False}
    _, best = harness.best_way(
        partial(run, config=config, precision=best_precision(harness.CPU), steps=7)
    )
    options = {key: best.keywords[key] for key in ("config", "bf16", "attention", "compile")}
    runners = {"defaults": partial(run, config=SHAPE.config, steps=7), "best": best}
    results = harness.alternate(runners, 2)
    return {"options": options} | {k: harness.median(x, "step_seconds") for k, x in results.items()}


def tuned(loss: Callable[[float], float]) -> float:
    """A rate that does better than half of it and twice it."""
    rate = 1e-3
    for factor in (2, 1 / 2):
        while loss(rate * factor) < loss(rate):
            rate *= factor
    return rate


def peer(train: Path, held: Path, folder: Path) -> tuple[list[str], Curve]:
    """Its cells of the table, and its curve."""
    store = folder / "store"
    lmkiln.prepare(train, val=held, vocab_size=SHAPE.vocab_size, out=store)
    parts = open_store(store, saved_tokenizer(store)).splits
    files = {name: folder / f"{name}.npy" for name in parts}
    for name, part in parts.items():
        np.save(files[name], part.ids[:].astype(np.int32))
    run = partial(harness.run_peer, rows=SHAPE.rows, train=files["train"])
    found = kept(folder.with_name("pace.json"), partial(pace, run))

    def trained(steps: int, lr: float, validations: int = 1) -> harness.Result:
        options = found["options"] | files | {"steps": steps, "lr": lr, "warmup": steps // 10}
        work = partial(run, **options, validations=validations)
        return kept(folder / f"peer-{steps}-{lr}.json", work)

    steps = round(PEER_SECONDS / found["best"])
    rate = tuned(lambda lr: trained(steps // 3, lr)["val_loss"])
    whole = trained(steps, rate, validations=4)
    bits = len(parts["validation"]) / parts["validation"].bytes / math.log(2)
    curve = [(PEER_SECONDS * n / steps, x * bits) for n, x in whole["curve"]]
    cells = [f"{rate:g}", f"{whole['tokens'] / 1e6:.2f}M", f"{steps * found['defaults']:,.0f}"]
    return [*cells, f"{min(x for _, x in curve):.3f}"], curve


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
        cells, theirs = peer(train, held, folder)
        if arguments.peer_only:
            continue
        runs = [ours(train, held, seconds, folder) for seconds in OUR_SECONDS]
        curve = [(run["process_seconds"], run["bits"]) for run in runs]
        corpora[name] = {"lmkiln, a run for each point": curve, "transformers, one run": theirs}
        rows.append([name, *cells, *(f"{x:.3f} in {s:.0f} s" for s, x in curve)])
    if rows:
        (arguments.work / "race.svg").write_text(plot(corpora), encoding="utf-8")
        print(harness.machine(), end="\n\n")
        budgets = (f"lmkiln, {seconds} s" for seconds in OUR_SECONDS)
        about = "Peer's rate", "Its tokens", "At its defaults, s", f"Its best, {PEER_SECONDS} s"
        harness.print_table(["", *about, *budgets], rows)


if __name__ == "__main__":
    main()
