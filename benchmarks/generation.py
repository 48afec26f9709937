"""Generation from published models: beside llama.cpp, beside `transformers`, and the loss.

tokens   Tokens a second for a prompt of 512 and for 128 new ones, against llama-bench.
predict  Greedy replies to E2E's distinct test prompts, against `generate` at its best batch size.
loss     The loss on a text in each type of weights.
"""

import argparse
import json
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import harness
import torch

import lmkiln
from lmkiln.ops.machine.hardware import has_bf16

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS, REPLY_TOKENS = 512, 128, 48
GGUF_TYPES = {"fp32": "f32", "bf16": "bf16", "int8": "q8_0"}


def our_rates(name: str, precision: str) -> harness.Result:
    """Through `generate`, with its tokenizing, sampling and decoding. It runs once before."""
    model = lmkiln.load(name, device="cpu", precision=precision)
    rates = {}
    for _ in range(2):
        began = time.perf_counter()
        generation = model.stream(" the" * PROMPT_TOKENS, max_tokens=1, temperature=0)
        list(generation)
        rates["prompt"] = generation.prompt_tokens / (time.perf_counter() - began)
    for count in (4, NEW_TOKENS):
        began = time.perf_counter()
        generation = model.stream("1, 2, 3, 4,", max_tokens=count, temperature=0)
        list(generation)
        rates["new"] = generation.tokens / (time.perf_counter() - began)
    return rates


def llama_rates(path: Path) -> harness.Result:
    """The better of its two kinds of attention. It neither tokenizes nor samples."""
    sizes = "-p", PROMPT_TOKENS, "-n", NEW_TOKENS, "-t", torch.get_num_threads(), "-r", 1
    command = ["llama-bench", "-m", path, *sizes, "-fa", "0,1", "-o", "json"]
    runs = json.loads(subprocess.run(list(map(str, command)), capture_output=True).stdout)
    kinds = {"prompt": "n_prompt", "new": "n_gen"}
    return {kind: max(run["avg_ts"] for run in runs if run[key]) for kind, key in kinds.items()}


def tokens(arguments: argparse.Namespace, folder: Path) -> None:
    rows = []
    for name in (GPT2, SMOLLM2):
        for precision in arguments.precisions:
            out = folder / f"{len(rows)}.gguf"
            path = lmkiln.export(name, out=out, format="gguf", outtype=GGUF_TYPES[precision])
            ours = partial(in_fresh_process, "our_rates", name, precision)
            runners = {"llama.cpp": partial(llama_rates, path), "lmkiln": ours}
            results = harness.alternate(runners, arguments.rounds)
            rows.append([name, precision])
            for kind in ("prompt", "new"):
                theirs, own = (harness.median(runs, kind) for runs in results.values())
                spreads = (
                    harness.spread([x[kind] for x in runs], ".0f") for runs in results.values()
                )
                rows[-1] += *spreads, f"{own / theirs:.2f}×"
    header = ["Prompt: llama.cpp", "lmkiln", "Speed", "New: llama.cpp", "lmkiln", "Speed"]
    harness.print_table(["Model", "Weights", *header], rows)


def our_replies(prompts: list[str], precision: str) -> dict[str, object]:
    model = lmkiln.load(SMOLLM2, device="cpu", precision=precision)
    began = time.perf_counter()
    replies = [result["output"] for result in model.predict(prompts, max_tokens=REPLY_TOKENS)]
    return {"seconds": time.perf_counter() - began, "replies": replies}


def their_replies(prompts: list[str], precision: str, batch_size: int) -> dict[str, object]:
    """In batches of like length."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
    began, replies, ordered = time.perf_counter(), {}, sorted(prompts, key=len)
    for start in range(0, len(ordered), batch_size):
        part = ordered[start : start + batch_size]
        turns = [[{"role": "user", "content": prompt}] for prompt in part]
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        batch = tokenizer.apply_chat_template(turns, **options)
        ids = model.generate(**batch, max_new_tokens=REPLY_TOKENS, do_sample=False)
        texts = tokenizer.batch_decode(ids[:, batch["input_ids"].size(1) :], True)
        replies.update(zip(part, texts, strict=True))
    return {"seconds": time.perf_counter() - began, "replies": list(map(replies.get, prompts))}


def predict(arguments: argparse.Namespace, _: Path) -> None:
    lines = arguments.data.read_text(encoding="utf-8").splitlines()
    prompts = list(dict.fromkeys(json.loads(line)["prompt"] for line in lines))
    precision = "bf16" if has_bf16(harness.CPU) and "bf16" in arguments.precisions else "fp32"
    peer = partial(in_fresh_process, "their_replies")
    middle = sorted(prompts, key=len)[len(prompts) // 2 :]
    # One batch of prompts of the median length tells each size's seconds a prompt.
    trials = {
        size: peer(middle[:size], precision, size)["seconds"] / size for size in (32, 64, 128)
    }
    size = min(trials, key=trials.__getitem__)
    runners = {
        f"transformers, {precision}, batches of {size}": partial(peer, prompts, precision, size)
    }
    for own in arguments.precisions:
        runners[f"lmkiln, {own}"] = partial(in_fresh_process, "our_replies", prompts, own)
    results = harness.alternate(runners, arguments.rounds)
    baseline = next(iter(results.values()))
    rows = [
        [
            name,
            harness.spread([run["seconds"] for run in runs], ".1f"),
            f"{harness.median(baseline, 'seconds') / harness.median(runs, 'seconds'):.2f}×",
            f"{sum(map(len, runs[0]['replies'])):,}",
        ]
        for name, runs in results.items()
    ]
    print(f"{len(prompts)} prompts. Seconds a prompt in the trials: {trials}\n")
    harness.print_table(["", "Seconds", "Speed", "Characters written"], rows)


def loss(arguments: argparse.Namespace, _: Path) -> None:
    text = arguments.data.read_text(encoding="utf-8")[:40_000]
    rows = []
    for name in (GPT2, SMOLLM2):
        models = (lmkiln.load(name, device="cpu", precision=x) for x in arguments.precisions)
        rows.append([name, *(f"{x.evaluate([text], context=512)['loss']:.4f}" for x in models)])
    harness.print_table(["Model", *arguments.precisions], rows)


def in_fresh_process(function: str, *arguments: object) -> harness.Result:
    code = f"import generation, json; print(json.dumps(generation.{function}(*{arguments!r})))"
    with tempfile.NamedTemporaryFile("w", suffix=".py", encoding="utf-8") as script:
        script.write(f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n{code}")
        script.flush()
        return harness.run_python(script.name)


def main() -> None:
    cases = {case.__name__: case for case in (tokens, predict, loss)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("case", choices=cases)
    parser.add_argument("data", type=Path, nargs="?", help="E2E's test.jsonl, or a text")
    parser.add_argument("--precisions", nargs="+", choices=GGUF_TYPES, default=list(GGUF_TYPES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(harness.machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        cases[arguments.case](arguments, Path(folder))


if __name__ == "__main__":
    main()
