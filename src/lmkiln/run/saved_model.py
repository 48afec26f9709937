"""Finds a saved model: a run, a checkpoint, a model folder, a file of weights or a Hub name."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from lmkiln import hub
from lmkiln.cache import content_hashes, fingerprint
from lmkiln.config.values import all_exempt, none_exempt
from lmkiln.errors import UserError
from lmkiln.models.encoder import EncoderConfig
from lmkiln.models.encoder_decoder import EncoderDecoderConfig
from lmkiln.models.family import ModelConfig, Pooling, WeightType
from lmkiln.models.io import folder as layout
from lmkiln.models.io.licence import CARD, USUAL_FILES, Licence, is_licence_file, read_licence
from lmkiln.models.io.lineage import LINEAGE, Lineage, read_lineage
from lmkiln.models.io.sentence_transformers import MODULES, pooling_files, with_pooling
from lmkiln.models.io.weight_files import SHARDS, WEIGHTS, shard_names
from lmkiln.models.io.weight_types import declared_type
from lmkiln.models.lora import merge_into
from lmkiln.models.model import Model
from lmkiln.models.narrow import hold_matrices_in
from lmkiln.models.network.tracing import Factory
from lmkiln.models.table import build_model, config_from_hf, config_to_hf, usual_head
from lmkiln.objectives.objective import Objective
from lmkiln.objectives.table import objective_of, objectives_of, settings_class
from lmkiln.ops.machine import host, memory
from lmkiln.ops.shards import edited_whole
from lmkiln.ops.tensor_files import in_memory
from lmkiln.readers.sources.paths import Paths, names_of
from lmkiln.run.base_model import BaseModel
from lmkiln.run.card import inherited_licence
from lmkiln.run.folder import RunFolder
from lmkiln.terminal import say, size_text, warn
from lmkiln.tokenizer.lists import number_list
from lmkiln.tokenizer.load import (
    Listing,
    fetch_tokenizer,
    find_tokenizer,
    load_tokenizer,
    saved_tokenizer,
    with_generation_config,
)
from lmkiln.tokenizer.tokenizer import Tokenizer
from lmkiln.tokenizer.words import WordList
from lmkiln.train.checkpoint.checkpoints import Checkpoint, Checkpoints
from lmkiln.train.checkpoint.state import MODEL
from lmkiln.train.seeding import own_randomness

T = TypeVar("T")
Location = str | os.PathLike[str]

_TYPE_KEYS = "weight_type", "fp32_weights"
# A model may be continued with other values of these.
_NOT_STRUCTURE = (
    *(
        "vocab_size",
        "context",
        "positions",
        "init",
        "isolate_documents",
        "dropout",
        "embedding_type",
    ),
    *("objective", "truncation", "longest_output", "input_field", "output_field", "init_std"),
    *("code_name", "code_hash", "match_thresholds", "labels", "problem_type", "pooling"),
    *_TYPE_KEYS,
)


@dataclass(frozen=True)
class SavedModel:
    config: ModelConfig
    tokenizer: Tokenizer
    weights: Path | Checkpoint
    hub_name: str | None = None
    adapted_run: RunFolder | None = None  # Its checkpoint holds only an adapter, of this run's.

    def with_tokenizer(self, names: Paths | None) -> "SavedModel":
        saved, config = self, self.config
        if names and isinstance(self.tokenizer, WordList):
            warn("The model has its own list of words, so --vocab has no effect.")
        elif names:
            own = self.tokenizer
            is_seq2seq = isinstance(config, EncoderDecoderConfig)
            rows = config.vocab_size if is_seq2seq and own.kind == "numbers" else None
            listing = Listing(words_only=config.kind != "decoder", t5_rows=rows, may_grow=False)
            names = Path(names).expanduser().absolute() if isinstance(names, os.PathLike) else names
            saved = replace(self, tokenizer=load_tokenizer(names_of(names), listing))
            if own.kind != "numbers" and not saved.tokenizer.begins_with(own):
                warn("--vocab takes the place of the model's own tokenizer, and has other ids.")
            if (
                isinstance(config, EncoderDecoderConfig)
                and rows
                and "sep" in saved.tokenizer.special
            ):
                truncation = config.truncation or "keep_last"  # As the original program did.
                saved = replace(saved, config=replace(config, truncation=truncation))
        if len(saved.tokenizer) > config.vocab_size:
            raise UserError(
                f"{self.path}: the tokenizer has {len(saved.tokenizer):,} tokens, and "
                f"the model's embedding matrix has only {config.vocab_size:,} rows."
            )
        return saved

    def with_weight_type(self, weight_type: WeightType) -> "SavedModel":
        """To be saved in that type."""
        return replace(self, config=replace(self.config, weight_type=weight_type))

    def continued_config(self, given: dict[str, Any] | None) -> dict[str, Any]:
        """For a run that starts from it. One that is `given` still gets its weights' type."""
        own = config_to_hf(self.config)
        return own if given is None else {key: own[key] for key in _TYPE_KEYS if key in own} | given

    @property
    def objectives(self) -> list[str]:
        """Those that it could be used for, its own first."""
        return objectives_of(self.config, self.tokenizer.kind)

    @property
    def objective(self) -> Objective[Any]:
        """Its own, at the default settings."""
        name = self.objectives[0]
        return objective_of(settings_class(name)(name))

    def build(self, precision: str = "fp32", factory: Factory | None = None) -> Model[Any, Any]:
        """For bf16 and int8, its matrices are in bf16."""
        is_narrow = precision in ("bf16", "int8")
        self._check_memory(2 if is_narrow else 4)
        with own_randomness():
            model = build_model(self.config, self.objective.head, factory)
        if is_narrow:
            hold_matrices_in(model, torch.bfloat16)
        if precision != "int8":  # Those are to be freed one by one.
            memory.move_to_huge_pages(model.parameters())
        self.load_into(model)
        return model.eval()

    def _check_memory(self, size: int) -> None:
        config = self.config
        needed = size * config.hidden_weights
        needed += min(size, config.embedding_dtype.itemsize) * config.embedding_weights
        limit = host.process_limit()
        if limit and needed > limit.free:
            shortage = f"{limit.name} leaves {size_text(limit.free)}. Raise that limit"
        elif (total := host.total_bytes()) and needed > total:
            shortage = f"this machine has {size_text(total)}. Use a larger one"
        else:
            return
        raise UserError(
            f"{self.path}: a model of {config.layers:,} layers and width {config.width:,} needs "
            f"{size_text(needed)} of memory, and {shortage}, or check its config.json."
        )

    def check_fits(self, config: ModelConfig) -> None:
        if config.learned_positions and config.context > (most := vars(self.config)["positions"]):
            raise UserError(
                f"--from: the model has {most:,} positions, "
                f"so --context {config.context:,} is too long."
            )
        old, new = ({"family": type(c).model_type, **vars(c)} for c in (self.config, config))
        for key, value in old.items():
            if new[key] != value and not key.endswith(_NOT_STRUCTURE):
                raise UserError(f"--from: the model has {key} = {value}, not {new[key]}.")

    def has_head_of(self, model: Model[Any, Any]) -> bool:
        """Otherwise only its backbone serves that model."""
        own, other = self.config, model.config
        is_alike = own.labels == other.labels and own.problem_type in (None, other.problem_type)
        return is_alike and isinstance(model.head, self.objective.head or usual_head(own))

    @torch.no_grad()
    def load_into(self, model: Model[Any, Any], tokens: int = 0) -> None:
        """If there are now more `tokens`, each new embedding starts as the mean of the old."""
        rows, with_head = self.config.vocab_size, self.has_head_of(model)
        if model.head.is_optional or not with_head:
            model.reset_head()
        if isinstance(self.weights, Path):
            with _advising_rebuild(self.weights.parent):
                tensors = layout.stored_tensors(self.weights)
            layout.load_weights(model, tensors, rows, self.weights, with_head)
        elif damage := self.weights.damage():
            raise UserError(f"{self.weights.path} is damaged: {damage}.")
        elif run := self.adapted_run:
            base_of(run).load_into(model, len(self.tokenizer))
            learnt = in_memory(self.weights.tensors(MODEL))
            merge_into(model, _without_head(learnt, model, with_head), run.read().plan.lora.scale)
        else:
            own = _without_head(layout.load_targets(model, rows), model, with_head)
            targets = {MODEL + name: target for name, target in own.items()}
            parts = {name: x.first_row for name, x in targets.items() if x.held.shape != x.shape}
            self.weights.load_into({name: x.held for name, x in targets.items()}, parts)
        known = rows if self.tokenizer.kind == "numbers" else min(rows, len(self.tokenizer))
        if tokens <= known and model.config.vocab_size <= rows:
            return
        stride = 1 + known // 2**18  # A sample of a very large matrix is enough for its mean.
        for weight in model.token_matrices().values():
            with edited_whole([weight]) as (matrix,):
                mean = matrix[:known:stride].float().mean(0)
                matrix[known:tokens] = matrix[rows:] = mean

    @property
    def weight_files(self) -> list[Path]:
        if isinstance(self.weights, Checkpoint):
            return sorted(self.path.glob("rank-*.safetensors"))
        if self.path.name == SHARDS:
            return [self.path.with_name(shard) for shard in shard_names(self.path)]
        return [self.path]

    def as_base(self) -> BaseModel:
        """What finds it again, and tells whether it is the same."""
        weights_hash = fingerprint(content_hashes(self.weight_files))
        if self.hub_name:  # Its folder in the Hub's cache is named for the commit.
            return BaseModel(
                self.hub_name, self.path.parent.name, weights_hash, len(self.tokenizer)
            )
        return BaseModel(self.place, None, weights_hash, len(self.tokenizer))

    @property
    def place(self) -> str:
        """The absolute path by which `find_model` finds it."""
        is_in_folder = isinstance(self.weights, Path) and self.path.name in layout.WEIGHT_FILES
        return os.path.abspath(self.path.parent if is_in_folder else self.path)

    @property
    def is_only_config(self) -> bool:
        """Whether it has neither weights nor a tokenizer. A plan can do without both."""
        return self.tokenizer.kind == "numbers" and not self.path.exists()

    @property
    def is_checkpoint(self) -> bool:
        """Whether it comes with an optimizer's state: lmkiln's, or that of `transformers`."""
        beside = (self.path.with_name(name) for name in ("optimizer.pt", "trainer_state.json"))
        return isinstance(self.weights, Checkpoint) or any(map(Path.exists, beside))

    @property
    def path(self) -> Path:
        return self.weights if isinstance(self.weights, Path) else self.weights.path

    @property
    def run(self) -> RunFolder | None:
        """The run whose checkpoint or model this is."""
        folder = self.path.resolve().parent
        run = RunFolder(folder.parent)
        is_its = isinstance(self.weights, Checkpoint) or folder == run.model
        return run if is_its and run.is_run and run.config.is_file() else None

    def lineage(self) -> Lineage:
        if run := self.run:
            return replace(read_lineage(run.path), data_hash=run.read().data_hash)
        return read_lineage(self.path.parent)

    def child_lineage(self) -> Lineage:
        name = f"{self.hub_name}@{self.path.parent.name}" if self.hub_name else ""
        return self.lineage().of_child(name, self.weight_files)

    def licence(self) -> Licence:
        """What a model that is made from this one must carry."""
        folder, licence = self.path.parent, Licence()
        if isinstance(self.weights, Path) and (folder / layout.CONFIG).is_file():
            licence = read_licence(folder)
        if self.hub_name:
            return licence.with_base(self.hub_name)
        if run := self.run:
            inherited = inherited_licence(run)
            metadata = {**inherited.metadata, **licence.metadata}
            return Licence(metadata, {**inherited.files, **licence.files})
        return licence


