"""What tells one run of a user's module from another: its data, starting weights and loss."""

import hashlib
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from lmkiln.api.trainer import module_weights, random_init
from lmkiln.api.trainer.config import TrainConfig
from lmkiln.errors import UserError
from lmkiln.files import read_json, write_json
from lmkiln.run.folder import RunFolder
from lmkiln.run.lock import ChangedRunError
from lmkiln.terminal import say
from lmkiln.train.checkpoint.checkpoints import Checkpoints
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.progress import Criterion
from lmkiln.train.seeding import reseed
from lmkiln.train.supervised.datasets import Collate, MapBatches
from lmkiln.train.supervised.fingerprints import Fields, example_fields, hash_of
from lmkiln.train.supervised.loss_fingerprint import loss_fingerprint
from lmkiln.train.supervised.streams import StreamBatches
from lmkiln.train.supervised.task import LossFunction

UserBatches = MapBatches | StreamBatches

_WEIGHTS, _LOSS = "the starting weights", "the loss"
_INITIALISATION = "initialisation.json"  # In the folder of a run whose script set no seed.
# For each module: the run that last trained it, that run's starting weights, and those it left.
_last_trained = weakref.WeakKeyDictionary[nn.Module, tuple[Path, str, str]]()


class OtherWeightsError(ChangedRunError):
    """The folder holds a run that differs from this one in its starting weights."""

    def __str__(self) -> str:
        return (
            f"{self.change}. For a new run, choose another out. To go on with that run, and have "
            'its weights replace the module\'s, pass TrainConfig(resume_despite=["weights"]).'
        )


class _OtherLossError(ChangedRunError):
    def __str__(self) -> str:
        return (
            f"{self.change}. For a new run, choose another out. If it computes what it did before, "
            'pass TrainConfig(resume_despite=["loss"]).'
        )


