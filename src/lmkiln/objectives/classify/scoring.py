"""A classifier's losses, its scores on many rows, and where it goes wrong."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lmkiln.config.reading import LabelKind
from lmkiln.evaluation.labels import (
    Numbers,
    f1_of,
    label_counts,
    macro_f1,
    micro_f1,
    pearson,
    spearman,
)
from lmkiln.reports.labels import LabelFigures, LabelReport, Mistake

METRICS: dict[LabelKind, tuple[str, ...]] = {
    "one": ("loss", "accuracy", "f1", "brier"),
    "several": ("loss", "accuracy", "f1", "micro_f1", "brier"),
    "number": ("loss", "spearman", "pearson", "mae"),
}
_MISTAKES = 20


def row_losses(
    logits: Tensor, targets: Tensor, kind: LabelKind, spread: float, label_smoothing: float = 0.0
) -> Tensor:
    """[B]. A number's error counts in units of its standard deviation, `spread`."""
    if kind == "one":
        return F.cross_entropy(logits, targets, reduction="none", label_smoothing=label_smoothing)
    if kind == "several":
        return F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none").sum(1)
    return ((logits[:, 0] - targets) / spread).square()


@dataclass(frozen=True)
class Predictions:
    """The targets may have labels after the model's own, which it can only get wrong."""

    logits: Tensor  # [N, the model's labels], on the CPU.
    targets: Tensor
    kind: LabelKind
    names: Sequence[str]
    spread: float = 1.0

    def scores(self, rows: Numbers | slice = slice(None)) -> dict[str, float]:
        """Of those rows."""
        true, predicted, losses = (
            self.targets.numpy()[rows],
            self.predicted[rows],
            self._losses[rows],
        )
        known = losses[losses != np.inf]
        found = {"loss": float(known.mean(dtype=np.float64)) if len(known) else 0.0}
        if self.kind == "number":
            both = true.astype(np.float64), predicted.astype(np.float64)
            error = float(np.abs(both[0] - both[1]).mean())
            return found | {"spearman": spearman(*both), "pearson": pearson(*both), "mae": error}
        counts = label_counts(true, predicted, len(self.names))
        found["accuracy"] = float((true == predicted).reshape(len(true), -1).all(1).mean())
        found["f1"] = macro_f1(counts)
        found |= {"micro_f1": micro_f1(counts)} if self.kind == "several" else {}
        return found | {"brier": float(self._squared_errors[rows].mean(dtype=np.float64))}

    @cached_property
    def predicted(self) -> np.ndarray:
        if self.kind == "number":
            return self.logits[:, 0].numpy()
        return (self._padded.argmax(1) if self.kind == "one" else self._padded > 0).numpy()

    def samples(self) -> Iterator[dict[str, Any]]:
        """Each row's own result."""
        for true, predicted in zip(self.targets.numpy(), self.predicted, strict=True):
            sample: dict[str, Any] = {
                "label": self._spelt(true),
                "predicted": self._spelt(predicted),
            }
            if self.kind == "number":
                yield sample | {"mae": abs(float(true - predicted))}
            else:
                yield sample | {"accuracy": float(np.array_equal(true, predicted))}

    def figures(self) -> list[LabelFigures]:
        counts = label_counts(self.targets.numpy(), self.predicted, len(self.names))
        return [
            LabelFigures(name, right / max(1, predicted), right / max(1, true), f1, true)
            for name, (right, predicted, true), f1 in zip(
                self.names, counts.T.tolist(), f1_of(counts).tolist(), strict=True
            )
        ]

    def report(self, text_of: Callable[[int], str]) -> LabelReport:
        mistakes = [
            Mistake(
                text_of(row), self._spelt(self.targets[row]), self._spelt(self.predicted[row]), x
            )
            for row, x in self._worst()
        ]
        if self.kind == "number":
            return LabelReport(len(self.targets), mistakes=mistakes)
        confusion = []
        if self.kind == "one":
            pairs = np.stack([self.targets.numpy(), self.predicted], 1)
            cells, counts = np.unique(pairs, axis=0, return_counts=True)
            confusion = [
                (x, y, n) for (x, y), n in zip(cells.tolist(), counts.tolist(), strict=True)
            ]
        return LabelReport(len(self.targets), self.figures(), confusion, mistakes)

    def _worst(self) -> list[tuple[int, float | None]]:
        """Wrong rows, with the probability that the model gave to what was wrong."""
        if self.kind == "number":
            return [(row, None) for row in np.argsort(-self._losses)[:_MISTAKES].tolist()]
        is_wrong = torch.from_numpy(self.predicted) != self.targets
        if self.kind == "one":
            confidence = is_wrong * self._padded.softmax(1).amax(1)
        else:
            confidence = (is_wrong * self._padded.abs().sigmoid()).amax(1)
        rows = confidence.argsort(descending=True, stable=True)[:_MISTAKES].tolist()
        return [(row, float(confidence[row])) for row in rows if confidence[row] > 0]

    def _spelt(self, target: Tensor | np.ndarray) -> str:
        if self.kind == "several":
            return ", ".join(itertools.compress(self.names, target.tolist())) or "none"
        return self.names[int(target)] if self.kind == "one" else f"{float(target):.4g}"

    @cached_property
    def _padded(self) -> Tensor:
        return F.pad(self.logits, (0, len(self.names) - self.logits.size(1)), value=-torch.inf)

    @cached_property
    def _losses(self) -> np.ndarray:
        """Infinite for a row whose one label the model lacks."""
        if self.kind == "one":
            return row_losses(self._padded, self.targets, self.kind, 1).numpy()
        own = self.targets[:, : self.logits.size(1)] if self.kind == "several" else self.targets
        return row_losses(self.logits, own, self.kind, self.spread).numpy()

    @cached_property
    def _squared_errors(self) -> np.ndarray:
        """Of each row's probabilities (Brier, 1950)."""
        if self.kind == "several":
            return (self._padded.sigmoid() - self.targets.float()).square().sum(1).numpy()
        errors = self._padded.softmax(1)
        errors[torch.arange(len(errors)), self.targets] -= 1
        return errors.square().sum(1).numpy()
