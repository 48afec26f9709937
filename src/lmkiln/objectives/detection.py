"""Tells the objective that suits some data from its first records, without torch."""

import itertools
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lmkiln.config.reading import Reading
from lmkiln.data.store.index import read_index
from lmkiln.data.store.parts import stores_in
from lmkiln.errors import UserError
from lmkiln.objectives.sentence_detection import for_encoder, is_labelled
from lmkiln.objectives.table import OBJECTIVES, objectives_for, schema_of
from lmkiln.readers import fields
from lmkiln.readers.conversations import is_one_conversation
from lmkiln.readers.detection import DataFile, examine
from lmkiln.readers.event_fields import item_in, times_in, user_in
from lmkiln.readers.formats.parallel import count_lines
from lmkiln.readers.layout import (
    PROMPT_NAMES,
    SYSTEM_NAMES,
    conversation_field,
    first_spelt,
    preference_in,
)
from lmkiln.readers.rows import sample_of
from lmkiln.readers.sources.discovery import find_groups, find_sources
from lmkiln.readers.sources.inputs import Inputs
from lmkiln.readers.sources.parallel_files import candidates, namesakes
from lmkiln.readers.sources.source import PARALLEL, Source
from lmkiln.readers.text_field import Sample, guess_text_field, listed, names_in, text_fields
from lmkiln.terminal import say

_DOCUMENTS, _REPLIES, _PREFERENCES, _EVENTS = "documents", "replies", "preferences", "events"
_OBJECTIVES = {  # By the kind of backbone, then by what the data holds.
    "decoder": {_DOCUMENTS: "causal", _REPLIES: "sft", _PREFERENCES: "dpo", _EVENTS: "recommend"},
    "encoder-decoder": {_DOCUMENTS: "span", _REPLIES: "seq2seq"},
}
_FILES, _LINES = 8, 50  # That are looked at.
_PROSE_WORDS = 8  # In the mean record. A product's name or category has fewer.


class _Reading(NamedTuple):
    """A way to read a file."""

    holds: str
    where: str  # For the user, as in 'the text in "body"'.


def detect_objective(inputs: Inputs, reading: Reading, backbone_kind: str, own: str = "") -> str:
    """Where two readings are possible, it raises an error that names both. `own` is the objective
    of the model that is tuned.
    """
    if own == "similarity":
        return own
    for folder in stores_in(inputs)[:1]:
        return _of_store(folder, backbone_kind)
    if backbone_kind == "encoder":
        return for_encoder(_first_file(inputs, reading), reading, own)
    objectives = _OBJECTIVES[backbone_kind]
    if backbone_kind == "decoder" and is_labelled(_first_file(inputs, reading), reading, own):
        return "classify"
    readings = _readings(inputs, reading, translates=backbone_kind == "encoder-decoder")
    usable = [found for found in readings if found.holds in objectives]
    if readings and not usable:
        advice = " To learn the chosen replies, pass --recipe seq2seq --output-field chosen."
        raise UserError(
            f"The data can be read as {readings[0].where}, which only a decoder learns from."
            + advice * (readings[0].holds == _PREFERENCES)
        )
    if usable[1:]:
        raise _ambiguous(usable, objectives)
    return objectives[usable[0].holds if usable else _DOCUMENTS]


def objective_from_scratch(inputs: Inputs, reading: Reading) -> str:
    """For `train` without a recipe. All but an event table is taken as text."""
    text, events = (_OBJECTIVES["decoder"][holds] for holds in (_DOCUMENTS, _EVENTS))
    for folder in stores_in(inputs)[:1]:
        return events if read_index(folder).schema == schema_of(events).name else text
    try:
        source = find_sources(inputs, reading, "documents", quiet=True)[0]
        file = examine(source, reading)
    except UserError:  # Its own reader says what is wrong.
        return text
    readings = _as_events(file, reading)
    if readings[1:]:
        raise _ambiguous(readings, _OBJECTIVES["decoder"], f" of {source}")
    return events if readings else text


def _ambiguous(readings: Sequence[_Reading], objectives: dict[str, str], of: str = "") -> UserError:
    options = (f"as {x.where}{of} (--recipe {objectives[x.holds]})" for x in readings)
    return UserError(f"The data can be read {', or '.join(options)}. Choose with --recipe.")


def _as_events(file: DataFile, reading: Reading) -> list[_Reading]:
    """If it is an event table: that reading, and any other. Reviews have a user and an item too."""
    events = _Reading(_EVENTS, "the events")
    if reading.user_field or reading.item_field or reading.time_field:
        return [events]
    if reading.text_field or reading.input_field or reading.output_field:
        return []
    sample = sample_of(file)
    names = names_in(sample)
    if not (user_in(names) and (item := item_in(names))):
        return []
    text = guess_text_field(sample)
    words = [len(str(record.get(text or "") or "").split()) for record in sample]
    if not text or (sum(words) < _PROSE_WORDS * len(words) and not fields.is_usual_name(text)):
        return [events]
    if text == item or fields.is_usual_name(text) or not times_in(names):
        return []
    return [events, _Reading(_DOCUMENTS, f'the text in "{text}"')]


