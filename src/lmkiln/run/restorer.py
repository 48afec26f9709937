"""Restores a run from its newest checkpoint, and writes its best weights to `model/` again."""

from dataclasses import dataclass
from typing import Any

from lmkiln.errors import UserError
from lmkiln.reports.history import History, finite
from lmkiln.run.folder import RunFolder
from lmkiln.terminal import warn
from lmkiln.train.checkpoint.checkpoints import Checkpoint
from lmkiln.train.checkpoint.saver import Saver
from lmkiln.train.checkpoint.state import MODEL
from lmkiln.train.loop import Loop
from lmkiln.train.progress import EarlyStopping


@dataclass
class Restorer:
    folder: RunFolder
    loop: Loop[Any]
    saver: Saver
    history: History

    def __post_init__(self) -> None:
        self._state = self.saver.state
        self._checkpoints = self.saver.checkpoints
        self._ranks = self._state.replica.ranks
        self._progress = self._state.progress

    def restore(self) -> int | None:
        """Returns the step of the checkpoint, if there is one. Every rank calls it."""
        ranks, progress = self._ranks, self._progress
        is_finished = ranks.first(self.folder.summary.exists)
        newest = ranks.first(self._checkpoints.newest_whole)
        if newest is None and is_finished:
            raise UserError(
                f"{self._checkpoints.folder}: empty, but the run has finished. "
                "Choose another --out."
            )
        if newest is None:
            ranks.first(lambda: self.folder.keep_previous(self.folder.next_restart()))
            return None
        ranks.gather(lambda: self._state.load_values(newest, goes_on=not is_finished))
        if newest.state()["budget"] != self.saver.budget:
            progress.done = self.loop.clock.fraction_used(progress, self.loop.timing)
            progress.stop, progress.diverged = False, ""
        if source := self._choose_best(newest, is_finished):
            ranks.first(lambda: self._export(source))
        ranks.gather(lambda: newest.load_into(self._state.tensors(), self._state.first_rows()))
        return newest.step

    def _choose_best(self, newest: Checkpoint, is_finished: bool) -> Checkpoint | None:
        """The checkpoint that `model/` is written from: a killed launch may have put later weights
        there, or none. None leaves it as it is.
        """
        progress, earlier = self._progress, self.saver.earlier_best
        best = self._ranks.first(lambda: self._whole_best(newest))
        if self._has_old_scores(newest) and not is_finished:
            self._forget_scores()
            best = self._take_as_best(best or newest)
        set_aside = self._best_set_aside()
        if earlier.beats(progress):
            best = set_aside
        elif best is None and not self._ranks.first(lambda: self.folder.has_model):
            if self._ranks.is_first:
                warn(f"The best weights, of step {progress.best_step:,}, are no longer there.")
            best = self._take_as_best(newest)
        scores, step = earlier.or_better(progress)
        self.history.best = finite(scores | {"step": step or 0}) if scores else {}
        return None if progress.diverged and not scores else best

    def _whole_best(self, newest: Checkpoint) -> Checkpoint | None:
        step = self._progress.best_step
        best = newest if step is None else self._checkpoints.at(step)
        return best if best == newest or not best.damage() else None

    def _best_set_aside(self) -> Checkpoint | None:
        """The best checkpoint of the shorter budgets, which becomes the score to beat."""
        earlier = self.saver.earlier_best
        best = None
        for checkpoint in self._ranks.first(self._checkpoints.earlier):
            if self._ranks.first(checkpoint.damage):
                continue
            scores = checkpoint.state()["ranks"][0]["progress"]["best"]
            if self._has_old_scores(checkpoint):
                scores = self._score(checkpoint)
            if earlier.criterion.prefers(scores, earlier.scores):
                earlier.scores = scores
                earlier.step = checkpoint.step
                best = checkpoint
        return best

    def _has_old_scores(self, checkpoint: Checkpoint) -> bool:
        """Whether an earlier lmkiln scored it, on another split or in another way."""
        return bool(checkpoint.owner().get("revision") != self.saver.owner["revision"])

    def _forget_scores(self) -> None:
        self._progress.validation, self._progress.val_loss_before = {}, None
        self.history.validations.clear()
        for callback in self.loop.callbacks:
            if isinstance(callback, EarlyStopping):
                callback.waited = 0

    def _take_as_best(self, checkpoint: Checkpoint) -> Checkpoint:
        self._progress.best = self._score(checkpoint)
        self._progress.best_step = checkpoint.step if self._progress.best else None
        return checkpoint

    def _score(self, checkpoint: Checkpoint) -> dict[str, float]:
        """Empty where there is no validation, or its loss is not finite."""
        if self.loop.validation is None:
            return {}
        state = self._state
        self._ranks.gather(lambda: checkpoint.load_into(state.weights(), state.first_rows()))
        scores = self.loop.score(self.loop.validation)
        return scores if "loss" in finite(scores) else {}

    def _export(self, checkpoint: Checkpoint) -> None:
        if self._state.replica.sharded:
            self.saver.export(checkpoint.tensors(MODEL))
            return
        # Through the model itself, so that memory need not hold its weights twice.
        weights = self._state.weights()
        checkpoint.load_into(weights, {})
        self.saver.export({name.removeprefix(MODEL): x for name, x in weights.items()})
