"""Token stores that were prepared apart, as by several machines, read as one."""

import functools
import itertools
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from lmkiln.data.split.seen import Seen, read_seen
from lmkiln.data.store.checked_array import CheckedArray
from lmkiln.data.store.index import read_index
from lmkiln.data.store.store import Tokens, TokenStore, open_store
from lmkiln.errors import UserError
from lmkiln.readers.sources.inputs import Inputs, name_of
from lmkiln.readers.sources.paths import expand_glob, is_store
from lmkiln.tokenizer.load import saved_tokenizer
from lmkiln.tokenizer.tokenizer import Tokenizer


def stores_in(inputs: Inputs) -> list[Path]:
    """If all name stores, in any of these ways: each itself, by a glob, or by their folder."""
    stores: dict[str, Path] = {}
    for given in inputs:
        path = Path(os.path.expanduser(name_of(given)))
        found = [path] if is_store(path) else _matches(path, isinstance(given, str | os.PathLike))
        if not (found and all(map(is_store, found))):
            return []
        stores |= {os.path.realpath(store): store for store in found}
    return list(stores.values())


def _matches(path: Path, is_name: bool) -> list[Path]:
    if not is_name or "**" in path.parts:
        return []
    if not os.path.isdir(path):
        return expand_glob(str(path))
    # A corpus's folder may be huge, and its first entry tells. Its reader reports any fault.
    with suppress(OSError), os.scandir(path) as entries:
        visible = (Path(entry) for entry in entries if not entry.name.startswith("."))
        first = next(visible, None)
        return sorted([first, *visible]) if first and is_store(first) else []
    return []


def check_parts(folders: Sequence[Path]) -> None:
    """Several must be parts of one corpus."""
    if len(folders) < 2:
        return
    first, digest = folders[0], saved_tokenizer(folders[0]).digest()
    keys: dict[str, Path] = {}
    first_kind = None
    for folder in folders:
        index = read_index(folder)
        if saved_tokenizer(folder).digest() != digest:
            raise UserError(
                f"{folder}: its tokenizer is not that of {first}. "
                f"Prepare it again, with --vocab {first}."
            )
        kind = index.schema, {name: x.layout for name, x in index.splits["train"].items()}
        first_kind = first_kind or kind
        if kind != first_kind:
            raise UserError(f"{folder}: prepared with another --recipe or packing than {first}.")
        if index.labels != read_index(first).labels:
            raise UserError(
                f"{folder}: has other labels than {first}. Prepare their files together."
            )
        if index.weights:
            raise UserError(f"{folder}: prepared with --weights, so it cannot be one part of many.")
        if (twin := keys.setdefault(index.key, folder)) != folder:
            raise UserError(f"{folder}: holds the same data as {twin}. Leave one out.")


def open_parts(folders: Sequence[Path], tokenizer: Tokenizer) -> TokenStore:
    first, *others = stores = [open_store(folder, tokenizer) for folder in folders]
    if not others:
        return first
    names = dict.fromkeys(name for store in stores for name in store.splits)
    splits = {
        name: joined([x.splits[name] for x in stores if name in x.splits], tokenizer)
        for name in names
    }
    given = any(store.given_validation for store in stores)
    return replace(first, splits=splits, given_validation=given, other_parts=folders[1:])


def seen_by(store: TokenStore) -> Seen | None:
    found = list(filter(None, map(read_seen, [store.folder, *store.other_parts])))
    return functools.reduce(Seen.union, found) if found else None


def joined(parts: list[Tokens], tokenizer: Tokenizer) -> Tokens:
    parts = [part for part in parts if len(part.ids)] or parts[:1]
    first = parts[0]
    arrays = [part.ids for part in parts if isinstance(part.ids, CheckedArray)]
    if first.ends is None and tokenizer.bos_id is None and tokenizer.eos_id is not None:
        arrays[1:] = (ids.view(1, len(ids)) for ids in arrays[1:])  # The part before has that EOS.
    ends = groups = None
    if first.ends is not None:
        ends = _on_end([part.ends for part in parts], list(map(len, arrays)))
    if first.groups is not None:
        groups = _on_end([part.groups for part in parts], [part.documents for part in parts])
    lost = [part.lost for part in parts if part.lost is not None]
    return Tokens(
        ids=CheckedArray(arrays),
        documents=sum(part.documents for part in parts),
        bytes=sum(part.bytes for part in parts) * all(part.bytes for part in parts),
        unknown=sum(part.unknown for part in parts),
        ends=ends,
        sources=[sum(map(len, arrays))],
        groups=groups,
        lost=sum(lost) if len(lost) == len(parts) else None,
        columns={x: joined([part.columns[x] for part in parts], tokenizer) for x in first.columns},
        scalars={x: CheckedArray([part.scalars[x] for part in parts]) for x in first.scalars},
    )


def _on_end(ends: list[np.ndarray | None], sizes: list[int]) -> np.ndarray:
    """Each part's are counted on from the sizes of those before."""
    starts = itertools.accumulate(sizes, initial=0)
    return np.concatenate([np.asarray(x) + start for x, start in zip(ends, starts, strict=False)])
