"""Generates an answer to each question, and scores it against those that are accepted."""

import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lmkiln.config.generation import Search
from lmkiln.errors import UserError
from lmkiln.evaluation.scores import Answer, match_scores, means_of
from lmkiln.objectives.eval_request import EvalRequest
from lmkiln.objectives.objective import LoadedModel
from lmkiln.objectives.questions.shots import drawn_shots, prompt_of
from lmkiln.objectives.replies import Replies, turns_of
from lmkiln.objectives.seq2seq.predictor import Predictor
from lmkiln.readers.messages import Messages
from lmkiln.readers.questions.records import Question
from lmkiln.readers.rows import Rows
from lmkiln.terminal import warn
from lmkiln.tokenizer.fields import text_of
from lmkiln.tokenizer.tokenizer import Tokenizer

_SHORT_BYTES = 32  # Of the median answer. A longer one is seldom matched word for word.
_SAMPLED_ROWS = 200
_LEAST_NEW_TOKENS = 16

Asked = Sequence[tuple[Question, list[Question]]]  # Each with its shots.


def wants_answers(rows: Rows, request: EvalRequest) -> bool:
    """Whether a decoder should generate the outputs of these pairs."""
    setting = request.scoring.exact_match
    is_implied = bool(request.scoring.shots) or request.search != Search()
    if setting == "off" and is_implied:
        raise UserError("--exact-match off: then --shots, --beams and --max-tokens do not apply.")
    if setting != "auto" or is_implied:
        return setting != "off"
    sizes = [len(str(row.output).encode()) for row in itertools.islice(rows, _SAMPLED_ROWS)]
    return bool(sizes) and statistics.median(sizes) <= _SHORT_BYTES


def pair_answer_scores(loaded: LoadedModel, request: EvalRequest, rows: Rows) -> dict[str, Any]:
    questions = shots = _questions_of(rows, loaded.tokenizer)
    if other := request.of_shots():
        shots = _questions_of(replace(rows, corpus=other.corpus("records")), loaded.tokenizer)
    return answer_scores(loaded, request, questions, shots)


def _questions_of(rows: Rows, tokenizer: Tokenizer) -> list[Question]:
    """Pairs that repeat an input are one question, and each of their outputs is accepted."""
    questions: dict[str, Question] = {}
    for number, row in enumerate(rows, start=1):
        query, turns = text_of(row.input, tokenizer), turns_of(row)[:-1]
        known = questions.get(query) or Question(f"example {number}", query, (), turns=turns)
        questions[query] = known._replace(answers=(*known.answers, text_of(row.output, tokenizer)))
    return list(questions.values())


def answer_scores(
    loaded: LoadedModel,
    request: EvalRequest,
    questions: Sequence[Question],
    shots: Sequence[Question],
) -> dict[str, Any]:
    """`shots` are those to draw from."""
    if request.search.exclude_input:
        raise UserError("--exclude-input: only a model of whole words has a ranking. Leave it out.")
    accepted = loaded.tokenizer.encode_batch([x for own in questions for x in own.answers])
    limit = request.search.max_tokens or max(_LEAST_NEW_TOKENS, 2 * max(map(len, accepted)))
    search = replace(request.search, max_tokens=limit)
    asked = list(zip(questions, drawn_shots(questions, shots, request.scoring), strict=True))
    write = _replies if loaded.model.config.kind == "decoder" else _outputs
    examples, truncated, unfinished = [], 0, 0
    for question, result in zip(questions, write(loaded, search, request, asked), strict=True):
        answer = Answer(result["output"], "finish_reason" not in result, set(question.answers))
        examples.append(match_scores(answer))
        origin = {"place": question.place, "query": question.query}
        request.samples.append(origin | answer.record() | examples[-1])
        truncated += bool(result.get("truncated_tokens"))
        unfinished += not answer.is_finished
    if truncated:
        warn(f"{truncated:,} question(s) lost some of their prompt, to fit the context.")
    if unfinished:
        warn(
            f"{unfinished:,} answer(s) had not ended after {limit:,} token(s), and are no exact "
            "match. --max-tokens sets that limit."
        )
    return means_of(examples) | {
        "questions": len(questions),
        "shots": request.scoring.shots,
        "truncated_questions": truncated,
        "unfinished_outputs": unfinished,
    }


def _replies(
    loaded: LoadedModel, search: Search, request: EvalRequest, asked: Asked
) -> Iterable[dict[str, Any]]:
    """A decoder's, in the form that `predict` gives them."""
    request.check_context(loaded.model.backbone.config.positions)
    prompts = ((prompt_of(*own), _conversation(*own)) for own in asked)
    results = Replies(loaded, search, request.context).to(prompts)
    if loaded.tokenizer.chat_template:
        return results
    lines = max(len(x.strip().splitlines()) for question, _ in asked for x in question.answers)
    return (_first_lines(result, max(1, lines)) for result in results)


def _conversation(question: Question, shots: Sequence[Question]) -> Messages:
    """The shots are earlier turns, after any system prompt."""

    def turns(own: Question) -> Messages:
        return list(own.turns) or [{"role": "user", "content": own.query}]

    messages = turns(question)
    solved: Messages = []
    for shot in shots:
        solved += (message for message in turns(shot) if message["role"] != "system")
        solved.append({"role": "assistant", "content": shot.answers[0]})
    start = int(messages[0]["role"] == "system")
    return [*messages[:start], *solved, *messages[start:]]


def _first_lines(result: dict[str, Any], count: int) -> dict[str, Any]:
    """A base model goes on after its answer, often with a question of its own."""
    lines = result["output"].lstrip().split("\n")
    if lines[count:]:
        result.pop("finish_reason", None)
    return result | {"output": "\n".join(lines[:count]).rstrip()}


def _outputs(
    loaded: LoadedModel, search: Search, request: EvalRequest, asked: Asked
) -> Iterator[dict[str, Any]]:
    """An encoder-decoder's, as `_replies`."""
    predictor = Predictor.of(loaded, search, request.context)
    if request.scoring.shots:
        predictor.config = replace(predictor.config, truncation="keep_last")
    inputs = predictor.tokens([prompt_of(*own) for own in asked], "input")
    rows = np.arange(len(asked))
    starts, ends = inputs.spans(rows)
    excess = (ends - starts - predictor.config.context).clip(min=0).tolist()
    for (ids, is_finished), cut in zip(predictor.outputs(inputs, rows), excess, strict=True):
        result = {"output": loaded.tokenizer.decode(ids), "truncated_tokens": cut}
        yield result if is_finished else result | {"finish_reason": "length"}
