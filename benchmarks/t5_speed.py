"""A step of T5 on Multi30k, with AdamW, clipping and dropout, beside `transformers`.

Both compute the exact softmax. `transformers` pads, so its batches are grouped by length.
"""

import argparse
import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import harness
import numpy as np
import torch
from length_grouping import grouped

import lmkiln
from lmkiln.data.store.store import open_store
from lmkiln.models.table import config_from_hf
from lmkiln.objectives.seq2seq.batches import OrderedRows, TokenPairs
from lmkiln.ops.machine.hardware import has_bf16
from lmkiln.ops.machine.memory import peak_bytes

ROWS, STEPS = 128, 21
CONFIG = {"model_type": "t5", "vocab_size": 8192, "num_layers": 3, "dropout_rate": 0.1}
CONFIG |= {"d_model": 256, "num_heads": 4, "d_kv": 64, "d_ff": 1024, "decoder_start_token_id": 1}


def peer(
    store: str, bf16: bool = False, compile: bool = False, attention: str | None = None
) -> harness.Result:
    from transformers import T5Config, T5ForConditionalGeneration

    pairs = TokenPairs.of(open_store(Path(store)).splits["train"])
    rows, seconds = OrderedRows(pairs, config_from_hf(CONFIG, "")), []
    order = grouped(rows.lengths(np.arange(len(pairs))), ROWS)
    model = T5ForConditionalGeneration(T5Config(**CONFIG, attn_implementation=attention)).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    for block in (*model.encoder.block, *model.decoder.block) if compile else ():
        block.compile(dynamic=True)
    for group in np.random.default_rng(0).permutation(len(pairs) // ROWS)[:STEPS]:
        batch = rows.batch(order[group * ROWS :][:ROWS])
        inputs, _ = batch.inputs.source.padded()
        real = torch.arange(inputs.size(1)) < batch.inputs.source.lengths[:, None]
        outputs = batch.targets.split(batch.inputs.lengths.tolist())
        targets = torch.nn.utils.rnn.pad_sequence(outputs, batch_first=True, padding_value=-100)
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = model(inputs, real, labels=targets, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return {
        "step_seconds": statistics.median(seconds),
        "parameters": model.num_parameters(),
        "peak_memory_bytes": peak_bytes(harness.CPU),
    }


def compare(data: Path, folder: Path, rounds: int) -> None:
    store, config = folder / "store", folder / "config.json"
    lmkiln.prepare(data, out=store, recipe="seq2seq", vocab="bpe", vocab_size=CONFIG["vocab_size"])
    config.write_text(json.dumps(CONFIG))

    def run(**options: object) -> harness.Result:
        return harness.run_python(__file__, store, "--peer", json.dumps(options))

    best, run_best = harness.best_way(partial(run, bf16=has_bf16(harness.CPU)))
    flags = "--recipe", "seq2seq", "--model-config", config, "--batch-size", ROWS, "--steps", STEPS
    ours = partial(harness.run_lmkiln, store, *flags, optimizer__name="adamw")
    runners = {
        "transformers, defaults": run,
        f"transformers, best ({best})": run_best,
        "lmkiln": ours,
        "lmkiln, no dropout": partial(ours, model__dropout=0),
    }
    print(harness.machine(), end="\n\n")
    harness.print_speeds(harness.alternate(runners, rounds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Multi30k's train.jsonl")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer is not None:
        print(json.dumps(peer(arguments.data, **arguments.peer)))
    else:
        with tempfile.TemporaryDirectory() as name:
            compare(arguments.data, Path(name), arguments.rounds)
