"""Makes word lists: from files with a word a line, or by counting the words of a corpus."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import compute

from lmkiln.cache import cache_folder, content_hashes, fingerprint, keep
from lmkiln.config.reading import Reading
from lmkiln.errors import UserError
from lmkiln.readers.detection import examine
from lmkiln.readers.formats.text import read_text
from lmkiln.readers.sources.source import Source
from lmkiln.terminal import warn
from lmkiln.tokenizer.tokenizer import EOS, PADDING, UNKNOWN, Roles
from lmkiln.tokenizer.word_index import WORTH_CACHING, Lines, arrow_text, joined, with_line_ends
from lmkiln.tokenizer.words import WordList

_T5_WORDS = "cls", "sep", "unk", "mask", "0", "1"
_RESERVED_ROLES = "pad_token", "eos_token", "unk_token"  # Then a mask, then ordinary words.


def read_lines(path: Path) -> bytes:
    """As UTF-8, with a line end after each."""
    file = examine(Source.of(path), Reading(format="text"))
    if file.format and file.fault:
        raise UserError(f"{path}: {file.fault}")
    if file.format is None:
        raise UserError(
            f"{path}: not a tokenizer.json, a SentencePiece .model or a list of tokens."
        )
    with file.text() as stream:
        text = b"".join(part.to_bytes() for part in read_text(stream, file.faults(False), "file"))
    return text if text.endswith(b"\n") or not text else text + b"\n"


def read_words(path: Path) -> bytes:
    """Its lines, trimmed."""
    kept = cache_folder(fingerprint(["words", *content_hashes([path])])) / "words.txt"
    with suppress(OSError):
        return kept.read_bytes()
    trimmed = compute.utf8_trim_whitespace(Lines.split(read_lines(path)).arrow())
    text = arrow_text(with_line_ends(trimmed))
    if len(text) >= WORTH_CACHING:
        keep(kept, text)
    return text


def count_words(batches: Iterable[list[str]], left_out: Sequence[str], most: int | None) -> bytes:
    """The most frequent first."""
    tables: list[Any] = []
    for batch in batches:
        counts = pa.array(batch, pa.large_string()).value_counts()
        tables.append(pa.table([counts.field(0), counts.field(1)], ["word", "count"]))
        if sum(map(len, tables[1:])) > max(2**20, len(tables[0])):
            tables = [_added_up(tables)]
    if not tables:
        return b""
    table = _added_up(tables).sort_by([("count", "descending"), ("word", "ascending")])
    words = table["word"].combine_chunks()
    wanted = compute.invert(compute.is_in(words, pa.array(left_out, pa.large_string())))
    return arrow_text(with_line_ends(words.filter(wanted)[:most]))


def _added_up(tables: list[Any]) -> Any:
    sums = pa.concat_tables(tables).group_by("word").aggregate([("count", "sum")])
    return pa.table([sums["word"], sums["count_sum"]], ["word", "count"])


def reserved_by_t5(rows: int, counts: Iterable[int], usual: Sequence[str]) -> Sequence[str]:
    """What a T5 of the original has before its words: its scripts reserve six ids, or three.

    Its `rows` end where one of the files does, which have `counts` lines.
    """
    ends = set(itertools.accumulate(counts))
    choices = (tokens for tokens in (usual, _T5_WORDS, _T5_WORDS[:3]) if tokens)
    return next((tokens for tokens in choices if rows - len(tokens) in ends), usual)


def after_reserved(text: bytes, reserved: Sequence[str], separator: str | None) -> WordList:
    """`reserved` is as the setting vocab.reserved. Without any, lmkiln's own tokens come first."""
    if not reserved:
        roles = {"bos_token": EOS, "eos_token": EOS}
        roles |= {"pad_token": PADDING, "unk_token": UNKNOWN}
        special = {EOS: 0, PADDING: 1, UNKNOWN: 2}
        return WordList(joined(special) + text, special, roles, separator)
    if len(set(reserved)) < max(len(reserved), len(_RESERVED_ROLES)) or "\n" in "".join(reserved):
        raise UserError("vocab.reserved: name the padding, EOS and unknown tokens, each once.")
    special = {token: number for number, token in enumerate(reserved[:4])}
    roles = dict(zip(_RESERVED_ROLES, reserved, strict=False))
    return WordList(joined(reserved) + text, special, roles, separator)


def as_listed(
    text: bytes, listed: Mapping[str, int], roles: Roles, separator: str | None
) -> WordList:
    """Each line is its own id. `listed` are special tokens among them; others come after."""
    new = [token for token in dict.fromkeys(roles.values()) if token not in listed]
    special = {**listed, **{token: text.count(b"\n") + n for n, token in enumerate(new)}}
    return WordList(text + joined(new), special, roles, separator)


def warn_of_repeats(words: WordList, files: Mapping[Path, int], before: int) -> None:
    """`files` have so many lines each, and `before` ids come before the first."""
    repeats = [number for number in words.repeated_ids if number >= before]
    for path, count in files.items() if repeats else ():
        if (line := repeats[0] - before + 1) <= count:
            warn(
                f"{len(repeats):,} duplicate word(s) are listed again, first "
                f"{words.lines.word(repeats[0])!r} of {path}, line {line:,}. "
                "Each takes the id of its last line."
            )
            return
        before += count
