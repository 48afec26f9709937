"""Records as conversations: lists of messages, pairs of a prompt and a reply, and preferences."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lmkiln.errors import UserError
from lmkiln.readers import fields
from lmkiln.readers.detection import DataFile
from lmkiln.readers.layout import (
    HISTORY,
    PROMPT_NAMES,
    USUAL_FIELDS,
    Layout,
    conversation_field,
    conversation_layout,
    first_spelt,
    has_messages,
    preference_in,
    usual_layout,
)
from lmkiln.readers.messages import (
    Messages,
    dialogue_in,
    history_in,
    holds_messages,
    is_message,
    is_reply,
    transcript,
)
from lmkiln.readers.records import Faults
from lmkiln.readers.rows import Row, Rows, json_key, sample_of
from lmkiln.readers.text_field import Sample, listed, names_in
from lmkiln.readers.turns import conversations_in, is_marked_bad, unlearnt

_MARKED_BAD = "records whose label is false are left out.", "Their replies are bad examples."


class Conversation(NamedTuple):
    messages: (
        Messages  # Up to the last reply; for rows without outputs, up to the user's last turn.
    )
    rejected: Messages  # Of a preference: the same prompt, with the worse reply.
    refuse: Callable[[str], None]  # Reports its record as bad, for a reason.


class ConversationRow(Row):
    conversation: Conversation

    @classmethod
    def of(cls, row: Row, conversation: Conversation) -> "ConversationRow":
        made = cls(*row)
        made.conversation = conversation
        return made


def conversation_of(row: Row) -> Conversation:
    """Of a row that `ConversationRows` has read."""
    assert isinstance(row, ConversationRow)
    return row.conversation


@dataclass(frozen=True)
class ConversationRows(Rows):
    """A row's input is its prompt as plain text, and its output is its last reply."""

    def layout(self, file: DataFile) -> Layout:
        """That of its first records."""
        sample = sample_of(file)
        given, reply = self.given(file)
        if not (given or reply) and is_one_conversation(file, sample):
            return Layout(whole="")
        if not reply and (layout := conversation_layout(sample, given)):
            return layout
        is_paired = given or first_spelt((x for x, _ in self.usual_names), names_in(sample))
        has_reply = reply and any(fields.has_field(record, reply) for record in sample)
        if has_reply and not is_paired and (prompt := conversation_field(sample)):
            return Layout(prompt, reply, is_prompt_named=True)
        names = super().names(file)
        reply = names.get("--output-field", reply)
        return Layout(names["--input-field"], reply, is_prompt_named=bool(given))

    def _read(self, file: DataFile, faults: Faults) -> Iterator[Row]:
        if file.is_text:
            yield from self._tab_separated(file, faults)
            return
        layout, encoding = self.layout(file), file.encoding or "utf-8"
        sample, is_named = sample_of(file), any(self.given(file))
        usual = [name for name in names_in(sample) if fields.plain(name) in USUAL_FIELDS]
        names = [*layout.names, *filter(None, [self.key_field]), *usual]
        columns = {part for name in names for part in (name, name.partition(".")[0])}
        records = file.records(faults, None if layout.whole == "" else columns)
        if layout.whole == "" and is_one_conversation(file, sample):
            records = iter([(0, [message for _, message in records])])
        has_rows = False
        for number, record in records:
            try:
                named = fields.fields_of(record)
                if named is None and self.with_output and not fields.is_null(record):
                    raise fields.FieldError("expected an object, with messages or with a pair.")
                if named is None:
                    named = {layout.prompt: record} if layout.prompt else {}
                own = layout if is_named else _own_layout(named, layout)
                if self.with_output and is_marked_bad(named, own):
                    faults.remarks = list(dict.fromkeys([*faults.remarks, _MARKED_BAD]))
                    continue
                messages, rejected = conversations_in(named, own, encoding, self.with_output)
                key = fields.field_value(named, self.key_field) if self.key_field else None
                key = json_key(key, encoding)
            except fields.FieldError as error:
                faults.bad_record(number, str(error))
                continue
            refuse = functools.partial(faults.bad_record, number)
            if row := self._conversation_row(Conversation(messages, rejected, refuse), key):
                has_rows = True
                yield row
            else:
                faults.empty_record(number)
        if _MARKED_BAD in faults.remarks and not has_rows:
            faults.no_document("every reply has the label false, so none is to be learnt.", False)

    def _tab_separated(self, file: DataFile, faults: Faults) -> Iterator[Row]:
        refuse = functools.partial(faults.bad_record, 0)
        for row in super()._read(file, faults):
            messages = [{"role": "user", "content": row.input}]
            messages += [{"role": "assistant", "content": row.output}] * self.with_output
            yield ConversationRow.of(row, Conversation(messages, [], refuse))

    def _conversation_row(self, conversation: Conversation, key: Any) -> Row | None:
        """None if it has nothing to learn."""
        if not self.with_output:
            prompt = _up_to_last(conversation.messages, lambda message: message["role"] == "user")
            row = Row(transcript(prompt), "", key)
            return ConversationRow.of(row, conversation._replace(messages=prompt))
        messages = _up_to_last(conversation.messages, is_reply)
        if len(messages) < 2:
            return None
        row = Row(transcript(messages[:-1]), messages[-1]["content"], key)
        return ConversationRow.of(row, conversation._replace(messages=messages))


