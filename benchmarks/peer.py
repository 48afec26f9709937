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

from lmkiln.ops.memory import peak_bytes


@dataclass(frozen=True)
class Options:
    config: dict[str, Any]
    train: str  # Ids in a .npy file, or text to be read as characters.
    rows: int
    steps: int
    validation: str | None = None
    lr: float = 1e-3
    warmup: int = 1
    bf16: bool = False
    compile: bool = False
    attention: str = "sdpa"
    device: str = "cpu"


def read(options: Options) -> list[torch.Tensor]:
    if options.validation is None:
        return [torch.from_numpy(np.load(options.train))]
    texts = [Path(path).read_text() for path in (options.train, options.validation)]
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


def main(options: Options) -> dict[str, float]:
    torch.manual_seed(0)
    train, *held = read(options)
    config = AutoConfig.for_model(
        **{"model_type": "gpt2"} | options.config, bos_token_id=0, eos_token_id=0
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation=options.attention)
    model, train = model.to(options.device).train(), train.to(options.device)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    stepping = torch.compile(model) if options.compile else model
    context = config.max_position_embeddings
    windows, seconds = train.unfold(0, context + 1, 1), []
    for step in range(options.steps):
        start = time.perf_counter()
        for group in optimizer.param_groups:
            group["lr"] = rate(step, options)
        with torch.autocast(options.device, torch.bfloat16, enabled=options.bf16):
            loss = mean_loss(stepping, windows[torch.randint(len(windows), (options.rows,))])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Waits for a GPU.
        seconds.append(time.perf_counter() - start)
    result = {
        "step_seconds": statistics.median(seconds),
        "train_seconds": sum(seconds),
        "tokens": options.steps * options.rows * context,
        "parameters": model.num_parameters(),
    }
    if held:
        rows = held[0].unfold(0, context + 1, context)
        with torch.no_grad():
            total = sum(
                len(part) * mean_loss(model.eval(), part.to(options.device)).item()
                for part in rows.split(64)
            )
        result["val_loss"] = total / len(rows)
    return result | {"peak_memory_bytes": peak_bytes(torch.device(options.device))}


if __name__ == "__main__":
    print(json.dumps(main(Options(**json.loads(sys.argv[1])))))
