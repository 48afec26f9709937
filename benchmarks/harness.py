"""What the benchmarks share: fresh processes, taken in turns, and how results are shown."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch

from lmkiln.ops.machine import hardware
from lmkiln.ops.matmul_speed import measure_flops

CPU = torch.device("cpu")
Result = dict[str, float]
Runner = Callable[[], Result]
WAYS = {
    f"{kind}, {'not ' * (not compiled)}compiled": {"attention": kind, "compile": compiled}
    for kind, compiled in product(["sdpa", "eager"], [False, True])
}

_KEEPING_STATUS = """
import pathlib, sys
from lmkiln.cli.app import main
status = pathlib.Path(sys.argv.pop(1))
main()
status.write_bytes(pathlib.Path("/proc/self/status").read_bytes())
"""


def run_python(
    *arguments: object, env: Mapping[str, str] | None = None, python: str = sys.executable
) -> Result:
    """The JSON that a fresh process prints, with its whole time as `process_seconds`."""
    start = time.perf_counter()
    process = subprocess.run(
        [python, *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
    )
    seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit(process.stderr)
    return {**json.loads(process.stdout), "process_seconds": seconds}


def run_command(*arguments: object, env: Mapping[str, str] | None = None) -> Result:
    """Any command of lmkiln, with its `peak_memory_bytes`. Only Linux tells them."""
    with tempfile.NamedTemporaryFile() as status:
        result = run_python("-c", _KEEPING_STATUS, status.name, *arguments, env=env)
        return result | {
            "peak_memory_bytes": 1024 * int(status.read().split(b"VmHWM:")[1].split()[0])
        }


def run_lmkiln(
    *flags: object,
    cached_tokens: bool = True,
    out: str | None = None,
    env: Mapping[str, str] | None = None,
    **settings: object,
) -> Result:
    """`lmkiln train` on the CPU. A setting's keyword is its key, with `__` for the dot."""
    settings = {"train__device": "cpu", **settings}
    overrides = [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]
    with tempfile.TemporaryDirectory() as folder:
        if not cached_tokens:
            env = {**(env or {}), "LMKILN_CACHE": f"{folder}/cache"}
        last = ["--out", out or f"{folder}/run", "--json"]
        return run_python("-m", "lmkiln", "train", *flags, *overrides, *last, env=env)


def run_peer(**options: object) -> Result:
    return run_python(Path(__file__).with_name("peer.py"), json.dumps(options, default=str))


def alternate(runners: Mapping[str, Runner], rounds: int) -> dict[str, list[Result]]:
    """Takes turns, so that a slow spell of the machine falls on all alike."""
    results: dict[str, list[Result]] = {name: [] for name in runners}
    for number in range(1, rounds + 1):
        for name, runner in runners.items():
            print(f"round {number} of {rounds}: {name}", file=sys.stderr)
            results[name].append(runner())
    return results


def twice_at_once(runner: Runner) -> list[Result]:
    with ThreadPoolExecutor() as pool:
        return [future.result() for future in [pool.submit(runner), pool.submit(runner)]]


def quickest(candidates: Mapping[str, Runner]) -> tuple[str, Runner]:
    """By the best of up to three trials of each. One that is clearly slower drops out."""
    seconds = dict.fromkeys(candidates, float("inf"))
    for margin in (1, 1.3, 1.05):
        left = {x: candidates[x] for x in seconds if seconds[x] <= margin * min(seconds.values())}
        if len(left) == 1:
            break
        for name, (run,) in alternate(left, 1).items():
            seconds[name] = min(seconds[name], run["step_seconds"])
    print("seconds a step:", seconds, file=sys.stderr)
    name = min(seconds, key=seconds.__getitem__)
    return name, candidates[name]


def best_way(peer: Callable[..., Result], ways: Sequence[str] = (*WAYS,)) -> tuple[str, Runner]:
    """The quickest of the peer's two kinds of attention, compiled or not."""
    return quickest({way: partial(peer, **WAYS[way]) for way in ways})


def matmul_limit(device: torch.device, precision: str) -> float:
    """The FLOP/s of a large matmul, by PyTorch or by lmkiln, whichever is quicker."""
    size = 2048 if device.type == "cpu" else 8192
    ours = measure_flops(device, precision, size, seconds=1)
    with patch("lmkiln.ops.machine.native.multiplies", return_value=False):
        return max(ours, measure_flops(device, precision, size, seconds=1))


def print_speeds(results: Mapping[str, Sequence[Result]]) -> None:
    """The first two are the peer at its defaults and at its best."""
    if len({run["parameters"] for runs in results.values() for run in runs}) > 1:
        sys.exit(f"The models differ: {results}")
    defaults, best, *_ = (median(runs, "step_seconds") for runs in results.values())
    rows = [
        [
            name,
            spread([run["step_seconds"] for run in runs], ".3f"),
            *(f"{peer / median(runs, 'step_seconds'):.2f}×" for peer in (defaults, best)),
            f"{median(runs, 'peak_memory_bytes') / 2**20:,.0f}",
        ]
        for name, runs in results.items()
    ]
    print_table(["", "Step, s", "Over defaults", "Over best", "Peak MiB"], rows)


def median(results: Sequence[Result], key: str) -> float:
    return statistics.median(result[key] for result in results)


def spread(values: Sequence[float], form: str) -> str:
    """The median, then the least and the most."""
    return f"{statistics.median(values):{form}} ({min(values):{form}}–{max(values):{form}})"


def machine() -> str:
    bf16 = "with" if hardware.has_bf16(CPU) else "without"
    return (
        f"{hardware.describe(CPU)}, {torch.backends.cpu.get_cpu_capability()} {bf16} bf16; "
        f"torch {version('torch')}, transformers {version('transformers')}"
    )


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |")
    print(flush=True)
