"""One record's fields as the turns of a conversation."""

import re
from collections.abc import Mapping
from typing import Any

from lmkiln.readers import fields
from lmkiln.readers.layout import HISTORY, LABEL_NAMES, SYSTEM_NAMES, TOOLS, Layout, first_spelt
from lmkiln.readers.messages import (
    Messages,
    dialogue_in,
    history_in,
    holds_messages,
    messages_of,
    text_in,
)

_PRINTED_TOOLS = re.compile(r"\s*\[\s*\{")


def conversations_in(
    record: Mapping[str, Any], layout: Layout, encoding: str, with_output: bool
) -> tuple[Messages, Messages]:
    """The conversation, and any rejected one. Either is empty if a field of it is."""
    others = {name: value for name, value in record.items() if name not in layout.names}
    if _PRINTED_TOOLS.match(str(fields.field_value(others, TOOLS))):
        raise fields.FieldError(f'it has "{TOOLS}". Describe them as text, in the system prompt.')

    def turns(name: str | None, role: str) -> Messages:
        if name is None:
            return []
        value = fields.field_value(record, name)
        if holds_messages(value):
            return messages_of(value, name, encoding)
        text = text_in(value, name, encoding)
        if layout.rejected and (dialogue := dialogue_in(text)):
            return dialogue
        return [{"role": role, "content": text}] if text.strip() else []

    def completed(messages: Messages) -> Messages:
        if not messages:
            return []
        system = turns(first_spelt(SYSTEM_NAMES, others), "system")
        if messages[0]["role"] == "system":
            system, messages = messages[:1], messages[1:]
        history = history_in(fields.field_value(others, HISTORY), HISTORY, encoding)
        return system + (messages if messages[: len(history)] == history else history + messages)

    if layout.whole is not None:
        value = fields.field_value(record, layout.whole) if layout.whole else [*record.values()]
        messages = [] if fields.is_blank(value) else messages_of(value, layout.whole, encoding)
        if with_output and messages and messages[-1]["role"] == "user":
            messages = _continued(messages, turns(layout.reply, "assistant")) or messages
        return completed(messages), []
    names = [layout.prompt]
    if layout.prompt and not layout.is_prompt_named:
        names = [*fields.prompt_values(record, layout.prompt, layout.reply)]
    parts = [part for name in names if (part := turns(name, "user"))]
    prompt = [message for part in parts for message in part]
    if len(parts) == len(prompt) > 1:
        prompt = [{"role": "user", "content": "\n\n".join(x["content"] for x in prompt).strip()}]
    if not with_output:
        return completed(prompt), []
    chosen, rejected = (turns(name, "assistant") for name in (layout.reply, layout.rejected))
    return completed(_continued(prompt, chosen)), completed(_continued(prompt, rejected))


def is_marked_bad(record: Mapping[str, Any], layout: Layout) -> bool:
    """As KTO's data marks a conversation or a completion that is not to be imitated."""
    if layout.rejected or (
        layout.whole is None and fields.plain(layout.reply or "") != "completion"
    ):
        return False
    name = first_spelt(LABEL_NAMES, record)
    return name is not None and str(record[name]).lower() == "false"


def unlearnt(messages: Messages) -> Messages:
    return [x | {"weight": 0} if x["role"] == "assistant" else x for x in messages]


def _continued(prompt: Messages, reply: Messages) -> Messages:
    """A reply that begins with another role's turn repeats the prompt. One that the prompt ends
    with is replaced, or the model would see an answer before it gives its own.
    """
    if reply and reply[0]["role"] != "assistant":
        return reply
    if prompt[1:] and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
    return [*unlearnt(prompt), *reply] if prompt and reply else []
