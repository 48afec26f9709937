"""The solved questions that come before a question (Brown et al., 2020)."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from lmkiln.config.generation import Scoring
from lmkiln.errors import UserError
from lmkiln.readers.questions.records import Question

SHOT_FLAGS = "shots", "shots_from", "seed"


def drawn_shots(
    questions: Sequence[Question], pool: Sequence[Question], scoring: Scoring
) -> Iterator[list[Question]]:
    """For each question, a draw of its own from the `pool`, without itself or any copy of it.

    If there are just enough, they keep their order, so that all the prompts begin alike.
    """
    draw, count = random.Random(scoring.seed), scoring.shots
    copies = Counter(map(_identity, pool if count else ()))
    for question in questions:
        own = _identity(question)
        if (others := len(pool) - copies[own]) < count:
            raise UserError(
                f"--shots {count}: there are only {others:,} other question(s) to draw from. "
                "Give fewer, or a file with more as --shots-from."
            )
        drawn = pool if others == count else draw.sample(pool, count + copies[own])
        yield [shot for shot in drawn if _identity(shot) != own][:count]


def joined(query: str, answer: str) -> str:
    """By one space, whether or not the file has it on either side."""
    return f"{query.rstrip(' ')} {answer.lstrip(' ')}"


def prompt_of(question: Question, shots: Sequence[Question]) -> str:
    """As in lm-evaluation-harness, a blank line follows each shot."""
    solved = (joined(shot.query, shot.answers[0]) for shot in shots)
    return "\n\n".join([*solved, question.query.rstrip(" ")])


def _identity(question: Question) -> tuple[Any, ...]:
    return question.query, frozenset(question.choices)