@dataclass
class RunIdentity:
    """`data` is what data.json holds. A part that differs harmlessly takes its recorded value."""

    model: nn.Module
    config: TrainConfig
    folder: RunFolder | None
    ranks: Ranks
    data: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        folder = self.folder
        self._is_unseeded = random_init.is_unseeded()  # Reading examples will seed it.
        self._basics: dict[str, str] = {}  # The part of `data` that every version has recorded.
        self._given_weights = ""
        self._recorded: dict[str, str] = self.ranks.first(
            lambda: dict(folder.read().data) if folder and _has_begun(folder) else {}
        )

    @property
    def comparable(self) -> dict[str, str]:
        """As much of `data` as the folder's record can be compared with."""
        return self._basics if self._has_only_basics else self.data

    @property
    def _has_only_basics(self) -> bool:
        return bool(self._recorded) and _WEIGHTS not in self._recorded

    def add_data(
        self, batches: UserBatches, val_batches: UserBatches | None, collate: Collate
    ) -> None:
        """Every rank calls it. They must agree."""
        self._check_stream_ranks()
        data = {"the model": _shapes(self.model), "the training set": batches.identity}
        for name in ("shuffle", "drop_last"):
            data[name] = f"{name} = {getattr(self.config, name)}"
        if val_batches:
            data["the validation set"] = f"{val_batches.identity}, held out"
        for other in self.ranks.gather(lambda: data):
            if differing := [name for name in data | other if data.get(name) != other.get(name)]:
                raise _disagreement(differing[0])
        self._basics, self.data = data, dict(data)
        if self.folder or self.ranks.size > 1:
            self._add_examples("the training examples", batches)
            if val_batches:
                self._add_examples("the validation examples", val_batches)
        if self.folder:
            self._add_collating(batches, collate)

    def add_choices(
        self, metrics: list[str], criterion: Criterion, optimizers: Sequence[Optimizer]
    ) -> None:
        """Only where they are not the defaults."""
        choices = {
            "the metrics": metrics,
            "the metric that chooses the best model": criterion != Criterion() and vars(criterion),
            "the optimizer": [_settings(optimizer) for optimizer in optimizers],
        }
        for name in filter(choices.get, choices):
            self._basics[name] = self.data[name] = f"{name} {hash_of(choices[name])}"

    def add_weights_and_loss(self, loss: LossFunction | None) -> None:
        """Called on rank 0, whose weights are broadcast to the others."""
        self._given_weights = module_weights.fingerprint(self.model, buffers=True)
        self.data[_WEIGHTS] = f"weights {self._given_weights}"
        self.data[_LOSS] = f"loss {loss_fingerprint(loss, self.model)}"

    def check_weights_and_loss(self) -> None:
        """With the folder locked. Other changes are left for `RunLock` to report."""
        folder, recorded = self.folder, self._recorded
        changed = [name for name, value in self.data.items() if recorded.get(name, value) != value]
        if not (folder and {_WEIGHTS, _LOSS} & set(changed)):
            return
        if not _has_weights(folder):
            # It failed before it saved anything, so it begins again from what it is given now.
            recorded |= {name: self.data[name] for name in (_WEIGHTS, _LOSS)}
            folder.write(replace(folder.read(), data=recorded))
            return
        if "loss" in self.config.resume_despite:
            self.data[_LOSS] = recorded[_LOSS]
        if _WEIGHTS in changed and self._may_replace_weights(folder):
            self.data[_WEIGHTS] = recorded[_WEIGHTS]
        if set(changed) - {_WEIGHTS, _LOSS}:
            return
        if self.data[_LOSS] != recorded[_LOSS]:
            raise _OtherLossError(f"{folder.path} was begun with another loss")
        if self.data[_WEIGHTS] != recorded[_WEIGHTS]:
            raise OtherWeightsError(f"{folder.path} was begun from other weights than the module's")

    def record(self) -> None:
        """Once the folder is known to be this run's: what its later launches will need."""
        folder = self.folder
        assert folder
        if self._has_only_basics:
            self._keep_given_weights(folder)
            if folder.summary.exists():
                return
            folder.write(replace(folder.read(), data=self.data))
        if self._is_unseeded and self.data[_WEIGHTS] == f"weights {self._given_weights}":
            write_json(folder.path / _INITIALISATION, {self.data[_WEIGHTS]: self._description()})

    def remember_weights(self) -> None:
        """However a launch ends, the module may go on with the run, even from an unsaved step."""
        if self.folder and self.ranks.is_first:
            now = module_weights.fingerprint(self.model)
            _last_trained[self.model] = self.folder.path.resolve(), self.data[_WEIGHTS], now

    def _may_replace_weights(self, folder: RunFolder) -> bool:
        if "weights" in self.config.resume_despite:
            return True
        now = module_weights.fingerprint(self.model)
        this_run = folder.path.resolve(), self._recorded[_WEIGHTS], now
        was_left = _last_trained.get(self.model) == this_run
        if was_left or module_weights.are_saved_in(self.model, folder):
            return True
        if folder.summary.exists() or not self._is_another_draw(folder):
            return False
        say("The module is a new draw of the stopped run's unseeded initialisation.")
        return True

    def _is_another_draw(self, folder: RunFolder) -> bool:
        path = folder.path / _INITIALISATION
        if not (self._is_unseeded and path.exists()):
            return False
        recorded = read_json(path).get(self._recorded[_WEIGHTS], {})
        return random_init.is_another_draw(recorded, self._description())

    def _description(self) -> random_init.Description:
        return random_init.describe(module_weights.named_tensors(self.model))

    def _keep_given_weights(self, folder: RunFolder) -> None:
        """A run of version 1 cannot tell whether they are those that it began from."""
        if not _has_weights(folder) or module_weights.are_saved_in(self.model, folder):
            return
        path = folder.path / "replaced" / f"{self._given_weights}.safetensors"
        tensors = module_weights.named_tensors(self.model)
        module_weights.save(self.model, {k: x.detach().cpu() for k, x in tensors.items()}, path)
        say(
            f"An earlier lmkiln began {folder.path}, and did not record its starting weights. "
            f"The run's weights replace the module's, which are kept in {path}."
        )

    def _check_stream_ranks(self) -> None:
        recorded = self._recorded.get("the training examples", "")
        began = re.match(r"the training examples of (\d+) ranks", recorded)
        if self.folder and began and int(began[1]) != self.ranks.size:
            raise ChangedRunError(
                f"{self.folder.path} was begun on {began[1]} ranks, each with a stream of its own, "
                f"and this launch has {self.ranks.size}"
            )

    def _add_examples(self, name: str, batches: UserBatches) -> None:
        """A field that differs each time it is read, as an augmented one may, proves nothing."""
        found = self.ranks.gather(batches.fields)
        is_map = isinstance(batches, MapBatches)
        ranks_differ = is_map and any(fields != found[0] for fields in found)
        label = name
        if isinstance(batches, StreamBatches) and batches.is_per_rank:
            label = f"{name} of {self.ranks.size} ranks"
        self.data[name] = _text(label, found[0] if is_map else _joined(found))
        if not ranks_differ and self._recorded.get(name, self.data[name]) == self.data[name]:
            return
        again = self.ranks.gather(batches.fields)
        random = {
            key
            for first, second in zip(found, again, strict=True)
            for key in first | second
            if first.get(key) != second.get(key)
        }
        deterministic = [
            {key: x for key, x in fields.items() if key not in random} for fields in found
        ]
        if is_map and any(fields != deterministic[0] for fields in deterministic):
            raise _disagreement(name)
        self._accept_recorded(name, label, deterministic[0] if is_map else _joined(deterministic))

    def _add_collating(self, batches: UserBatches, collate: Collate) -> None:
        """Fingerprints `collate` by its output for several examples, which shows its padding."""
        name = "the collated batch"

        def read() -> Fields:
            reseed("fingerprint")
            examples = batches.sample()
            try:
                return example_fields([collate(examples)], list)
            except Exception:  # With micro-batches of one, it never has to join two examples.
                return {}

        found, again = self.ranks.first(lambda: (read(), read()))
        self.data[name] = _text(name, found)
        deterministic = {key: x for key, x in found.items() if again.get(key) == x}
        self._accept_recorded(name, name, deterministic)

    def _accept_recorded(self, name: str, label: str, deterministic: Fields) -> None:
        """Takes the recorded value, if it has the label and all the `deterministic` fields."""
        recorded_label, _, fields = self._recorded.get(name, "").partition(":")
        if recorded_label == label and _words(deterministic) <= set(fields.split()):
            self.data[name] = self._recorded[name]


