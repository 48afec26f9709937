import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmkiln.config.reading import Reading
from lmkiln.errors import UserError
from lmkiln.objectives.detection import detect_objective
from lmkiln.readers.conversations import (
    ConversationRows,
    PairRows,
    PreferenceRows,
    with_fields_first,
)
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.sources.discovery import find_sources
from lmkiln.readers.sources.inputs import inputs_of

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Fire it.\n\nthe jug"}
REPLY = {"role": "assistant", "content": "It's done, } {"}
WORSE = {"role": "assistant", "content": "No."}
ASKED, SAID = USER["content"], REPLY["content"]
NUMPY_PARTS = f"array([{{'type': 'text', 'text': {ASKED!r}}}], dtype=object)"


def read(data, kind=ConversationRows, with_output=True, **reading):
    reading = Reading(**reading)
    corpus = Corpus(tuple(find_sources(data, reading, "records")), reading)
    return list(kind(corpus, with_output))


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [USER, REPLY]},
        {"prompt": "a title", "messages": [USER, REPLY, USER]},
        {"conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": SAID}]},
        {"messages": [USER | {"content": [{"type": "text", "text": ASKED}]}, REPLY]},
        [USER, REPLY],
        {"prompt": ASKED, "completion": SAID},
        {"prompt": [USER], "completion": [REPLY]},
        {"Question": ASKED, "Answer": SAID},
        {"input": ASKED, "output": SAID},
        {"instruction": "Fire it.", "input": "the jug", "output": SAID},
        {"instruction": ASKED, "input": "", "output": SAID},
        {"instruction": "Fire it.", "context": "the jug", "response": SAID},
        {"prompt": "Fire it.", "input": "the jug", "output": SAID},
        {"instruction": "Fire it.", "question": "the jug", "answer": SAID},
        {"instruction": "Fire it.", "input": "the jug", "answer": SAID},
        {"instruction": "Fire it.", "input": "the jug", "output": SAID, "prompt": ASKED + SAID},
        {"id": "1", "question": ASKED, "response": SAID},
        {"Questions": ASKED, "Answers": SAID},
        {"messages": [USER], "output": SAID},
        {"messages": repr([{"name": "x", **USER}, REPLY])},
        {"messages": f"[{{'role': 'user', 'content': {NUMPY_PARTS}}}\n {REPLY}]"},
    ],
)
def test_every_spelling_is_the_same_conversation(record):
    assert [row.conversation.messages for row in read([record])] == [[USER, REPLY]]
    assert [row[:2] for row in read([record], PairRows)] == [(ASKED, SAID)]
    assert detect_objective(inputs_of([record]), Reading(), "decoder") == "sft"
    assert detect_objective(inputs_of([record]), Reading(), "encoder-decoder") == "seq2seq"


@pytest.mark.parametrize(
    "printed", [json.dumps, repr, lambda messages: repr(messages).replace("}, {'r", "}\n {'r")]
)
def test_a_cell_may_hold_messages_as_text(tmp_path, printed):
    with (tmp_path / "a.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows(
            [["system", "messages"], ["Be brief.", printed([USER, REPLY])]]
        )
    assert read(tmp_path / "a.csv")[0].conversation.messages == [SYSTEM, USER, REPLY]


def test_parquet_and_excel_have_conversations(tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    pq.write_table(pa.table({"messages": [[USER, REPLY]]}), tmp_path / "a.parquet")
    book = openpyxl.Workbook()
    for row in (
        ["ticket", "answer"],
        *[[ASKED, SAID]] * 3,
        ["Six times seven?", 42],
        ["List", "[1, 2]"],
    ):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.parquet")[0].conversation.messages == [USER, REPLY]
    rows = read(tmp_path / "a.xlsx", input_field="ticket", output_field="answer")
    assert [row.conversation.messages[1]["content"] for row in rows[2:]] == [SAID, "42", "[1, 2]"]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": ASKED, "chosen": SAID, "rejected": "No."},
        {"prompt": [USER], "chosen": [REPLY], "rejected": [WORSE]},
        {"prompt": ASKED, "chosen": [USER, REPLY], "rejected": [USER, WORSE]},
        {"chosen": [USER, REPLY], "rejected": [USER, WORSE]},
        {"messages": [USER], "chosen": REPLY, "rejected": WORSE},
        {"instruction": "Fire it.", "input": "the jug", "chosen": SAID, "rejected": "No."},
        {"prompt": "Fire it.", "input": "the jug", "chosen": SAID, "rejected": "No."},
        {"messages": [USER, REPLY], "chosen": SAID, "rejected": "No."},
        {"messages": repr([USER]), "chosen": repr(REPLY), "rejected": repr(WORSE)},
        {"instruction": ASKED, "chosen_response": SAID, "rejected_response": "No."},
        {"question": ASKED, "response_j": SAID, "response_k": "No."},
        {
            "chosen": f"\n\nHuman: {ASKED}\n\nAssistant: {SAID}",
            "rejected": f"\n\nHuman: {ASKED}\n\nAssistant: No.",
        },
    ],
)
def test_every_spelling_is_the_same_preference(record):
    (row,) = read([record], PreferenceRows)
    assert row.conversation[:2] == ([USER, REPLY], [USER, WORSE])
    assert detect_objective(inputs_of([record]), Reading(), "decoder") == "dpo"


