"""A benchmark's files, as people save them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmkiln.config.generation import Scoring
from lmkiln.config.reading import Reading
from lmkiln.errors import UserError
from lmkiln.readers.questions.records import find_layouts, read_questions
from lmkiln.readers.sources.inputs import inputs_of

SKY, SUM = ("Sky, by day?", ("red", "green", "blue"), 2), ("1 + 1?", ("two", "six", "ten"), 0)


@pytest.fixture
def read(tmp_path):
    def questions(content, name="a.jsonl", scoring=None, **flags):
        path = tmp_path / name
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(content), path)
        else:
            is_text = isinstance(content, str)
            path.write_text(content if is_text else "".join(json.dumps(x) + "\n" for x in content))
        settings = Reading(**flags), Scoring(**scoring or {})
        layouts = find_layouts(inputs_of(path), *settings)
        return read_questions(layouts, *settings) if layouts else None

    return questions


def brief(questions):
    return [(question.query, question.choices, question.gold) for question in questions]


def labelled(choices, labels):
    return [{"text": text, "label": label} for text, label in zip(choices, labels, strict=True)]


@pytest.mark.parametrize(
    "spell",
    [
        lambda q, c, g: {"query": q, "choices": c, "gold": g},
        lambda q, c, g: {"Question": q, "Options": c, "Answer": c[g]},
        lambda q, c, g: {"question": q, "options": c, "answer": f"({'abc'[g]})"},
        lambda q, c, g: {"question": q, "choices": c, "answer": g + 1},
        lambda q, c, g: {"ctx": q, "endings": c, "label": str(g)},
        lambda q, c, g: {"question": q, "answers": c, "correct": float(g)},
        lambda q, c, g: {
            "question": q,
            "options": dict(zip("ABC", c, strict=True)),
            "answer": "ABC"[g],
        },
        lambda q, c, g: {
            "question": q,
            "choices": {"text": c, "label": list("123" if g else "ABC")},
            "answerKey": "A23"[g],
        },
        lambda q, c, g: {
            "question": {"stem": q, "choices": labelled(c, "ABC")},
            "answerKey": "ABC"[g],
        },
        lambda q, c, g: {"goal": q, "sol1": c[0], "sol2": c[1], "sol3": c[2], "label": g},
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_each_spelling_gives_the_same_questions(read, spell, name):
    assert brief(read([spell(*SKY), spell(*SUM)], name)) == [SKY, SUM]


@pytest.mark.parametrize(
    "table",
    [
        'question,A,B,C,D,answer\n"Sky, by day?",red,green,blue,,C\n1 + 1?,two,six,ten,,A\n',
        '"Sky, by day?",red,green,blue,C\n1 + 1?,two,six,ten,A\n',
        "Question;Option A;Option B;Option C;Correct Answer\n"
        "Sky, by day?;red;green;blue;blue\n1 + 1?;two;six;ten;Two\n",
        "query,choices,gold\n\"Sky, by day?\",\"['red', 'green', 'blue']\",2\n"
        "1 + 1?,['two' 'six' 'ten'],0\n",
    ],
)
def test_each_table_gives_the_same_questions(read, table):
    assert brief(read(table, "a.csv")) == [SKY, SUM]


def test_fields_of_other_names_are_named_by_flags(read):
    records = [{"ask": "Sky?", "one": "red", "other": "blue", "key": "B", "passage": "It is day."}]
    named = {"scoring": {"choices_field": ("one", "other")}, "input_field": "ask"}
    with pytest.raises(UserError, match=r'no "gold" field .*key.* --output-field'):
        read(records, **named)
    expected = "It is day.\n\nSky?", ("red", "blue"), 1
    assert brief(read(records, **named, output_field="key")) == [expected]


@pytest.mark.parametrize(
    ("choices", "golds", "ways"),
    [
        (["x", "y", "z"], [1, 2], {"from-0": [1, 2], "from-1": [0, 1]}),
        (["2", "0", "1"], ["0", "2"], {"from-0": [0, 2], "text": [1, 0]}),
        (["B", "A"], ["A", "B"], {"letter": [0, 1], "text": [1, 0]}),
    ],
)
def test_a_gold_that_can_be_read_in_two_ways_needs_the_flag(read, choices, golds, ways):
    records = [{"question": "Which?", "choices": choices, "answer": gold} for gold in golds]
    with pytest.raises(UserError, match="line 1: .*" + ".*".join(f"--gold {way}" for way in ways)):
        read(records)
    for way, expected in ways.items():
        assert [question.gold for question in read(records, scoring={"gold": way})] == expected


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"gold": 2}, '"gold" is 2, which as an index from 0 is none of its 2 choices'),
        ({"gold": -1}, '"gold" is -1'),
        ({"gold": True}, '"gold" is true'),
        ({"gold": None}, '"gold" is missing'),
        ({"query": " "}, '"query" is missing or blank'),
        ({"choices": ["x"]}, "expected two or more choices"),
        ({"choices": "x or y"}, "expected two or more choices"),
        ({"choices": ["x", ""]}, "its choice number 2 is blank"),
        ({"choices": ["x", ["y"]]}, '"choices" holds'),
    ],
)
def test_a_bad_record_is_named_by_its_line_or_skipped(read, caplog, change, reason):
    good = {"query": "Which?", "choices": ["x", "y"], "gold": 1}
    with pytest.raises(UserError, match=f"a.jsonl, line 2: {reason}"):
        read([good, good | change, good])
    assert [x.gold for x in read([good, good | change, good], skip_bad=True)] == [1, 1]
    assert "Skipped 1 bad record" in caplog.text


@pytest.mark.parametrize(
    "accepted",
    [
        {"answers": ["NYC", "New York"]},
        {"answer": ["NYC", "New York"]},
        {"answers": {"text": ["NYC", "New York"], "answer_start": [0, 9]}},
        {"answer": "NYC", "aliases": ["New York"]},
        {"answer": {"value": "NYC", "aliases": ["New York"]}},
    ],
)
def test_a_question_may_have_several_accepted_answers(read, accepted):
    (question,) = read([{"question": "Where?"} | accepted])
    assert (question.query, question.answers) == ("Where?", ("NYC", "New York"))


@pytest.mark.parametrize(
    "record",
    [
        {"question": "Where?", "answer": "NYC"},
        {"text": "A story.", "options": {"wrap": True}},
        {"sentence1": "A jug.", "sentence2": "A pot.", "label": 1},
        {"text": "A ticket.", "label": "billing"},
        {"a": "A jug.", "b": "A pot.", "label": 1},
        {"question": "Which?", "options": ["x", "y"], "response": "I would say x."},
    ],
)
def test_other_data_is_not_taken_for_questions(read, record):
    assert read([record]) is None


def test_another_output_than_the_gold_makes_the_records_pairs(read):
    record = {"question": "Which?", "options": ["x", "y"], "correct": "A", "why": "It is first."}
    assert read([record], output_field="why") is None
    assert read([record], output_field="correct")[0].gold == 0


def test_files_of_two_kinds_are_refused(read, tmp_path):
    read([{"context": "The sky is", "continuation": "blue"}])
    read([{"query": "Which?", "choices": ["x", "y"], "gold": 1}], "b.jsonl")
    with pytest.raises(
        UserError, match=r"a\.jsonl holds questions with continuations, and .*b\.jsonl"
    ):
        find_layouts(inputs_of(tmp_path), Reading(), Scoring())
