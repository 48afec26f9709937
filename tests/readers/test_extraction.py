"""Web pages, e-books, Word documents and PDFs."""

import io
import zipfile

import docx
import pytest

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
