"""Decides what a command does with its run folder: begin, resume, lengthen or refuse."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lmkiln.errors import UserError
from lmkiln.files import atomic, remove, remove_drafts
from lmkiln.pipeline.recipe import Recipe, dotted, with_settings
from lmkiln.pipeline.run_folder import Plan, Record, RunFolder
from lmkiln.terminal import say
from lmkiln.train.checkpoints import Checkpoints

# These say how a run is computed or kept, and not what it computes.
_FREE = (
    *("train.micro_batch", "train.compile", "train.device", "train.devices", "train.shard"),
    *("train.activation_checkpointing", "train.wandb", "train.patience", "checkpoint."),
)
_KEPT_UNLESS_GIVEN = "train.micro_batch", "train.compile"


class ChangedRunError(UserError):
    """The folder holds a run of other data or settings."""

    def __init__(self, change: str) -> None:
        super().__init__(change)
        self.change = change

    def __str__(self) -> str:
        return f"{self.change}. Put that back to resume it, or choose another --out for a new run."


@dataclass
class Claim:
    """The first rank's hold on a run folder. `stack` keeps the lock."""

    folder: RunFolder
    given: Recipe
    data: Mapping[str, str]
    stack: ExitStack

    def __post_init__(self) -> None:
        self._locked = False
        self.folder.check_usable()
        if self.folder.is_run:
            self._lock()

    def recorded_plan(self, replan: Callable[[Plan], Plan]) -> Plan | None:
        """The plan of the run that is there, if one is. `replan` works out a changed budget."""
        if not (self._locked and self.folder.config.exists()):
            return None
        record = self.folder.read()
        self._refuse_changes(record)
        free = {
            key: value
            for key, value in dotted(self.given).items()
            if key.startswith(_FREE) and not (value is None and key in _KEPT_UNLESS_GIVEN)
        }
        plan = replace(record.plan, recipe=with_settings(record.plan.recipe, free))
        if self.given.budget != plan.recipe.budget:
            wanted = replace(plan, recipe=replace(plan.recipe, budget=self.given.budget))
            plan = self._lengthen(plan, replan(wanted))
        if plan != record.plan:
            self.folder.write(replace(record, plan=plan))
        return plan

    def begin(self, plan: Plan, write_more: Callable[[], None] = lambda: None) -> None:
        """Only now is the folder made, so a mistake found before leaves nothing behind."""
        if not self._locked:
            self.folder.check_usable()  # Preparing the data may have taken long.
            self._lock()
        if self.folder.config.exists():
            raise UserError(f"{self.folder.path}: another process has just begun a run there.")
        write_more()
        self.folder.write(Record(plan, self.given, self.data))

    def _lock(self) -> None:
        folder = self.folder
        self.stack.enter_context(folder.locked())
        self._locked = True
        folder.checkpoints.mkdir(exist_ok=True)
        for place in (folder.path, folder.checkpoints, folder.model, folder.vocabulary):
            remove_drafts(place)

    def _refuse_changes(self, record: Record) -> None:
        now, given, resolved = map(dotted, (self.given, record.given, record.plan.recipe))
        changes = [
            _describe(key, given[key] if given[key] is not None else resolved[key], value)
            for key, value in now.items()
            if not key.startswith((*_FREE, "budget."))
            and value != given[key]
            and (value is None or value != resolved[key])
        ]
        if changes:
            raise ChangedRunError(f"{self.folder.path} was begun with {'; '.join(changes)}")
        if list(self.data.values()) != list(record.data.values()):
            change = _data_change(record.data, self.data)
            raise ChangedRunError(f"{self.folder.path} was begun on other data: {change}")

    def _lengthen(self, old: Plan, new: Plan) -> Plan:
        if new.horizon == old.horizon:
            return old
        checkpoints = Checkpoints(self.folder.checkpoints)
        newest = checkpoints.newest_whole()
        if old.seconds and new.seconds:
            growth = new.seconds / old.seconds
        else:
            growth = new.steps / (newest.step if old.seconds and newest else old.steps)
        if growth <= 1:
            budget = {k: v for k, v in dotted(old.recipe).items() if k.startswith("budget.") and v}
            (key, value), *_ = budget.items()
            raise ChangedRunError(
                f"{self.folder.path} was begun with {key} = {value}, and a budget can only grow"
            )
        if newest is None and self.folder.summary.exists():
            raise UserError(f"{self.folder.checkpoints}: empty, so the run cannot be continued.")
        if newest:
            self._rewind(checkpoints)
        schedule = new.recipe.schedule
        if schedule.units == "run" and schedule.warmup:  # It stays as long as it was.
            schedule = replace(schedule, warmup=schedule.warmup / growth)
        return replace(new, recipe=replace(new.recipe, schedule=schedule))

    def _rewind(self, checkpoints: Checkpoints) -> None:
        """Goes back to before the decay, and keeps what the shorter run had come to."""
        folder, kept = self.folder, checkpoints.all()
        stable = [c for c in kept if "stable" in c.tags() and not c.damage()]
        start, ending = (stable or kept)[-1], folder.path / "previous" / kept[-1].path.name
        if folder.has_model and not ending.exists():
            ending.parent.mkdir(exist_ok=True)
            with atomic(ending) as draft:
                (draft / "model").mkdir(parents=True)
                for path in filter(Path.is_file, folder.model.glob("[!.]*")):
                    shutil.copy(path, draft / "model")
                for path in (folder.config, folder.metrics, folder.summary, folder.report):
                    if path.exists():
                        shutil.copy(path, draft)
            say(f"The budget has grown. The model and metrics so far are kept in {ending}.")
        if start is not kept[-1]:
            say("The run goes back to before its rate fell, to let it fall at the new end.")
        folder.summary.unlink(missing_ok=True)
        for checkpoint in reversed(kept[kept.index(start) + 1 :]):
            remove(checkpoint.path)


def _describe(key: str, old: Any, new: Any) -> str:
    if isinstance(old, dict) and isinstance(new, dict):
        inner = min(name for name in {*old, *new} if old.get(name) != new.get(name))
        return _describe(f"{key}.{inner}", old.get(inner), new.get(inner))
    old, new = ("unset" if v is None else "given" if isinstance(v, dict) else v for v in (old, new))
    return f"{key} = {old}, and now it is {new}"


def _data_change(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    was, now = set(old.values()), set(new.values())
    changes = [
        f"{name} {'has changed' if name in old else 'is new'}"
        for name in new
        if new[name] not in was
    ]
    changes += [f"{name} is missing" for name in old if name not in new and old[name] not in now]
    more = f", and {len(changes) - 3} more" if len(changes) > 3 else ""
    return ", ".join(changes[:3]) + more or "the order or number of its files has changed"
