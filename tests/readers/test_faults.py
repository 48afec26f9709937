"""Bad records, limits, and finding the text field."""

import gzip
import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmkiln import UserError


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": {"a": 1}}', "holds an object"),
        (b'{"text": "cut', "not valid JSON"),
        (b"1", "expected a string, or an object"),
        (b'{"text": [1, -2]}', "-2 is not a token id"),
        (b'"\\ud800"', "surrogate"),
        (b'{"text": "' + "é".encode() * 9000 + b'\xff\xfe b"}', "not valid UTF-8"),
        pytest.param(b'{"a":' * 200_000, "nested too deeply", id="deep"),
        pytest.param(b'{"text": "a", "b":' + b"[" * 256 + b"]" * 256 + b"}", "256", id="limit"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line_or_skipped(read, line, message):
    content = b'{"text": "fine"}\n\n' + line + b'\n{"text": "too", "score": NaN}'
    with pytest.raises(UserError, match=rf"a\.jsonl, line 3: .*{message}.*--skip-bad"):
        read("a.jsonl", content)
    assert read("a.jsonl", content, skip_bad=True) == ["fine", "too"]
    assert read.skipped == 1


@pytest.mark.parametrize(
    ("name", "content", "message", "kept"),
    [
        ("a.arrow", b"ARROW1\0\0 and no more", "Arrow file is cut short", []),
        ("a.json", '["a", 3, "b"]', "record 2: expected a string", ["a", "b"]),
        ("a.json", '["a", "b" "c"]', "record 3: not valid JSON", ["a", "b"]),
        ("a.json", '["a", "b"', "record 3: not valid JSON", ["a", "b"]),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n3,e\n', "line 4: it has 3 column", ["a\nb", "e"]),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: its quotes.*to line 4", ["a"]),
        (
            "a.txt",
            "红楼梦\n".encode() * 999 + b"\xb0\nz",
            "line 1000: not valid",
            ["红楼梦\n" * 999 + "z"],
        ),
        ("a.bin", b"\5\0\6\0\7", "cut short after 2 ids", [[5, 6]]),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(99), "neither a format", []),
        ("a.parquet", b"PAR1\x15 and no more", "Parquet file is cut short", []),
        ("a.tfrecord", b"not a record at all", "record 1", []),
    ],
    ids=lambda value: str(value)[:20],
)
def test_each_format_names_its_fault_and_can_pass_over_it(read, name, content, message, kept):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(name, content)
    assert read(name, content, skip_bad=True) == kept
    assert read.skipped == 1


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.ones(3), "float64"),
        (np.ones((2, 2, 2), int), "1 or 2 dimensions"),
        (np.array([{}]), "object"),
        (np.asfortranarray([[1, 2], [3, 4]]), "Fortran"),
    ],
)
def test_an_array_that_is_not_ids_is_refused(read, tmp_path, values, message):
    np.save(tmp_path / "a.npy", values)
    with pytest.raises(UserError, match=message):
        read("a.npy", (tmp_path / "a.npy").read_bytes())


@pytest.mark.parametrize("shape", [(10**15,), (10**9, 8), (2, 10**12)])
def test_a_false_shape_allocates_nothing_of_its_size(read, tmp_path, shape):
    with (tmp_path / "a.npy").open("wb") as stream:
        header = {"descr": "<i8", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(stream, header)
    tracemalloc.start()
    with pytest.raises(UserError, match=r"cut short|too large"):
        read("a.npy", (tmp_path / "a.npy").read_bytes())
    assert tracemalloc.get_traced_memory()[1] < 2**26
    tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "form", "kept"),
    [
        ("a.jsonl", '"a"\n"{}"\n"b"\n', ["a", "b"]),
        ("a.json", '["a", "{}", "b"]', ["a"]),
        ("a.csv", "text\na\n{}\nb\n", ["a", "b"]),
    ],
)
def test_a_record_over_the_limit_is_refused(read, monkeypatch, name, form, kept):
    for module in ("records", "formats.json_stream", "formats.delimited"):
        monkeypatch.setattr(f"lmkiln.readers.{module}.LARGEST_RECORD", 1000)
    assert len(read(name, form.format("x" * 990))) == 3
    with pytest.raises(UserError, match=r"(line|record) [23]: it is too large"):
        read(name, form.format("x" * 200_000))
    assert read(name, form.format("x" * 200_000), skip_bad=True) == kept


values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=5,
)


