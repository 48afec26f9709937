"""`lmkiln.prepare`: a tokenizer and a token store, without training and without torch."""

import errno
import os
from pathlib import Path
from typing import Any

from lmkiln.access import as_private_as
from lmkiln.api.arguments import recipe_name, recipe_of
from lmkiln.config.recipe import PREPARING_FLAGS, TokenizerSettings
from lmkiln.config.values import check
from lmkiln.data.dataset import RawDataset, TokenizerRequest, tokenizer_files
from lmkiln.data.store.index import FORMAT, read_index
from lmkiln.data.store.store import open_store
from lmkiln.errors import UserError, explaining_memory
from lmkiln.files import check_vacant, explaining_writes, filling
from lmkiln.objectives.table import OBJECTIVES, schema_of
from lmkiln.planning import sizing
from lmkiln.readers.sources.inputs import Data, inputs_of
from lmkiln.readers.sources.paths import is_store
from lmkiln.terminal import say, warn
from lmkiln.tokenizer.load import load_tokenizer
from lmkiln.tokenizer.tokenizer import Tokenizer


@explaining_memory()
def prepare(
    data: Data,
    *,
    out: str | os.PathLike[str],
    recipe: str | os.PathLike[str] | None = None,
    val: Data | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """Writes a store that `pretrain` takes as its data. Returns what `--json` prints.

    The keywords are the flags of `lmkiln prepare`. The same call again changes nothing.
    """
    data, allowed = inputs_of(data), [*PREPARING_FLAGS, "from_"]
    given = recipe_of(recipe_name(recipe, data, flags, allowed), flags, allowed)
    model_size = {"size": (given.model.config or {}).get("vocab_size")}
    model_size = check(TokenizerSettings, model_size, lambda _: "model.config, vocab_size")
    folder = Path(out).expanduser()
    existing = read_index(folder) if is_store(folder) else None
    if existing is None:
        check_vacant(folder, "a token store")
    elif existing.format < FORMAT:
        raise UserError(
            f"{folder}: an earlier lmkiln prepared it. You can still train on it as it is, and its "
            "runs need it to resume. To prepare the data again, choose a new folder for --out."
        )
    dataset = schema_of(given.task.name).open(data, val, given)
    request = TokenizerRequest(
        settings=given.vocab,
        size_for=sizing.vocab_size_for_an_epoch,
        model_size=model_size["size"],
        inherited=load_tokenizer(given.model.start) if given.model.start else None,
        needs_sentinels=OBJECTIVES[given.task.name].needs_sentinels,
        needs_marks=OBJECTIVES[given.task.name].needs_marks,
    )
    tokenizer = dataset.tokenizer(request)
    if not is_store(folder) or read_index(folder).key != dataset.store_key(tokenizer):
        check_vacant(folder, "a store of this data and these settings")
        with explaining_writes(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with as_private_as([*dataset.paths, *tokenizer_files(given.vocab)], folder):
                _write_store(dataset, folder, tokenizer)
    store = open_store(folder, tokenizer)
    columns = {name: [split, *split.id_columns.values()] for name, split in store.splits.items()}
    tokens = {name: sum(map(len, own)) for name, own in columns.items()}
    result = {
        "tokens": sum(tokens.values()),
        "train_tokens": tokens["train"],
        "validation_tokens": tokens.get("validation", 0),
        "vocab_size": len(tokenizer),
        "unknown_tokens": sum(column.unknown for own in columns.values() for column in own),
        **dataset.summary(store),
    }
    if result["unknown_tokens"]:
        warn(f"{result['unknown_tokens']:,} of the tokens are the unknown token.")
    say(f"{result['tokens']:,} tokens, of a vocabulary of {len(tokenizer):,}, are in {folder}.")
    return result


def _write_store(dataset: RawDataset, folder: Path, tokenizer: Tokenizer) -> None:
    """Of two processes that share a folder, the first to finish keeps it."""
    try:
        with filling(folder) as draft:
            dataset.write_store(draft, tokenizer)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST) or not is_store(folder):
            raise
        if read_index(folder).key != dataset.store_key(tokenizer):
            raise UserError(
                f"{folder}: another process has meanwhile prepared other data or settings there, "
                "and its store is kept. Choose another --out."
            ) from error
