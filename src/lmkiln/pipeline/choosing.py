"""Chooses a run's vocabulary: built from its files, loaded, or grown from that of a model."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from lmkiln.errors import UserError
from lmkiln.pipeline.recipe import VocabSettings
from lmkiln.store.learning import build_vocabulary
from lmkiln.store.pairs import sample_rows
from lmkiln.store.row_shape import separator_of
from lmkiln.store.survey import Sources, Survey
from lmkiln.terminal import say, warn
from lmkiln.vocab.build import KINDS
from lmkiln.vocab.extend import with_tokens, with_tokens_of
from lmkiln.vocab.lists import number_list
from lmkiln.vocab.load import Listing, load_vocabulary
from lmkiln.vocab.vocabulary import SENTINELS, Vocabulary
from lmkiln.vocab.words import WordList

_MOST_NUMBERS = 2**22  # An id beyond this is likelier a misread file than a token.


@dataclass(frozen=True)
class Wanted:
    """What has a say in the vocabulary."""

    settings: VocabSettings
    size_for: Callable[[int], int]  # The size that suits a corpus of so many bytes.
    rows: int | None = None  # The model's, where they are fixed.
    inherited: Vocabulary | None = None  # That of the model being continued.
    task: str = "causal"


def choose_vocabulary(sources: Sources, found: Survey, wanted: Wanted) -> Vocabulary:
    if wanted.settings.kind == "auto":
        kind = _suitable_kind(found, wanted)
        wanted = replace(wanted, settings=replace(wanted.settings, kind=kind))
    settings, old = wanted.settings, wanted.inherited
    if isinstance(old, WordList) and (settings.separator or not old.separator):
        old = WordList(old.lines.text, old.special, old.roles, _separator(sources, settings))
        wanted = replace(wanted, inherited=old)
    if settings.kind not in KINDS:
        chosen = _loaded(sources, wanted)
    elif old:
        chosen = _grown(sources, found, old, settings)
    else:
        chosen = _built(sources, found, wanted)
    if settings.size and settings.size < len(chosen) and (old or settings.kind not in KINDS):
        warn(f"--vocab-size has no effect: all {len(chosen):,} tokens keep their ids.")
    chosen = with_tokens(chosen, settings.add) if settings.add else chosen
    chosen = chosen.with_special(SENTINELS) if wanted.task == "span" else chosen
    if old and len(chosen) > len(old):
        say(f"{len(chosen) - len(old):,} new token(s) come after the model's {len(old):,}.")
    return chosen


def _suitable_kind(found: Survey, wanted: Wanted) -> str:
    """A list of whole words would publish every rare string of prose, and could spell no other."""
    settings, old = wanted.settings, wanted.inherited
    if old and old.kind != "numbers":
        return "words" if old.kind == "words" else "bpe"
    return "words" if found.has_words or settings.separator or settings.reserved else "bpe"


def _loaded(sources: Sources, wanted: Wanted) -> Vocabulary:
    settings, old = wanted.settings, wanted.inherited
    is_bare = old is not None and old.kind == "numbers"
    separator = old.separator if old and not is_bare else _separator(sources, settings)
    t5_rows = wanted.rows if is_bare and wanted.task != "causal" else None
    listing = Listing(separator, settings.reserved, sources.paired, t5_rows)
    given = load_vocabulary(settings.kind, listing)
    if old is None or is_bare:
        return given
    if given.begins_with(old) and len(given) > len(old):
        return given
    return with_tokens_of(old, given, settings.size)


def _built(sources: Sources, found: Survey, wanted: Wanted) -> Vocabulary:
    census, settings = found.census, wanted.settings
    if census.largest_id < 0:
        size, kind = settings.size, str(settings.kind)
        if size is None and kind in ("bpe", "unigram"):
            size = wanted.rows or wanted.size_for(census.bytes)
            size -= len(SENTINELS) * (wanted.task == "span" and bool(wanted.rows))
        if settings.separator and kind != "words":
            raise UserError("--separator is for words. Pass --vocab words too, or a list of words.")
        separator = _separator(sources, settings) if kind == "words" else None
        return build_vocabulary(sources, found, kind, size, separator, settings.reserved)
    if census.characters or census.largest_id >= _MOST_NUMBERS:
        raise UserError(
            f"{census.largest_id_place}: holds token ids, up to {census.largest_id:,}. "
            "Pass --vocab with the vocabulary that they came from."
        )
    say("These are ids without a vocabulary, so the model will write ids. --vocab gives it one.")
    size = wanted.rows or settings.size or census.largest_id + 1
    return number_list(size, boundary=(sources.packed and not wanted.rows) or wanted.task == "span")


def _grown(sources: Sources, found: Survey, old: Vocabulary, settings: VocabSettings) -> Vocabulary:
    """By the corpus's characters or words, if those were asked for."""
    kind = str(settings.kind)
    if old.kind == "numbers" or found.census.largest_id >= 0:
        return old
    if kind == "char" or kind == old.kind == "words":
        own = build_vocabulary(sources, found, kind, None, old.separator)
        return with_tokens_of(old, own, settings.size)
    is_default = kind in ("bpe", old.kind) or (kind == "words" and sources.paired)
    if not (is_default or kind == "unigram") or (settings.size or 0) > len(old):
        raise UserError(
            f"--from: the model's vocabulary cannot grow by {kind} tokens. Add to it "
            "with --vocab char, --add-tokens, or --vocab and a file of tokens."
        )
    if not is_default:
        say("The model brings its own vocabulary, so none is built.")
    return old


def _separator(sources: Sources, settings: VocabSettings) -> str | None:
    given = None if settings.separator == " " else settings.separator
    if not sources.paired or settings.separator == " ":
        return given
    rows = sample_rows(sources.train[0])
    texts = [field for row in rows for field in row[:2] if isinstance(field, str)]
    if given and texts and not any(given in text for text in texts):
        warn(f"The separator {given!r} is in none of the first rows, so each field is one word.")
    return given or separator_of(rows)
