"""A run folder with the paths of the Chinese GPT-2's training script.

The script overwrites the model in its output folder. Here, later runs go into its subfolders
run-1, run-2 and so on, and the folder stands for the newest model among them.
"""

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from lmkiln.config.recipe import Recipe
from lmkiln.models.io.weight_files import WEIGHTS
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

    def try_command(self, recipe: Recipe) -> str:
        return f"compat gpt2-generate --model_path {shlex.quote(str(self.path))}"


def newest_model(folder: Path) -> Path:
    """The one that the script would have left in `folder`."""
    return _newest_of(folder, _later_runs(folder))


def choose_run(output_dir: Path, pretrained: Path | None) -> tuple[Path, Path | None]:
    """Returns the folder to train in, and the model to start from. No saved model is replaced."""
    runs = _later_runs(output_dir)
    last = RunFolder(runs[-1] if runs else output_dir)
    new = output_dir / f"run-{_number(runs[-1]) + 1 if runs else 1}"
    if pretrained and pretrained.resolve() == output_dir.resolve():
        if runs and _is_stopped_continuation(last):
            return last.path, _newest_of(pretrained, runs[:-1])
        return new, _newest_of(pretrained, runs)
    is_taken = not last.is_run and any(last.path.glob("*"))
    return new if is_taken else last.path, newest_model(pretrained) if pretrained else None


def _later_runs(folder: Path) -> list[Path]:
    paths = (path for path in folder.glob("run-*") if re.fullmatch(r"run-\d+", path.name))
    return sorted(paths, key=_number)


def _number(run: Path) -> int:
    return int(run.name.removeprefix("run-"))


def _newest_of(folder: Path, runs: list[Path]) -> Path:
    return next((run for run in reversed(runs) if any(run.glob(f"{WEIGHTS}*"))), folder)


def _is_stopped_continuation(run: RunFolder) -> bool:
    is_stopped = run.config.exists() and not run.summary.exists()
    return is_stopped and run.read().given.model.start is not None
