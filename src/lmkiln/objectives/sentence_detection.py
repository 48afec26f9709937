"""Tells labelled texts and matching pairs from documents, by a file's first records."""

import shlex

from lmkiln.config.reading import Reading
from lmkiln.errors import UserError
from lmkiln.readers import fields, text_columns
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.detection import DataFile
from lmkiln.readers.layout import conversation_field
from lmkiln.readers.rows import sample_of
from lmkiln.readers.text_field import Sample, names_in, text_fields
from lmkiln.readers.text_rows import TextRows


def is_labelled(file: DataFile, reading: Reading, own: str) -> bool:
    """For a decoder, which learns a table's text unless a field is plainly a label."""
    if reading.label_field or reading.label_kind:
        return True
    if reading.text_field or reading.input_field or reading.output_field:
        return own == "classify"
    sample = sample_of(file)
    names = names_in(sample)
    has_replies = fields.pair_in(names) or (sample and conversation_field(sample) is not None)
    has_label = any(fields.plain(name) in fields.LABEL_NAMES for name in names)
    return not has_replies and (own == "classify" or (has_label and bool(text_fields(sample))))


def for_encoder(file: DataFile, reading: Reading, own: str = "") -> str:
    """`own` is the objective of the model."""
    if reading.label_kind:
        return "classify"
    try:
        sample = sample_of(TextRows(Corpus((file.source,), reading)).file_of(file))
    except UserError:  # It is plain text.
        return "mlm"
    if not sample:
        return "mlm"
    named = reading.text_field or reading.input_field
    texts = text_columns.named(named, sample) if named else text_columns.usual_texts(sample)
    unnamed = [name for name in text_fields(sample) if name.isdecimal()]
    texts = texts or (tuple(unnamed) if unnamed[1:] else ())
    if label := reading.label_field or reading.output_field:
        if label in text_fields(sample) and not reading.label_field:
            return "classify" if (label,) in text_columns.label_fields(sample) else "embed"
        return _for_pairs(sample, label, own) if texts[1:] else "classify"
    if texts[2:]:
        return "embed"
    if texts[1:] and (score := text_columns.score_field(sample, texts)):
        return _for_pairs(sample, score, own)
    options = text_columns.label_fields(sample, texts)
    if options and (text_columns.is_named_as_label(options[0]) or options[0][0].isdecimal()):
        return "classify"
    if texts[1:] or (not texts and fields.pair_in(names_in(sample))):
        return "embed"
    if not options or named:
        return "mlm"
    field = shlex.quote(options[0][0])
    raise UserError(
        f"{file.source} can be read as texts with a label in {field} (--label-field {field}), or "
        "as documents (--recipe mlm). Choose with one of those."
    )


def _for_pairs(sample: Sample, field: str, own: str) -> str:
    """Of two texts, and a field that holds their label or their score."""
    numbers = text_columns.numbers_of(field, sample)
    if own == "classify" or not numbers or fields.plain(field) in fields.LABEL_NAMES:
        return "classify"
    is_score = text_columns.SCORE_NAME.fullmatch(fields.plain(field))
    if is_score or not all(map(float.is_integer, numbers)):
        return "embed"
    raise UserError(
        f'The whole numbers in "{field}" can be read as scores of how alike two texts are '
        "(--recipe embed), or as their labels (--recipe classify). Choose with --recipe."
    )
