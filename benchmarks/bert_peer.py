"""The peer: UniASM in `transformers`' BERT, with its mask, losses and settings. Prints JSON.

Its argument is JSON too. The defaults are those of `transformers`: fp32, SDPA, and rows as they are
stored. `trim` cuts a batch to its longest row, and computes logits only where there is a target.
"""

import json
import statistics
import sys
import time
import tomllib
from importlib import resources
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F
from transformers import BertConfig, BertForPreTraining

from lmkiln.config.reading import Reading
from lmkiln.ops.machine.memory import peak_bytes
from lmkiln.readers.detection import examine
from lmkiln.readers.sources.source import Source


class UniASM(torch.nn.Module):
    def __init__(self, attention: str) -> None:
        super().__init__()
        recipe = (resources.files("lmkiln.objectives") / "built_in/uniasm.toml").read_text()
        sizes = tomllib.loads(recipe)["model"]["config"]
        plain = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        model = BertForPreTraining(BertConfig(**sizes, **plain, attn_implementation=attention))
        self.bert, self.head = model.bert, model.cls.predictions

    def forward(self, ids: torch.Tensor, segments: torch.Tensor, trim: bool) -> torch.Tensor:
        levels, wanted = segments.cumsum(1), segments[:, 1:].bool()
        mask = torch.where(levels[:, None, None, :] <= levels[:, None, :, None], 0.0, -1e12)
        hidden, vectors = self.bert(ids, mask, segments, return_dict=False)[:2]
        logits = self.head(hidden[:, :-1][wanted]) if trim else self.head(hidden)[:, :-1][wanted]
        unit, rows = F.normalize(vectors.float()), torch.arange(len(ids))
        cosines = (30 * unit @ unit.T).masked_fill(rows == rows[:, None], -torch.inf)
        return F.cross_entropy(logits, ids[:, 1:][wanted]) + F.cross_entropy(cosines, rows ^ 1)


def main(
    records: str,
    steps: int,
    bf16: bool = False,
    compile: bool = False,
    trim: bool = False,
    attention: str = "sdpa",
) -> dict[str, object]:
    torch.manual_seed(0)
    file, model = examine(Source.of(Path(records)), Reading()), UniASM(attention).train()
    rows = np.array([[x["id"], x["seg"]] for _, x in file.records(file.faults(False))])
    pairs = torch.from_numpy(rows).unflatten(0, (-1, 2))
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, eps=1.25e-7, weight_decay=0, fused=True)
    if compile:
        model.bert.compile()
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        ids, segments = pairs[torch.randperm(len(pairs))[:4]].flatten(0, 1).unbind(1)
        length = int(segments.any(0).nonzero().max()) + 1 if trim else ids.size(1)
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = model(ids[:, :length], segments[:, :length], trim)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return {
        "step_seconds": statistics.median(seconds),
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "peak_memory_bytes": peak_bytes(torch.device("cpu")),
    }


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))
