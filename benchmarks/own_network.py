"""A step of examples/decoder.py under --model, against the built-in decoder of the same shape."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import harness

EXAMPLE = Path(__file__).parents[1] / "examples/decoder.py"
# Layers, width, head size, vocabulary size, batch size and steps. The context is 256.
CASES = [(3, 128, 32, 4096, 8, 60), (6, 384, 64, 8192, 8, 12)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(harness.machine(), end="\n\n")
    rows = []
    for layers, width, head_size, vocab_size, batch_size, steps in CASES:
        sizes = "--vocab-size", vocab_size, "--batch-size", batch_size, "--context", 256
        flags = arguments.corpus, "--steps", steps, *sizes
        train = partial(harness.run_lmkiln, *flags, data__held_out=0)
        with tempfile.TemporaryDirectory() as folder:
            source = EXAMPLE.read_text(encoding="utf-8")
            changed = source.replace("Shape())", f"Shape({layers}, {width}, {head_size}))")
            (path := Path(folder, EXAMPLE.name)).write_text(changed, encoding="utf-8")
            runners = {
                "built in": partial(train, model__layers=layers, model__width=width),
                "example": partial(train, "--model", f"{path}:build"),
            }
            results = harness.alternate(runners, arguments.rounds)
        if len({run["parameters"] for runs in results.values() for run in runs}) > 1:
            raise SystemExit(f"The models differ: {results}")
        built_in, example = (harness.median(runs, "step_seconds") for runs in results.values())
        times = ([1000 * run["step_seconds"] for run in runs] for runs in results.values())
        cells = [harness.spread(own, ".0f") for own in times]
        rows.append([f"{layers}×{width}", *cells, f"{example / built_in - 1:+.0%}"])
    harness.print_table(["Model", "Built in, ms", "The example, ms", "Difference"], rows)


if __name__ == "__main__":
    main()
