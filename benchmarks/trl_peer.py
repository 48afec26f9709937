"""Supervised tuning in TRL with PEFT. It takes its options as JSON, and prints its result so."""

import contextlib
import itertools
import json
import statistics
import sys
import tempfile
import time
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from lmkiln.ops.machine.memory import peak_bytes


class Clock(transformers.TrainerCallback):
    """Times each step. With `seconds`, the learning rate falls linearly to 0 at that time."""

    def __init__(self, seconds: float | None, lr: float) -> None:
        self.ends: list[float] = []
        self._seconds, self._lr = seconds, lr

    def on_step_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
        if self._seconds:
            used = (time.perf_counter() - BEGAN) / self._seconds
            for group in optimizer.param_groups:
                group["lr"] = self._lr * max(0.0, min(1 - used, (len(self.ends) + 1) / 5))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.ends.append(time.perf_counter())
        if self._seconds and self.ends[-1] - BEGAN >= self._seconds:
            control.should_training_stop = True


def conversations(path: str) -> datasets.Dataset:
    def turns(record: dict[str, str]) -> dict[str, Any]:
        return {
            "prompt": [{"role": "user", "content": record["prompt"]}],
            "completion": [{"role": "assistant", "content": record["completion"]}],
        }

    with open(path, encoding="utf-8") as stream:
        return datasets.Dataset.from_list([turns(json.loads(line)) for line in stream])


def train(options: dict[str, Any], out: str) -> dict[str, Any]:
    dtype = getattr(torch, options.get("weights", "float32"))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options["model"], dtype=dtype, attn_implementation=options.get("attention", "sdpa")
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(options["tokenizer"])
    adapter = None
    if options["lora"]:
        adapter = peft.LoraConfig(
            r=options["lora"], lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
        )
    lr = options.get("lr", 1e-4)
    settings = trl.SFTConfig(
        output_dir=out,
        use_cpu=True,
        bf16=options["bf16"],
        per_device_train_batch_size=8,
        max_steps=options["steps"],
        learning_rate=lr,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options.get("settings", {}),
    )
    clock = Clock(options.get("seconds"), lr)
    trainer = trl.SFTTrainer(
        model=model,
        args=settings,
        train_dataset=conversations(options["data"]),
        processing_class=tokenizer,
        peft_config=adapter,
        callbacks=[clock],
    )
    trainer.train()
    peak = peak_bytes(torch.device("cpu"))
    if options.get("save"):
        trainer.model.merge_and_unload().float().save_pretrained(options["save"])
        tokenizer.save_pretrained(options["save"])
    return {
        "steps": len(clock.ends),
        "step_seconds": statistics.median(b - a for a, b in itertools.pairwise(clock.ends)),
        "peak_memory_bytes": peak,
        "input_tokens": sum(map(len, trainer.train_dataset["input_ids"][:8])),
    }


if __name__ == "__main__":
    BEGAN = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        result = train(json.loads(sys.argv[1]), folder)
    print(json.dumps(result))
