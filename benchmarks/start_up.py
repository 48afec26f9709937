"""How long the command takes to give its help, and to refuse a bad flag."""

import argparse
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import harness

LMKILN = str(Path(sys.executable).with_name("lmkiln"))
COMMANDS = {  # Each with its exit status.
    "python -c pass": 0,
    "lmkiln --help": 0,
    "lmkiln train --help": 0,
    "lmkiln train data --no-such-flag": 2,
}


def run(command: str) -> harness.Result:
    program, *words = command.split()
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable if program == "python" else LMKILN, *words], capture_output=True
    )
    if done.returncode != COMMANDS[command]:
        sys.exit(done.stderr.decode())
    return {"seconds": time.perf_counter() - began}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    rounds = parser.parse_args().rounds
    print(harness.machine(), end="\n\n")
    results = harness.alternate({command: partial(run, command) for command in COMMANDS}, rounds)
    rows = [
        [f"`{command}`", harness.spread([run["seconds"] for run in runs], ".2f")]
        for command, runs in results.items()
    ]
    harness.print_table(["Command", "Seconds"], rows)


if __name__ == "__main__":
    main()