def find_model(
    name: Location,
    config: dict[str, Any] | None = None,
    insist: bool = False,
    needs_weights: bool = True,
) -> SavedModel:
    """`config` serves where the model has no config.json; with `insist`, in its place too.

    Unless it `needs_weights`, none are downloaded, and a folder may lack them.
    """
    if isinstance(name, str) and hub.is_hub_name(name):
        model = hub.Repository(name, say, "Name a run folder or a model folder.")
        return replace(
            find_model(_fetch(model, needs_weights), config, insist, needs_weights),
            hub_name=model.name,
        )
    path = Path(name).expanduser()
    if not path.exists():
        advice = hub.prefix_advice(name) if isinstance(name, str) else ""
        raise UserError(f"{path}: no such file or folder. {advice}".strip())
    if (path / "checksums.json").exists() and (run := RunFolder(path.resolve().parents[1])).is_run:
        plan = run.read().plan
        found = config_from_hf(plan.model.config, str(run.config))
        adapted_run = run if plan.lora.rank else None
        return SavedModel(
            found, saved_tokenizer(run.tokenizer), Checkpoint(path), None, adapted_run
        )
    if (run := RunFolder(path)).model.is_dir() and not (path / layout.CONFIG).is_file():
        path = run.model
    folder = path.parent if path.is_file() else path
    files = [path] if path.is_file() else [folder / file for file in layout.WEIGHT_FILES]
    weights = next((file for file in files if file.is_file()), None)
    if weights is None and not needs_weights and (folder / layout.CONFIG).is_file():
        weights = folder / WEIGHTS
    if weights is None and run.config.is_file():
        raise UserError(f"{path}: this run has no model yet. One is saved at its first validation.")
    if weights is None:
        raise UserError(f"{path}: not a run folder or a model folder: it has no {WEIGHTS}.")
    with _advising_rebuild(folder):
        return _saved_model(weights, config, insist)


