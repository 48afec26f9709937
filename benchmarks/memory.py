"""Peak memory of a training step: with a large vocabulary, and as the context grows."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import harness
from step_speed import Shape, runners

SHAPE = Shape("gpt2", 4, 256, 50_000, 16, 256, steps=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a text or JSON Lines file of some megabytes")
    data, rows = parser.parse_args().data, []
    long = [replace(SHAPE, vocab_size=8192, rows=1, context=n) for n in (512, 2048, 3584, 5120)]
    print(harness.machine(), end="\n\n")
    for shape in [SHAPE, *long]:
        with tempfile.TemporaryDirectory() as folder:
            peer, ours = (
                run()["peak_memory_bytes"] / 2**20 for run in runners(shape, data, Path(folder))
            )
        rows.append([str(shape), f"{peer:,.0f}", f"{ours:,.0f}", f"{ours / peer:.0%}"])
    harness.print_table(["Peak MiB", "transformers", "lmkiln", "Share"], rows)


if __name__ == "__main__":
    main()
