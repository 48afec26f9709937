"""A field's value as a list of messages, each with a "role" and a "content"."""

import ast
import json
import re
from collections.abc import Sequence
from typing import Any

from lmkiln.readers import fields

Messages = list[dict[str, Any]]

_KEYS = ("role", "content"), ("from", "value")  # OpenAI's, and ShareGPT's.
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot"], "assistant"),
}
_PRINTED = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from|value)["']\s*:""")
# Text in quotes, or two objects with no comma between them, as NumPy prints an array.
_STRING_OR_GAP = re.compile(r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|\}\s+(?=\{)""", re.DOTALL)


def holds_messages(value: Any) -> bool:
    """One message or a list of them, which a table's cell has as JSON or as Python prints it."""
    if isinstance(value, str):
        return bool(_PRINTED.match(value)) and bool(re.search(r"""["'](role|from)["']""", value))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(role in first for role, _ in _KEYS)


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


def _parsed(text: str, name: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        return ast.literal_eval(_STRING_OR_GAP.sub(lambda x: x[1] or "}, ", text.strip()))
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
    message: dict[str, Any] = {
        "role": _ROLES[str(role).lower()],
        "content": text_in(content, name, encoding),
    }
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