@dataclass(frozen=True)
class PreferenceRows(ConversationRows):
    """A row's output is the chosen reply. Of either conversation, only the last reply is learnt."""

    def layout(self, file: DataFile) -> Layout:
        if file.fault or not self.with_output:
            return super().layout(file)
        if file.is_text:
            raise UserError(
                f'{file.source}: plain text. Preferences are records with "chosen" and "rejected".'
            )
        sample = sample_of(file)
        present = names_in(sample)
        chosen, rejected = preference_in(present) or ("chosen", "rejected")
        chosen = self.corpus.reading.output_field or chosen
        given, _ = self.given(file)
        for name in filter(None, (given, chosen, rejected)):
            if sample and not any(fields.has_field(record, name) for record in sample):
                raise UserError(
                    f'{file.source}: no "{name}" field {listed(sample)}. A preference has a '
                    'prompt, "chosen" and "rejected".'
                )
        prompt = given or first_spelt(PROMPT_NAMES, present)
        has_dialogues = any(dialogue_in(fields.field_value(record, chosen)) for record in sample)
        if sample and not (prompt or has_dialogues or has_messages(chosen, sample)):
            raise UserError(
                f'{file.source}: no "prompt" field {listed(sample)}. Name it with --input-field.'
            )
        return Layout(prompt, chosen, rejected, is_prompt_named=bool(given))

    def _conversation_row(self, conversation: Conversation, key: Any) -> Row | None:
        if not self.with_output:
            return super()._conversation_row(conversation, key)
        sides = conversation.messages, conversation.rejected
        if not all(len(side) > 1 and is_reply(side[-1]) for side in sides):
            return None
        chosen, rejected = ([*unlearnt(side[:-1]), side[-1]] for side in sides)
        return super()._conversation_row(Conversation(chosen, rejected, conversation.refuse), key)


@dataclass(frozen=True)
class PairRows(ConversationRows):
    """Pairs as `Rows` reads them. Of a conversation, each reply with the turns before it."""

    def _read(self, file: DataFile, faults: Faults) -> Iterator[Row]:
        if not self.has_messages(file):
            yield from Rows._read(self, file, faults)
            return
        for row in super()._read(file, faults):
            messages = conversation_of(row).messages
            for turn in range(1, len(messages) - 1) if self.with_output else ():
                if is_reply(messages[turn]):
                    yield Row(transcript(messages[:turn]), messages[turn]["content"], row.key)
            yield row

    def has_messages(self, file: DataFile) -> bool:
        """Or anything else that only the reader of conversations understands."""
        sample = sample_of(file)
        if not any(self.given(file)) and is_one_conversation(file, sample):
            return True
        if any(map(_has_history_or_label, sample)):
            return True
        if not any(holds_messages(value) for record in sample for value in record.values()):
            return False
        layout = self.layout(file)
        return layout.whole is not None or any(has_messages(x, sample) for x in layout.names)


def is_one_conversation(file: DataFile, sample: Sample) -> bool:
    """Whether it is a JSON array of messages."""
    return file.format == "json" and len(sample) > 1 and all(map(is_message, sample))


def with_fields_first(rows: Rows, input_field: str | None, output_field: str | None) -> Rows:
    """The fields that were named for training are read as they were then, where a file has them."""
    own = [(input_field or x, output_field or y) for x, y in rows.usual_names]
    usual = list(dict.fromkeys([*own, *rows.usual_names]))
    return replace(rows, usual_names=usual, remembered=(input_field, output_field))


def _own_layout(record: Mapping[str, Any], layout: Layout) -> Layout:
    """A file that was joined from several may spell each record in another way."""
    main = layout.whole or layout.prompt
    has_main = not (main and fields.is_blank(fields.field_value(record, main)))
    has_reply = layout.whole or not layout.reply or fields.has_field(record, layout.reply)
    if has_main and has_reply:
        return layout
    filled = {name: value for name, value in record.items() if not fields.is_blank(value)}
    found = usual_layout([filled], is_preference=bool(layout.rejected))
    if found is None and layout.whole:  # A prompt alone, for `predict`.
        found = Layout(first_spelt(PROMPT_NAMES, filled))
    return found or layout


def _has_history_or_label(record: Mapping[str, Any]) -> bool:
    pair = fields.pair_in(record)
    if pair is None or is_marked_bad(record, Layout(*pair)):
        return pair is not None
    try:
        return bool(history_in(fields.field_value(record, HISTORY), HISTORY, "latin-1"))
    except fields.FieldError:
        return True


def _up_to_last(messages: Messages, test: Callable[[Mapping[str, Any]], bool]) -> Messages:
    return messages[
        : max((n + 1 for n, message in enumerate(messages) if test(message)), default=0)
    ]
