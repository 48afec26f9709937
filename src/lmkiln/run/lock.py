"""Decides what a command does with its run folder: begin, resume, lengthen or refuse."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from lmkiln import cache
from lmkiln.config.plan import Plan
from lmkiln.config.recipe import Recipe, dotted, with_settings
from lmkiln.config.values import encode
from lmkiln.errors import LockedError, UserError
from lmkiln.files import check_format, remove, remove_drafts
from lmkiln.objectives.recipes import given_keys
from lmkiln.readers.sources.paths import names_of
from lmkiln.run.folder import FORMAT, MAY_CHANGE, RunFolder, RunRecord
from lmkiln.terminal import say
from lmkiln.train.checkpoint.checkpoints import Checkpoint, Checkpoints

_KEPT_UNLESS_GIVEN = "train.micro_batch", "train.compile"
# Format 1 does not record which settings were given. These had other defaults then.
_DEFAULTS_THEN_AND_NOW = {
    "task.scale": (30, 15),
    "task.link_dropout": (0, 0.2),
    "vocab.kind": ("words", "auto"),
    "data.padding": ("auto", 0),
}
_STARTING_FILES = {
    "model.start": ("--from", "weights"),
    "vocab.kind": ("--vocab", "tokens"),
    "model.code": ("--model", "code"),
}

Replan = Callable[[Plan], Plan]


class ChangedRunError(UserError):
    """The folder holds a run of other data or settings."""

    def __init__(self, change: str) -> None:
        super().__init__(change)
        self.change = change

    def __str__(self) -> str:
        return f"{self.change}. Put that back to resume it, or choose another --out for a new run."


@dataclass
class RunLock:
    """Locks a run folder for rank 0, until `stack` closes, and checks that it is this run's."""

    folder: RunFolder
    given: Recipe
    data: Mapping[str, str]
    stack: ExitStack
    # Where lmkiln reads and splits the data: fits a plan to how it does so today.
    reread: Replan | None = field(default=None, kw_only=True)
    # `RunRecord.starting_files`, for those that are still there.
    starting_files: Callable[[], Mapping[str, str]] = field(default=dict, kw_only=True)

    def __post_init__(self) -> None:
        self._locked = False
        self.folder.check_usable()
        if self.folder.is_run:
            self._lock()

    def recorded_plan(self, replan: Replan) -> Plan | None:
        """The plan of the run that is there, if one is. `replan` works out a changed budget."""
        if not (self._locked and self.folder.config.exists()):
            return None
        record = self.folder.read()
        starting_files = self.starting_files()
        self._refuse_other_settings(record, starting_files)
        self._refuse_other_data(record)
        self._refuse_other_starting_files(record, starting_files)
        checkpoints = Checkpoints(self.folder.checkpoints)
        check_belonging(self.folder, record, [*checkpoints.all(), *checkpoints.earlier()])
        changeable = {
            key: value
            for key, value in dotted(self.given).items()
            if key.startswith(MAY_CHANGE) and not (value is None and key in _KEPT_UNLESS_GIVEN)
        }
        plan = record.plan.with_settings(changeable)
        if self.given.budget != plan.budget:
            wanted = replace(plan, budget=self.given.budget)
            plan = self._lengthen(plan, replan(wanted))
        updated = replace(record, plan=plan)
        is_old = record.format < FORMAT or self._is_reread(record)
        if is_old and not self.folder.summary.exists():
            updated = self._migrated(updated)
        if updated != record:
            self.folder.write(updated)
        return updated.plan

    def begin(
        self, plan: Plan, write_more: Callable[[], None] = lambda: None, skipped: int | None = None
    ) -> None:
        """Only now is the folder made, so a mistake found before leaves nothing behind."""
        if not self._locked:
            self.folder.check_usable()  # Preparing the data may have taken long.
            self._lock()
        if self.folder.config.exists():
            raise LockedError(f"{self.folder.path}: another process has just begun a run there.")
        write_more()
        record = RunRecord(
            plan, self.given, self.data, starting_files=self.starting_files(), skipped=skipped
        )
        self.folder.write(self._identified(record))

    def _lock(self) -> None:
        folder = self.folder
        self.stack.enter_context(folder.locked())
        self._locked = True
        folder.checkpoints.mkdir(exist_ok=True)
        subfolders = (
            folder.checkpoints,
            folder.model,
            folder.adapter,
            folder.tokenizer,
            folder.previous,
        )
        for path in (folder.path, *subfolders):
            remove_drafts(path)

    def _identified(self, record: RunRecord) -> RunRecord:
        """With today's revision, and with the fingerprints that it lacks."""
        tokenizer = record.tokenizer or self.folder.tokenizer_fingerprint()
        parts = [*record.data.values(), *record.starting_files.values()]
        run_id = cache.fingerprint([tokenizer, *parts, encode(record.plan.as_recipe())])
        return replace(
            record,
            revision=cache.REVISION if self.reread else 0,
            run_id=record.run_id or run_id,
            given_keys=record.given_keys or given_keys(record.given),  # By its own defaults.
            tokenizer=tokenizer,
        )

    def _is_reread(self, record: RunRecord) -> bool:
        """Whether the run's files were read or split in another way than they are today."""
        return self.reread is not None and record.revision != cache.REVISION

    def _migrated(self, record: RunRecord) -> RunRecord:
        plan = record.plan
        changed = self._changed_defaults(record)
        notice = "An earlier lmkiln began this run. It goes on with its own tokenizer and settings"
        if self.reread and self._is_reread(record):
            reading = {key: value for key, value in changed.items() if key.startswith("data.")}
            plan = self.reread(plan.with_settings(reading))
            notice += ", on the data as it is read and split today"
            if unread := len(_hashes(record.data) - _hashes(self.data)):
                notice += f", without {unread:,} of its files"
            notice += ". Validation may now hold text that it has trained on"
        say(f"{notice}. Its best weights are scored anew, and its old scores no longer count.")
        given = with_settings(record.given, changed)
        record = replace(record, plan=plan, given=given, data=self.data, format=FORMAT)
        return self._identified(record)

    def _changed_defaults(self, record: RunRecord) -> dict[str, Any]:
        """Today's values of settings that differ from the record only by their default."""
        then, now = dotted(record.given), dotted(self.given)
        changed = {
            key: now[key]
            for key, defaults in _DEFAULTS_THEN_AND_NOW.items()
            if record.format == 1 and (then.get(key), now.get(key)) == defaults
        }
        # A recipe may now give for each device the batch size that it gave for all.
        whole, per_device = "train.batch_size", "train.device_batch"
        if then[whole] and then[whole] == (now[whole] or now[per_device]):
            changed |= {whole: now[whole], per_device: now[per_device]}
        return changed

    def _refuse_other_settings(self, record: RunRecord, starting_files: Mapping[str, str]) -> None:
        """Only those that the user gave, then or now, are compared: a default may change."""
        now = dotted(self.given)
        given = dotted(record.given) | self._changed_defaults(record)
        resolved = dotted(record.plan.as_recipe())
        either_gave = {"task.name", *record.given_keys, *given_keys(self.given)}
        compared = set(now) if record.format == 1 else either_gave
        moved = dict(starting_files.items() & record.starting_files.items())
        changes = [
            _describe(key, given[key] if given[key] is not None else resolved[key], value)
            for key, value in now.items()
            if key in compared
            and key in given  # Another objective has other settings.
            and key not in moved
            and not key.startswith((*MAY_CHANGE, "budget."))
            and value != given[key]
            and (value is None or value != resolved[key])
        ]
        if changes:
            raise ChangedRunError(f"{self.folder.path} was begun with {'; '.join(changes)}")

    def _refuse_other_data(self, record: RunRecord) -> None:
        old, new = record.data, self.data
        if self._is_reread(record):
            if record.revision > cache.REVISION:
                check_format(self.folder.path, record.revision, cache.REVISION)
            if _hashes(new) <= _hashes(old):  # A file may now have another part, or be passed over.
                return
            old, new = ({name: x.split()[0] for name, x in data.items()} for data in (old, new))
        if list(new.values()) != list(old.values()):
            change = _data_change(old, new)
            if self.reread and self.folder.summary.exists():
                change += " (to train on what is new, pass the run as --from)"
            raise ChangedRunError(f"{self.folder.path} was begun on other data: {change}")

    def _refuse_other_starting_files(self, record: RunRecord, found: Mapping[str, str]) -> None:
        if record.first_format == 1:  # It did not record them.
            return
        for key in found:
            if found[key] != record.starting_files.get(key):
                flag, contents = _STARTING_FILES[key]
                names = " ".join(names_of(dotted(self.given)[key]))
                raise ChangedRunError(
                    f"{flag} {names} holds other {contents} than when {self.folder.path} was begun"
                )

    def _lengthen(self, old: Plan, new: Plan) -> Plan:
        if new.horizon == old.horizon:
            return old
        checkpoints = Checkpoints(self.folder.checkpoints)
        newest = checkpoints.newest_whole()
        if newest and 0 < new.most_steps <= newest.step:
            say(
                f"{self.folder.path} has had all the epochs that suit its data, so more minutes "
                "add nothing. A budget in --epochs or --steps would still continue it."
            )
            return old
        if old.seconds and new.seconds:
            growth = new.seconds / old.seconds
        else:
            growth = new.steps / (newest.step if old.seconds and newest else old.steps)
        if growth <= 1:
            budget = {
                k: v for k, v in dotted(old.as_recipe()).items() if k.startswith("budget.") and v
            }
            key, value = next(iter(budget.items()))
            raise ChangedRunError(
                f"{self.folder.path} was begun with {key} = {value}, and a budget can only grow"
            )
        if newest is None and self.folder.summary.exists():
            raise UserError(f"{self.folder.checkpoints}: empty, so the run cannot be continued.")
        if newest:
            self._rewind(checkpoints)
        schedule = new.schedule
        if schedule.units == "run" and schedule.warmup:  # It stays as long as it was.
            schedule = replace(schedule, warmup=schedule.warmup / growth)
        return replace(new, schedule=schedule)

    def _rewind(self, checkpoints: Checkpoints) -> None:
        """Goes back to before the decay, and keeps what the shorter run had come to."""
        folder = self.folder
        kept = checkpoints.all()
        stable = [c for c in kept if "stable" in c.tags() and not c.damage()]
        start = (stable or kept)[-1]
        if ending := folder.keep_previous(kept[-1].path.name):
            say(f"The budget has grown. The model and metrics so far are kept in {ending}.")
        if start is not kept[-1]:
            say("The run goes back to before its learning rate decayed, to decay at the new end.")
        folder.summary.unlink(missing_ok=True)
        folder.model_checksums.unlink(missing_ok=True)
        best_step = kept[-1].state()["ranks"][0]["progress"]["best_step"]
        later = kept[kept.index(start) + 1 :]
        for checkpoint in later:  # First, since the newest is what names it.
            if checkpoint.step == best_step:
                checkpoints.set_aside(checkpoint)
        for checkpoint in reversed(later):
            if checkpoint.step != best_step:
                remove(checkpoint.path)


