"""The text of web pages, e-books and PDFs, by the libraries of an extra."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from contextlib import closing
from typing import Any, BinaryIO
from urllib.parse import unquote

from lmkiln.readers.compression import HEAD
from lmkiln.readers.decoding import BAD_BYTE, as_text, detect_encoding, not_valid
from lmkiln.readers.records import LARGEST_RECORD

_PAGE_END = re.compile(r"(?i)</(body|html)\s*>")  # Browsers read on after it, and lxml does not.
_TAB = "\ufdd0"  # A noncharacter stands for it, as white space would be collapsed.
_UNSEEN = (
    "//body//*[self::template or self::noscript or self::style or self::script"
    " or @hidden[. != 'until-found']]"
)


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
    page = _PAGE_END.sub("", page)
    if not page.strip():
        return
    parser = html.HTMLParser(encoding="utf-8", huge_tree=True)
    tree = html.document_fromstring(page.encode(), parser)
    for element in tree.xpath(_UNSEEN):
        element.clear(keep_tail=True)
    _flatten_tables(tree)
    text = Inscriptis(tree, ParserConfig(css=CSS_PROFILES["strict"])).get_text()
    text = re.sub(f" ?{_TAB} ?", "\t", text)
    lines = "\n".join(line.rstrip() for line in text.split("\n"))
    yield re.sub(r"\n{3,}", "\n\n", lines).strip("\n") + "\n"


def _flatten_tables(tree: Any) -> None:
    """A row becomes a line, with tabs. inscriptis would pad each cell to its column's width."""
    for row in list(tree.iter("tr")):
        for cell in row.xpath("(td|th)[position() > 1]"):
            tab = row.makeelement("span")
            tab.text = _TAB
            cell.addprevious(tab)
    for element in list(tree.iter("table", "caption", "tr", "td", "th")):
        element.tag = "span" if element.tag in ("td", "th") else "div"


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
                head = page.read(HEAD)
                page.seek(0)
                encoding = detect_encoding(page, head) or "utf-8"  # type: ignore[arg-type]
            with book.open(name) as page:
                yield "\n" * bool(number) + "".join(html_text(page, encoding))  # type: ignore[arg-type]


def _xml(archive: zipfile.ZipFile, name: str) -> Any:
    from lxml import etree

    with archive.open(name) as stream:
        return etree.parse(stream, etree.XMLParser(resolve_entities=False))


def pdf_text(stream: BinaryIO, encoding: str | None) -> Iterator[str]:
    import pypdfium2

    with closing(pypdfium2.PdfDocument(stream)) as document:
        for page in document:
            text = page.get_textpage().get_text_bounded()
            page.close()
            # PDFium marks a hyphen that only breaks a line.
            text = re.sub("[\0\2\ufffe]", "", text.replace("\r\n", "\n"))
            yield text + "\n"
