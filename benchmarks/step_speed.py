"""Tokens a second for the same decoder, with AdamW and clipping, in lmkiln and in `transformers`.

Repeated trials of each way to set `transformers` find its best, which then takes turns with lmkiln.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import harness
import numpy as np
import torch
from time_to_loss import NO_DROPOUT

import lmkiln
from lmkiln.data.store.store import open_store
from lmkiln.ops.machine import hardware


@dataclass(frozen=True)
class Shape:
    family: str
    layers: int
    width: int
    vocab_size: int
    rows: int
    context: int
    steps: int

    @property
    def config(self) -> dict[str, object]:
        heads, shared = self.width // 64, {"model_type": self.family, "vocab_size": self.vocab_size}
        if self.family == "gpt2":
            sizes = {"n_layer": self.layers, "n_embd": self.width, "n_head": heads}
            return shared | sizes | {"n_positions": self.context} | NO_DROPOUT
        sizes = {"num_hidden_layers": self.layers, "hidden_size": self.width, "head_dim": 64}
        sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads}
        sizes["intermediate_size"] = self.width * 8 // 3 // 32 * 32
        return shared | sizes | {"max_position_embeddings": self.context}

    def __str__(self) -> str:
        return (
            f"{self.family}, {self.layers}×{self.width}, vocabulary {self.vocab_size:,}, "
            f"{self.rows}×{self.context} tokens a step"
        )


SHAPES = {
    "small": Shape("gpt2", 4, 256, 8192, 16, 256, 9),
    "default": Shape("qwen3", 4, 256, 8192, 16, 256, 9),
    "gpt2-1": Shape("gpt2", 10, 768, 50_000, 1, 512, 7),
    "gpt2-8": Shape("gpt2", 10, 768, 50_000, 8, 512, 3),
    "default-1": Shape("qwen3", 10, 768, 50_000, 1, 512, 7),
    "default-8": Shape("qwen3", 10, 768, 50_000, 8, 512, 3),
}


def runners(
    shape: Shape, data: Path, folder: Path, device: str = "cpu"
) -> tuple[Callable[..., harness.Result], Callable[..., harness.Result]]:
    """The peer and lmkiln, on the same ids."""
    lmkiln.prepare(data, out=folder / "store", vocab_size=8192, set={"data.held_out": 0})
    np.save(
        folder / "ids.npy", open_store(folder / "store").splits["train"].ids[:].astype(np.int32)
    )
    (folder / "config.json").write_text(json.dumps(shape.config))
    sizes = {"config": shape.config, "rows": shape.rows, "steps": shape.steps}
    flags = ["--model-config", folder / "config.json", "--context", shape.context, "--lr", 1e-3]
    flags += ["--batch-size", shape.rows, "--steps", shape.steps, "--vocab-size", 8192]
    flags += ["--save-every", shape.steps]  # The peer saves nothing between its steps either.
    settings = {"optimizer__name": "adamw", "data__held_out": 0, "train__device": device}
    return (
        partial(harness.run_peer, train=folder / "ids.npy", device=device, **sizes),
        partial(harness.run_lmkiln, data, *flags, **settings),
    )


def compare(shape: Shape, data: Path, folder: Path, arguments: argparse.Namespace) -> None:
    device = torch.device(arguments.device)
    peer, ours = runners(shape, data, folder, device.type)
    precision = arguments.precision or hardware.best_precision(device)
    ours = partial(
        ours, train__precision=precision, train__compile=json.dumps(device.type != "cpu")
    )
    # The same function as GPT-2's GELU, in one kernel.
    config = shape.config | {"activation_function": "gelu_pytorch_tanh", "use_cache": False}
    tuned = partial(peer, config=config, precision=precision)
    best, run_best = "sdpa, compiled", partial(tuned, compile=True)
    if device.type == "cpu":  # On a GPU, compiling the others would take minutes.
        best, run_best = harness.best_way(tuned, arguments.ways)
    results = harness.alternate(
        {
            "transformers, defaults": partial(peer, steps=3),
            f"transformers, best ({best})": run_best,
            "lmkiln": ours,
            "limit": lambda: {"flops": harness.matmul_limit(device, precision)},
        },
        arguments.rounds,
    )
    limit = max(run["flops"] for run in results.pop("limit"))
    print(f"{shape}; {precision} on {hardware.describe(device)}, {limit / 1e9:,.0f} GFLOP/s\n")
    show(shape, results, limit, hardware.peak_flops(device, precision))


def show(
    shape: Shape, results: dict[str, list[harness.Result]], limit: float, peak: float | None
) -> None:
    if len({run["parameters"] for runs in results.values() for run in runs}) > 1:
        sys.exit(f"The models differ: {results}")
    tokens, run = shape.rows * shape.context, results["lmkiln"][0]
    flops = tokens * run["flops_per_second"] / run["tokens_per_second"]
    seconds = {name: harness.median(runs, "step_seconds") for name, runs in results.items()}
    defaults, best, *_ = seconds.values()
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
    harness.print_table(
        ["", "Tokens/s", "Over defaults", "Over best", "Of the limit", "Peak MiB"], rows
    )
    waiting = run["data_seconds"] / run["steps"] / seconds["lmkiln"]
    print(f"lmkiln waits for data for {waiting:.2%} of a step.")
    if peak:
        print(f"It runs at {flops / seconds['lmkiln'] / peak:.0%} of the GPU's peak FLOP/s.")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, nargs="?", help="some megabytes of text; by default Python's source"
    )
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--ways", nargs="+", choices=harness.WAYS, default=list(harness.WAYS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--precision", choices=["fp32", "bf16"], help="by default the device's best"
    )
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    print(harness.machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as name:
        if not (data := arguments.data):
            modules = sorted(Path(os.__file__).parent.glob("[a-z]*.py"))
            (data := Path(name, "source.txt")).write_bytes(b"".join(map(Path.read_bytes, modules)))
        for shape in arguments.shapes:
            compare(SHAPES[shape], data, Path(name), arguments)


if __name__ == "__main__":
    main()
