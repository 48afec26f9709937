"""Finds the fields of labelled texts, and of scored or matching pairs."""

import re
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from lmkiln.errors import UserError
from lmkiln.readers import fields
from lmkiln.readers.numbers import NO_NUMBER, number_in
from lmkiln.readers.text_field import Sample, guess_text_field, listed, names_in, text_fields

SCORE_NAME = re.compile(r"((similarity|relatedness|relevance)_)?score|similarity|relevance")
MOSTLY_NUMBERS = 0.9
LABEL_SPELLINGS = "label_text", "label_name"  # Beside "label", which then has their numbers.
_LIKELY_LABELS = re.compile(
    r"(.*_)?(labels?|class(es)?|categor(y|ies)|intents?)|sentiment|topics?|tags?|target|y|emotions?"
    r"|polarity|genres?|rating|stars|is_\w+|标签|类别|分类"
)
_NO_SCORES = "genre", "topic", "category", "tags"  # Of a pair. They tell where it is from.
_ANCHORS = "anchor", "query", "question"
_POSITIVES = "positive", "pos", "positives", "passage", "document", "answer", "context"
_NEGATIVES = "negative", "neg", "negatives", "hard_negative", "negative_1"
_ID_NAME = re.compile(r"(.*_)?(id|uu?id|idx|index|key|no|row|date|time)|unnamed.*|")
_FLAGS = {"0": False, "1": True, "0.0": False, "1.0": True, "false": False, "true": True}
_LONGEST_LABEL = 200  # Characters.


class Columns(NamedTuple):
    texts: tuple[str, ...]
    targets: tuple[str, ...] = ()  # Several are each a label, which a row has or lacks.


def named(given: str, sample: Sample) -> tuple[str, ...] | None:
    """One field, or several with commas between them, as the records spell them."""
    for names in [given], given.split(","):
        if all(any(fields.has_field(record, x) for record in sample) for x in names):
            return tuple(fields.spelt_in(x, names_in(sample)) or x for x in names)
    return None


def flag_in(value: Any) -> bool | None:
    return _FLAGS.get(str(value).strip().lower())


def label_fields(sample: Sample, texts: Sequence[str] = ()) -> Sequence[tuple[str, ...]]:
    """The likeliest ways to read a label. If there are several, nothing tells them apart."""
    names = [name for name in names_in(sample) if name not in texts]
    if spelling := [name for name in names if fields.plain(name) in LABEL_SPELLINGS]:
        return [(spelling[0],)]
    if usual := [(name,) for name in names if fields.plain(name) in fields.LABEL_NAMES]:
        return usual
    texts = texts or text_fields(sample)
    others = [x for x in names if not _ID_NAME.fullmatch(fields.plain(x))]
    if likely := [(x,) for x in others if _LIKELY_LABELS.fullmatch(fields.plain(x))]:
        return likely
    flags = [x for x in others if (own := values_of(x, sample)) and None not in map(flag_in, own)]
    if flags[1:]:
        return [tuple(flags)]
    if scores := [(x,) for x in others if SCORE_NAME.fullmatch(fields.plain(x))]:
        return scores
    classes = [(x,) for x in others if x != guess_text_field(sample) and _has_classes(x, sample)]
    return classes or [(x,) for x in others if x not in texts and numbers_of(x, sample)]


def is_named_as_label(names: Sequence[str]) -> bool:
    name = fields.plain(names[0])
    return bool(names[1:] or name in LABEL_SPELLINGS or _LIKELY_LABELS.fullmatch(name))


def score_field(sample: Sample, texts: Sequence[str]) -> str | None:
    """Of a pair of texts."""
    names = [name for name in names_in(sample) if name not in texts]
    for usual in SCORE_NAME, _LIKELY_LABELS:
        found = [name for name in names if usual.fullmatch(fields.plain(name))]
        if found := [x for x in found if fields.plain(x) not in _NO_SCORES]:
            return found[0]
    unnamed = [name for name in names if name.isdecimal() and numbers_of(name, sample)]
    return unnamed[-1] if unnamed else None


def usual_texts(sample: Sample) -> tuple[str, ...] | None:
    """A pair or a triplet, by the names of its fields."""
    names = names_in(sample)
    spelt = {fields.plain(name): name for name in names}
    anchor, positive, negative = (
        next((spelt[name] for name in usual if name in spelt), None)
        for usual in (_ANCHORS, _POSITIVES, _NEGATIVES)
    )
    if anchor and positive:
        return (anchor, positive, negative) if negative else (anchor, positive)
    return fields.pair_in(names, fields.TEXT_PAIR_NAMES)


def text_columns(
    sample: Sample, targets: Sequence[str], counts: range, place: str
) -> tuple[str, ...]:
    """Of which there must be one of those `counts`."""
    sample = [{k: x for k, x in record.items() if k not in targets} for record in sample]
    if targets and not any(sample):
        raise UserError(f"{place}: it has only {', '.join(targets)}, and no field for the text.")
    if (usual := usual_texts(sample)) and len(usual) in counts:
        return usual
    found, guess = text_fields(sample), guess_text_field(sample)
    if 1 in counts and (guess or len(found) == 1):
        return (guess or found[0],)
    if 1 in counts and len(names := names_in(sample)) == 1:
        return (names[0],)
    if len(found) in counts and (1 not in counts or all(map(str.isdecimal, found))):
        return tuple(found)
    wanted = {1: "the text", 2: "the two texts"}[counts[0]]
    options = [found[:1]] * (1 in counts) + [found[:2]] * (2 in counts and len(found) > 1)
    advice = " or ".join(f"--text-field {shlex.quote(','.join(x))}" for x in options if x)
    raise UserError(
        f"{place}: it is not plain which fields hold {wanted} {listed(sample)}. "
        f"Name them, as in {advice or '--text-field ' + ','.join(['NAME'] * counts[0])}."
    )


def values_of(name: str, sample: Sample) -> list[Any]:
    values = (fields.field_value(record, name) for record in sample)
    return [value for value in values if not fields.is_blank(value)]


def _has_classes(name: str, sample: Sample) -> bool:
    """A file may be sorted by its label, so that its first rows have only one."""
    texts = list(map(str, values_of(name, sample)))
    is_short = max(map(len, texts), default=_LONGEST_LABEL) < _LONGEST_LABEL
    return is_short and len(set(texts)) <= len(texts) / 2


def numbers_of(name: str, sample: Sample) -> list[float]:
    """Nothing, unless nearly all of its values are numbers. Any others are then faults."""
    values = [value for value in values_of(name, sample) if not NO_NUMBER.fullmatch(str(value))]
    numbers = [number for number in map(number_in, values) if number is not None]
    return numbers if len(numbers) > MOSTLY_NUMBERS * len(values) else []