@given(st.lists(values, min_size=1, max_size=5), st.integers(1, 40), st.sampled_from([None, 2]))
def test_an_array_streams_through_a_buffer_of_any_size(read, others, block, indent):
    records = [{"other": other, "text": f"é {n}"} for n, other in enumerate(others)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lmkiln.readers.formats.json_stream._BLOCK", block)
        assert read("a.json", json.dumps(records, indent=indent)) == [r["text"] for r in records]


LONG = "The potter fired the bowl, and the baker glazed the jug. " * 3


@pytest.mark.parametrize(
    "record",
    [
        {"Text": LONG, "other": LONG * 9},
        {"id": 7, "poem": LONG},
        {"id": "2024-01-01 10:00:00", "title": "A", "poem": LONG},
        {"url": "https://example.org/" + "x" * 60, "content": LONG},
        ["label", LONG],
    ],
)
def test_the_text_field_is_found_where_it_is_plain(read, record):
    assert read("a.jsonl", lines(record, record)) == [LONG, LONG]


@pytest.mark.parametrize(
    "record",
    [{"english": LONG, "german": LONG}, {"content": "html", "a": LONG, "b": LONG}],
)
def test_a_text_field_that_is_not_plain_is_asked_for(read, record):
    with pytest.raises(UserError, match=f"found: {', '.join(record)}.*--text-field"):
        read("a.jsonl", lines(record), skip_bad=True)


def test_a_named_field_may_be_nested_or_hold_lines(read):
    record = {"text": "no", "meta": {"verse": ["a", "b"]}}
    assert read("a.jsonl", lines(record), text_field="meta.verse") == ["a\nb"]
    with pytest.raises(UserError, match=r'line 1: no "body" field \(found: text, meta\)'):
        read("a.jsonl", lines(record), text_field="body")


def test_objects_may_be_spread_over_lines(read):
    pretty = json.dumps({"text": "a"}, indent=2) + "\n" + json.dumps({"text": "b"}, indent=2)
    assert read("a.json", pretty) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("spark.csv", 'id,text\n1,"\\"Go,\\" he said."\n'),
        ("bare.tsv", 'id\ttext\n1\t"Go," he said.\n'),
        ("excel.csv", 'sep=|\n\nid| text \n||\n1|"""Go,"" he said."\n'),
        ("one.csv", 'text\n"""Go,"" he said."\n'),
    ],
)
def test_a_table_is_read_in_its_own_dialect(read, name, content):
    assert read(name, content) == ['"Go," he said.']


def test_a_table_without_a_header_does_not_lose_its_first_row(read):
    content = f'1,"{LONG}"\n2,"{LONG}"\n'
    with pytest.raises(UserError, match="--no-header"):
        read("a.csv", content)
    assert read("a.csv", content, header=False) == [LONG, LONG]


@pytest.mark.parametrize(
    "record",
    [
        {"id": "abc", "messages": [{"role": "user", "content": "Good morning to you"}]},
        {"url": "a.org/b", "page": {"text": "Good morning to you"}},
        {"title": "Dawn", "verses": ["Good morning", "to you"]},
        {"site": "The Web", "tokens": [5, 6, 7, 8, 9, 10, 11, 12]},
        {"index": [0], "data": [["Good morning"], ["to you"]]},
    ],
)
def test_a_label_beside_nested_content_is_not_taken_for_the_text(read, record):
    with pytest.raises(UserError, match=f"not plain.*--text-field {list(record)[1]}"):
        read("a.jsonl", lines(record, record))


def test_a_table_with_escaped_quotes_keeps_its_other_backslashes(read):
    rows = ["id,text", r'1,"He said \"hi\" to C:\\me"', r"2,$\alpha$ in C:\new"]
    assert read("a.csv", "\n".join(rows)) == [r'He said "hi" to C:\me', r"$\alpha$ in C:\new"]


def test_a_first_row_that_begins_with_an_id_is_not_lost_as_a_header(read):
    with pytest.raises(UserError, match="--no-header"):
        read("a.csv", "1,short one\n2,other thing\n")
    assert read("a.csv", "0,1\n7,short one\n") == ["short one"]


def test_saved_weights_are_not_taken_for_ids(read):
    with pytest.raises(UserError, match="zip archive"):
        read("pytorch_model.bin", b"PK\x03\x04" + bytes(60))


def test_a_cut_archive_keeps_the_text_before_the_cut(read, prose):
    text = prose(20_000)
    packed = gzip.compress(text.encode())
    (kept,) = read("a.txt.gz", packed[: len(packed) // 2], skip_bad=True)
    assert text.startswith(kept)
    assert len(kept) > 0.4 * len(text)


def test_a_broken_first_line_costs_json_lines_that_line_alone(read):
    assert read("a.jsonl", '[{"te\n{"text": "a"}\n{"text": "b"}\n', skip_bad=True) == ["a", "b"]


def test_spaces_after_a_delimiter_are_not_text(read):
    assert read("a.csv", 'id, text\n1, "Go, he said."\n') == ["Go, he said."]
    assert read("a.csv", 'id, text\n"a ""b"", c", Go.\n') == ["Go."]


@pytest.mark.parametrize("name", ["idna", "rot13", "punycode", "undefined"])
def test_a_codec_that_is_not_for_files_is_refused(read, name):
    with pytest.raises(UserError, match="no such encoding"):
        read("a.txt", "text", encoding=(name,))


@pytest.mark.parametrize("names", [("prompt", "completion"), ("Question", "Answer")])
def test_one_side_of_a_pair_is_not_taken_for_the_text(read, names):
    content = lines(dict(zip(names, [LONG * 20, "yes"], strict=True)))
    with pytest.raises(UserError, match="--recipe seq2seq"):
        read("a.jsonl", content)
    assert read("a.jsonl", content, text_field=names[1]) == ["yes"]
