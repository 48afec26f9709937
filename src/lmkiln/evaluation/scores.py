"""Exact match, F1 and BLEU, of outputs against their references."""

import itertools
import math
import re
import string
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from unicodedata import category

import numpy as np
from numpy.typing import NDArray

from lmkiln.evaluation.names import STANDARD_ERROR
from lmkiln.evaluation.ranking import Means

_BLEU_CHUNK = 1024  # sacreBLEU holds the n-grams of all the references that it is given.
_JACKKNIFE_CHUNKS = 200
_ARTICLES = {"a", "an", "the"}
_HAN = re.compile("[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002ffff]")
# Thai, Lao, Tibetan, Burmese, Khmer and kana, which also have no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff]")


class Answer(NamedTuple):
    """What the model wrote for one input, and the outputs of all the pairs with that input."""

    output: str
    is_finished: bool  # Otherwise it was cut at its limit.
    references: set[str]

    def record(self) -> dict[str, Any]:
        return {"output": self.output, "answers": sorted(self.references)}


def match_scores(answer: Answer, is_prose: bool = True) -> dict[str, float]:
    """`exact_match` ignores only white space. The others are SQuAD's (Rajpurkar et al., 2016),
    for which case, punctuation and articles do not count. Each is against the best reference.
    """
    output, is_finished, references = answer
    scores = {"exact_match": float(is_finished and output.split() in map(str.split, references))}
    if is_prose:
        words, wanted = _normalised(output), list(map(_normalised, references))
        scores["exact_match_norm"] = float(is_finished and words in wanted)
        scores["f1"] = max(_f1(words, reference) for reference in wanted)
    return scores


def means_of(examples: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Of each of their scores, with its standard error."""
    means = Means()
    means.add({name: np.array([x[name] for x in examples], np.float64) for name in examples[0]})
    return means.result()


def _normalised(text: str) -> list[str]:
    """In a script without spaces, each character is a word. A text that is nothing but articles
    and punctuation, as the answer "A" is, keeps them: it would equal any other such text.
    """
    kept = (x for x in text.lower() if not (x in string.punctuation or category(x)[0] == "P"))
    words = _HAN.sub(r" \g<0> ", _UNSPACED.sub(r" \g<0> ", "".join(kept))).split()
    return [word for word in words if word not in _ARTICLES] or words or text.split()


def _f1(words: list[str], reference: list[str]) -> float:
    shared = (Counter(words) & Counter(reference)).total()
    return 2 * shared / (len(words) + len(reference)) if shared else float(words == reference)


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
