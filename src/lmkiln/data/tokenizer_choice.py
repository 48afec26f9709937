"""Chooses a run's tokenizer: trained on its files, loaded, or extended from that of a model."""

import os
from dataclasses import replace

from lmkiln.config.recipe import TokenizerSettings
from lmkiln.data.corpus_stats import CorpusStats
from lmkiln.data.dataset import TokenizerRequest
from lmkiln.data.tokenizer_training import TrainingText, train_tokenizer
from lmkiln.errors import UserError
from lmkiln.terminal import say, warn
from lmkiln.tokenizer.build import KINDS
from lmkiln.tokenizer.extend import with_tokens, with_tokens_of
from lmkiln.tokenizer.framing import BERT_MARKS, MASKS, marks_in, mask_in
from lmkiln.tokenizer.lists import number_list
from lmkiln.tokenizer.load import Listing, load_tokenizer
from lmkiln.tokenizer.tokenizer import SENTINELS, Tokenizer
from lmkiln.tokenizer.words import WordList

_MOST_NUMBERS = 2**22  # An id beyond this is likelier a misread file than a token.


def choose_tokenizer(text: TrainingText, request: TokenizerRequest, packed: bool) -> Tokenizer:
    if request.settings.kind == "auto":
        kind = _suitable_kind(text.stats, request)
        request = replace(request, settings=replace(request.settings, kind=kind))
    settings, old = request.settings, request.inherited
    if isinstance(old, WordList) and (settings.separator or not old.separator):
        separator = text.separator(settings.separator)
        old = WordList(old.lines.text, old.special, old.roles, separator).with_configs(old.configs)
        request = replace(request, inherited=old)
    if settings.kind not in KINDS:
        chosen = _loaded(text, request)
    elif old:
        chosen = _extended(text, old, settings)
    else:
        chosen = _trained(text, request, packed)
    if settings.size and settings.size < len(chosen) and (old or settings.kind not in KINDS):
        warn(f"--vocab-size has no effect: all {len(chosen):,} tokens keep their ids.")
    if lists := [text for text in settings.add if text.endswith(".txt") and os.path.isfile(text)]:
        raise UserError(f"--add-tokens takes tokens. For a file of them, pass --vocab {lists[0]}.")
    chosen = with_tokens(chosen, settings.add) if settings.add else chosen
    chosen = chosen.with_special(SENTINELS) if request.needs_sentinels else chosen
    chosen = _with_marks(chosen) if request.needs_marks and not old else chosen
    if old and len(chosen) > len(old):
        say(f"{len(chosen) - len(old):,} new token(s) come after the model's {len(old):,}.")
    return chosen


def _with_marks(tokenizer: Tokenizer) -> Tokenizer:
    marks = () if marks_in(tokenizer.special) else BERT_MARKS
    return tokenizer.with_special([*marks, mask_in(tokenizer.special) or MASKS[0]])


def _suitable_kind(stats: CorpusStats, request: TokenizerRequest) -> str:
    """A list of whole words would publish every rare string of prose, and could spell no other."""
    settings, old = request.settings, request.inherited
    if old and old.kind != "numbers":
        return "words" if old.kind == "words" else "bpe"
    return "words" if stats.has_words or settings.separator or settings.reserved else "bpe"


def _loaded(text: TrainingText, request: TokenizerRequest) -> Tokenizer:
    settings, old = request.settings, request.inherited
    is_bare = old is not None and old.kind == "numbers"
    separator = old.separator if old and not is_bare else text.separator(settings.separator)
    t5_rows = request.model_size if is_bare and request.has_reserved_ids else None
    listing = Listing(separator, settings.reserved, text.lists_are_words, t5_rows)
    given = load_tokenizer(settings.kind, listing)
    if old is None or is_bare:
        return given
    if given.begins_with(old) and len(given) > len(old):
        return given.with_configs(old.configs)
    return with_tokens_of(old, given, settings.size)


def _trained(text: TrainingText, request: TokenizerRequest, packed: bool) -> Tokenizer:
    counts, settings = text.stats.counts, request.settings
    if counts.largest_id < 0:
        size, kind = settings.size, str(settings.kind)
        if size is None and kind in ("bpe", "unigram"):
            size = request.model_size or request.size_for(counts.bytes)
            if request.needs_sentinels and request.model_size:
                size -= len(SENTINELS)
            if request.needs_marks and request.model_size:
                size -= len(BERT_MARKS) + 1
        if settings.separator and kind != "words":
            raise UserError("--separator is for words. Pass --vocab words too, or a list of words.")
        separator = text.separator(settings.separator) if kind == "words" else None
        return train_tokenizer(text, kind, size, separator, settings.reserved)
    if counts.characters or counts.largest_id >= _MOST_NUMBERS:
        raise UserError(
            f"{counts.largest_id_place}: holds token ids, up to {counts.largest_id:,}. "
            "Pass --vocab with the tokenizer that they came from."
        )
    say("These are ids without a tokenizer, so the model will write ids. --vocab gives it one.")
    size = request.model_size or settings.size or counts.largest_id + 1
    needs_eos = (packed and not request.model_size) or request.needs_sentinels
    return number_list(size, needs_eos)


def _extended(text: TrainingText, old: Tokenizer, settings: TokenizerSettings) -> Tokenizer:
    """By the corpus's characters or words, if those were asked for."""
    kind = str(settings.kind)
    if old.kind == "numbers" or text.stats.counts.largest_id >= 0:
        return old
    if kind == "char" or kind == old.kind == "words":
        own = train_tokenizer(text, kind, None, old.separator)
        return with_tokens_of(old, own, settings.size)
    is_default = kind in ("bpe", old.kind) or (kind == "words" and text.lists_are_words)
    if not (is_default or kind == "unigram") or (settings.size or 0) > len(old):
        raise UserError(
            f"--from: the model's vocabulary cannot grow by {kind} tokens. Add to it "
            "with --vocab char, --add-tokens, or --vocab and a file of tokens."
        )
    if not is_default:
        say("The model brings its own tokenizer, so none is built.")
    return old