def base_of(run: RunFolder, moved_to: str | None = None) -> SavedModel:
    """The very model that a LoRA run adapts. `moved_to` is where it may be now."""
    base = BaseModel.of(run)
    place = base.name
    if base.revision:
        place = str(_fetch(hub.Repository(base.name, say, revision=base.revision)))
    elif moved_to and os.path.exists(os.path.expanduser(moved_to)):
        place = moved_to
    advice = f"The checkpoints of {run.path} hold only an adapter for it. Restore it"
    if not os.path.exists(os.path.expanduser(place)):
        raise UserError(f"{place}: no such model. {advice}, or use the merged {run.model}.")
    found = find_model(Path(place), run.read().given.model.config)
    if found.as_base().weights_hash != base.weights_hash:
        raise UserError(f"{place}: has changed. {advice}, or use the merged {run.model}.")
    return found


def kind_of(name: Location, config: dict[str, Any] | None = None) -> tuple[str, str]:
    """Of its backbone, and its own objective. No weights are downloaded."""
    if isinstance(name, str) and hub.is_hub_name(name):
        model = hub.Repository(name, lambda _: None, "Name a run folder or a model folder.")
        found = config_from_hf(
            layout.read_config(model.fetch([layout.CONFIG]) / layout.CONFIG), model.name
        )
        return found.kind, objectives_of(found, "loaded")[0]
    saved = find_model(name, config, needs_weights=False)
    return saved.config.kind, saved.objectives[0]


