"""The peer: a decoder in `transformers`, in a bare loop. Its options are JSON, as is its result.

The defaults are those of `transformers.Trainer`: fp32, SDPA, fused AdamW, clipping at 1.
"""

import json
import math
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lmkiln.ops.machine.hardware import autocast
from lmkiln.ops.machine.memory import peak_bytes


@dataclass(frozen=True)
class Options:
    config: dict[str, Any]
    train: str  # Ids in a .npy file, or text to be read as characters.
    rows: int
    steps: int
    validation: str | None = None
    validations: int = 1
    lr: float = 1e-3
    warmup: int = 1
    precision: str = "fp32"
    compile: bool = False
    attention: str = "sdpa"
    device: str = "cpu"


def read(options: Options) -> list[torch.Tensor]:
    paths = [Path(path) for path in (options.train, options.validation) if path]
    if paths[0].suffix == ".npy":
        return [torch.from_numpy(np.load(path)) for path in paths]
    texts = [path.read_text() for path in paths]
    ids = {char: number for number, char in enumerate(sorted(set("".join(texts))))}
    options.config["vocab_size"] = len(ids)
    return [torch.tensor([ids[char] for char in text]) for text in texts]


def rate(step: int, options: Options) -> float:
    """Warm-up, then a cosine to a tenth."""
    if step < options.warmup:
        return options.lr * (step + 1) / options.warmup
    done = (step - options.warmup) / (options.steps - options.warmup)
    return options.lr * (0.1 + 0.45 * (1 + math.cos(math.pi * done)))


def mean_loss(model: torch.nn.Module, rows: torch.Tensor) -> torch.Tensor:
    rows = rows.long()
    targets = rows[:, 1:].contiguous()
    return model(rows[:, :-1], labels=targets, shift_labels=targets).loss


@torch.no_grad()
def held_out_loss(model: torch.nn.Module, ids: torch.Tensor, context: int) -> float:
    rows = ids.unfold(0, context + 1, context)
    total = sum(len(part) * mean_loss(model.eval(), part).item() for part in rows.split(64))
    model.train()
    return total / len(rows)


def main(options: Options) -> dict[str, Any]:
    torch.manual_seed(0)
    train, *held = (ids.to(options.device) for ids in read(options))
    config = AutoConfig.for_model(
        **{"model_type": "gpt2"} | options.config, bos_token_id=0, eos_token_id=0
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation=options.attention)
    model = model.to(options.device).train()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    scaler = torch.amp.GradScaler(options.device, enabled=options.precision == "fp16")
    stepping = torch.compile(model) if options.compile else model
    context = config.max_position_embeddings
    windows, seconds, curve = train.unfold(0, context + 1, 1), [], []
    scored = {options.steps * (n + 1) // options.validations for n in range(options.validations)}
    for step in range(options.steps):
        start = time.perf_counter()
        for group in optimizer.param_groups:
            group["lr"] = rate(step, options)
        with autocast(torch.device(options.device), options.precision):
            loss = mean_loss(stepping, windows[torch.randint(len(windows), (options.rows,))])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        loss.item()  # Waits for a GPU.
        seconds.append(time.perf_counter() - start)
        if held and step + 1 in scored:
            curve.append([step + 1, held_out_loss(model, held[0], context)])
    return {
        "step_seconds": statistics.median(seconds),
        "train_seconds": sum(seconds),
        "tokens": options.steps * options.rows * context,
        "parameters": model.num_parameters(),
        "val_loss": curve[-1][1] if curve else None,
        "curve": curve,
        "peak_memory_bytes": peak_bytes(torch.device(options.device)),
    }


if __name__ == "__main__":
    print(json.dumps(main(Options(**json.loads(sys.argv[1])))))
