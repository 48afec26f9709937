"""Web pages, e-books, Word documents and PDFs."""

import io
import zipfile

import docx
import pytest
from docx.opc.constants import CONTENT_TYPE, RELATIONSHIP_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part

from lmkiln import UserError

TEXTS = ["The lid came loose.", "It hums at night."]
PAGE = (
    "<!DOCTYPE html><html><head><style>p {color: red}</style><script>go()</script></head>"
    "<body><p>The <b>l</b>id came\n loose.</p><!-- no --><p>It&#32;hums at night.</p></body></html>"
)


def word():
    document = docx.Document()
    document.add_paragraph(TEXTS[0])
    document.add_table(1, 1).cell(0, 0).add_table(1, 1).cell(0, 0).text = TEXTS[1]
    document.save(stream := io.BytesIO())
    return stream.getvalue()


def book():
    items = "".join(
        f'<item id="{x}" href="{x}%20.xhtml" media-type="application/xhtml+xml"/>' for x in "ab"
    )
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/epub+zip")
        archive.writestr(
            "META-INF/container.xml", '<c xmlns="x"><rootfile full-path="O/p.opf"/></c>'
        )
        spine = '<itemref idref="b"/><itemref idref="a"/>'
        archive.writestr("O/p.opf", f'<package xmlns="y">{items}{spine}</package>')
        for name, text in zip("ba", TEXTS, strict=True):
            head = '<?xml version="1.0" encoding="utf-8"?><html><head><title/></head>'
            page = f"{head}<body><p>{text}</p></body></html>"
            archive.writestr(f"O/{name} .xhtml", page)
    return stream.getvalue()


