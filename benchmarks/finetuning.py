"""Fine-tuning SmolLM2-135M on the E2E data, beside TRL with PEFT.

step:   a step on the same 8 examples, with LoRA and with all weights.
race:   the loss that TRL reaches in 10 minutes, and lmkiln's in a quarter of that.
bleu:   BLEU on the test prompts after a run with only a budget.
memory: the peak memory of LoRA on a model of Llama 3.2 1B's shape, with random weights.
"""

import argparse
import gzip
import json
import random
import tempfile
from collections import defaultdict
from functools import partial
from importlib.metadata import version
from pathlib import Path

import harness
import sacrebleu
import torch
import transformers

import lmkiln
from lmkiln.ops.machine import hardware

MODEL, RANK = "HuggingFaceTB/SmolLM2-135M", 16
_VALIDATION_SAMPLE = 256
_LLAMA_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


def records(path: Path) -> list[dict[str, str]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as stream:
        return list(map(json.loads, stream))


def write(path: Path, chosen: list[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in chosen), encoding="utf-8")
    return path


def finetune(*flags: object, out: Path | None = None, model: object = MODEL) -> harness.Result:
    """With an empty cache, so that tokenizing counts."""
    with tempfile.TemporaryDirectory() as folder:
        last = "--device", "cpu", "--out", out or f"{folder}/run", "--json"
        env = {"LMKILN_CACHE": f"{folder}/cache"}
        return harness.run_python("-m", "lmkiln", "finetune", model, *flags, *last, env=env)


def peer(**options: object) -> harness.Result:
    script = Path(__file__).with_name("trl_peer.py")
    return harness.run_python(script, json.dumps({"model": MODEL, **options}, default=str))


def template_folder(data: Path, folder: Path) -> Path:
    """A tokenizer with the chat template that lmkiln gives the model, for TRL to use too."""
    finetune(data, "--steps", 1, "--set", "data.held_out=0", out=folder / "first")
    return folder / "first" / "model"


def ways(bf16: bool) -> dict[str, dict[str, object]]:
    """TRL's settings that may be its best."""
    plain = {"gradient_checkpointing": False}
    found: dict[str, dict[str, object]] = {
        f"{attention}, fp32 weights": {"attention": attention, "settings": plain}
        for attention in ("sdpa", "eager")
    }
    for attention in ("sdpa", "eager") if bf16 else ():
        options = {"attention": attention, "weights": "bfloat16", "settings": plain}
        found[f"{attention}, bf16 weights"] = options
    return found


def step(arguments: argparse.Namespace, folder: Path) -> None:
    bf16 = arguments.precision == "bf16"
    chosen = random.Random(0).sample(records(arguments.data / "train.jsonl.gz"), 8)
    data = write(folder / "eight.jsonl", chosen)
    tokenizer = template_folder(data, folder)
    for rank in arguments.ranks:
        theirs = partial(peer, data=data, tokenizer=tokenizer, lora=rank, bf16=bf16, steps=6)
        name, best = harness.quickest({x: partial(theirs, **way) for x, way in ways(bf16).items()})
        flags = "--lora", rank, "--batch-size", 8, "--precision", arguments.precision
        runners = {
            "TRL, defaults": theirs,
            f"TRL, best ({name})": best,
            "lmkiln": partial(finetune, data, *flags, "--steps", 12, "--set", "data.held_out=0"),
        }
        results = harness.alternate(runners, arguments.rounds)
        defaults, quickest, _ = (harness.median(x, "step_seconds") for x in results.values())
        tokens = results["TRL, defaults"][0]["input_tokens"]
        print(f"{f'LoRA of rank {rank}' if rank else 'All weights'}, {tokens} tokens a step\n")
        rows = [
            [
                name,
                harness.spread([run["step_seconds"] for run in runs], ".2f"),
                *(f"{x / harness.median(runs, 'step_seconds'):.2f}×" for x in (defaults, quickest)),
                f"{harness.median(runs, 'peak_memory_bytes') / 2**20:,.0f}",
            ]
            for name, runs in results.items()
        ]
        harness.print_table(["", "Step, s", "Over defaults", "Over best", "Peak MiB"], rows)


def race(arguments: argparse.Namespace, folder: Path) -> None:
    bf16, minutes = arguments.precision == "bf16", arguments.minutes or 10
    train = records(arguments.data / "train.jsonl.gz")
    sample = random.Random(0).sample(records(arguments.data / "val.jsonl"), _VALIDATION_SAMPLE)
    held = write(folder / "val.jsonl", sample)
    eight = write(folder / "eight.jsonl", random.Random(0).sample(train, 8))
    theirs = partial(peer, tokenizer=template_folder(eight, folder), lora=RANK, bf16=bf16)
    trials = {x: partial(theirs, data=eight, steps=6, **way) for x, way in ways(bf16).items()}
    name, _ = harness.quickest(trials)
    # More than it can get through, without the time that tokenizing all of them would take it.
    some = write(folder / "some.jsonl", random.Random(0).sample(train, 8000))
    timed = {"steps": 10**6, "seconds": 60 * minutes, "lr": arguments.peer_lr}
    flags = "--minutes", minutes / 4, "--precision", arguments.precision
    results = {
        "trl": theirs(data=some, save=folder / "trl", **timed, **ways(bf16)[name]),
        "lmkiln": finetune(arguments.data / "train.jsonl.gz", *flags, out=folder / "lmkiln"),
    }
    rows = [
        [
            f"TRL ({name})" if who == "trl" else who,
            f"{result['process_seconds']:.0f}",
            f"{result['steps']:,}",
            f"{lmkiln.load(folder / who).evaluate(held)['loss']:.4f}",
        ]
        for who, result in results.items()
    ]
    harness.print_table(["", "Process, s", "Steps", "Validation loss"], rows)


def bleu(arguments: argparse.Namespace, folder: Path) -> None:
    references = defaultdict(list)
    for record in records(arguments.data / "test.jsonl"):
        references[record["prompt"]].append(record["completion"])
    flags = "--minutes", arguments.minutes or 15, "--precision", arguments.precision
    result = finetune(arguments.data / "train.jsonl.gz", *flags, out=folder / "run")
    most = max(map(len, references.values()))
    streams = [[x[n] if n < len(x) else None for x in references.values()] for n in range(most)]
    model, rows = lmkiln.load(folder / "run", precision=arguments.precision), []
    for beams in (1, 10):
        prompts = [{"prompt": prompt} for prompt in references]
        outputs = [found["output"] for found in model.predict(prompts, beams=beams)]
        score = sacrebleu.corpus_bleu(outputs, streams, lowercase=True).score
        rows.append([str(beams), f"{result['steps']:,}", f"{score:.1f}"])
    harness.print_table(["Beams", "Steps", "BLEU"], rows)


def memory(arguments: argparse.Namespace, folder: Path) -> None:
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_LLAMA_1B))
    model = model.bfloat16().to_empty(device="cpu")
    model.tie_weights()
    for weight in model.parameters():
        weight.data.copy_(0.02 * torch.randn(weight.shape[-1]) + (weight.ndim == 1))
    model.save_pretrained(folder / "base")
    del model
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "base")
    texts = [record["completion"] for record in records(arguments.data / "val.jsonl")]
    (data := folder / "text.txt").write_text("\n".join(texts), encoding="utf-8")
    flags = "--lora", RANK, "--context", 512, "--batch-size", 1, "--steps", 3
    more = "--precision", arguments.precision, "--set", "data.held_out=0"
    result = finetune(data, *flags, *more, model=folder / "base")
    row = [f"{result['step_seconds']:.1f}", f"{result['peak_memory_bytes'] / 2**30:.2f}"]
    harness.print_table(["Step, s", "Peak GiB"], [row])


def main() -> None:
    parts = {part.__name__: part for part in (step, race, bleu, memory)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path, help="has train.jsonl.gz, val.jsonl and test.jsonl")
    parser.add_argument("--precision", default=hardware.best_precision(harness.CPU))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ranks", type=int, nargs="+", default=[RANK, 0], help="0 is all weights")
    parser.add_argument("--minutes", type=float, help="TRL's in the race; lmkiln's for BLEU")
    parser.add_argument("--peer-lr", type=float, default=1e-3, help="TRL's, in the race")
    arguments = parser.parse_args()
    print(f"{harness.machine()}, trl {version('trl')}, peft {version('peft')}", end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        parts[arguments.part](arguments, Path(folder))


if __name__ == "__main__":
    main()
