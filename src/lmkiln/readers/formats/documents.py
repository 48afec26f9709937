"""The text of web pages, e-books, Word documents and PDFs, by the libraries of an extra."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from contextlib import closing
from typing import Any, BinaryIO
from urllib.parse import unquote

from lmkiln.readers.decoding import BAD_BYTE, as_text, detect_encoding, not_valid
from lmkiln.readers.records import LARGEST_RECORD


def html_text(stream: BinaryIO, encoding: str | None) -> Iterator[str]:
    from inscriptis import Inscriptis
    from inscriptis.css_profiles import CSS_PROFILES
    from inscriptis.model.config import ParserConfig
    from lxml import html

    assert encoding
    page = as_text(stream, encoding).read(LARGEST_RECORD + 1)
    if len(page) > LARGEST_RECORD:
        raise ValueError(f"the limit for a page is {LARGEST_RECORD:,} characters")
    if BAD_BYTE in page:
        raise ValueError(not_valid(encoding).removesuffix("."))
    if not page.strip():
        return
    parser = html.HTMLParser(encoding="utf-8", huge_tree=True)
    tree = html.document_fromstring(page.encode(), parser)
    text = Inscriptis(tree, ParserConfig(css=CSS_PROFILES["strict"])).get_text()
    lines = "\n".join(line.rstrip() for line in text.split("\n"))
    yield re.sub(r"\n{3,}", "\n\n", lines).strip("\n") + "\n"


def epub_text(stream: BinaryIO, encoding: str | None) -> Iterator[str]:
    """Its chapters, in reading order."""
    with zipfile.ZipFile(stream) as book:
        path = _xml(book, "META-INF/container.xml").find(".//{*}rootfile").get("full-path")
        package = _xml(book, path)
        items = {item.get("id"): item for item in package.iterfind(".//{*}item")}
        spine = dict.fromkeys(item.get("idref") for item in package.iterfind(".//{*}itemref"))
        is_locked = "META-INF/rights.xml" in book.namelist()
        if is_locked and "META-INF/encryption.xml" in book.namelist():
            raise ValueError("it is protected by DRM")
        chapters = (items[key] for key in spine if "nav" not in items[key].get("properties", ""))
        pages = (item.get("href") for item in chapters if "html" in item.get("media-type", "html"))
        for number, href in enumerate(dict.fromkeys(pages)):
            name = posixpath.normpath(posixpath.join(posixpath.dirname(path), unquote(href)))
            with book.open(name) as page:
                encoding = detect_encoding(page) or "utf-8"  # type: ignore[arg-type]
            with book.open(name) as page:
                yield "\n" * bool(number) + "".join(html_text(page, encoding))  # type: ignore[arg-type]


def _xml(archive: zipfile.ZipFile, name: str) -> Any:
    from lxml import etree

    with archive.open(name) as stream:
        return etree.parse(stream, etree.XMLParser(resolve_entities=False))


def docx_text(stream: BinaryIO, encoding: str | None) -> Iterator[str]:
    """Its paragraphs, with an empty line between two. A table's row is a line, with tabs."""
    import docx

    blocks = filter(str.strip, map(_block_text, docx.Document(stream).iter_inner_content()))
    for number, text in enumerate(blocks):
        yield "\n" * bool(number) + text + "\n"


def _block_text(block: Any) -> str:
    if not hasattr(block, "rows"):
        return str(block.text)
    # A merged cell is listed once for each column that it spans.
    rows = ({cell._tc: _cell_text(cell) for cell in row.cells} for row in block.rows)
    return "\n".join("\t".join(cells.values()) for cells in rows)


def _cell_text(cell: Any) -> str:
    return "\n".join(filter(None, map(_block_text, cell.iter_inner_content())))


def pdf_text(stream: BinaryIO, encoding: str | None) -> Iterator[str]:
    import pypdfium2

    with closing(pypdfium2.PdfDocument(stream)) as document:
        for page in document:
            text = page.get_textpage().get_text_bounded()
            page.close()
            # PDFium marks a hyphen that only breaks a line.
            text = re.sub("[\0\2\ufffe]", "", text.replace("\r\n", "\n"))
            yield text + "\n"