def check_belonging(folder: RunFolder, record: RunRecord, checkpoints: list[Checkpoint]) -> None:
    """Refuses a tokenizer or a checkpoint that has come into the folder from another run."""
    if record.tokenizer and folder.tokenizer_fingerprint() not in ("", record.tokenizer):
        raise UserError(
            f"{folder.tokenizer}: not the tokenizer that the run was trained with. "
            "Restore its own, or choose another --out."
        )
    for checkpoint in checkpoints:
        try:
            owner = checkpoint.owner()
        except UserError:  # It is damaged, which is dealt with where it is loaded.
            continue
        if (difference := _other_owner(owner, record)) and not checkpoint.damage():
            raise UserError(
                f"{checkpoint.path}: belongs to another run, with {difference}. Move it away. "
                "To train on from its weights, pass its own run as --from, with another --out."
            )


def _other_owner(owner: Mapping[str, Any], record: RunRecord) -> str | None:
    ours = record.owner
    if not owner:
        return None if record.first_format == 1 else "an earlier version of lmkiln"
    if owner.get("revision") == ours["revision"] and owner.get("data") != ours["data"]:
        return "other data"
    if owner.get("tokenizer") != ours["tokenizer"]:
        return "another tokenizer"
    return None if owner.get("run") == ours["run"] else "other settings or starting weights"


def _describe(key: str, old: Any, new: Any) -> str:
    if isinstance(old, dict) and isinstance(new, dict):
        inner = min(name for name in {*old, *new} if old.get(name) != new.get(name))
        return _describe(f"{key}.{inner}", old.get(inner), new.get(inner))
    old, new = ("unset" if v is None else "given" if isinstance(v, dict) else v for v in (old, new))
    return f"{key} = {old}, and now it is {new}"


def _hashes(data: Mapping[str, str]) -> set[str]:
    """Of the files' contents. In a fingerprint, the part and the way of reading follow the hash."""
    return {identity.split()[0] for identity in data.values()}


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
