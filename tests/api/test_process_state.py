"""What lmkiln changes in the caller's process, it puts back."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def changes(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("caller")
    private = shutil.copy(corpus, folder / "private.jsonl")
    private.chmod(0o600)  # So that the run narrows the umask.
    words = [sys.executable, Path(__file__).with_name("calling_program.py"), private, folder]
    result = subprocess.run(words, capture_output=True, encoding="utf-8", timeout=300)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("call", ["pretrain", "plan", "Trainer.fit", "load"])
def test_a_call_leaves_the_process_as_it_was(changes, call):
    assert changes[call] == []
