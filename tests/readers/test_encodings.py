import io
import json
import pickle
import random
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmkiln.readers.encodings import likely_encodings

TEXTS = {
    "english": "The potter said, “It’s too hot” – and left for the café.\nNobody followed her.\n",
    "french": "Le potier a déjà fermé son atelier.\nÀ côté, les élèves préparent le dîner.\n",
    "german": "Der Töpfer öffnet früh die Tür.\nSeine Schüler müssen draußen Krüge spülen.\n",
    "spanish": "¿Dónde está el alfarero?\nMañana enseñará a los niños cómo se hace un jarrón.\n",
    "simplified": "老师傅天还没亮就起来生火，把昨天做好的碗放进窑里。\n他说，这件事不能着急。\n",
    "traditional": "老師傅天還沒亮就起來生火，把昨天做好的碗放進窯裡。\n他說，這件事不能著急。\n",
    "japanese": "職人は朝早く起きて、窯に火を入れました。\n昨日作った茶碗を並べています。\n",
    "korean": "도공은 아침 일찍 일어나 가마에 불을 지폈다.\n어제 만든 그릇을 하나씩 넣었다.\n",
    "russian": "Гончар встал рано утром и затопил печь.\nОн говорит, что спешить нельзя.\n",
    "polish": "Garncarz wstał wcześnie i rozpalił ogień.\nMówi, że nie można się śpieszyć.\n",
    "turkish": "Çömlekçi sabah erkenden kalkıp fırını yaktı.\nAcele etmek doğru değilmiş.\n",
}
UNICODE = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"
LEGACY = [
    *((language, "cp1252") for language in ("english", "french", "german", "spanish")),
    *(("simplified", encoding) for encoding in ("gb2312", "gbk", "gb18030")),
    *(("traditional", encoding) for encoding in ("gbk", "big5", "cp950")),
    *(("japanese", encoding) for encoding in ("shift_jis", "cp932")),
    *(("korean", encoding) for encoding in ("euc_kr", "cp949")),
]


class Pipe(io.RawIOBase):
    """Cannot seek, and gives no more than a block at a time."""

    def __init__(self, blocks):
        self.blocks, self.rest = iter(blocks), b""

    def read(self, size):
        block = self.rest or next(self.blocks, b"")
        self.rest = block[size:]
        return block[:size]


def likely(data):
    return likely_encodings(Pipe([data]))


def read(data):
    (encoding,) = likely(data)
    return data.decode(encoding)


def garbled(text, encoding):
    data = text.encode(encoding)
    found = likely(data)
    try:
        return len(found) == 1 and data.decode(found[0]) != text
    except UnicodeDecodeError:
        return False


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("language", "encoding"), LEGACY)
def test_two_sentences_in_a_legacy_encoding_read_back(language, encoding, line_end):
    text = TEXTS[language].replace("\n", line_end)
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", UNICODE)
def test_unicode_reads_back_with_or_without_a_mark(encoding):
    for text in [*TEXTS.values(), "Plain words.\n"]:
        for line_end in "\n", "\r\n", "\r":
            saved = text.replace("\n", line_end)
            assert read(saved.encode(encoding)) == saved


@pytest.mark.parametrize(("language", "encoding"), LEGACY)
def test_records_read_back(language, encoding):
    line = json.dumps({"id": 1, "text": TEXTS[language]}, ensure_ascii=False) + "\n"
    for text in line * 200, f'id,text\r\n1,"{TEXTS[language]}"\r\n':
        assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_chinese_utf16_needs_no_zero_byte(encoding):
    text = "老师傅天还没亮就起来生火，把昨天做好的碗放进窑里"
    assert b"\0" not in text.encode(encoding)
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("language", "encoding", "rare"),
    [
        ("simplified", "gb18030", "𠮷€"),
        ("traditional", "cp950", "碁€"),
        ("japanese", "cp932", "①髙"),
        ("korean", "cp949", "똠"),
    ],
)
def test_a_late_character_from_a_vendors_extension_is_read(language, encoding, rare):
    text = TEXTS[language] * 1000 + rare
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize(
    "line", ["We met at the café.", "He said “no” and left.", "It’s", "1914–18", "a – b", "£5"]
)
def test_one_western_character_in_english_is_cp1252(line):
    assert likely(("A plain line of text.\n" * 300 + line).encode("cp1252")) == ["cp1252"]


