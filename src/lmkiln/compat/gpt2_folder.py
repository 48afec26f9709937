"""A run folder with the paths of the Chinese GPT-2's training script."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

from lmkiln.run.folder import RunFolder


@dataclass(frozen=True)
class ScriptFolder(RunFolder):
    writer_dir: Path = field(kw_only=True)

    @property
    def model(self) -> Path:
        return self.path

    @property
    def tensorboard(self) -> Path:
        return self.writer_dir

    def try_command(self, task: str) -> str:
        return f"compat gpt2-generate --model_path {shlex.quote(str(self.path))}"
