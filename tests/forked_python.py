"""Turns a forked process into `python WORDS`. `ForkedPython` gives its globals."""

import gc
import os
import runpy
import sys
from pathlib import Path

import torch

given = globals()
gc.freeze()  # A search for cycles would copy every page that it shares with its parent.

for number, stream in enumerate(given["streams"]):
    os.dup2(stream.fileno(), number)
    stream.close()
sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)

os.environ.clear()
os.environ.update(given["env"])
if threads := os.environ.get("OMP_NUM_THREADS"):
    torch.set_num_threads(int(threads))
for folder in filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)):
    if (customisation := Path(folder, "sitecustomize.py")).exists():
        runpy.run_path(str(customisation))

if given["words"][0] == "-m":
    sys.argv = given["words"][1:]
    sys.modules.pop(sys.argv[0], None)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.argv = given["words"]
    runpy.run_path(sys.argv[0], run_name="__main__")
