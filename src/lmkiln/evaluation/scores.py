"""Exact match and BLEU, of outputs against their references."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_BLEU_CHUNK = 1024  # sacreBLEU holds the n-grams of all the references that it is given.
_HAN = re.compile("[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002ffff]")
# Thai, Lao, Tibetan, Burmese, Khmer and kana, which also have no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff]")


class Answer(NamedTuple):
    """What the model wrote for one input, and the outputs of all the pairs with that input."""

    output: str
    is_finished: bool  # Otherwise it was cut at its limit.
    references: set[str]


def exact_match(answers: Sequence[Answer]) -> float:
    """The fraction that are one of their references, apart from white space."""
    matches = sum(
        answer.is_finished and answer.output.split() in map(str.split, answer.references)
        for answer in answers
    )
    return matches / len(answers)


def bleu_tokenizer(references: Iterable[str]) -> str:
    """sacreBLEU's name for the one that suits their script."""
    han = unspaced = words = 0
    for reference in references:
        han += len(_HAN.findall(reference))
        unspaced += len(_UNSPACED.findall(reference))
        words += len(reference.split())
    if han + unspaced <= words:
        return "13a"
    return "char" if unspaced > han / 4 else "zh"  # Japanese mixes kana with Han.


def bleu(answers: Sequence[Answer], tokenizer: str) -> float:
    """Corpus BLEU (Papineni et al., 2002) from 0 to 100, by sacreBLEU (Post, 2018)."""
    from sacrebleu.metrics.bleu import BLEU

    scorer = BLEU(tokenize=tokenizer, force=True)  # Otherwise it warns of tokenized text.
    scores = []
    for start in range(0, len(answers), _BLEU_CHUNK):
        chunk = answers[start : start + _BLEU_CHUNK]
        streams = list(itertools.zip_longest(*(answer.references for answer in chunk)))
        scores.append(scorer.corpus_score([answer.output for answer in chunk], streams))
    return BLEU.compute_bleu(
        correct=list(map(sum, zip(*(score.counts for score in scores), strict=True))),
        total=list(map(sum, zip(*(score.totals for score in scores), strict=True))),
        sys_len=sum(score.sys_len for score in scores),
        ref_len=sum(score.ref_len for score in scores),
        smooth_method=scorer.smooth_method,
    ).score