def scoring_objective(
    inputs: Inputs, reading: Reading, own: Sequence[str], named: Sequence[str | None]
) -> str:
    """For `eval`. `own` are those that the model could have, with that of its training first, and
    `named` are the fields that it remembers. Only a decoder is scored by the data's schema.
    """
    objectives = _OBJECTIVES["decoder"]
    if own[0] == objectives[_EVENTS]:
        return own[0]
    if own[0] == "mlm":  # Its vectors can be scored too.
        with suppress(UserError):
            return (
                "embed" if for_encoder(_first_file(inputs, reading), reading) == "embed" else own[0]
            )
    if own[0] not in objectives.values():
        is_named = reading.input_field or reading.output_field
        return next((x for x in own if is_named and schema_of(x).has_named_fields), own[0])
    try:
        readings = _readings(inputs, reading, named, translates=own[0] == objectives[_REPLIES])
        readings = [found for found in readings if found.holds != _EVENTS]
    except UserError:  # Its own reader says what is wrong.
        return own[0]
    if not readings:
        return objectives[_DOCUMENTS]
    wanted = _DOCUMENTS if own[0] == objectives[_DOCUMENTS] else _REPLIES
    chosen = next((found for found in readings if found.holds == wanted), readings[0])
    if others := [found.where for found in readings if found is not chosen]:
        flags = "--input-field and --output-field" if wanted == _DOCUMENTS else "--text-field"
        say(f"Scoring {chosen.where}, and not {others[0]}. {flags} would change that.")
    return objectives[chosen.holds]


def _first_file(inputs: Inputs, reading: Reading) -> DataFile:
    return examine(find_sources(inputs, reading, "documents", quiet=True)[0], reading)


def _of_store(folder: Path, backbone_kind: str) -> str:
    schema = read_index(folder).schema
    for name in objectives_for(backbone_kind):
        if schema_of(name).name == schema:
            return name
    recipes = " or ".join(name for name in OBJECTIVES if schema_of(name).name == schema)
    raise UserError(
        f"{folder}: prepared for --recipe {recipes}, which this model cannot be trained by. "
        "Give the files themselves as the data."
    )


def _readings(
    inputs: Inputs,
    reading: Reading,
    named: Sequence[str | None] = (None, None),
    translates: bool = False,
) -> list[_Reading]:
    """One for each thing that the first files could hold.

    For a model that `translates`, files that are named as parallel text are nothing else.
    """
    found: dict[str, _Reading] = {}
    groups = find_groups(inputs, reading, "documents", quiet=True)
    sources = [source for group in groups for source in group]
    by_name = namesakes(groups, reading)
    for first, second, *_ in (by_name or (candidates(groups, reading) if translates else []))[:1]:
        parallel = _Reading(_REPLIES, f"the parallel text of {first} and {second}")
        if by_name and translates:
            return [parallel]
        if _lines_in(first, reading) == _lines_in(second, reading) > 1:
            found[_REPLIES] = parallel
    files = [examine(source, reading) for source in sources[:: 1 + len(sources) // _FILES]]
    for file in files:
        for holds, where in _of_file(file, reading, named):
            found.setdefault(holds, _Reading(holds, f"{where} of {file.source}"))
    return list(found.values())


def _lines_in(source: Source, reading: Reading) -> int:
    return count_lines(examine(replace(source, format=PARALLEL), reading))


def _of_file(file: DataFile, reading: Reading, named: Sequence[str | None]) -> list[_Reading]:
    is_paired = reading.input_field or reading.output_field
    if file.fault or not file.format:
        return []
    if reading.text_field and not is_paired:
        return [_Reading(_DOCUMENTS, f'the text in "{reading.text_field}"')]
    if events := _as_events(file, reading):
        return events
    sample = sample_of(file)
    names = names_in(sample)
    if preference_in(names) and not reading.output_field:
        return [_Reading(_PREFERENCES, "the preferences")]
    if is_paired:
        return [_Reading(_REPLIES, "the pairs")]
    if not sample:
        lines = [_Reading(_REPLIES, "a prompt and a reply on each line")]
        return [_Reading(_DOCUMENTS, "the text"), *lines * _is_tab_separated(file)]
    if any(named) and all(fields.spelt_in(name, names) for name in named if name):
        return [_Reading(_REPLIES, "the pairs")]
    return _of_records(file, sample)


def _of_records(file: DataFile, sample: Sample) -> list[_Reading]:
    names = names_in(sample)
    if is_one_conversation(file, sample):
        return [_Reading(_REPLIES, "the conversation")]
    replies = []
    if conversation_field(sample) is not None:
        replies = [_Reading(_REPLIES, "the conversations")]
    elif pair := fields.pair_in(names) or (names == ["0", "1"] and names):
        replies = [_Reading(_REPLIES, f'the pairs in "{pair[0]}" and "{pair[1]}"')]
    text = guess_text_field(sample)
    if text and (fields.is_usual_name(text) or text.isdecimal() or not replies):
        return [_Reading(_DOCUMENTS, f'the text in "{text}"'), *replies]
    if not replies:
        raise UserError(
            f"{file.source}: it is not plain what to learn {listed(sample)}. To learn replies, "
            f"{_pair_advice(sample)}. To learn one field as text, pass --text-field."
        )
    return replies


def _pair_advice(sample: Sample) -> str:
    """It spells the flags out only where they would leave no text unread."""
    texts = [name for name in text_fields(sample) if fields.plain(name) not in SYSTEM_NAMES]
    if prompt := first_spelt((x for x, _ in fields.PAIR_NAMES if x in PROMPT_NAMES), texts):
        parts = fields.prompt_parts(prompt, None, tuple(texts))
        others = [name for name in texts if name not in parts]
        example = f" {shlex.quote(others[0])}" if len(others) == 1 else ""
        return f"name their field with --output-field{example}"
    if len(texts) != 2:
        return "name their fields with --input-field and --output-field"
    first, second = map(shlex.quote, texts)
    return f"name their fields, as in --input-field {first} --output-field {second}"


def _is_tab_separated(file: DataFile) -> bool:
    if file.format != "text":
        return False
    with file.text() as stream:
        lines = itertools.islice(filter(str.strip, stream.read(2**16).split("\n")[:-1]), _LINES)
        tabs = [line.strip().count("\t") for line in lines]
    return bool(tabs) and set(tabs) == {1}
