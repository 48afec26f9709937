import io
import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from lmkiln import UserError
from lmkiln.config.reading import Reading
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.formats.tfrecord import write_tfrecord
from lmkiln.readers.rows import Rows
from lmkiln.readers.sources.source import Source
from lmkiln.tokenizer.fields import words_of

BIG = 2**63 - 1


def written(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


@pytest.fixture
def rows(tmp_path):
    def read(name, content, with_output=True, key=None, **reading):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(
            Rows(Corpus((Source.of(tmp_path / name),), Reading(**reading)), with_output, key)
        )

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps({"input": f"1#{BIG}", "output": "7"})),
        ("a.jsonl", json.dumps({"source": [1, BIG], "target": 7})),
        ("a.json", json.dumps([{"input": ["1", str(BIG)], "output": ["7"]}])),
        ("a.json", json.dumps([[f"1#{BIG}", "7"]])),
        ("a.csv", f"id,input,output\nx,1#{BIG},7\n"),
        ("a.csv", f'input,output\n"[1, {BIG}]",[7]\n'),
        ("a.csv", f"INPUT,OUTPUT\n\"['1', '{BIG}']\",['7']\n"),
        ("a.txt", f"1#{BIG}\t7\n\n"),
        (
            "a",
            written(
                lambda s: parquet.write_table(pa.table({"input": [[1, BIG]], "output": [7]}), s)
            ),
        ),
        (
            "a",
            written(
                lambda s: write_tfrecord(
                    s, [{"input": np.array([1, BIG]), "output": np.array([7])}]
                )
            ),
        ),
    ],
    ids=[
        "text",
        "numbers",
        "strings",
        "array",
        "csv",
        "pandas",
        "quoted",
        "tabs",
        "parquet",
        "tfrecord",
    ],
)
def test_every_format_gives_the_same_words(rows, name, content):
    ((given, wanted, _),) = rows(name, content)
    assert (words_of(given, "#"), words_of(wanted, "#")) == (["1", str(BIG)], ["7"])


def test_fields_can_be_named_and_a_key_kept(rows):
    content = '{"user": "007", "seen": {"ids": [3]}, "next": ""}\n'
    with pytest.raises(UserError, match=r'line 1: no "input" field \(found: user.*--input-field'):
        rows("a.jsonl", content)
    named = {"input_field": "seen.ids", "output_field": "next", "key": "user"}
    assert rows("a.jsonl", content, **named) == [([3], "", "007")]


def test_a_number_alone_is_text(rows):
    assert rows("a.jsonl", '{"input": "good", "output": 1}') == [("good", "1", None)]


def test_inputs_alone_may_be_lines(rows):
    assert [row.input for row in rows("a.txt", "a b\n\nc\n", with_output=False)] == ["a b", "", "c"]
    assert [row.input for row in rows("a.csv", 'input\n""\n\nc\n', with_output=False)] == ["", "c"]
    with pytest.raises(UserError, match="more than two columns"):
        rows("a.txt", "user\ta b\tc\n")
    with pytest.raises(UserError, match=r"line 1: .* an input, a tab and an output"):
        rows("a.txt", "a b\nc\n")


@pytest.mark.parametrize(
    "bad", ['{"input": {"a": 1}, "output": 1}', '{"input": [1e19], "output": 1}', "7"]
)
def test_a_bad_row_is_named_or_skipped(rows, bad):
    content = f'{{"input": "a", "output": "b"}}\n{bad}\n'
    with pytest.raises(UserError, match=r"a\.jsonl, line 2: "):
        rows("a.jsonl", content)
    assert rows("a.jsonl", content, skip_bad=True) == [("a", "b", None)]


@pytest.mark.parametrize(
    "empty", ['{"input": "a"}', '{"input": null, "output": "b"}', "{}", "null"]
)
def test_a_pair_with_a_null_is_passed_over_but_keeps_its_line_in_predictions(rows, empty):
    content = f'{empty}\n{{"input": "c", "output": "d"}}\n'
    assert rows("a.jsonl", content) == [("c", "d", None)]
    assert len(rows("a.jsonl", content, with_output=False)) == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Help desk, 2026\n\nID,Question,Answer\n1,Why?,So.\n2,How?,\n3,Who?,Me.\n"),
        ("a.txt", "question\tanswer\nWhy?\tSo.\nWho?\tMe.\n"),
        ("a.json", '{"prompt": ["Why?", "Who?"], "completion": ["So.", "Me."]}'),
        (
            "a.json",
            '{"v": 1, "rows": [{"src": "Why?", "tgt": "So."}, {"src": "Who?", "tgt": "Me."}]}',
        ),
    ],
)
def test_pairs_are_read_in_the_shapes_that_documents_are(rows, name, content):
    assert rows(name, content) == [("Why?", "So.", None), ("Who?", "Me.", None)]


def test_an_input_alone_may_be_the_text_field(rows):
    content = '{"title": "A day", "review": "It came late, and it was broken."}\n'
    assert rows("a.jsonl", content, with_output=False, text_field="title")[0].input == "A day"
    assert rows("a.jsonl", '{"id": 1, "text": "Hi"}\n', with_output=False)[0].input == "Hi"


def test_a_context_is_part_of_the_input(rows):
    record = {"instruction": "Sum up.", "context": "A long text.", "response": "Text."}
    assert rows("a.jsonl", json.dumps(record)) == [("Sum up.\n\nA long text.", "Text.", None)]
