"""The peer: the original's T5 and settings in `transformers`, on random ids. Prints JSON.

Its arguments are the words, the input and output lengths, and the steps.
"""

import json
import statistics
import sys
import time
import tomllib
from importlib import resources

import torch
from transformers import T5Config, T5ForConditionalGeneration

from lmkiln.ops.machine.memory import peak_bytes


def main(words: int, inputs: int, outputs: int, steps: int) -> dict[str, object]:
    recipe = tomllib.loads(
        (resources.files("lmkiln.objectives") / "built_in/t5-words.toml").read_text()
    )
    config = T5Config(**recipe["model"]["config"], vocab_size=words, decoder_start_token_id=0)
    model = T5ForConditionalGeneration(config).train()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())  # It was tied.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.01, fused=True)
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        for _ in range(4):
            ids, labels = (torch.randint(6, words, (2, length)) for length in (inputs, outputs))
            (model(ids, labels=labels).loss / 4).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return {
        "step_seconds": statistics.median(seconds[1:]),
        "parameters": model.num_parameters(),
        "peak_memory_bytes": peak_bytes(torch.device("cpu")),
    }


if __name__ == "__main__":
    print(json.dumps(main(*map(int, sys.argv[1:]))))
