"""Builds vocabularies from text. Both kinds give back exactly the text that they encode."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from lmkiln.errors import UserError
from lmkiln.vocab.vocabulary import BOUNDARY, PADDING, UNKNOWN, Vocabulary, code_points


def build_characters(texts: Iterable[str], size: int | None) -> Vocabulary:
    """Every character, the most frequent first. A `size` drops the rarest."""
    special = [BOUNDARY, PADDING, UNKNOWN]
    _check_size(size, len(special) + 1, "a character vocabulary")
    counts: Counter[str] = Counter()
    for text in texts:
        points, repeats = np.unique(code_points(text), return_counts=True)
        counts.update(dict(zip(map(chr, points), repeats.tolist(), strict=True)))
    tokens = (special + sorted(counts, key=lambda char: (-counts[char], char)))[:size]
    ids = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, merges=[], unk_token=UNKNOWN))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(special)
    return Vocabulary(tokenizer)


def build_bpe(texts: Iterable[str], size: int) -> Vocabulary:
    """Byte-level BPE with GPT-2's word pattern. A small corpus may give under `size` tokens."""
    special, alphabet = [BOUNDARY, PADDING], pre_tokenizers.ByteLevel.alphabet()
    _check_size(size, len(special) + len(alphabet), "byte-level BPE")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return Vocabulary(tokenizer)


def _check_size(size: int | None, least: int, kind: str) -> None:
    if size is not None and size < least:
        raise UserError(f"--vocab-size {size}: {kind} needs at least {least} tokens.")
