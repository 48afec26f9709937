"""The subcommands for data. Their signatures are the flags and their docstrings are the help."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lmkiln
from lmkiln.cli import flags
from lmkiln.cli.options import keywords
from lmkiln.terminal import show


def prepare(
    data: flags.Data,
    /,
    *,
    out: Path,
    recipe: flags.Recipe = "causal",
    val: flags.Val = None,
    preparing: flags.Preparing = flags.PREPARING,
    reading: flags.Reading = flags.READING,
    set: flags.Set = None,
    json: flags.Json = False,
) -> None:
    """Build a tokenizer and a token store, which train takes as its DATA.

    Parameters
    ----------
    out
        The folder for the store.
    """
    options = keywords(preparing, reading)
    result = lmkiln.prepare(
        data, out=out, recipe=recipe, val=val, set=flags.overrides(set), **options
    )
    if json:
        flags.print_json(result)


def inspect(
    data: flags.Data,
    /,
    *,
    recipe: str = "causal",
    vocab: list[str] | None = None,
    vocab_size: int | None = None,
    separator: str | None = None,
    reading: flags.Reading = flags.READING,
    set: flags.Set = None,
    json: flags.Json = False,
) -> None:
    """Show what would be read, file by file.

    Parameters
    ----------
    recipe
        A built-in recipe, or a TOML file, for how it reads. With seq2seq, a document is a pair.
    vocab
        A tokenizer, as for train, to count tokens with. By default they are not counted.
    vocab_size
        The most tokens in a vocabulary that is built. By default it suits the corpus.
    separator
        What stands between words. By default white space.
    """
    found = lmkiln.inspect(
        data,
        recipe=recipe,
        vocab=vocab,
        vocab_size=vocab_size,
        separator=separator,
        set=flags.overrides(set),
        **keywords(reading),
    )
    if json:
        flags.print_json(found)
        return
    for file in found["files"]:
        names = (file.get(f"{side}_field") for side in ("text", "input", "output"))
        fields = [f'field "{name}"' for name in names if name]
        facts = file["format"] or "not data", file["compression"], file["encoding"], *fields
        show([file["path"], "\n  ", ", ".join(filter(None, facts)), ": ", _counts(file)])
        show(["  | ", file["preview"].replace("\n", "⏎")])
    show([f"{len(found['files']):,} file(s): {_counts(found)}"])


def _counts(found: Mapping[str, Any]) -> str:
    names = "characters", "ids", "skipped", "tokens"
    parts = [f"{found['documents']:,} document(s)"]
    parts += [f"{found[name]:,} {name}" for name in names if found.get(name)]
    if "lengths" in found:
        lengths = ", ".join(f"{name} {length:,}" for name, length in found["lengths"].items())
        parts.append(f"{found['unknown_rate']:.2%} unknown\n  tokens a document: {lengths}")
    return ", ".join(parts)
