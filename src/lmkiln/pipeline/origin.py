"""Finds a saved model: a run, a checkpoint, a model folder, a file of weights or a Hub name."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkiln import hub
from lmkiln.errors import UserError
from lmkiln.models import folder as layout
from lmkiln.models.causal import CausalConfig, CausalModel
from lmkiln.models.families import build_model, config_from_hf
from lmkiln.pipeline.run_folder import RunFolder
from lmkiln.train.checkpoints import Checkpoint
from lmkiln.train.state import MODEL
from lmkiln.vocab.lists import number_list
from lmkiln.vocab.load import fetch_vocabulary, find_vocabulary, load_vocabulary
from lmkiln.vocab.vocabulary import Vocabulary

Location = str | os.PathLike[str]

# A model may be continued with other values of these.
_NOT_STRUCTURE = "vocab_size", "context", "init", "isolate_documents", "_dropout"


@dataclass(frozen=True)
class Origin:
    config: CausalConfig
    vocabulary: Vocabulary
    weights: Path | Checkpoint

    def with_vocabulary(self, name: Location | None) -> "Origin":
        origin = replace(self, vocabulary=load_vocabulary(os.fspath(name))) if name else self
        if len(origin.vocabulary) > self.config.vocab_size:
            raise UserError(
                f"{name or self._path}: the vocabulary has {len(origin.vocabulary):,} tokens, and "
                f"the model has only {self.config.vocab_size:,} rows."
            )
        return origin

    def build(self) -> CausalModel:
        with torch.random.fork_rng(devices=[]):
            model = build_model(self.config)
        self.load_into(model)
        return model.eval()

    def check_fits(self, config: CausalConfig) -> None:
        if config.positions > self.config.positions and config.learned_positions:
            raise UserError(
                f"--from: the model has {self.config.positions:,} positions, so --context "
                f"{config.context:,} is too long."
            )
        old, new = ({"family": type(c).model_type, **vars(c)} for c in (self.config, config))
        for key, value in old.items():
            if new[key] != value and not key.endswith((*_NOT_STRUCTURE, "positions")):
                raise UserError(f"--from: the model has {key} = {value}, not {new[key]}.")

    @torch.no_grad()
    def load_into(self, model: CausalModel, tokens: int = 0) -> None:
        """If there are now more `tokens`, each new one begins as the mean of the old."""
        layout.load_weights(model, self._tensors(model), self.config.vocab_size, self._path)
        known = (
            self.config.vocab_size if self.vocabulary.kind == "numbers" else len(self.vocabulary)
        )
        known = min(known, self.config.vocab_size)
        for table in model.token_tables().values():
            table[known:tokens] = table[self.config.vocab_size :] = table[:known].mean(0)

    @property
    def _path(self) -> Path:
        return self.weights if isinstance(self.weights, Path) else self.weights.path

    def _tensors(self, model: CausalModel) -> Iterator[tuple[str, Tensor]]:
        if isinstance(self.weights, Path):
            return layout.stored_tensors(self.weights)
        if damage := self.weights.damage():
            raise UserError(f"{self.weights.path} is damaged: {damage}.")
        return iter(model.hf_views(self.weights.whole_tensors(MODEL)).items())


def find_model(name: Location, config: dict[str, Any] | None = None) -> Origin:
    """`config` serves where the model has no config.json."""
    path = (
        _fetch(name) if isinstance(name, str) and hub.is_hub_name(name) else Path(name).expanduser()
    )
    if not path.exists():
        raise UserError(f"{path}: no such file or folder.")
    if (path / "checksums.json").exists() and (run := RunFolder(path.resolve().parents[1])).is_run:
        found = config_from_hf(run.read().plan.recipe.model.config or {}, str(run.config))
        return Origin(found, Vocabulary.load(run.vocabulary), Checkpoint(path))
    if (run := RunFolder(path)).model.is_dir() and not (path / layout.CONFIG).is_file():
        path = run.model
    folder = path.parent if path.is_file() else path
    files = [path] if path.is_file() else [folder / file for file in layout.WEIGHT_FILES]
    weights = next((file for file in files if file.is_file()), None)
    if weights is None and run.config.is_file():
        raise UserError(f"{path}: this run has no model yet. One is saved at its first validation.")
    if weights is None:
        raise UserError(f"{path}: not a run folder or a model folder: it has no {layout.WEIGHTS}.")
    if (folder / layout.CONFIG).is_file():
        config = layout.read_config(folder / layout.CONFIG)
    elif config is None:
        raise UserError(f"{folder}: has no config.json. Pass --model-config.")
    found = config_from_hf(config, str(folder / layout.CONFIG))
    vocabulary = find_vocabulary(folder) or number_list(found.vocab_size, boundary=False)
    return Origin(found, vocabulary, weights)


def _fetch(name: str) -> Path:
    folder = hub.fetch(name, [layout.CONFIG], "Name a run folder or a model folder.")
    config_from_hf(layout.read_config(folder / layout.CONFIG), name)  # Before the large files.
    fetch_vocabulary(name)
    for file in layout.WEIGHT_FILES:
        if (hub.fetch(name, [layout.CONFIG, file]) / file).exists():
            if file == layout.SHARDS:
                hub.fetch(name, layout.shard_names(folder / file))
            break
    return folder
