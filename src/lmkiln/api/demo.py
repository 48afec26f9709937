"""`lmkiln demo`: a run on text that every Python installation has, its standard library."""

import itertools
import os
from pathlib import Path

from lmkiln.api.pretrain import pretrain
from lmkiln.errors import UserError
from lmkiln.run.result import Run

PROMPT = "def read(self"


def train_demo(out: Path | None, minutes: float) -> Run:
    """With no `out`, takes the first of runs/demo, runs/demo-2, ... that is not yet there."""
    modules = sorted(Path(os.__file__).parent.glob("[a-z]*.py"))
    if not modules:
        raise UserError("This Python came without its source files. Try lmkiln train on your own.")
    names = itertools.chain(["demo"], (f"demo-{n}" for n in itertools.count(2)))
    out = out or next(path for name in names if not (path := Path("runs", name)).exists())
    return pretrain([path for path in modules if path.stat().st_size], out=out, minutes=minutes)
