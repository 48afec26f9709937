"""Scores an encoder-decoder on pairs. Pairs that repeat an input are references of one output."""

from typing import Any
from urllib.parse import quote

import numpy as np
import xxhash

from lmkiln.data.encoding import batched
from lmkiln.data.store.store import Tokens
from lmkiln.errors import UserError
from lmkiln.evaluation.names import POPULAR
from lmkiln.evaluation.ranking import RANKS, Means, popularity_ranks, ranked
from lmkiln.evaluation.scores import Answer, bleu, bleu_tokenizer, match_scores, means_of
from lmkiln.evaluation.token_loss import TokenLoss, perplexity
from lmkiln.objectives.cross_entropy import sequence_losses
from lmkiln.objectives.seq2seq.batches import Numbers, OrderedRows, PairBatches, TokenPairs
from lmkiln.objectives.seq2seq.predictor import BATCH_ROWS, BATCH_TOKENS, Predictor
from lmkiln.readers.rows import Field, Row, Rows
from lmkiln.tokenizer.fields import encode_fields, text_of, words_of
from lmkiln.tokenizer.tokenizer import Tokenizer
from lmkiln.tokenizer.words import WordList


def score_rows(predictor: Predictor, rows: Rows, samples: list[dict[str, Any]]) -> dict[str, Any]:
    """It adds a record for each distinct input to `samples`."""
    has_words = isinstance(predictor.tokenizer, WordList)
    if predictor.search.exclude_input and not has_words:
        raise UserError("--exclude-input: only a model of whole words has a ranking. Leave it out.")
    by_input: dict[int, Answer] = {}
    rankings = Means()
    has_histories = has_words and predictor.config.truncation == "keep_last"
    popularity = _popularity(predictor, rows) if has_histories else None
    loss = TokenLoss()
    for chunk in predictor.chunks(rows):
        inputs = predictor.tokens([row.input for row in chunk], "input")
        wanted = predictor.tokens([row.output for row in chunk], "output")
        _add_losses(loss, predictor, TokenPairs(inputs, wanted))
        _add_answers(by_input, predictor, chunk, inputs)
        if has_words:
            _add_ranks(rankings, predictor, TokenPairs(inputs, wanted), popularity)

    answers = list(by_input.values())
    references = (text for answer in answers for text in answer.references)
    splitting = "none" if _has_items(predictor.tokenizer) else bleu_tokenizer(references)
    matches = [match_scores(x, is_prose=not _has_items(predictor.tokenizer)) for x in answers]
    samples += (answer.record() | own for answer, own in zip(answers, matches, strict=True))
    counts = predictor.counts
    return {
        **loss.result(),
        **perplexity(loss.result()),
        **means_of(matches),
        **bleu(answers, splitting),
        **rankings.result(),
        "rows": counts["rows"],
        "inputs": len(answers),
        "tokens": loss.tokens,
        "context": predictor.config.context,
        "unknown_tokens": counts["output unknown"],
        "truncated_inputs": counts["input cut"],
        "truncated_outputs": counts["output cut"],
        "unfinished_outputs": counts["unfinished"],
    }


def _popularity(predictor: Predictor, rows: Rows) -> Numbers:
    """Each item's rank by how many of the inputs have it."""
    tokenizer = predictor.tokenizer
    counts = np.zeros(len(tokenizer), dtype=np.int64)
    for batch in batched(rows, lambda row: len(row.input)):
        np.add.at(counts, encode_fields(tokenizer, [row.input for row in batch])[0], 1)
    counts[[*tokenizer.unsampled_ids, *tokenizer.special.values()]] = -1
    return popularity_ranks(counts)


def _add_ranks(
    means: Means, predictor: Predictor, pairs: TokenPairs, popularity: Numbers | None
) -> None:
    """Of each output's first word."""
    rows = np.arange(len(pairs))
    firsts = pairs.outputs.ids[pairs.outputs.spans(rows)[0]].tolist()
    tops = ([number for number, _ in top] for top in predictor.rankings(pairs.inputs, RANKS))
    above = [top.index(x) if x in top else np.inf for x, top in zip(firsts, tops, strict=True)]
    means.add(ranked(np.array(above)))
    if popularity is None:
        return
    above = []
    for first, own in zip(firsts, pairs.inputs.sequences(rows), strict=True):
        left_out = np.unique(own) if predictor.search.exclude_input else own[:0]
        rank = popularity[first] - (popularity[left_out] < popularity[first]).sum()
        above.append(np.inf if first in left_out or first == predictor.tokenizer.unk_id else rank)
    means.add(ranked(np.array(above)), POPULAR)


def _add_losses(loss: TokenLoss, predictor: Predictor, pairs: TokenPairs) -> None:
    ordered = OrderedRows(pairs, predictor.config)
    batches = PairBatches(ordered, BATCH_ROWS, usual=BATCH_TOKENS / BATCH_ROWS)
    for batch, _ in batches.whole(BATCH_ROWS):
        loss.add(*sequence_losses(predictor.model, *batch))


def _add_answers(
    by_input: dict[int, Answer], predictor: Predictor, chunk: list[Row], inputs: Tokens
) -> None:
    """Inputs are told apart by their text: those with unknown words may share their ids."""
    tokenizer = predictor.tokenizer
    keys = [xxhash.xxh3_128_intdigest(text_of(row.input, tokenizer).encode()) for row in chunk]
    new = {key: number for number, key in enumerate(keys) if key not in by_input}
    outputs = predictor.outputs(inputs, np.array(list(new.values()), dtype=np.int64))
    for key, output in zip(new, outputs, strict=True):
        text = _scored_text(_written(output.ids, tokenizer), tokenizer)
        by_input[key] = Answer(text, output.is_finished, set())
    for key, row in zip(keys, chunk, strict=True):
        by_input[key].references.add(_scored_text(row.output, tokenizer))


def _written(ids: list[int], tokenizer: Tokenizer) -> Field:
    if isinstance(tokenizer, WordList):
        return [tokenizer.lines.word(number) for number in ids]
    return tokenizer.decode(ids)


def _has_items(tokenizer: Tokenizer) -> bool:
    """Words between white space are scored as text, so that BLEU is the same for any tokenizer."""
    return isinstance(tokenizer, WordList) and tokenizer.separator is not None


def _scored_text(field: Field, tokenizer: Tokenizer) -> str:
    """An item is one word, whatever it holds. An unknown word stays itself, and is a miss."""
    if _has_items(tokenizer):
        return " ".join(map(quote, words_of(field, tokenizer.separator)))
    return text_of(field, tokenizer)
