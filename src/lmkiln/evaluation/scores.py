"""Exact match and BLEU, of outputs against their references."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lmkiln.evaluation.ranking import STANDARD_ERROR, Means

_BLEU_CHUNK = 1024  # sacreBLEU holds the n-grams of all the references that it is given.
_JACKKNIFE_CHUNKS = 200
_HAN = re.compile("[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002ffff]")
# Thai, Lao, Tibetan, Burmese, Khmer and kana, which also have no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff]")


class Answer(NamedTuple):
    """What the model wrote for one input, and the outputs of all the pairs with that input."""

    output: str
    is_finished: bool  # Otherwise it was cut at its limit.
    references: set[str]


def exact_match(answers: Sequence[Answer]) -> dict[str, float]:
    """The fraction that are one of their references, apart from white space."""
    matches = [
        answer.is_finished and answer.output.split() in map(str.split, answer.references)
        for answer in answers
    ]
    means = Means()
    means.add({"exact_match": np.array(matches, dtype=np.float64)})
    return means.result()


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


def bleu(answers: Sequence[Answer], tokenizer: str) -> dict[str, float]:
    """Corpus BLEU (Papineni et al., 2002) from 0 to 100, by sacreBLEU (Post, 2018).

    Its standard error is the jackknife's, which leaves out one chunk of the answers at a time.
    """
    from sacrebleu.metrics.bleu import BLEU

    scorer = BLEU(tokenize=tokenizer, force=True)  # Otherwise it warns of tokenized text.

    def statistics(chunk: Sequence[Answer]) -> list[int]:
        streams = list(itertools.zip_longest(*(answer.references for answer in chunk)))
        found = scorer.corpus_score([answer.output for answer in chunk], streams)
        return [found.sys_len, found.ref_len, *found.counts, *found.totals]

    def score(sums: NDArray[np.int64]) -> float:
        output_length, reference_length = sums[:2].tolist()
        matched, written = sums[2:].reshape(2, -1).tolist()  # Of the n-grams of each length.
        return BLEU.compute_bleu(
            matched, written, output_length, reference_length, scorer.smooth_method
        ).score

    size = min(_BLEU_CHUNK, math.ceil(len(answers) / _JACKKNIFE_CHUNKS))
    chunks = np.array([statistics(answers[n : n + size]) for n in range(0, len(answers), size)])
    whole = chunks.sum(0)
    spread = float(np.std([score(whole - chunk) for chunk in chunks]))
    return {"bleu": score(whole), "bleu" + STANDARD_ERROR: spread * math.sqrt(len(chunks) - 1)}
