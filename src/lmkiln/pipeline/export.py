"""`lmkiln.export`: any model that lmkiln opens, as a Hugging Face folder or as a GGUF file."""

import os
from pathlib import Path

from lmkiln.errors import UserError
from lmkiln.files import check_vacant, read_json
from lmkiln.models.folder import WEIGHT_FILES, save_model
from lmkiln.models.gguf import check_gguf, save_gguf
from lmkiln.pipeline.origin import Location, Origin, find_model
from lmkiln.pipeline.overview import model_facts
from lmkiln.pipeline.run_folder import RunFolder
from lmkiln.readers.paths import Data
from lmkiln.reports.card import CARD, copy_card, write_card
from lmkiln.reports.history import History, read_history
from lmkiln.terminal import say
from lmkiln.train.checkpoints import Checkpoint
from lmkiln.train.parameters import count_weights


def export(
    model: Location,
    *,
    out: Location,
    format: str = "hf",
    vocab: Data | None = None,
    model_config: Location | None = None,
) -> Path:
    """The keywords are the flags of `lmkiln export`. Returns the folder or the file written."""
    target = Path(out).expanduser()
    if format not in ("hf", "gguf"):
        raise UserError(f"--format {format}: expected hf or gguf.")
    if format == "hf" and target.suffix == ".gguf":
        raise UserError(f"--out {target}: that names a GGUF file. Pass --format gguf too.")
    if format == "gguf" and target.is_dir():
        target /= "model.gguf"
    if format == "gguf" and os.path.lexists(target):
        raise UserError(f"{target}: already exists. Choose another --out.")
    check_vacant(target, "to be overwritten")
    config = read_json(Path(model_config)) if model_config else None
    origin = find_model(model, config, insist=True).with_vocabulary(vocab)
    tokens = check_gguf(origin.config, origin.vocabulary) if format == "gguf" else None
    built = origin.build()
    target.parent.mkdir(parents=True, exist_ok=True)
    if tokens:
        save_gguf(target, built, tokens)
    else:
        save_model(target, built, origin.vocabulary)
        _add_card(target, origin, count_weights(built))
    if origin.vocabulary.kind == "numbers":
        say("The model has no vocabulary, so its tokens are the ids. --vocab gives it one.")
    say(f"The model is in {target}.")
    return target


def _add_card(folder: Path, origin: Origin, parameters: int) -> None:
    """The model's own, which may hold its licence; else what is known of it."""
    weights, history = origin.weights, History()
    facts = model_facts(origin.config, parameters, origin.vocabulary)
    in_folder = isinstance(weights, Path) and weights.name in WEIGHT_FILES
    if in_folder and (own := origin.path.with_name(CARD)).is_file():
        copy_card(own, folder, facts["Vocabulary"])
        return
    if isinstance(weights, Checkpoint):
        run = RunFolder(weights.path.resolve().parents[1])
        history = read_history(run.history) if run.history.is_file() else history
        scores = weights.state()["ranks"][0]["progress"]["validation"]
        history.best = scores and scores | {"step": weights.step}
    history.facts = (history.facts or facts) | {"Vocabulary": facts["Vocabulary"]}
    write_card(folder, origin.config.model_type, history)