def test_text_after_megabytes_of_ascii_is_found_in_little_memory():
    likely(TEXTS["simplified"].encode("gbk"))  # Loads the detector.
    blocks = [b"no line end " * 5000] * 500 + [TEXTS["simplified"].encode("gbk")]
    tracemalloc.start()
    try:
        assert likely_encodings(Pipe(blocks)) == ["gb18030"]
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", ["utf-8", "gbk", "utf-16-le"])
def test_a_long_stream_is_not_read_to_its_end(encoding):
    stream = io.BytesIO(TEXTS["simplified"].encode(encoding) * 20_000)
    assert len(likely_encodings(stream)) == 1
    assert stream.tell() < 2**17


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "gbk"])
def test_reads_that_split_characters_change_nothing(encoding):
    data = TEXTS["simplified"].encode(encoding) * 60
    assert likely_encodings(Pipe(bytes([byte]) for byte in data)) == likely(data)


def test_utf8_does_not_import_the_detector():
    code = (
        "import io, sys; from lmkiln.readers.encodings import likely_encodings;"
        "assert likely_encodings(io.BytesIO('caf\\xe9'.encode())) == ['utf-8'];"
        "assert 'chardet' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("data", [b"", b"a", b"\x1b[31mred\x1b[0m\n", b"page\x0cpage\x1a"])
def test_ascii_is_utf8(data):
    assert likely(data) == ["utf-8"]


@pytest.mark.parametrize("stray", [b"\xff\xfe", b"\x80\x81", b"\xff", b"\x80", b"\xe4\xb8"])
@pytest.mark.parametrize("text", ["plain", "naïve 红楼梦"])
def test_stray_bytes_are_damage_to_utf8(text, stray):
    line = f'{{"text": "{text}"}}\n'.encode()
    assert likely(line * 3 + b'{"text": "bad ' + stray + b'"}\n' + line) == ["utf-8"]


@pytest.mark.parametrize(("language", "encoding"), LEGACY[4:])
def test_a_damaged_byte_or_a_cut_end_does_not_hide_the_encoding(language, encoding):
    data = TEXTS[language].encode(encoding) * 10
    assert likely(data[:101] + b"\xff" + data[102:]) == likely(data[:-2]) == likely(data)


def test_a_mixture_of_utf8_and_cp1252_is_not_taken_for_cp1252():
    assert likely(TEXTS["french"].encode("cp1252") * 20 + "café".encode()) != ["cp1252"]


def archive():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as folder:
        folder.writestr("a.txt", TEXTS["english"] * 100)
    return packed.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x01\0\0\0\x01\x08\x02\0\0\0", id="png"),
        pytest.param(archive(), id="zip"),
        pytest.param(pickle.dumps(TEXTS["english"] * 100), id="pickle"),
        pytest.param(random.Random(0).randbytes(5000), id="random"),
        *(
            pytest.param(
                np.random.default_rng(0).integers(size, size=999, dtype="u2"), id=f"{size}"
            )
            for size in (65, 256, 4096, 50257)
        ),
    ],
)
def test_binary_is_not_text(data):
    assert likely(bytes(data)) == []


def test_a_few_characters_are_ambiguous():
    found = likely("中文字".encode("gbk"))
    assert len(found) > 1
    assert "gb18030" in found


@pytest.mark.parametrize(
    ("language", "encoding"),
    [
        *(("russian", encoding) for encoding in ("cp1251", "koi8_r", "cp866", "mac_cyrillic")),
        *(("japanese", encoding) for encoding in ("euc_jp", "iso2022_jp")),
        *(("polish", encoding) for encoding in ("cp1250", "iso8859_2")),
        *((language, "mac_roman") for language in ("english", "french", "german", "spanish")),
        ("german", "cp850"),
        ("korean", "iso2022_kr"),
        ("turkish", "cp1254"),
    ],
)
def test_other_encodings_are_not_garbled(language, encoding):
    assert not garbled(TEXTS[language], encoding)
    assert not garbled(TEXTS[language] * 50, encoding)


@given(st.binary(max_size=300))
def test_any_bytes_give_distinct_codecs(data):
    found = likely(data)
    assert len(set(found)) == len(found)
    for encoding in found:
        data.decode(encoding, "replace")


@pytest.fixture(scope="module")
def books(shared_data):
    names = "chinese/hongloumeng.txt", "chinese/sanguo_yanyi.txt", "english/wikitext2_valid.txt"
    return [(shared_data / name).read_text(encoding="utf-8") for name in names]


@given(
    book=st.integers(0, 2),
    start=st.integers(0, 500_000),
    length=st.integers(12, 3000),
    encoding=st.sampled_from(["gbk", "gb18030", "cp950", "utf-8", "utf-16-le", "utf-16-be"]),
)
def test_slices_of_real_text_are_never_garbled(books, book, start, length, encoding):
    encoding = "cp1252" if book == 2 and not encoding.startswith("utf") else encoding
    text = books[book][start : start + length].encode(encoding, "ignore").decode(encoding)
    assert not garbled(text, encoding)
