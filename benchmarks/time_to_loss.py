"""Time to a validation loss of 1.88 on Tiny Shakespeare, against nanoGPT's CPU recipe.

Both times are of the whole process: start-up, tokenizing, training, validation and saving.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness

from lmkiln.ops.machine.hardware import best_precision

NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
NANOGPT = {
    "config": {"n_layer": 4, "n_head": 4, "n_embd": 128, "n_positions": 64}
    | {"activation_function": "gelu", "use_cache": False, **NO_DROPOUT},
    "rows": 12,
    "steps": 2000,
    "lr": 1e-3,
    "warmup": 100,
}


def run_compiled(run: Callable[..., harness.Result]) -> harness.Result:
    """With only the kernels in the cache, as after any earlier run, or with the wheel."""
    with tempfile.TemporaryDirectory() as cache:
        code = "from lmkiln.ops.machine import building; building.load(); print('{}')"
        harness.run_python("-c", code, env={"LMKILN_CACHE": cache})
        return run(env={"LMKILN_CACHE": cache})


def against_nanogpt(train: Path, held: Path, tokens: int, rounds: int) -> None:
    flags = [train, "--val", held, "--vocab", "char", "--context", 64, "--tokens", tokens]
    precisions = dict.fromkeys([best_precision(harness.CPU), "fp32"])
    runners = {
        "nanoGPT's recipe": partial(harness.run_peer, train=train, validation=held, **NANOGPT),
    }
    for precision in precisions:
        run = partial(harness.run_lmkiln, *flags, "--precision", precision)
        runners[f"lmkiln, {precision}, empty cache"] = partial(run, cached_tokens=False)
        runners[f"lmkiln, {precision}, compiled"] = partial(run_compiled, run)
    results = harness.alternate(runners, rounds)
    peer_seconds = harness.median(results["nanoGPT's recipe"], "process_seconds")
    rows = [
        [
            name,
            f"{harness.median(runs, 'tokens'):,.0f}",
            f"{harness.median(runs, 'val_loss'):.3f}",
            f"{harness.median(runs, 'train_seconds'):.1f}",
            harness.spread([run["process_seconds"] for run in runs], ".1f"),
            f"{peer_seconds / harness.median(runs, 'process_seconds'):.1f}×",
            f"{harness.median(runs, 'peak_memory_bytes') / 2**20:,.0f}",
        ]
        for name, runs in results.items()
    ]
    harness.print_table(["", "Tokens", "Loss", "Loop, s", "Process, s", "Sooner", "Peak MiB"], rows)


def at_context_256(train: Path, held: Path, minutes: float, precision: str) -> None:
    flags = [train, "--val", held, "--vocab", "char", "--context", 256, "--minutes", minutes]
    run = harness.run_lmkiln(*flags, "--precision", precision, cached_tokens=False)
    names = "val_loss", "process_seconds", "epochs", "parameters"
    harness.print_table(names, [[f"{round(run[name], 3):,}" for name in names]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="tinyshakespeare.txt")
    parser.add_argument("--tokens", type=int, default=184_320, help="lmkiln's budget")
    parser.add_argument("--minutes", type=float, help="instead, lmkiln alone at context 256")
    parser.add_argument("--precision", default="auto", help="for --minutes")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    text = arguments.text.read_text()
    cut = int(0.9 * len(text))
    print(harness.machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        train, held = Path(folder, "train.txt"), Path(folder, "val.txt")
        train.write_text(text[:cut])
        held.write_text(text[cut:])
        if arguments.minutes:
            at_context_256(train, held, arguments.minutes, arguments.precision)
        else:
            against_nanogpt(train, held, arguments.tokens, arguments.rounds)


if __name__ == "__main__":
    main()
