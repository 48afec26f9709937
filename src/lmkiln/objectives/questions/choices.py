"""Multiple choice and continuations, both scored by likelihood."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from more_itertools import chunked

from lmkiln.evaluation.scores import means_of
from lmkiln.evaluation.token_loss import perplexity
from lmkiln.objectives.eval_request import EvalRequest
from lmkiln.objectives.objective import LoadedModel
from lmkiln.objectives.questions.likelihoods import Likelihoods, Request, Scorer
from lmkiln.objectives.questions.shots import drawn_shots, prompt_of
from lmkiln.readers.questions.records import Question

_CHUNK = 4096  # Questions that are tokenized at a time.


def likelihood_scores(
    loaded: LoadedModel,
    request: EvalRequest,
    questions: Sequence[Question],
    shots: Sequence[Question],
) -> dict[str, Any]:
    """All the `questions` have choices, or none has. `shots` are those to draw from."""
    request.refuse_search()
    config = loaded.model.backbone.config
    if config.kind == "decoder":
        request.check_context(config.positions)
    context = request.context or (config.positions if config.kind == "decoder" else config.context)
    scorer = Scorer(loaded, context)
    requests = (
        Request(question.place, prompt_of(question, own), question.choices or question.answers)
        for question, own in zip(
            questions, drawn_shots(questions, shots, request.scoring), strict=True
        )
    )
    likelihoods = itertools.chain.from_iterable(map(scorer.likelihoods, chunked(requests, _CHUNK)))
    examples = []
    for question, found in zip(questions, likelihoods, strict=True):
        details, own = (_choice if question.choices else _continuation)(question, found)
        request.samples.append({"place": question.place, "query": question.query} | details | own)
        examples.append(own)
    scorer.tell_losses()
    scores = means_of(examples)
    return {
        **scores,
        **(perplexity(scores) if "loss" in scores else {}),
        "questions": len(questions),
        "shots": request.scoring.shots,
        "tokens": scorer.counts["tokens"],
        "unknown_tokens": scorer.counts["unknown"],
        "truncated_questions": scorer.counts["truncated"],
        "context": context,
    }


def _choice(question: Question, found: Likelihoods) -> tuple[dict[str, Any], dict[str, float]]:
    """What the model made of it, and its scores. The normalised likelihood is per character."""
    lengths = np.array([len(choice.lstrip(" ")) for choice in question.choices])
    likeliest, normalised = int(found.log_probs.argmax()), int((found.log_probs / lengths).argmax())
    details = {
        "choices": list(question.choices),
        "gold": question.gold,
        "log_likelihoods": found.log_probs.tolist(),
        "prediction": likeliest,
        "prediction_norm": normalised,
    }
    return details, {
        "accuracy": float(likeliest == question.gold),
        "accuracy_norm": float(normalised == question.gold),
    }


def _continuation(
    question: Question, found: Likelihoods
) -> tuple[dict[str, Any], dict[str, float]]:
    """As `_choice`. The loss is that of the whole continuation, however many tokens it has."""
    scores = {"accuracy": float(found.is_greedy[0]), "loss": -float(found.log_probs[0])}
    return {"continuation": question.answers[0]}, scores