def _without_head(named: dict[str, T], model: Model[Any, Any], keeps: bool) -> dict[str, T]:
    """Unless it `keeps` them, without those of the model's head or of any other."""
    heads = ("head.", *map(model.head.stored_name, model.head.state_dict()))
    return named if keeps else {name: x for name, x in named.items() if not name.startswith(heads)}


@contextmanager
def _advising_rebuild(folder: Path) -> Iterator[None]:
    """For errors in reading a model's folder, which may be a run's."""
    try:
        yield
    except UserError as error:
        run = RunFolder(folder.parent)
        if folder != run.model or not Checkpoints(run.checkpoints).all():
            raise
        advice = "If the model is damaged, its train command writes it again from a checkpoint."
        raise UserError(f"{error} {advice}") from error


def _saved_model(weights: Path, config: dict[str, Any] | None, insist: bool) -> SavedModel:
    folder = weights.parent
    source = "--model-config"
    if (folder / layout.CONFIG).is_file() and not (insist and config):
        config, source = layout.read_config(folder / layout.CONFIG), str(folder / layout.CONFIG)
    elif config is None:
        raise UserError(
            f"{folder}: has no config.json. Pass --model-config, to lmkiln export or train."
        )
    is_given = source == "--model-config"
    exempt = all_exempt if "lmkiln_format" in config and not is_given else none_exempt
    found = config_from_hf(config, source, strict=is_given, exempt=exempt)
    if weights.exists():
        found = layout.as_stored(found, weights)
    else:
        found = replace(found, weight_type=declared_type(config))
    if isinstance(found, EncoderConfig) and not found.labels:
        found = with_pooling(found, folder)
        if not found.pooling and config.get("architectures") == [f"{found.hf_prefix}Model"]:
            found = replace(found, pooling=Pooling())  # As sentence-transformers takes it.
    tokenizer = find_tokenizer(folder)
    if tokenizer is None:
        tokenizer = with_generation_config(number_list(found.vocab_size, boundary=False), folder)
    return SavedModel(found, tokenizer, weights)


def _fetch(model: hub.Repository, needs_weights: bool = True) -> Path:
    folder = model.fetch([layout.CONFIG])
    hf = layout.read_config(folder / layout.CONFIG)
    if config_from_hf(hf, model.name).kind == "encoder":  # Before the large files.
        model.fetch([layout.CONFIG, *pooling_files(model.fetch([layout.CONFIG, MODULES]))])
    fetch_tokenizer(model)
    model.fetch([layout.CONFIG, CARD, *USUAL_FILES, *[LINEAGE] * ("lmkiln_format" in hf)])
    links = (link.rpartition("/")[2] for link in read_licence(folder).values("license_link"))
    if linked := [name for name in links if is_licence_file(name) and name not in USUAL_FILES]:
        model.fetch([layout.CONFIG, *linked])
    for file in layout.WEIGHT_FILES if needs_weights else ():
        if (model.fetch([layout.CONFIG, file]) / file).exists():
            if file == SHARDS:
                model.fetch(shard_names(folder / file))
            break
    return folder
