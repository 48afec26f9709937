"""Records as conversations: lists of messages, pairs of a prompt and a reply, and preferences."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lmkiln.errors import UserError
from lmkiln.readers import fields
from lmkiln.readers.detection import DataFile
from lmkiln.readers.messages import Messages, holds_messages, messages_of, text_in, transcript
from lmkiln.readers.records import Faults
from lmkiln.readers.rows import INSTRUCTION, Row, Rows, json_key
from lmkiln.readers.text_field import Sample, listed, names_in

CHOSEN, REJECTED = "chosen", "rejected"

_CONVERSATION_NAMES = "messages", "conversations", "conversation"
_SYSTEM_NAMES = "system", "system_prompt"
_PROMPT_NAMES = "prompt", "instruction", "question", "query", "input", *_CONVERSATION_NAMES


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
class Layout:
    """The fields that a file's conversations are in."""

    prompt: Sequence[str] = ()  # Their texts are joined, as Alpaca's instruction and input are.
    reply: str | None = None
    rejected: str | None = None
    system: str | None = None
    whole: str | None = None  # All the messages. "" is the record itself.

    @property
    def names(self) -> list[str]:
        return list(
            filter(None, [self.system, self.whole, *self.prompt, self.reply, self.rejected])
        )


@dataclass(frozen=True)
class ConversationRows(Rows):
    """A row's input is its prompt as plain text, and its output is its last reply."""

    def layout(self, file: DataFile) -> Layout:
        reading = self.corpus.reading
        sample = [] if file.is_text or file.fault else list(file.sample().values())
        present = names_in(sample)
        system = _first_spelt(_SYSTEM_NAMES, present)
        given = reading.input_field or (None if self.with_output else reading.text_field)
        whole = None if reading.output_field else conversation_field(sample, given)
        if whole is not None:
            return Layout(whole=whole, system=system)
        names = super().names(file)
        prompt = names.get(INSTRUCTION) or names["--input-field"]
        reply = names.get("--output-field")
        parts = [prompt] if given else _prompt_parts(prompt, present)
        system = None if system in (prompt, reply) else system
        return Layout([x for x in parts if x != reply], reply, system=system)

    def _read(self, file: DataFile, faults: Faults) -> Iterator[Row]:
        if file.is_text:
            yield from self._tab_separated(file, faults)
            return
        layout, encoding = self.layout(file), file.encoding or "utf-8"
        names = [*layout.names, *filter(None, [self.key_field])]
        columns = {part for name in names for part in (name, name.partition(".")[0])}
        for number, record in file.records(faults, columns or None):
            try:
                named = fields.fields_of(record)
                if named is None and self.with_output and not fields.is_null(record):
                    raise fields.FieldError("expected an object, with messages or with a pair.")
                if named is None:
                    named = dict.fromkeys(layout.prompt[:1], record)
                messages, rejected = self._messages(named, layout, encoding)
                key = fields.field_value(named, self.key_field) if self.key_field else None
                key = json_key(key, encoding)
            except fields.FieldError as error:
                faults.bad_record(number, str(error))
                continue
            refuse = functools.partial(faults.bad_record, number)
            if row := self._conversation_row(Conversation(messages, rejected, refuse), key):
                yield row
            else:
                faults.empty_record(number)

    def _tab_separated(self, file: DataFile, faults: Faults) -> Iterator[Row]:
        refuse = functools.partial(faults.bad_record, 0)
        for row in super()._read(file, faults):
            messages = [{"role": "user", "content": row.input}]
            messages += [{"role": "assistant", "content": row.output}] * self.with_output
            yield ConversationRow.of(row, Conversation(messages, [], refuse))

    def _messages(
        self, record: Mapping[str, Any], layout: Layout, encoding: str
    ) -> tuple[Messages, Messages]:
        """The conversation, and any rejected one. Either is empty if a field of it is."""

        def turns(name: str | None, role: str) -> Messages:
            if name is None:
                return []
            value = fields.field_value(record, name)
            if holds_messages(value):
                return messages_of(value, name, encoding)
            text = text_in(value, name, encoding)
            return [{"role": role, "content": text}] if text.strip() else []

        def with_system(messages: Messages) -> Messages:
            is_needed = messages and messages[0]["role"] != "system"
            return turns(layout.system, "system") + messages if is_needed else messages

        if layout.whole is not None:
            value = fields.field_value(record, layout.whole) if layout.whole else [*record.values()]
            is_blank = fields.is_null(value) or (isinstance(value, str) and not value.strip())
            return with_system([] if is_blank else messages_of(value, layout.whole, encoding)), []
        parts = [part for name in layout.prompt if (part := turns(name, "user"))]
        prompt = [message for part in parts for message in part]
        if len(parts) == len(prompt) > 1:
            prompt = [
                {"role": "user", "content": "\n\n".join(x["content"] for x in prompt).strip()}
            ]
        if not self.with_output:
            return with_system(prompt), []
        chosen, rejected = (turns(name, "assistant") for name in (layout.reply, layout.rejected))
        return with_system(_continued(prompt, chosen)), with_system(_continued(prompt, rejected))

    def _conversation_row(self, conversation: Conversation, key: Any) -> Row | None:
        """None if it has nothing to learn."""
        if not self.with_output:
            prompt = _up_to_last(conversation.messages, lambda message: message["role"] == "user")
            row = Row(transcript(prompt), "", key)
            return ConversationRow.of(row, conversation._replace(messages=prompt))
        messages = _up_to_last(conversation.messages, _is_reply)
        if len(messages) < 2:
            return None
        row = Row(transcript(messages[:-1]), messages[-1]["content"], key)
        return ConversationRow.of(row, conversation._replace(messages=messages))