def _has_begun(folder: RunFolder) -> bool:
    return folder.is_run and folder.config.exists()


def _has_weights(folder: RunFolder) -> bool:
    return folder.has_model or bool(Checkpoints(folder.checkpoints).all())


def _text(label: str, fields: Fields) -> str:
    return " ".join([f"{label}:", *sorted(_words(fields))])


def _words(fields: Fields) -> set[str]:
    return {f"{key}={value}" for key, value in fields.items()}


def _joined(by_rank: list[Fields]) -> Fields:
    """The same for any number of ranks that read one stream."""
    keys = {key for fields in by_rank for key in fields}
    return {key: hash_of(list(dict.fromkeys(x.get(key) for x in by_rank))) for key in keys}


def _disagreement(name: str) -> UserError:
    return UserError(
        f"The ranks disagree on {name}. Give each the whole of it, and seed any random split: "
        "lmkiln shards the examples."
    )


def _settings(optimizer: Optimizer) -> list[object]:
    groups = optimizer.state_dict()["param_groups"]
    keys = {"params", *optimizer.defaults}
    return [type(optimizer).__name__, *({k: x[k] for k in x if k in keys} for x in groups)]


def _shapes(model: nn.Module) -> str:
    weights = [(name, tuple(p.shape), p.requires_grad) for name, p in model.named_parameters()]
    buffers = [(name, tuple(buffer.shape)) for name, buffer in model.named_buffers()]
    return hashlib.sha256(repr((weights, buffers)).encode()).hexdigest()[:16]
