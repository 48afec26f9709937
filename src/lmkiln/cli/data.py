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
    recipe: flags.Recipe = None,
    from_: str | None = None,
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
    from_
        The model to be trained, whose tokenizer and chat template are used. By default a new one.
    """
    options = keywords(preparing, reading)
    result = lmkiln.prepare(
        data, out=out, recipe=recipe, from_=from_, val=val, set=flags.overrides(set), **options
    )
    if json:
        flags.print_json(result)


def inspect(
    data: flags.Data,
    /,
    *,
    recipe: str | None = None,
    from_: str | None = None,
    context: int | None = None,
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
        A built-in recipe, or a TOML file, for how it reads. By default as train would; with
        --from, as finetune would. A pair, a conversation or an event counts as a document.
    from_
        A model. Its tokens are counted, and a conversation is shown as it would see it. By default
        none.
    context
        With --from: the most tokens in a conversation. By default as in training.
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
        from_=from_,
        context=context,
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
        roles = "text", "label", "input", "output", "user", "item", "time"
        names = (file.get(f"{role}_field") for role in roles)
        fields = [f'field "{name}"' for name in names if name]
        facts = file["format"] or "not data", file["compression"], file["encoding"], *fields
        show([file["path"], "\n  ", ", ".join(filter(None, facts)), ": ", _counts(file)])
        show(["  | ", file["preview"].replace("\n", "⏎")])
    show([f"{len(found['files']):,} file(s): {_counts(found)}"])
    for example in found.get("examples", ()):
        show([f"\nThe first {example['name']} as the model sees it. What it learns is ⟦marked⟧:"])
        show(f"⟦{x['text']}⟧" if x["learnt"] else x["text"] for x in example["parts"])


def _counts(found: Mapping[str, Any]) -> str:
    names = "characters", "ids", "skipped", "tokens", "learnt_tokens", "truncated"
    parts = [f"{found['documents']:,} document(s)"]
    parts += [f"{found[name]:,} {name.replace('_', ' ')}" for name in names if found.get(name)]
    if "lengths" in found:
        lengths = ", ".join(f"{name} {length:,}" for name, length in found["lengths"].items())
        parts.append(f"{found['unknown_rate']:.2%} unknown\n  tokens a document: {lengths}")
    return ", ".join(parts)
