"""`lmkiln.export`: any model that lmkiln opens, written as a Hugging Face folder."""

from pathlib import Path

from lmkiln.errors import UserError
from lmkiln.files import check_vacant, read_json
from lmkiln.models.folder import save_model
from lmkiln.pipeline.origin import Location, find_model
from lmkiln.readers.paths import Data
from lmkiln.terminal import say


def export(
    model: Location,
    *,
    out: Location,
    format: str = "hf",
    vocab: Data | None = None,
    model_config: Location | None = None,
) -> Path:
    """The keywords are the flags of `lmkiln export`. Returns the folder written."""
    if format != "hf":
        raise UserError(f"--format {format}: lmkiln exports only hf.")
    folder = Path(out).expanduser()
    check_vacant(folder, "to be overwritten")
    config = read_json(Path(model_config)) if model_config else None
    origin = find_model(model, config, insist=True).with_vocabulary(vocab)
    built = origin.build()
    folder.parent.mkdir(parents=True, exist_ok=True)
    save_model(folder, built, origin.vocabulary)
    if origin.vocabulary.kind == "numbers":
        say("The model has no vocabulary, so its tokens are the ids. --vocab gives it one.")
    say(f"The model is in {folder}.")
    return folder
