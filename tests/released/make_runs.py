"""Fills a new FOLDER with tiny data, and with a run of each family that is stopped at step 4 of 8.

expected.json holds each run's flags, its model's loss, and the losses of the steps that are left.
"""

import csv
import json
import os
import random
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import lmkiln
from lmkiln.train.loop import Loop

COMMON = {"steps": 8, "batch_size": 4, "context": 16, "precision": "fp32"}
TINY = {"model.layers": 1, "model.width": 8, "model.heads": 2, "model.feed_forward": 8}
TINY |= {"train.validations": 2, "schedule.name": "cosine", "train.device": "cpu"}
RUNS = {
    "qwen3": {"data": "text.txt", "vocab_size": 270},
    "gpt2": {"data": "store", "set": {"model.family": "gpt2", "optimizer.name": "adamw"}},
    "t5": {"data": "rows.txt", "recipe": "seq2seq", "dropout": 0, "set": {"tables.sparse": True}},
    "bert": {"data": "builds", "recipe": "similarity", "vocab": "instructions.txt"},
}
SCORED = {"t5": "rows.txt", "bert": ["builds/clay/O0", "builds/clay/O1"]}
WORDS = ["the", "potter", "fired", "a", "blue", "jug", "青花"]
INSTRUCTIONS = ["push rbp", "pop rbp", "inc rax", "dec rax", "neg rdi", "not rsi", "ret"]


def write(name, lines):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def write_data():
    draw = random.Random(0)
    write("text.txt", [" ".join(draw.choices(WORDS, k=10)) for _ in range(50)])
    write("rows.txt", [f"{a} {b}\t{b}" for a in WORDS for b in WORDS])
    write(
        "instructions.txt",
        ["[UNK]", "[CLS]", "[SEP]", *(x.replace(" ", "_") for x in INSTRUCTIONS)],
    )
    write_builds(draw)
    lmkiln.prepare("text.txt", vocab="char", out="store")


def write_builds(draw):
    for project, count in {"kiln": 12, "clay": 4}.items():
        bodies = [draw.choices(INSTRUCTIONS, k=14) for _ in range(count)]
        for build, kept in {"O0": 14, "O1": 11}.items():
            parts = ([f".name f{n}", f".offset {n}0", *x[-kept:]] for n, x in enumerate(bodies))
            write(f"builds/{project}/{build}/all.txt", [line for part in parts for line in part])


def stop_and_record(name, own):
    flags = COMMON | own | {"set": TINY | own.get("set", {})}
    stopping = patch.object(Loop, "_vote", lambda x, _: (signal.SIGINT * (x.progress.step == 4), 0))
    with stopping, suppress(KeyboardInterrupt):
        lmkiln.pretrain(out=name, **flags)
    scored = SCORED.get(name, "text.txt")
    with tempfile.TemporaryDirectory() as folder:
        copy = lmkiln.pretrain(out=shutil.copytree(name, f"{folder}/run"), **flags)
        with (copy.path / "metrics.csv").open() as stream:
            losses = [float(row["loss"]) for row in csv.DictReader(stream)]
    loss = lmkiln.load(name).evaluate(scored)["loss"]
    return {"flags": flags, "scored": scored, "loss": loss, "losses": losses}


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    write_data()
    expected = {name: stop_and_record(name, own) for name, own in RUNS.items()}
    lmkiln.load("bert").index("builds/clay/O1", "index")
    write("expected.json", [json.dumps(expected, indent=1)])