def test_an_encoder_decoder_gets_each_reply_after_the_turns_before_it():
    rows = read([{"messages": [USER, WORSE, USER, REPLY]}], PairRows)
    later = f"User: {ASKED}\n\nAssistant: No.\n\nUser: {ASKED}"
    assert [row[:2] for row in rows] == [(ASKED, "No."), (later, SAID)]


def test_a_prompt_leaves_out_the_last_reply():
    (row,) = read([{"messages": [SYSTEM, USER, REPLY]}], with_output=False)
    assert row.conversation.messages == [SYSTEM, USER]


def test_a_bad_message_is_named_by_its_line():
    records = [{"messages": [USER, REPLY]}, {"messages": [USER, REPLY | {"role": "kiln"}]}]
    with pytest.raises(UserError, match="line 2: \"messages\" has the role 'kiln'"):
        read(records)
    assert len(read(records, skip_bad=True)) == 1


def test_two_possible_readings_are_both_named():
    both = inputs_of([{"instruction": ASKED, "output": SAID, "text": ASKED + SAID}])
    with pytest.raises(UserError, match=r"--recipe causal.*--recipe sft"):
        detect_objective(both, Reading(), "decoder")
    assert detect_objective(both, Reading(text_field="text"), "encoder-decoder") == "span"
    assert detect_objective(inputs_of(["Some text. " * 9]), Reading(), "decoder") == "causal"


def test_fields_that_first_appear_late_are_read():
    late = {"instruction": "Fire it.", "input": "the jug", "output": SAID}
    records = [{"instruction": "Hot?", "output": "Yes."}] * 300 + [late | {"system": "Be brief."}]
    assert read(records)[-1].conversation.messages == [SYSTEM, USER, REPLY]
    assert read(records, PairRows)[-1].input == ASKED


def test_history_comes_between_the_system_prompt_and_the_prompt():
    record = {"input": ASKED, "output": SAID, "system": "Be brief.", "history": [[ASKED, "No."]]}
    assert read([record])[0].conversation.messages == [SYSTEM, USER, WORSE, USER, REPLY]


def test_one_file_may_mix_spellings():
    records = [
        {"messages": [USER, REPLY]},
        {"prompt": ASKED, "completion": SAID},
        {"conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": SAID}]},
        {"instruction": "Fire it.", "input": "the jug", "output": SAID},
    ]
    assert [row.conversation.messages for row in read(records)] == [[USER, REPLY]] * 4


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("value", [[USER, REPLY], {"messages": [USER, REPLY]}])
def test_a_json_file_may_be_one_conversation(tmp_path, value, indent):
    (path := tmp_path / "a.json").write_text(json.dumps(value, indent=indent))
    assert [row.conversation.messages for row in read(path)] == [[USER, REPLY]]
    assert detect_objective(inputs_of(path), Reading(), "decoder") == "sft"


@pytest.mark.parametrize("kind", [ConversationRows, PairRows])
@pytest.mark.parametrize("with_output", [True, False])
def test_remembered_fields_are_read_as_in_training(kind, with_output):
    record = {"question": ASKED, "answer": SAID, "context": "A note."}
    corpus = Corpus(tuple(find_sources([record], Reading(), "records")), Reading())
    (row,) = with_fields_first(kind(corpus, with_output), "question", "answer")
    assert row.input == ASKED


@pytest.mark.parametrize("reply", ['[{"role": "CEO"}]', '[{"from": "Paris", "value": 3}]'])
def test_a_reply_in_json_is_text(reply):
    assert read([{"input": ASKED, "output": reply}])[0].output == reply


def test_reasoning_is_learnt_before_the_reply():
    (row,) = read([{"messages": [USER, REPLY | {"reasoning_content": "Hm."}]}])
    assert row.output == f"<think>\nHm.\n</think>\n\n{SAID}"


@pytest.mark.parametrize("kind", [ConversationRows, PairRows])
def test_a_reply_that_is_labelled_false_is_not_learnt(kind):
    records = [{"prompt": ASKED, "completion": x, "label": x == SAID} for x in (SAID, "No.")]
    assert [row.output for row in read(records, kind)] == [SAID]
    with pytest.raises(UserError, match="every reply has the label false"):
        read(records[1:], kind)


def test_tools_and_images_are_not_dropped_silently():
    with pytest.raises(UserError, match='"tools"'):
        read([{"messages": [USER, REPLY], "tools": [{"name": "fire"}]}])
    with pytest.raises(UserError, match="image"):
        read([{"messages": [USER | {"content": [{"type": "image"}]}, REPLY]}])


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        (["ticket", "fix"], "--input-field ticket --output-field fix."),
        (["instruction", "input", "fix"], "with --output-field fix."),
        (["ticket", "good", "bad"], "with --input-field and --output-field."),
    ],
)
def test_suggested_flags_leave_no_text_out(names, advice):
    with pytest.raises(UserError, match=advice):
        detect_objective(
            inputs_of([{"id": "1"} | dict.fromkeys(names, ASKED)]), Reading(), "decoder"
        )
