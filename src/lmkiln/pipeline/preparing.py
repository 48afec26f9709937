"""`lmkiln.prepare`: a vocabulary and a token store, without training and without torch."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from lmkiln.access import as_private_as
from lmkiln.files import check_vacant
from lmkiln.pipeline import sizing
from lmkiln.pipeline.choosing import Wanted
from lmkiln.pipeline.data import Files, unprepared, vocabulary_files
from lmkiln.pipeline.layers import DEFAULT, ReadingFlags, read_recipe
from lmkiln.readers.paths import Data, is_store
from lmkiln.store.tokens import open_store, read_index
from lmkiln.terminal import say, warn


def prepare(
    data: Data,
    *,
    out: str | os.PathLike[str],
    recipe: str | os.PathLike[str] = DEFAULT,
    val: Data | None = None,
    vocab: Data | None = None,
    vocab_size: int | None = None,
    separator: str | None = None,
    add_tokens: Sequence[str] | None = None,
    deduplicate: bool | None = None,
    weights: Sequence[float] | None = None,
    set: Mapping[str, Any] | None = None,
    **reading: Unpack[ReadingFlags],
) -> dict[str, Any]:
    """Writes a store that `pretrain` takes as its data. Returns what `--json` prints.

    The keywords are the flags of `lmkiln prepare`. The same call again changes nothing.
    """
    flags = {
        "vocab": vocab,
        "vocab_size": vocab_size,
        "separator": separator,
        "add_tokens": add_tokens,
        "deduplicate": deduplicate,
        "weights": weights,
    }
    settings, folder = read_recipe(recipe, flags, set or {}, reading), Path(out).expanduser()
    if not is_store(folder):
        check_vacant(folder, "a token store")
    files = unprepared(data, val, settings)
    rows = (settings.model.config or {}).get("vocab_size")
    wanted = Wanted(settings.vocab, sizing.vocab_size_for_an_epoch, rows, task=settings.task.name)
    vocabulary = files.vocabulary(wanted)
    if not (is_store(folder) and read_index(folder).key == files.key(vocabulary)):
        check_vacant(folder, "a store of this data and these settings")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with as_private_as([*files.paths, *vocabulary_files(settings)], folder):
            files.write(folder, vocabulary)
    parts = open_store(folder, vocabulary).parts
    result = {
        "tokens": sum(map(len, parts.values())),
        "train_tokens": sum(len(x) for name, x in parts.items() if name.startswith("train")),
        "validation_tokens": sum(len(x) for name, x in parts.items() if name.startswith("val")),
        "vocab_size": len(vocabulary),
        "unknown_tokens": sum(part.unknown for part in parts.values()),
    }
    if isinstance(files, Files):
        census, duplicates = files.survey.census, files.survey.duplicates
        result |= {
            "documents": census.documents,
            "skipped": census.skipped,
            "duplicates": duplicates,
        }
    else:
        result["functions"] = sum(len(x.groups) for x in parts.values() if x.groups is not None)
    if result["unknown_tokens"]:
        warn(f"{result['unknown_tokens']:,} of the tokens are the unknown token.")
    say(f"{result['tokens']:,} tokens, of a vocabulary of {len(vocabulary):,}, are in {folder}.")
    return result
