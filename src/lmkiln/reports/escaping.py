"""Keeps users' text as text, in each format that it is written into."""

import html
import re

from lmkiln.terminal import printable

# What a spreadsheet takes for a formula or for quoting, in full width too.
_NOT_TEXT = re.compile(r"""[\t\r]|\s*[=+\-@"'\uff1d\uff0b\uff0d\uff20]""")
_NEGATIVE_NUMBER = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def for_html(text: str) -> str:
    return html.escape(printable(text))


def for_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", printable(text).replace("\n", " "))


def for_csv(text: str) -> str:
    """For a cell that is quoted where it needs to be, so that only a formula is to be feared."""
    return text if text.lstrip().startswith(("'", '"')) else for_spreadsheet(text)


def for_spreadsheet(text: str) -> str:
    """An apostrophe before it keeps it as text."""
    return f"'{text}" if _NOT_TEXT.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text
