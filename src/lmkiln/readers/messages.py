"""A field's value as a list of messages, each with a "role" and a "content"."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lmkiln.readers import fields

Messages = list[dict[str, Any]]

CONVERSATION_NAMES = "messages", "conversations", "conversation"

_KEYS = ("role", "content"), ("from", "value")  # OpenAI's, and ShareGPT's.
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot"], "assistant"),
}
_REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
_MEDIA = re.compile("image|audio|video|file|document")  # In the type of a message's part.
_PRINTED = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_PRINTED_ROLE = re.compile(rf"""["'](?:role|from)["']\s*:\s*["'](?i:{"|".join(_ROLES)})["']""")
_PRINTED_TURNS = re.compile(r"""\s*\[\s*[\[(]\s*["']""")
# Text in quotes, or NumPy's ways: two objects with no comma between them, and array(...).
_STRING_OR_NUMPY = re.compile(
    r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|(\}\s+(?=\{))|array(?=\()|,\s*dtype=object""",
    re.DOTALL,
)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # As in Anthropic's HH-RLHF.


def holds_messages(value: Any) -> bool:
    """One message or a list of them, which a table's cell has as JSON or as Python prints it."""
    if not isinstance(value, str):
        first = _first(value)
        return isinstance(first, dict) and any(role in first for role, _ in _KEYS)
    if not (_PRINTED.match(value) and _PRINTED_ROLE.search(value)):
        return False
    try:
        return is_message(_first(_parsed(value, "")))
    except fields.FieldError:  # A list that was cut short, which `messages_of` reports.
        return value.lstrip().startswith("[")


def has_message_keys(item: Any) -> bool:
    return isinstance(item, dict) and any(role in item and text in item for role, text in _KEYS)


def is_message(item: Any) -> bool:
    return has_message_keys(item) and any(str(item.get(x)).lower() in _ROLES for x, _ in _KEYS)


def is_reply(message: Mapping[str, Any]) -> bool:
    is_assistants = message["role"] == "assistant" and message.get("weight", 1)
    return bool(is_assistants and message["content"].strip())


def dialogue_in(value: Any) -> Messages:
    """The turns of a text that begins with "Human:" and has an "Assistant:". Else none."""
    if not (isinstance(value, str) and value.lstrip().startswith("Human:")):
        return []
    _, *pieces = _SPEAKER.split(value)
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    messages = [{"role": _ROLES[who.lower()], "content": text} for who, text in turns]
    return messages if "Assistant" in pieces[::2] else []


def history_in(value: Any, name: str, encoding: str) -> Messages:
    """Earlier turns, as messages or as LLaMA-Factory's [prompt, reply] pairs. Else none."""
    if holds_messages(value):
        return messages_of(value, name, encoding)
    if isinstance(value, str) and _PRINTED_TURNS.match(value):
        value = _parsed(value, name)
    if not isinstance(value, list) or not all(map(_is_exchange, value)):
        return []
    return [
        {"role": role, "content": text_in(text, name, encoding)}
        for pair in value
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def messages_of(value: Any, name: str, encoding: str) -> Messages:
    """Raises `FieldError` for anything else."""
    if isinstance(value, str):
        value = _parsed(value, name)
    items = value if isinstance(value, list) else [value]
    return [_message(item, name, encoding) for item in items]


def transcript(messages: Sequence[dict[str, Any]]) -> str:
    """As plain text, for a model that has no chat template. A single turn needs no label."""
    if len(messages) == 1:
        return str(messages[0]["content"])
    return "\n\n".join(f"{x['role'].capitalize()}: {x['content']}" for x in messages)


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list) and value else value


def _is_exchange(item: Any) -> bool:
    return isinstance(item, list | tuple) and list(map(type, item)) == [str, str]


def _parsed(text: str, name: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        python = _STRING_OR_NUMPY.sub(lambda x: x[1] or ("}, " if x[2] else ""), text.strip())
        return ast.literal_eval(python)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise fields.FieldError(
            f'"{name}" is not a whole list of messages, in JSON or in Python. '
            "A spreadsheet may have cut it short."
        ) from error


def _message(item: Any, name: str, encoding: str) -> dict[str, Any]:
    keys = next((x for x in _KEYS if isinstance(item, dict) and item.get(x[0]) is not None), None)
    if keys is None or keys[1] not in item:
        raise fields.FieldError(
            f'"{name}" holds {repr(item)[:40]}. Expected messages with "role" and "content", '
            'or with "from" and "value".'
        )
    role, content = (item[key] for key in keys)
    if item.get("tool_calls") or item.get("function_call"):
        raise fields.FieldError(f'"{name}" has a tool call. Write it as text, in "content".')
    if str(role).lower() not in _ROLES:
        raise fields.FieldError(
            f'"{name}" has the role {str(role)[:40]!r}. Expected system, user or assistant.'
        )
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict) and _MEDIA.search(kind := str(part.get("type"))):
            raise fields.FieldError(
                f'"{name}" has a part of type {kind[:40]!r}. Only text is read.'
            )
    text = text_in(content, name, encoding)
    reasoning = next(filter(None, map(item.get, _REASONING_KEYS)), None)
    if isinstance(reasoning, str) and "</think>" not in text:  # As Qwen3 and DeepSeek-R1 write it.
        text = f"<think>\n{text_in(reasoning, name, encoding).strip()}\n</think>\n\n{text}"
    message: dict[str, Any] = {"role": _ROLES[str(role).lower()], "content": text}
    return message | {"weight": 0} if item.get("weight") == 0 else message


def text_in(value: Any, name: str, encoding: str) -> str:
    """A null is a blank text. A number or a truth value is what a spreadsheet made of one."""
    if type(value) is str and value.isascii():
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    text = fields.content(str(value) if isinstance(value, bool) else value, name, encoding)
    if not isinstance(text, str):
        raise fields.FieldError(f'"{name}" holds a list of numbers. Expected text or messages.')
    return text
