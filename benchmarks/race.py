"""The bits per byte that a GPT-2 reaches in `transformers` in ten minutes, and lmkiln in 85 s.

The peer is a 4×256 GPT-2 with a BPE of 8,192, 16×256 tokens a step, no dropout, and bf16 where the
CPU has it. Its time is that of its steps alone, at their median pace in a trial. Its rate is the
best of three at a tenth of the steps. lmkiln has only a budget, and its whole process is timed.

Results are kept in WORK, so the race goes on where it stopped.
"""

import argparse
import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness
import numpy as np
from step_speed import SHAPES

import lmkiln
from lmkiln.ops.hardware import has_bf16
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.paths import find_files
from lmkiln.store.tokens import open_store
from lmkiln.vocab.load import saved_vocabulary

SHAPE, RATES, PEER_SECONDS, OUR_SECONDS = SHAPES["small"], (1e-3, 2e-3, 4e-3), 600, 85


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


def peer(train: Path, held: Path, folder: Path) -> tuple[float, list[tuple[float, float]]]:
    """Its rate, and its bits per byte by seconds."""
    lmkiln.prepare(train, val=held, vocab_size=SHAPE.vocab_size, out=folder / "store")
    parts = open_store(folder / "store", saved_vocabulary(folder / "store")).parts
    files = {name: folder / f"{name}.npy" for name in parts}
    for name, part in parts.items():
        np.save(files[name], part.ids.astype(np.int32))
    config = SHAPE.config | {"activation_function": "gelu_pytorch_tanh", "use_cache": False}
    run = partial(harness.run_peer, config=config, rows=SHAPE.rows, bf16=has_bf16(harness.CPU))
    timing = partial(run, train=files["train"], steps=15)
    best = kept(folder.with_name("pace.json"), lambda: harness.best_way(timing)[1]())
    pace = best["step_seconds"]

    def trained(steps: int, lr: float, **options: object) -> harness.Result:
        work = partial(run, **files, **options, steps=steps, lr=lr, warmup=steps // 10)
        return kept(folder / f"peer-{steps}-{lr}.json", work)

    steps = round(PEER_SECONDS / pace)
    rate = min(RATES, key=lambda lr: trained(steps // 10, lr)["val_loss"])
    bits = len(parts["validation"]) / parts["validation"].bytes / math.log(2)
    return rate, [(n * pace, x * bits) for n, x in trained(steps, rate, validations=8)["curve"]]


def ours(train: Path, held: Path, seconds: float, folder: Path) -> harness.Result:
    flags, out = [train, "--val", held, "--minutes", seconds / 60], folder / f"run-{seconds}"

    def work() -> harness.Result:
        summary = harness.run_lmkiln(*flags, out=out, cached_tokens=False)
        return summary | {"bits": lmkiln.load(out).evaluate(held)["bits_per_byte"]}

    return kept(out.with_suffix(".json"), work)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("work", type=Path)
    parser.add_argument("corpora", nargs="+", help="NAME=PATH; a file, a folder or a quoted glob")
    parser.add_argument("--peer-only", action="store_true")
    arguments, rows = parser.parse_args(), []
    for name, corpus in (text.split("=", 1) for text in arguments.corpora):
        (folder := arguments.work / name).mkdir(parents=True, exist_ok=True)
        train, held = split(corpus, folder)
        rate, curve = peer(train, held, folder)
        if arguments.peer_only:
            continue
        run = ours(train, held, OUR_SECONDS, folder)
        cells = f"{rate:g}", f"{curve[-1][1]:.3f}", f"{run['bits']:.3f}"
        rows.append([name, *cells, f"{run['process_seconds']:.0f}"])
    print(harness.machine(), end="\n\n")
    harness.print_table(["", "Peer's rate", "Peer, 600 s", "lmkiln", "Its seconds"], rows)


if __name__ == "__main__":
    main()
