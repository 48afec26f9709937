"""Writes the metrics of every step to metrics.csv and to TensorBoard."""

import csv
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from lmkiln.train.progress import Callback, Progress


def _row(progress: Progress) -> dict[str, float]:
    validation = {f"val_{name}": value for name, value in progress.validation.items()}
    return {"lr": progress.lr, **progress.metrics, **validation}


class CsvLog(Callback):
    """A row a step. A step without a validation leaves those columns empty."""

    def __init__(self, path: Path, metrics: Sequence[str]) -> None:
        own = [column for name in metrics if name != "loss" for column in (name, f"val_{name}")]
        columns = ["step", "epoch", "tokens", "lr", "loss", "val_loss", *own, "gradient_norm"]
        self._stream = path.open("x", newline="", encoding="utf-8")
        self._writer = csv.DictWriter(self._stream, columns, lineterminator="\n")
        self._writer.writeheader()

    def after_step(self, progress: Progress) -> None:
        place = {
            "step": progress.step,
            "epoch": round(progress.epoch, 6),
            "tokens": progress.tokens,
        }
        self._writer.writerow(place | _row(progress))
        self._stream.flush()

    def close(self) -> None:
        self._stream.close()


class TensorBoardLog(Callback):
    """At most a point a second, each the mean since the last; and every validation."""

    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), flush_secs=10)
        self._values: dict[str, list[float]] = defaultdict(list)
        self._due = 0.0

    def after_step(self, progress: Progress) -> None:
        for name, value in _row(progress).items():
            self._values[name].append(value)
        if progress.validation or progress.done == 1 or time.monotonic() >= self._due:
            for name, values in self._values.items():
                self._writer.add_scalar(name, statistics.fmean(values), progress.step)
            self._values.clear()
            self._due = time.monotonic() + 1

    def close(self) -> None:
        self._writer.close()