@dataclass(frozen=True)
class PreferenceRows(ConversationRows):
    """A row's output is the chosen reply. Of either conversation, only the last reply is learnt."""

    def layout(self, file: DataFile) -> Layout:
        reading = self.corpus.reading
        if file.fault or not self.with_output:
            return super().layout(file)
        if file.is_text:
            raise UserError(
                f'{file.source}: plain text. Preferences are records with "chosen" and "rejected".'
            )
        sample = list(file.sample().values())
        present = names_in(sample)
        chosen = reading.output_field or fields.spelt_in(CHOSEN, present) or CHOSEN
        rejected = fields.spelt_in(REJECTED, present) or REJECTED
        for name in filter(None, (reading.input_field, chosen, rejected)):
            if sample and not any(fields.has_field(record, name) for record in sample):
                raise UserError(
                    f'{file.source}: no "{name}" field {listed(sample)}. A preference has a '
                    'prompt, "chosen" and "rejected".'
                )
        remembered = [first for first, _ in self.usual_names[:1] if first != "input"]
        usual = _first_spelt([*remembered, *_PROMPT_NAMES], present)
        prompt = _prompt_parts(usual, present) if usual else []
        prompt = [reading.input_field] if reading.input_field else prompt
        if sample and not (prompt or _has_messages(chosen, sample)):
            raise UserError(
                f'{file.source}: no "prompt" field {listed(sample)}. Name it with --input-field.'
            )
        return Layout(prompt, chosen, rejected, _first_spelt(_SYSTEM_NAMES, present))

    def _conversation_row(self, conversation: Conversation, key: Any) -> Row | None:
        if not self.with_output:
            return super()._conversation_row(conversation, key)
        sides = conversation.messages, conversation.rejected
        if not all(len(side) > 1 and _is_reply(side[-1]) for side in sides):
            return None
        chosen, rejected = ([*_unlearnt(side[:-1]), side[-1]] for side in sides)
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
                if _is_reply(messages[turn]):
                    yield Row(transcript(messages[:turn]), messages[turn]["content"], row.key)
            yield row

    def has_messages(self, file: DataFile) -> bool:
        sample = [] if file.is_text or file.fault else list(file.sample().values())
        if not any(holds_messages(value) for record in sample for value in record.values()):
            return False
        layout = self.layout(file)
        return layout.whole is not None or any(_has_messages(x, sample) for x in layout.names)


def conversation_field(sample: Sample, given: str | None = None) -> str | None:
    """The field that holds whole conversations, or "" if the records are lists of messages."""
    names = names_in(sample)
    if given:
        return given if _has_messages(given, sample) and _has_reply(given, sample) else None
    holding = [name for name in names if _has_messages(name, sample)]
    if holding and all(name.isdecimal() for name in names):
        return ""
    if pair := fields.pair_in(names):
        holding = [name for name in holding if name not in pair and _has_reply(name, sample)]
        return _first_spelt(_CONVERSATION_NAMES, holding)
    return _first_spelt(_CONVERSATION_NAMES, holding) or (holding[0] if len(holding) == 1 else None)


def with_fields_first(rows: Rows, input_field: str | None, output_field: str | None) -> Rows:
    """The fields that a model was trained on are the likeliest."""
    own = [(input_field or x, output_field or y) for x, y in rows.usual_names]
    return replace(rows, usual_names=list(dict.fromkeys([*own, *rows.usual_names])))


def _has_messages(name: str, sample: Sample) -> bool:
    return any(holds_messages(fields.field_value(record, name)) for record in sample)


def _has_reply(name: str, sample: Sample) -> bool:
    """A field that holds only prompts may have one message, and perhaps a system prompt."""
    for record in sample:
        try:
            messages = messages_of(fields.field_value(record, name), name, "latin-1")
        except fields.FieldError:
            continue
        if messages and _is_reply(messages[-1]):
            return True
    return False


def _first_spelt(usual: Sequence[str], present: Sequence[str]) -> str | None:
    return next(filter(None, (fields.spelt_in(name, present) for name in usual)), None)


def _prompt_parts(prompt: str, present: Sequence[str]) -> list[str]:
    """Alpaca has an instruction and an input; Dolly and SQuAD have a context as well."""
    is_alpaca = fields.plain(prompt) in ("instruction", "input")
    usual = ["instruction", "input", "context"] if is_alpaca else [prompt, "context"]
    found = filter(None, (fields.spelt_in(name, present) for name in usual))
    return list(dict.fromkeys(found if prompt in present else [prompt]))


def _continued(prompt: Messages, reply: Messages) -> Messages:
    """A reply that begins with another role's turn repeats the prompt."""
    if reply and reply[0]["role"] != "assistant":
        return reply
    return [*_unlearnt(prompt), *reply] if prompt and reply else []


def _unlearnt(messages: Messages) -> Messages:
    return [x | {"weight": 0} if x["role"] == "assistant" else x for x in messages]


def _is_reply(message: Mapping[str, Any]) -> bool:
    is_assistants = message["role"] == "assistant" and message.get("weight", 1)
    return bool(is_assistants and message["content"].strip())


def _up_to_last(messages: Messages, test: Callable[[Mapping[str, Any]], bool]) -> Messages:
    return messages[
        : max((n + 1 for n, message in enumerate(messages) if test(message)), default=0)
    ]
