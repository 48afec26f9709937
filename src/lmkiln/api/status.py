"""`lmkiln.status`: where a run stands. It changes nothing, and imports no torch."""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lmkiln.errors import UserError
from lmkiln.files import read_json
from lmkiln.reports.history import History, read_history
from lmkiln.run.folder import RunFolder


def status(run: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns what `lmkiln status --json` prints."""
    folder = RunFolder(Path(run).expanduser())
    if not folder.is_run:
        advice = " For a sweep, see lmkiln report." if folder.is_sweep else ""
        raise UserError(f"{folder.path}: not a run folder.{advice}")
    record = folder.read() if folder.config.is_file() else None
    has_history = folder.history.is_file()
    history = read_history(folder.history) if has_history else History()
    summary = read_json(folder.summary) if folder.summary.is_file() else {}
    last = history.points[-1] if history.points else {}
    if folder.is_locked:
        state = "running"
    elif summary:
        state = "finished"
    else:  # A run that was killed could not write that down.
        state = "diverged" if history.status == "diverged" else "stopped"
    changed = (folder.history if has_history else folder.path).stat().st_mtime
    checkpoints = (path.name.removeprefix("step-") for path in folder.checkpoints.glob("step-*"))
    return {
        "status": state,
        "done": history.done,
        "step": int(last.get("step", 0)),
        "tokens": int(last.get("tokens", 0)),
        "seconds": last.get("seconds", 0.0),
        "val_loss": history.best.get("loss"),
        "best_step": int(history.best["step"]) if history.best else None,
        "checkpoint_step": max(map(int, filter(str.isdecimal, checkpoints)), default=None),
        "updated": datetime.fromtimestamp(changed, UTC).isoformat(timespec="seconds"),
        "model": str(folder.model) if folder.has_model else None,
        "data_hash": record.data_hash if record else None,
        "skipped": record.skipped if record else None,
    }
