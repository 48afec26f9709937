"""`lmkiln.export`: any model that lmkiln opens, as a Hugging Face folder or as a GGUF file."""

import os
import shlex
import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path

from lmkiln import hub
from lmkiln.access import as_private_as
from lmkiln.errors import UserError, explaining_memory
from lmkiln.files import check_vacant, explaining_writes, filling, read_json
from lmkiln.models.family import WeightType
from lmkiln.models.io.folder import CONFIG, WEIGHT_FILES, save_model
from lmkiln.models.io.gguf import OUTTYPES, check_gguf, save_gguf, usual_outtype
from lmkiln.models.io.licence import CARD, Licence
from lmkiln.models.io.lineage import LINEAGE
from lmkiln.models.io.ollama import save_modelfile
from lmkiln.readers.sources.paths import Paths, names_of
from lmkiln.reports.card import copy_card, write_card
from lmkiln.reports.history import History, read_history
from lmkiln.run.card import write_run_card
from lmkiln.run.overview import model_facts
from lmkiln.run.saved_model import Location, SavedModel, find_model
from lmkiln.terminal import say
from lmkiln.tokenizer.configs import GENERATION_CONFIG
from lmkiln.train.checkpoint.checkpoints import Checkpoint
from lmkiln.train.optim.parameters import count_weights

_FOLDER_TYPES: dict[str, WeightType] = {"f32": "fp32", "f16": "fp16", "bf16": "bf16"}


@explaining_memory()
def export(
    model: Location,
    *,
    out: Location | None = None,
    format: str = "hf",
    outtype: str | None = None,
    vocab: Paths | None = None,
    model_config: Location | None = None,
    to_hub: str | None = None,
    public: bool = False,
) -> Path | str:
    """The keywords are the flags of `lmkiln export`. Returns the folder or the file written, or
    without `out` the model's URL on the Hub.
    """
    if public and not to_hub:
        raise UserError("--public is for an upload. Pass --to-hub NAME too.")
    if not (out or to_hub):
        raise UserError("Say where the model is to go: with --out, or --to-hub NAME.")
    name = to_hub and hub.checked_name(to_hub)
    with nullcontext(out) if out else tempfile.TemporaryDirectory(prefix="lmkiln-") as place:
        path = _write(
            model, Path(place).expanduser(), format, outtype, vocab, model_config, bool(out)
        )
        if not name:
            return path
        url = hub.upload(path, name, public)
    say(f"The model is at {url}, and is {'public' if public else 'private'}.")
    return path if out else url


def _write(
    model: Location,
    target: Path,
    format: str,
    outtype: str | None,
    vocab: Paths | None,
    model_config: Location | None,
    is_kept: bool,
) -> Path:
    if format not in ("hf", "gguf"):
        raise UserError(f"--format {format}: expected hf or gguf.")
    if format == "hf" and target.suffix == ".gguf":
        raise UserError(f"--out {target}: that names a GGUF file. Pass --format gguf too.")
    if outtype is not None and outtype not in OUTTYPES:
        raise UserError(f"--outtype {outtype}: expected one of {', '.join(OUTTYPES)}.")
    if format == "hf" and outtype is not None and outtype not in _FOLDER_TYPES:
        raise UserError(f"--outtype {outtype}: that is for a GGUF file. Pass --format gguf too.")
    if format == "gguf" and target.is_dir():
        target /= "model.gguf"
    if format == "gguf" and os.path.lexists(target):
        raise UserError(f"{target}: already exists. Choose another --out.")
    check_vacant(target, "to be overwritten")
    config = read_json(Path(model_config)) if model_config else None
    saved = find_model(model, config, insist=True).with_tokenizer(vocab)
    if not saved.config.is_stock:
        return _copy_network(saved, target, is_converted=bool(format != "hf" or outtype or vocab))
    if format == "hf" and outtype is not None:
        saved = saved.with_weight_type(_FOLDER_TYPES[outtype])
    tokens = check_gguf(saved.config, saved.tokenizer) if format == "gguf" else None
    licence = saved.licence()
    built = saved.build()
    modelfile = None
    with explaining_writes(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with as_private_as([saved.path, *map(Path, names_of(vocab or ()))], target):
            if tokens:
                save_gguf(target, built, tokens, licence, outtype or usual_outtype(saved.config))
                modelfile = save_modelfile(target, tokens)
            else:
                with filling(target) as draft:
                    save_model(draft, built, saved.tokenizer)
                    _add_card(draft, saved, licence, count_weights(built))
    if saved.tokenizer.kind == "numbers":
        say("The model has no tokenizer, so its tokens are the ids. --vocab gives it one.")
    if is_kept:
        say(f"The model is in {target}.")
    if is_kept and modelfile:
        say(f"For Ollama: ollama create NAME -f {shlex.quote(str(modelfile))}")
    return target


def _copy_network(saved: SavedModel, target: Path, is_converted: bool) -> Path:
    """Without running its code."""
    if is_converted or isinstance(saved.weights, Checkpoint):
        raise UserError(
            "This model is a network of your own, so export can only copy a run's model as it is. "
            "Name the run, without --format, --outtype or --vocab."
        )
    with explaining_writes(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with as_private_as([saved.path], target), filling(target) as draft:
            saved.tokenizer.save(draft)
            saved.licence().write_files(draft)
            beside = map(saved.path.with_name, (CONFIG, GENERATION_CONFIG, CARD, LINEAGE))
            for path in filter(Path.is_file, {saved.path, *saved.weight_files, *beside}):
                shutil.copyfile(path, draft / path.name)
    say("The model is a network of your own, so it opens only with the code that made it.")
    return target


def _add_card(folder: Path, saved: SavedModel, licence: Licence, parameters: int) -> None:
    """Copies the model's own card, or else writes one from what is known of the model."""
    weights, run = saved.weights, saved.run
    history = read_history(run.history) if run and run.history.is_file() else History()
    facts = model_facts(saved.config, parameters, saved.tokenizer)
    in_folder = isinstance(weights, Path) and weights.name in WEIGHT_FILES
    if in_folder and (own := saved.path.with_name(CARD)).is_file():
        copy_card(own, folder, facts["Vocabulary"], licence, history)
        if (lineage := saved.path.with_name(LINEAGE)).is_file():
            shutil.copyfile(lineage, folder / LINEAGE)
        return
    if isinstance(weights, Checkpoint):
        history = _up_to(weights, history)
    history.facts = (history.facts or facts) | {"Vocabulary": facts["Vocabulary"]}
    if run:
        write_run_card(run, folder, history)
    else:
        write_card(folder, saved.config.model_type, history, licence)


def _up_to(checkpoint: Checkpoint, history: History) -> History:
    """The history of a run that had ended at the checkpoint."""
    progress, step = checkpoint.state()["ranks"][0]["progress"], checkpoint.step
    return History(
        facts=history.facts,
        settings=history.settings,
        status="finished",
        points=[{"step": step, "tokens": progress["tokens"]}],
        validations=[point for point in history.validations if point["step"] <= step],
        best=progress["validation"] | {"step": step} if progress["validation"] else {},
    )
