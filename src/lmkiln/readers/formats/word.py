"""The text of a Word document, as it reads with its tracked changes accepted.

python-docx opens the file. Its own `Paragraph.text` leaves out whatever is in an insertion, a
content control, a field or a text box.
"""

from collections.abc import Container, Iterator
from typing import Any, BinaryIO

_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# Deleted text, a paragraph's tab stops, and the reading aids over characters.
_NOT_TEXT = "del", "moveFrom", "pPr", "rt"


def docx_text(stream: BinaryIO, encoding: str | None) -> Iterator[str]:
    """Its paragraphs and then its notes, with an empty line between two."""
    import docx
    from docx.oxml.parser import parse_xml

    document = docx.Document(stream)
    roots = [document.element]
    for relation in document.part.rels.values():
        if relation.reltype.endswith(("/footnotes", "/endnotes")):
            roots.append(parse_xml(relation.target_part.blob))
    blocks = (block for root in roots for block in _blocks(root))
    for number, text in enumerate(filter(str.strip, blocks)):
        yield "\n" * bool(number) + text + "\n"


def _blocks(parent: Any) -> Iterator[str]:
    """A table's row is a line, with tabs. A text box follows the paragraph that it is set in."""
    for name, block in _visible(parent, ("p", "tbl")):
        if name == "tbl":
            yield "\n".join(_row_text(row) for _, row in _visible(block, ("tr",)))
            continue
        parts = list(_visible(block, ("t", "txbxContent", *_CHARACTERS)))
        yield "".join(x.text or "" if tag == "t" else _CHARACTERS.get(tag, "") for tag, x in parts)
        for tag, box in parts:
            if tag == "txbxContent":
                yield from _blocks(box)


def _row_text(row: Any) -> str:
    return "\t".join("\n".join(filter(None, _blocks(cell))) for _, cell in _visible(row, ("tc",)))


def _visible(parent: Any, names: Container[str]) -> Iterator[tuple[str, Any]]:
    """The outermost elements that have those names, whatever they are wrapped in."""
    for child in parent.iterchildren("{*}*"):
        name = child.tag.rpartition("}")[2]
        if name in names:
            yield name, child
        elif not _is_hidden(name, child):
            yield from _visible(child, names)


def _is_hidden(name: str, element: Any) -> bool:
    if name == "Choice":  # Its fallback has the same text.
        return element.getparent().find("{*}Fallback") is not None
    if name == "r" and (vanish := element.find("{*}rPr/{*}vanish")) is not None:
        return not {"0", "false", "off"} & set(vanish.values())
    return name in _NOT_TEXT
