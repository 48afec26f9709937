"""The tables of docs/scaling.md and docs/sizing.md. They are plans, so nothing is timed."""

import json
import logging
import tempfile
from pathlib import Path

import harness
import made_up_data

import lmkiln
from lmkiln.models.family import Lengths
from lmkiln.models.table import config_from_hf
from lmkiln.objectives.recipes import read_recipe
from lmkiln.objectives.table import objective_of
from lmkiln.planning import learning_rates
from lmkiln.planning.architecture import Architecture
from lmkiln.planning.dataset_size import EstimatedSize, TokenizedSize
from lmkiln.planning.planner import Planner
from lmkiln.train.backend import Backend

# Layers, width, feed-forward width, heads, and whether the LM head is tied.
_LLAMAS = {
    "Llama 3.2 1B": (16, 2048, 8192, 32, True),
    "Llama 3 8B": (32, 4096, 14_336, 32, False),
    "Llama 3 70B": (80, 8192, 28_672, 64, False),
}
_MACHINES = [("t4", 1), ("rtx4090", 1), ("h100", 1), ("a100-40gb", 8), ("h100", 8), ("h100", 64)]
_FLOPS = {"nanochat d20": 3.9e19, "LLaMA 7B": 4.0e22, "LLaMA 65B": 5.5e23}


def llama_folder(name: str, folder: Path) -> Path:
    keys = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
    config = dict(zip([*keys, "tie_word_embeddings"], _LLAMAS[name], strict=True))
    config |= {"model_type": "llama", "vocab_size": 128_256, "num_key_value_heads": 8}
    config |= {"max_position_embeddings": 8192, "dtype": "bfloat16"}
    (folder / name).mkdir()
    (folder / name / "config.json").write_text(json.dumps(config))
    return folder / name


def fit(text: Path, model: Path, gpu: str, devices: int, rank: int) -> str:
    flags = {"steps": 1000, "context": 2048, "batch_size": 2 * devices, "lora": rank}
    plan = lmkiln.plan(text, recipe="finetune", from_=model, hardware=gpu, devices=devices, **flags)
    if not plan["fits"]:
        return "no"
    parts = [f"{plan['peak_memory_bytes'] / 2**30:.0f} GiB"]
    parts += [f"{plan['shards']} shards"] * (plan["shards"] > 1)
    fraction = plan["activation_checkpointing"]
    parts += [f"{fraction:.0%} recomputed"] * (fraction > 0)
    parts += ["int8"] * (rank > 0 and plan["memory_bytes"]["weights"] < 1.8 * plan["parameters"])
    return ", ".join(parts)


def choices(flops: float) -> list[str]:
    """Of the default decoder, on unlimited text, for the budget in tokens that takes `flops`."""
    low, high = 1e8, 1e13
    for _ in range(14):
        tokens = (low * high) ** 0.5
        recipe = read_recipe("causal", {"tokens": round(tokens)}, {})
        architecture = Architecture(recipe.model, "qwen3", objective_of(recipe.task))
        planner = Planner(recipe, architecture, Backend.choose("cpu").hardware())
        text = TokenizedSize(EstimatedSize(1e14), None, planner.vocab_size(10**14), False)
        plan, _ = planner.plan(text)
        config = config_from_hf(plan.model.config, "the plan")
        a_token = config.block_flops(Lengths(0, config.context)) / config.context
        used = tokens * (a_token + 6 * config.vocab_size * config.width)
        low, high = (tokens, high) if used < flops else (low, tokens)
    adamw = read_recipe("causal", {}, {"optimizer.name": "adamw"})
    adamw = learning_rates.with_rates(adamw, config.width, plan.steps, 1, architecture.defaults)
    optimizer = plan.optimizer
    return [
        f"{config.layers}×{config.width}",
        f"{(config.hidden_weights + config.embedding_weights) / 1e9:.2f}B",
        f"{tokens / 1e9:,.1f}B",
        f"{plan.train.batch_size * config.context:,}",
        f"{optimizer.lr:g}, {optimizer.embedding_lr:g}, {optimizer.head_lr:.2g}",
        f"{adamw.optimizer.lr:g}",
    ]


def main() -> None:
    logging.getLogger("lmkiln").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as name:
        text = made_up_data.documents(Path(name, "text.jsonl"), 200)
        models = {model: llama_folder(model, Path(name)) for model in _LLAMAS}
        cases = [(model, rank) for model in models for rank in (16, 0)]
        rows = [
            [f"{devices} × {gpu}", *(fit(text, models[x], gpu, devices, rank) for x, rank in cases)]
            for gpu, devices in _MACHINES
        ]
    header = [f"{model}, {'LoRA' if rank else 'all weights'}" for model, rank in cases]
    harness.print_table(["", *header], rows)
    header = ["", "Shape", "Parameters", "Tokens", "Tokens a step", "Muon's rates", "AdamW's"]
    harness.print_table(header, [[run, *choices(flops)] for run, flops in _FLOPS.items()])


if __name__ == "__main__":
    main()
