"""Bits per byte at a budget in minutes: the sizing rule's model beside other shapes."""

import argparse
from functools import partial

import harness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", help="each a file, a folder or a quoted glob")
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--shapes", nargs="+", default=["2x64", "4x128"], help="layers x width")
    arguments = parser.parse_args()

    shapes: dict[str, dict[str, str]] = {"The rule": {}}
    for shape in arguments.shapes:
        shapes[shape] = dict(zip(["model__layers", "model__width"], shape.split("x"), strict=True))
    rows = []
    for corpus in arguments.corpora:
        flags = [corpus, "--minutes", arguments.minutes]
        train = partial(harness.run_lmkiln, *flags, cached_tokens=False)
        results = harness.alternate({name: partial(train, **shapes[name]) for name in shapes}, 1)
        cells = [
            f"{run['val_bits_per_byte']:.3f} ({run['process_seconds']:.0f} s)"
            for (run,) in results.values()
        ]
        rows.append([corpus, *cells])
    print(harness.machine(), end="\n\n")
    harness.print_table(["Corpus", *shapes], rows)


if __name__ == "__main__":
    main()
