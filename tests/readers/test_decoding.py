import io
import json
import random
import tracemalloc
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmkiln
from lmkiln import UserError
from lmkiln.readers.decoding import detect_encoding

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
    *(("russian", encoding) for encoding in ("cp1251", "koi8_r", "cp866", "iso8859_5")),
    *(("japanese", encoding) for encoding in ("euc_jp", "iso2022_jp")),
    *(("polish", encoding) for encoding in ("cp1250", "iso8859_2")),
    ("french", "mac_roman"),
    ("german", "cp850"),
    ("korean", "iso2022_kr"),
    ("turkish", "cp1254"),
]


def read(data):
    return data.decode(detect_encoding(io.BytesIO(data)))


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
    text = "A plain line of text.\n" * 300 + line
    assert read(text.encode("cp1252")) == text


@pytest.mark.parametrize("encoding", ["gbk", "utf-8"])
def test_text_after_megabytes_of_ascii_is_found_in_little_memory(encoding):
    read(TEXTS["simplified"].encode("gbk"))  # Loads the detector.
    stream = io.BytesIO(b"no line end " * 2**21 + TEXTS["simplified"].encode(encoding))
    tracemalloc.start()
    try:
        assert detect_encoding(stream) == {"gbk": "gb18030"}.get(encoding, encoding)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", ["utf-8", "gbk", "utf-16"])
@pytest.mark.parametrize("offset", range(4))
def test_a_long_stream_is_not_read_to_its_end_wherever_the_sample_is_cut(encoding, offset):
    text = "x" * offset + TEXTS["simplified"] * 20_000
    stream = io.BytesIO(text.encode(encoding))
    found = detect_encoding(stream)
    assert stream.tell() < len(stream.getvalue()) / 10
    assert stream.getvalue().decode(found) == text


@pytest.mark.parametrize(
    "text",
    ["", "a", "\x1b[31mred\x1b[0m\n", "page\x0cpage\x1a", "BMW’s new car", "MZ", "a +AGE- b"],
)
def test_text_that_begins_like_something_else_is_utf8(text):
    assert detect_encoding(io.BytesIO(text.encode())) == "utf-8"


def test_decoding_is_strict_and_a_failure_names_the_flag(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(TEXTS["french"].encode() * 500 + TEXTS["french"].encode("cp1252"))
    with pytest.raises(UserError, match=r"line 1001: not valid UTF-8.*--encoding"):
        lmkiln.inspect(path)


def test_a_guess_outside_unicode_is_announced(tmp_path, capsys):
    (tmp_path / "a.txt").write_bytes(TEXTS["russian"].encode("koi8_r"))
    lmkiln.inspect(tmp_path / "a.txt")
    assert "read as koi8-r" in capsys.readouterr().err


def archive():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as folder:
        folder.writestr("a.txt", TEXTS["english"] * 100)
    return packed.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x01\0\0\0\x01\x08\x02\0\0\0", id="png"),
        pytest.param(archive(), id="zip"),
        pytest.param(random.Random(0).randbytes(5000), id="random"),
    ],
)
def test_binary_is_not_text(data):
    assert detect_encoding(io.BytesIO(data)) is None


@pytest.fixture(scope="module")
def books(shared_data):
    names = "chinese/hongloumeng.txt", "chinese/sanguo_yanyi.txt", "english/wikitext2_valid.txt"
    return [(shared_data / name).read_text(encoding="utf-8") for name in names]


@given(
    book=st.integers(0, 2),
    start=st.integers(0, 500_000),
    length=st.integers(30, 3000),
    encoding=st.sampled_from(["gbk", "gb18030", "cp950", "utf-8", "utf-16"]),
)
def test_slices_of_real_text_read_back(books, book, start, length, encoding):
    encoding = "cp1252" if book == 2 and not encoding.startswith("utf") else encoding
    text = books[book][start : start + length].encode(encoding, "ignore").decode(encoding)
    assert read(text.encode(encoding)) == text
