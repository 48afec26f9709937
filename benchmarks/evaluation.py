"""ARC-Easy and LAMBADA, scored by `lmkiln eval` and by lm-evaluation-harness.

Both get the same file, model and precision. The time is that of scoring, from the loaded model to
the figures; that of the whole process is beside it. lm-evaluation-harness is no dependency of
lmkiln: install `lm-eval[hf]` in an environment of its own, and name its Python with --python.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

import harness

import lmkiln

FILES = {"arc": "arc_easy.jsonl", "lambada": "lambada.jsonl"}
BATCH_SIZES = 4, 8, 16, 32, 64
TRIAL_QUESTIONS = 64
TOLERANCE = 2e-3  # Nats, in fp32. GPT-2's logits are near -100, where its rounding is coarse.


def score(model: str, path: str, precision: str) -> harness.Result:
    loaded, samples = lmkiln.load(model, device="cpu", precision=precision), []
    began = time.perf_counter()
    scores = loaded.evaluate(path, log_samples=samples)
    seconds = time.perf_counter() - began
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return scores | {"seconds": seconds, "peak_memory_bytes": peak, "samples": samples}


def run_ours(arguments: argparse.Namespace, path: Path) -> harness.Result:
    return harness.run_python(__file__, "--score", arguments.model, path, arguments.precision)


def run_peer(
    arguments: argparse.Namespace, path: Path, batch_size: int, attention: str = "sdpa"
) -> harness.Result:
    options = {"model": arguments.model, "path": str(path), "precision": arguments.precision}
    options |= {"batch_size": batch_size, "attention": attention}
    program = Path(__file__).with_name("lm_eval_peer.py")
    return harness.run_python(program, json.dumps(options), python=arguments.python)


def best_settings(arguments: argparse.Namespace, trial: Path) -> tuple[int, str]:
    """The peer's quickest batch size on a sample, and then its quicker kind of attention."""
    seconds = {}
    for settings in product(arguments.batch_sizes, ["sdpa"]):
        seconds[settings] = run_peer(arguments, trial, *settings)["seconds"]
    eager = min(seconds, key=seconds.get)[0], "eager"
    seconds[eager] = run_peer(arguments, trial, *eager)["seconds"]
    print("seconds on a sample:", seconds, file=sys.stderr)
    return min(seconds, key=seconds.get)


def spaced_lines(path: Path, count: int | None, out: Path) -> Path:
    lines = path.read_text(encoding="utf-8").split("\n")[:-1]
    count = min(count or len(lines), len(lines))
    kept = (lines[number * len(lines) // count] for number in range(count))
    out.write_text("".join(line + "\n" for line in kept), encoding="utf-8")
    return out


def agreement(ours: harness.Result, theirs: harness.Result) -> tuple[int, float]:
    """On how many questions the scores differ, and the largest difference in a log-likelihood."""
    differing, largest = 0, 0.0
    for own, peers in zip(ours["samples"], theirs["samples"], strict=True):
        differing += any(own.get(key) != peers[key] for key in ("accuracy", "accuracy_norm"))
        log_probs = own.get("log_likelihoods") or [-own["loss"]]
        pairs = zip(log_probs, peers["log_likelihoods"], strict=True)
        largest = max(largest, *(abs(one - other) for one, other in pairs))
    return differing, largest


def compare(arguments: argparse.Namespace, task: str, folder: Path) -> bool:
    """Returns whether the two agree."""
    path = spaced_lines(arguments.data / FILES[task], arguments.limit, folder / FILES[task])
    trial = spaced_lines(path, TRIAL_QUESTIONS, folder / f"trial-{FILES[task]}")
    size, attention = best_settings(arguments, trial)
    best = f"lm-eval, batches of {size}, {attention}"
    runners = {
        best: partial(run_peer, arguments, path, size, attention),
        "lmkiln": partial(run_ours, arguments, path),
    }
    if arguments.defaults:
        runners = {"lm-eval, defaults": partial(run_peer, arguments, path, 1), **runners}
    results = harness.alternate(runners, arguments.rounds)
    ours, theirs = results["lmkiln"][0], results[best][0]
    figures = [key for key in ("accuracy", "accuracy_norm", "perplexity") if key in ours]
    rows = []
    for name, runs in results.items():
        rows.append([name, *(f"{runs[0][key]:.4f}" for key in figures)])
        for key in ("seconds", "process_seconds"):
            ratio = harness.median(results[best], key) / harness.median(runs, key)
            rows[-1] += harness.spread([run[key] for run in runs], ".1f"), f"{ratio:.2f}×"
        rows[-1].append(f"{harness.median(runs, 'peak_memory_bytes') / 2**20:,.0f}")
    print(f"{FILES[task]}, {ours['questions']:,} questions; lm-eval {theirs['version']}\n")
    timings = "Scoring, s", "Over best", "Process, s", "Over best", "Peak MiB"
    harness.print_table(["", *figures, *timings], rows)
    differing, largest = agreement(ours, theirs)
    print(f"{differing} question(s) differ. Log-likelihoods differ by at most {largest:.1e}.\n")
    return not differing and largest <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"the folder of {' and '.join(FILES.values())}")
    parser.add_argument("--python", default=sys.executable, help="one that has lm_eval")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tasks", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--limit", type=int, help="score so many evenly spaced questions")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=BATCH_SIZES)
    parser.add_argument("--defaults", action="store_true", help="also time lm-eval's defaults")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    limit = harness.matmul_limit(harness.CPU, arguments.precision) / 1e9
    print(f"{harness.machine()}; {arguments.precision}, matmul limit {limit:.0f} GFLOP/s\n")
    with tempfile.TemporaryDirectory() as folder:
        agree = [compare(arguments, task, Path(folder)) for task in arguments.tasks]
    if arguments.precision == "fp32" and not all(agree):
        sys.exit("lmkiln and lm-evaluation-harness disagree.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--score"]:
        print(json.dumps(score(*sys.argv[2:])))
    else:
        main()
