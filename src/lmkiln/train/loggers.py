"""Writes the metrics of every step to metrics.csv, to TensorBoard and to Weights & Biases."""

import csv
import os
import statistics
import time
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from lmkiln.errors import import_extra
from lmkiln.terminal import warn
from lmkiln.train.progress import Callback, Progress

# Left to itself, wandb uploads what is printed, which has file names and samples of text, and the
# command line, the paths of the program and its folder, the host's name and the git remote.
_METRICS_ONLY = {
    "console": "off",
    "host": "",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "x_disable_meta": True,
    "x_save_requirements": False,
}


def _row(progress: Progress) -> dict[str, float]:
    validation = {f"val_{name}": value for name, value in progress.validation.items()}
    return {"lr": progress.lr, **progress.metrics, **validation}


class CsvLog(Callback):
    """One row for each step. A resumed run truncates the file to its length at the checkpoint."""

    def __init__(self, path: Path, metrics: Sequence[str], val_metrics: Sequence[str] = ()) -> None:
        own = [column for name in metrics if name != "loss" for column in (name, f"val_{name}")]
        own += [f"val_{name}" for name in val_metrics if name not in metrics]
        self._columns = ["step", "epoch", "tokens", "lr", "loss", "val_loss", *own, "gradient_norm"]
        self._path, self._length = path, 0

    def start(self, progress: Progress) -> None:
        self._stream = self._path.open("a", newline="", encoding="utf-8")
        if self._stream.tell() < self._length:
            warn(f"{self._path} has lost rows. It goes on from step {progress.step + 1:,}.")
            self._length = self._path.read_bytes().rfind(b"\n") + 1
        self._stream.truncate(self._length)
        if self._length:  # An earlier launch may have had other metrics.
            with self._path.open(newline="", encoding="utf-8") as stream:
                self._columns = next(csv.reader(stream))
        self._writer = csv.DictWriter(
            self._stream, self._columns, extrasaction="ignore", lineterminator="\n"
        )
        if not self._length:
            self._writer.writeheader()

    def after_step(self, progress: Progress) -> None:
        counters = {
            "step": progress.step,
            "epoch": round(progress.epoch, 6),
            "tokens": progress.tokens,
        }
        self._writer.writerow(counters | _row(progress))
        self._stream.flush()

    def state_dict(self) -> dict[str, Any]:
        os.fsync(self._stream.fileno())
        return {"length": self._path.stat().st_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._length = state["length"]

    def close(self) -> None:
        self._stream.close()


class _Chart(Callback):
    """At most a point a second, each the mean since the last; and every validation."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)
        self._due = 0.0

    def after_step(self, progress: Progress) -> None:
        for name, value in _row(progress).items():
            self._values[name].append(value)
        if progress.validation or progress.done == 1 or time.monotonic() >= self._due:
            self._plot(
                progress.step, {name: statistics.fmean(v) for name, v in self._values.items()}
            )
            self._values.clear()
            self._due = time.monotonic() + 1

    def _plot(self, step: int, values: Mapping[str, float]) -> None:
        raise NotImplementedError


class TensorBoardLog(_Chart):
    """Writes in the caller's thread: TensorBoard's own writer would hide a full disk in another."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def start(self, progress: Progress) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"events.out.tfevents.{time.time():.6f}.lmkiln"
        self._records = RecordWriter(path.open("xb"))
        self._write(file_version="brain.Event:2")
        # Tells TensorBoard to drop the points that an earlier launch wrote after its checkpoint.
        self._write(step=progress.step + 1, session_log=SessionLog(status=SessionLog.START))

    def _plot(self, step: int, values: Mapping[str, float]) -> None:
        points = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._write(step=step, summary=Summary(value=points))

    def _write(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()

    def close(self) -> None:
        self._records.close()


def import_wandb() -> Any:
    return import_extra("wandb", "Logging to Weights & Biases")


class WandbLog(_Chart):
    """A resumed run goes on in the same W&B run."""

    def __init__(self, project: str, folder: Path | None, config: Mapping[str, Any]) -> None:
        super().__init__()
        self._options = {"project": project, "dir": folder, "config": config, "resume": "allow"}
        self._id = uuid.uuid4().hex[:12]

    def start(self, progress: Progress) -> None:
        self._run = import_wandb().init(
            id=self._id, allow_val_change=True, settings=_METRICS_ONLY, **self._options
        )
        self._run.define_metric("*", step_metric="step")

    def _plot(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._id = state["id"]

    def close(self) -> None:
        self._run.finish()
