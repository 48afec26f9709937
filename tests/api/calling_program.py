"""Calls lmkiln as a library, and prints what each call changed. Takes a corpus and a folder.

It needs a new process: in pytest's, an earlier test may have made a change already.
"""

import gc
import json
import logging
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import torch

import lmkiln


def process_state():
    umask = os.umask(0)
    os.umask(umask)
    return {
        **{f"handler of signal {n}": signal.getsignal(n) for n in signal.valid_signals()},
        **{f"${name}": value for name, value in os.environ.items()},
        "umask": umask,
        "Python's generator": random.getstate(),
        "NumPy's generator": repr([np.asarray(x).tolist() for x in np.random.get_state()]),
        "PyTorch's generator": torch.get_rng_state().tolist(),
        "garbage collection": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "threads": torch.get_num_threads(),
        "grad mode": torch.is_grad_enabled(),
        "autocast": torch.is_autocast_enabled("cpu"),
        "default dtype": torch.get_default_dtype(),
        "root logger": (logging.root.level, list(logging.root.handlers)),
        "working folder": os.getcwd(),
    }


def changed_by(call):
    before = process_state()
    call()
    after = process_state()
    return sorted(name for name in before | after if before.get(name) != after.get(name))


def main(corpus, folder):
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(1))
    os.umask(0o002)
    gc.set_threshold(40_000, 11, 12)
    settings = {"model.layers": 1, "model.width": 16, "train.device": "cpu"}
    flags = {"context": 16, "batch_size": 4, "set": settings}
    module, examples = torch.nn.Linear(2, 1), [(torch.ones(2), torch.ones(1))] * 4

    def fit():
        config = lmkiln.TrainConfig(out=folder / "module", steps=2, set={"train.device": "cpu"})
        lmkiln.Trainer(module, examples, examples, config, loss=torch.nn.MSELoss()).fit()

    calls = {
        "pretrain": lambda: lmkiln.pretrain(corpus, out=folder / "run", steps=2, **flags),
        "plan": lambda: lmkiln.plan(corpus, out=folder / "planned", steps=2, **flags),
        "Trainer.fit": fit,
        "load": lambda: lmkiln.load(folder / "run", device="cpu").generate(max_tokens=2, seed=0),
    }
    print(json.dumps({name: changed_by(call) for name, call in calls.items()}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
