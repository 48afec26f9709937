"""Tokens a second for the same GPT-2, with AdamW and clipping, in lmkiln and in `transformers`.

A trial of each way to set `transformers` finds its best, which then runs in turn with the others.
"""

import argparse
import itertools
import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import harness
import numpy as np
from time_to_loss import NO_DROPOUT

from lmkiln.models.families import config_from_hf
from lmkiln.models.family import Lengths
from lmkiln.ops.hardware import has_bf16
from lmkiln.pipeline.costs import Work
from lmkiln.readers.corpus import Corpus
from lmkiln.store.learning import build_vocabulary
from lmkiln.store.prepare import tokenize
from lmkiln.store.survey import Sources, survey
from lmkiln.train.backend import Backend


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    vocab_size: int
    rows: int
    context: int
    steps: int

    @property
    def config(self) -> dict[str, object]:
        sizes = {"n_layer": self.layers, "n_embd": self.width, "n_head": self.width // 64}
        return sizes | {"vocab_size": self.vocab_size, "n_positions": self.context} | NO_DROPOUT


SHAPES = {"small": Shape(4, 256, 8192, 16, 256, 15), "large": Shape(10, 768, 50_000, 1, 512, 9)}


def best_peer(shape: Shape, peer: Callable[..., harness.Result]) -> tuple[str, harness.Runner]:
    # The same function as GPT-2's GELU, in one kernel.
    config = shape.config | {"activation_function": "gelu_pytorch_tanh", "use_cache": False}
    tuned = partial(peer, config=config, bf16=has_bf16(harness.CPU))
    candidates = {
        f"{attention}, {'' if compiled else 'not '}compiled": partial(
            tuned, attention=attention, compile=compiled
        )
        for attention, compiled in itertools.product(["sdpa", "eager"], [False, True])
    }
    return harness.quickest(candidates)


def compare(shape: Shape, data: Path, rounds: int, folder: Path) -> None:
    sources = Sources((Corpus((data,)),), held_out=0.0)
    found = survey(sources)
    store = tokenize(sources, found, build_vocabulary(sources, found, "bpe", shape.vocab_size))
    np.save(folder / "ids.npy", store.parts["train"].ids.astype(np.int32))
    (folder / "config.json").write_text(json.dumps(shape.config))

    peer = partial(harness.run_peer, train=folder / "ids.npy", rows=shape.rows, steps=shape.steps)
    flags = ["--model-config", folder / "config.json", "--batch-size", shape.rows]
    flags += ["--steps", shape.steps, "--lr", 1e-3]
    ours = partial(harness.run_lmkiln, data, *flags, optimizer__name="adamw", data__held_out=0)
    best, run_best = best_peer(shape, peer)
    runners = {
        "transformers, defaults": partial(peer, config=shape.config),
        f"transformers, best ({best})": run_best,
        "lmkiln, short run (not compiled)": partial(ours, train__compile="false"),
        "lmkiln, long run (compiled)": partial(ours, train__compile="true"),
    }
    results = harness.alternate(
        runners | {"limit": lambda: {"flops": harness.matmul_limit()}}, rounds
    )
    limit = max(run["flops"] for run in results.pop("limit"))
    if len({(run["parameters"], run["tokens"]) for runs in results.values() for run in runs}) > 1:
        sys.exit(f"The models or the batches differ: {results}")
    show(shape, results, limit)


def show(shape: Shape, results: dict[str, list[harness.Result]], limit: float) -> None:
    tokens = shape.rows * shape.context
    config, backend = config_from_hf(shape.config, "the shape"), Backend.choose("cpu")
    flops = shape.rows * Work(config, Lengths(0, shape.context), backend).flops
    seconds = {name: harness.median(runs, "step_seconds") for name, runs in results.items()}
    defaults, best, *_ = seconds.values()
    print(
        f"{shape.layers}×{shape.width}, vocabulary {shape.vocab_size:,}, "
        f"{shape.rows}×{shape.context} tokens a step; matmul limit {limit / 1e9:.0f} GFLOP/s\n"
    )
    rows = [
        [
            name,
            harness.spread([tokens / run["step_seconds"] for run in runs], ",.0f"),
            f"{defaults / seconds[name]:.2f}×",
            f"{best / seconds[name]:.2f}×",
            f"{flops / seconds[name] / limit:.0%}",
            f"{harness.median(runs, 'peak_memory_bytes') / 2**20:,.0f}",
        ]
        for name, runs in results.items()
    ]
    header = ["", "Tokens/s", "Over defaults", "Over best", "Of the limit", "Peak MiB"]
    harness.print_table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a text or JSON Lines file of some megabytes")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(harness.machine(), end="\n\n")
    for name in arguments.shapes:
        with tempfile.TemporaryDirectory() as folder:
            compare(SHAPES[name], arguments.data, arguments.rounds, Path(folder))


if __name__ == "__main__":
    main()
