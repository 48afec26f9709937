"""Which fields of some records hold a conversation, a prompt, a reply or a preference."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lmkiln.readers import fields
from lmkiln.readers.messages import CONVERSATION_NAMES, holds_messages, is_reply, messages_of
from lmkiln.readers.text_field import Sample, names_in

PROMPT_NAMES = "prompt", "instruction", "question", "query", "input", *CONVERSATION_NAMES
SYSTEM_NAMES = "system", "system_prompt"
HISTORY, TOOLS = "history", "tools"
LABEL_NAMES = "label", "kto_tag"  # Of KTO's data, where false marks a bad reply.

_REPLY_NAMES = "completion", "output", "response", "answer"
_PREFERENCE_NAMES = [
    ("chosen", "rejected"),
    *[(f"chosen_{name}", f"rejected_{name}") for name in (*_REPLY_NAMES, "reply", "text")],
    *[(f"{name}_chosen", f"{name}_rejected") for name in (*_REPLY_NAMES, "reply", "text")],
    *[("accepted", "rejected"), ("preferred", "rejected"), ("preferred", "dispreferred")],
    ("response_j", "response_k"),  # As the Stack Exchange pairs have it.
]
# Any record may have these, whatever the first ones have.
USUAL_FIELDS = frozenset(
    [*PROMPT_NAMES, *SYSTEM_NAMES, *LABEL_NAMES, *fields.PROMPT_PARTS, HISTORY, TOOLS]
    + [name for pair in (*fields.PAIR_NAMES, *_PREFERENCE_NAMES) for name in pair]
)


@dataclass(frozen=True)
class Layout:
    prompt: str | None = None
    reply: str | None = None
    rejected: str | None = None
    whole: str | None = None  # All the messages. "" is the record itself.
    is_prompt_named: bool = False  # Then no other field is joined to it.

    @property
    def names(self) -> list[str]:
        return list(filter(None, [self.whole, self.prompt, self.reply, self.rejected]))


def conversation_layout(sample: Sample, given: str | None = None) -> Layout | None:
    """The last reply of a conversation may be in a field of its own."""
    whole = conversation_field(sample, given)
    if whole is None:
        return None
    return Layout(whole=whole, reply=first_spelt(_REPLY_NAMES, names_in(sample)))


def usual_layout(sample: Sample, is_preference: bool) -> Layout | None:
    """By the usual names alone."""
    names = names_in(sample)
    if is_preference:
        sides = preference_in(names)
        return Layout(first_spelt(PROMPT_NAMES, names), *sides) if sides else None
    pair = fields.pair_in(names)
    return conversation_layout(sample) or (Layout(*pair) if pair else None)


def preference_in(names: Sequence[str]) -> tuple[str, str] | None:
    """The fields of the chosen reply and of the rejected one."""
    return fields.pair_in(names, _PREFERENCE_NAMES)


def conversation_field(sample: Sample, given: str | None = None) -> str | None:
    """The field that holds whole conversations, or "" if the records are lists of messages."""
    names = names_in(sample)
    if given:
        return given if has_messages(given, sample) and _has_reply(given, sample) else None
    holding = [name for name in names if has_messages(name, sample)]
    if holding and all(name.isdecimal() for name in names):
        return ""
    if pair := fields.pair_in(names):
        holding = [name for name in holding if name not in pair and _has_reply(name, sample)]
        return first_spelt(CONVERSATION_NAMES, holding)
    return first_spelt(CONVERSATION_NAMES, holding) or (holding[0] if len(holding) == 1 else None)


def has_messages(name: str, sample: Sample) -> bool:
    return any(holds_messages(fields.field_value(record, name)) for record in sample)


def first_spelt(usual: Iterable[str], present: Iterable[str]) -> str | None:
    spelt = {fields.plain(name): name for name in present}
    return next((spelt[name] for name in map(fields.plain, usual) if name in spelt), None)


def _has_reply(name: str, sample: Sample) -> bool:
    """A field that holds only prompts may have one message, and perhaps a system prompt."""
    for record in sample:
        try:
            messages = messages_of(fields.field_value(record, name), name, "latin-1")
        except fields.FieldError:
            continue
        if messages and is_reply(messages[-1]):
            return True
    return False
