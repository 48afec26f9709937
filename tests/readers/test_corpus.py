import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmkiln import UserError
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.passages import passages


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [passage.text for passage in Corpus((tmp_path / name,), **options)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_marks_and_line_ends_do_not_change_the_documents(tmp_path, encoding, line_end):
    text, records = "naïve 红楼梦\n\nend\n", '{"text": "é\u2028"}\n\n"b\\r\\n"\n'
    assert read(tmp_path, "a.txt", text.replace("\n", line_end).encode(encoding)) == [text]
    saved = records.replace("\n", line_end).encode(encoding)
    assert read(tmp_path, "a.jsonl", saved) == ["é\u2028", "b\r\n"]


@given(st.lists(st.text()), st.booleans())
def test_json_lines_give_back_every_document_that_is_not_blank(tmp_path_factory, texts, escaped):
    lines = "".join(json.dumps({"body": text}, ensure_ascii=escaped) + "\n" for text in texts)
    documents = read(tmp_path_factory.getbasetemp(), "any.jsonl", lines, text_field="body")
    assert documents == [text for text in texts if text.strip()]


def test_json_lines_are_recognised_without_their_suffix(tmp_path):
    assert read(tmp_path, "part-0", '{"text": "a"}\n{"text": "b"}\n') == ["a", "b"]
    assert read(tmp_path, "play.txt", '"Go," he said.\n') == ['"Go," he said.\n']


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"title": "x", "body": "a long text"}', r"found: title, body\). Pass --text-field body"),
        ('{"text": null}', "holds null"),
        ('{"text": "cut', "not valid JSON"),
        ("1", "expected a string, or an object"),
        ("[", "a JSON array"),
        ('"\\ud800"', "surrogate"),
        pytest.param('{"a":' * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(tmp_path, line, message):
    with pytest.raises(UserError, match=rf"a\.jsonl, line 3: .*{message}"):
        read(tmp_path, "a.jsonl", f'{{"text": "fine"}}\n\n{line}\n')


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\r\n" * 9000 + "红楼梦".encode("gbk"), "line 9001: not valid UTF-8"),
        ("a.txt", "no mark".encode("utf-16-le"), "zero bytes"),
        ("a.txt", '["An article.\\n"]\n', "line 1: a JSON array"),
        ("a.csv", "id,text\n1,a\n", r"not \.csv files"),
    ],
    ids=["gbk", "utf-16", "arrays", "csv"],
)
def test_what_would_be_misread_is_refused(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


@given(st.lists(st.text("ab 。\n", max_size=40), max_size=6), st.integers(2, 30))
def test_passages_are_bounded_and_lose_nothing(blocks, limit):
    found = list(passages(["x", *blocks], limit))
    assert "".join(passage.text for passage in found) == "x" + "".join(blocks)
    assert all(0 < len(passage.text) <= limit for passage in found)
    assert [passage.ends_document for passage in found] == [False] * (len(found) - 1) + [True]
