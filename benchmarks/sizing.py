"""Bits per byte at a budget in minutes: the sizing rule's shape, a smaller one and a larger one."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import harness

from lmkiln.planning.sizing import SHAPES

LADDER = [(1, 64), (2, 64), *SHAPES]


def compare(corpus: str, minutes: float, rungs: list[int], tokenizer: bool) -> list[str]:
    train = partial(harness.run_lmkiln, corpus, "--minutes", minutes, cached_tokens=False)
    with tempfile.TemporaryDirectory() as out:
        first, config = train(out=out), json.loads(Path(out, "model/config.json").read_text())
    chosen = config["num_hidden_layers"], config["hidden_size"]
    runs = {"{}×{}".format(*chosen): first}
    for layers, width in (LADDER[LADDER.index(chosen) + n] for n in rungs):
        runs[f"{layers}×{width}"] = train(model__layers=layers, model__width=width)
    if tokenizer:
        runs[f"{2 * config['vocab_size']:,}"] = train(vocab__size=2 * config["vocab_size"])
    cells = [
        f"{name}: {run['val_bits_per_byte']:.3f} ({run['tokens'] / 1e6:.2f}M tokens)"
        for name, run in runs.items()
    ]
    best = min(run["val_bits_per_byte"] for run in runs.values())
    return [corpus, *cells, f"{first['val_bits_per_byte'] / best - 1:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", help="each a file, a folder or a quoted glob")
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--rungs", type=int, nargs="+", default=[-1, 2], help="from the rule's")
    parser.add_argument("--vocabulary", action="store_true", help="also try one twice as large")
    arguments = parser.parse_args()
    print(harness.machine(), end="\n\n")
    tried = arguments.minutes, arguments.rungs, arguments.vocabulary
    rows = [compare(corpus, *tried) for corpus in arguments.corpora]
    others = [f"{n:+} on the ladder" for n in arguments.rungs]
    others += ["Twice the vocabulary"] * arguments.vocabulary
    harness.print_table(["Corpus", "The rule", *others, "Over the best"], rows)


if __name__ == "__main__":
    main()