def pdf(lines=TEXTS):
    drawing = "BT /F 12 Tf 20 200 Td 14 TL " + " ".join(f"({line}) '" for line in lines) + " ET"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        "<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 300]/Contents 4 0 R"
        "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>",
        f"<</Length {len(drawing)}>>stream\n{drawing}\nendstream",
    ]
    body = "".join(f"{n} 0 obj\n{x}\nendobj\n" for n, x in enumerate(objects, start=1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF".encode()


FILES = {"a.html": PAGE, "a.docx": word(), "a.epub": book(), "a.pdf": pdf()}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("has_suffix", [True, False])
def test_a_document_gives_its_text(lay_out, texts, name, has_suffix):
    folder = lay_out({name if has_suffix else "download": FILES[name]})
    assert texts(folder, documents="lines") == TEXTS
    assert len(texts(next(folder.iterdir()))) == 1


def test_a_page_is_decoded_as_any_text_is(lay_out, texts):
    text = "老师傅天还没亮就起来生火，把昨天做好的碗放进窑里。"
    page = f'<html><meta charset="gbk"><p>{text[:3]}<i>{text[3:]}</i>'
    assert texts(lay_out({"a.htm": page.encode("gbk")})) == [f"{text}\n"]


@pytest.mark.parametrize(
    ("declared", "encoding", "text"),
    [
        ("ISO-8859-1", "latin-1", "Stéphane"),
        ("ISO-8859-1", "cp1252", "“Go”"),
        ("windows-1251", "cp1251", "Да"),
        ("koi8-r", "koi8-r", "Да"),
        ("Shift_JIS", "cp932", "①窯"),
        ("gb2312", "gbk", "镕"),
        ("ISO-8859-1", "utf-8", "Stéphane"),
        ("ISO-8859-1", "utf-8-sig", "Stéphane"),
        ("utf-8", "utf-16", "Stéphane"),
    ],
)
def test_a_pages_declared_charset_is_followed_unless_it_is_stale(read, declared, encoding, text):
    tag = f'<meta http-equiv="Content-Type" content="text/html; charset={declared}">'
    page = f'<html><!-- <meta charset="cp437"> -->{tag}{"<p>" * 9000}{text}'
    assert read("a.html", page.encode(encoding)) == [f"{text}\n"]


def test_a_pages_table_gives_its_cells_in_order_without_padding(read):
    rows = "<tr><th>Name</th> <th>Size</th></tr><tr><td>A long name</td><td>1<br>2<br>3</td></tr>"
    assert read("a.html", f"<table>{rows}</table>End") == [
        "Name\tSize\nA long name\t1\n2\n3\nEnd\n"
    ]


def test_a_page_gives_what_a_browser_shows(read):
    hidden = (
        "<noscript>No</noscript><template><p>No</p></template><b hidden>No</b>"
        '<i style="display: none">No</i><svg><style>.no {}</style></svg>'
    )
    page = f"<html><body><p>One {hidden}two.</p></body></html><p>Three.</p>"
    assert read("a.html", page, documents="lines") == ["One two.", "Three."]


def test_a_word_document_gives_all_its_visible_text(read):
    def run(text, style=""):
        return f'<w:r><w:rPr>{style}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'

    def control(content):
        return f"<w:sdt><w:sdtContent>{content}</w:sdtContent></w:sdt>"

    box = f"<w:txbxContent><w:p>{run('Box.')}</w:p></w:txbxContent>"
    cells = "".join(control(f"<w:tc><w:p>{run(x)}</w:p></w:tc>") for x in "xy")
    body = (
        f"<w:p><w:pPr><w:tabs><w:tab/></w:tabs></w:pPr>{run('A ')}<w:ins>{run('b ')}</w:ins>"
        f"<w:moveFrom>{run('no ')}</w:moveFrom>{run('no ', '<w:vanish/>')}"
        f"<w:r><w:Choice>{box}</w:Choice><w:Fallback>{box}</w:Fallback></w:r>"
        f"<w:smartTag>{run('c ')}</w:smartTag>{control(run('d.'))}</w:p>"
        f"{control('<w:p>' + run('Control.') + '</w:p>')}<w:tbl><w:tr>{cells}</w:tr></w:tbl>"
    )
    document, namespace = docx.Document(), docx.oxml.ns.nsdecls("w")
    document.element.body[:0] = list(docx.oxml.parse_xml(f"<w:body {namespace}>{body}</w:body>"))
    notes = f"<w:footnotes {namespace}><w:p>{run('Note.')}</w:p></w:footnotes>"
    part = Part(PackURI("/word/footnotes.xml"), CONTENT_TYPE.WML_FOOTNOTES, notes.encode())
    document.part.relate_to(part, RELATIONSHIP_TYPE.FOOTNOTES)
    document.save(stream := io.BytesIO())
    assert read("a.docx", stream.getvalue()) == ["A b c d.\n\nBox.\n\nControl.\n\nx\ty\n\nNote.\n"]


@pytest.mark.parametrize("name", FILES)
def test_without_the_extra_a_document_is_never_read_as_markup_or_bytes(
    lay_out, texts, name, monkeypatch, capsys
):
    monkeypatch.setattr("lmkiln.readers.extraction.find_spec", lambda name: None)
    folder = lay_out({name: FILES[name], "b.txt": "Plain."})
    assert texts(folder) == texts(sorted(folder.iterdir()), skip_bad=True) == ["Plain."]
    assert "documents extra" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"documents extra.*pip install"):
        texts(folder / name)


@pytest.mark.parametrize("name", ["a.docx", "a.epub", "a.pdf"])
def test_a_damaged_document_is_an_error_or_is_passed_over_whole(lay_out, texts, name):
    folder = lay_out({name: FILES[name][:99], "b.txt": "Plain."})
    with pytest.raises(UserError, match=f"{name}: cannot be read as"):
        texts(folder)
    assert texts(folder, skip_bad=True) == ["Plain."]


def test_a_scan_is_named_as_one(lay_out, texts):
    with pytest.raises(UserError, match="OCR"):
        texts(lay_out({"a.pdf": pdf([])}) / "a.pdf")
