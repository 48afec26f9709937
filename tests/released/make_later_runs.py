"""As make_runs.py, for what `set-2` has none of: a stopped run of each later objective, an adapter,
a run on a grown corpus, a model of features, a user's network, a sweep and an index of passages.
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

from make_runs import TINY, WORDS, write, write_builds

import lmkiln
from lmkiln.train.loop import Loop

COMMON = {"steps": 8, "batch_size": 4, "precision": "fp32"}
NEW = {"vocab_size": 270, "context": 16, "set": TINY}
TUNED = {"set": {"train.validations": 2, "train.device": "cpu"}}
RUNS = {
    "sft": {"data": "pairs.jsonl", "recipe": "sft", "from_": "base", "lora": 2, **TUNED},
    "grown": {"data": ["text.txt", "more.txt"], "documents": "lines", "from_": "base", **TUNED},
    "dpo": {"data": "preferences.jsonl", "recipe": "dpo", "from_": "base", **TUNED},
    "features": {"data": "builds", "recipe": "similarity", "context": 16, "set": TINY},
    "network": {"data": "text.txt", "model": "network.py:build", **NEW, **TUNED},
    "recommend": {"data": "events.csv", "recipe": "recommend", "set": TINY},
    "mlm": {"data": "text.txt", "recipe": "mlm", **NEW},
    "classify": {"data": "labelled.csv", "recipe": "classify", **NEW},
    "embed": {"data": "pairs.jsonl", "recipe": "embed", **NEW},
}
SCORED = {"features": ["builds/clay/O0", "builds/clay/O1"]}
NETWORK = """from torch import nn


def build(vocab_size, context):
    return nn.Sequential(nn.Embedding(vocab_size, 8), nn.Linear(8, 8), nn.Linear(8, vocab_size))"""
SWEEP = {"data": "text.txt", "grid": {"lr": [0.01]}, "jobs": 1, **COMMON, **NEW}


def write_data():
    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS, k=10)) for _ in range(120)]
    write("text.txt", texts[:60])
    write("more.txt", texts[60:])
    write("pairs.jsonl", [json.dumps({"question": x, "answer": x[:9]}) for x in texts[:40]])
    choices = ({"prompt": x, "chosen": x[:9], "rejected": x[-9:]} for x in texts[:40])
    write("preferences.jsonl", map(json.dumps, choices))
    write("network.py", [NETWORK])
    write_builds(random.Random(0))
    write("labelled.csv", ["text,label", *(f"{x},{x.startswith('the')}" for x in texts[:60])])
    events = (
        f"{user},{(user + day) % 9},2024-01-0{day}" for user in range(30) for day in range(1, 7)
    )
    write("events.csv", ["user,item,time", *events])


def stop_and_record(name, own):
    flags, vote = COMMON | own, Loop._vote
    stopping = patch.object(
        Loop, "_vote", lambda x, _: vote(x, signal.SIGINT * (x.progress.step == 4))
    )
    with stopping, suppress(KeyboardInterrupt):
        lmkiln.pretrain(out=name, **flags)
    with tempfile.TemporaryDirectory() as folder:
        copy = lmkiln.pretrain(out=shutil.copytree(name, f"{folder}/run"), **flags)
        with (copy.path / "metrics.csv").open() as stream:
            losses = [float(row["loss"]) for row in csv.DictReader(stream) if row["loss"]]
    scored = SCORED.get(name, flags["data"])
    scores = lmkiln.load(name, model=flags.get("model")).evaluate(scored)
    return {"flags": flags, "scored": scored, "scores": scores, "losses": losses}


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    cache = tempfile.TemporaryDirectory()  # A developer's may hold stores of unreleased code.
    os.environ["LMKILN_CACHE"] = cache.name
    write_data()
    lmkiln.pretrain("text.txt", out="base", documents="lines", **COMMON, **NEW)
    runs = {name: stop_and_record(name, own) for name, own in RUNS.items()}
    ranking = lmkiln.sweep(out="sweep", **SWEEP)
    lmkiln.prepare("labelled.csv", recipe="classify", vocab_size=270, out="store")
    lmkiln.load("embed").index("more.txt", "index", documents="lines")
    expected = {"runs": runs, "sweep": {"flags": SWEEP, "mean": ranking[0]["mean"]}}
    write("expected.json", [json.dumps(expected, indent=1)])
