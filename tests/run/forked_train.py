"""`lmkiln train` in a forked process, which is given `arguments` and a file for its `errors`."""

import os

from lmkiln.cli.app import run_command

os.dup2(os.open(globals()["errors"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
run_command(["train", *globals()["arguments"]])
