"""Trains tokenizers on text. All but words give back exactly the text that they encode."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from tokenizers import Tokenizer as HfTokenizer
from tokenizers import decoders, models, pre_tokenizers, trainers

from lmkiln.errors import UserError
from lmkiln.ops.machine import native_text
from lmkiln.tokenizer import fast_bpe
from lmkiln.tokenizer.fast import FastTokenizer, code_points
from lmkiln.tokenizer.lists import character_list
from lmkiln.tokenizer.tokenizer import EOS, PADDING, UNKNOWN, Tokenizer
from lmkiln.tokenizer.word_files import after_reserved, count_words

KINDS = "auto", "bpe", "char", "unigram", "words"

_FEWEST_USES = 5  # Of a pair that BPE merges. Fewer would publish a small corpus's rare strings.
_SPECIAL = [EOS, PADDING, UNKNOWN]
_ROLES = {"bos_token": EOS, "eos_token": EOS, "pad_token": PADDING}
_WITH_UNKNOWN = _ROLES | {"unk_token": UNKNOWN}


def build_characters(texts: Iterable[str], size: int | None) -> Tokenizer:
    """Every character, the most frequent first. A `size` drops the rarest."""
    _check_size(size, len(_SPECIAL) + 1, "a character vocabulary")
    counts: Counter[str] = Counter()
    for text in texts:
        points, repeats = np.unique(code_points(text), return_counts=True)
        counts.update(dict(zip(map(chr, points), repeats.tolist(), strict=True)))
    tokens = _SPECIAL + sorted(counts, key=lambda token: (-counts[token], token))
    return character_list(tokens[:size], _WITH_UNKNOWN, _SPECIAL)


def build_words(
    batches: Iterable[list[str]],
    size: int | None,
    separator: str | None,
    reserved: Sequence[str] = (),
) -> Tokenizer:
    """Every word, the most frequent first. A `size` drops the rarest."""
    first = reserved or _SPECIAL
    _check_size(size, len(first) + 1, "a word vocabulary")
    words = count_words(batches, first, size and size - len(first))
    return after_reserved(words, reserved, separator)


def build_bpe(texts: Iterable[str], size: int, is_large: bool = False) -> Tokenizer:
    """BPE (Sennrich et al., 2016) over bytes, with GPT-2's word pattern (Radford et al., 2019).

    A small corpus may give under `size` tokens. One that `is_large` is worth lmkiln's kernels.
    """
    special, alphabet = [EOS, PADDING], pre_tokenizers.ByteLevel.alphabet()
    _check_size(size, len(special) + len(alphabet), "byte-level BPE")
    hf_tokenizer = HfTokenizer(models.BPE())
    hf_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    hf_tokenizer.decoder = decoders.ByteLevel()
    if is_large and native_text.is_available():
        hf_tokenizer.model = models.BPE(*fast_bpe.learn(texts, special, size, _FEWEST_USES))
        hf_tokenizer.add_special_tokens(special)
        return FastTokenizer(hf_tokenizer, "bpe", _ROLES)
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=_FEWEST_USES,
        special_tokens=special,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    hf_tokenizer.train_from_iterator(texts, trainer)
    return FastTokenizer(hf_tokenizer, "bpe", _ROLES)


def build_unigram(texts: Iterable[str], size: int) -> Tokenizer:
    """A unigram language model (Kudo, 2018), with byte fallback for rare characters."""
    from lmkiln.tokenizer.sentence_pieces import train_unigram

    _check_size(size, 300, "a unigram vocabulary")
    return FastTokenizer(train_unigram(texts, size, _SPECIAL), "unigram", _WITH_UNKNOWN)


def _check_size(size: int | None, least: int, kind: str) -> None:
    if size is not None and size < least:
        raise UserError(
            f"A vocabulary size of {size} is too small: {kind} needs at least {least} tokens. "
            "Raise --vocab-size, or vocab_size in --model-config."
        )
