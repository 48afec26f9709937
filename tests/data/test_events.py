import json
import random
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

import lmkiln
from lmkiln.config.reading import Reading
from lmkiln.data.events import histories as module
from lmkiln.data.events.histories import EventLog
from lmkiln.data.store.store import open_store
from lmkiln.errors import UserError
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.sources.discovery import find_sources
from lmkiln.readers.sources.inputs import inputs_of

ROWS = [("007", "b", 2, 1), ("7", "c", 1, 25), ("007", "a", 1, 2), ("7", "a", 1, 3)]
HISTORIES = {"007": ["a", "b"], "7": ["a", "c"]}


def histories(data, **reading):
    reading = Reading(**reading)
    log = EventLog(Corpus(tuple(find_sources(inputs_of(data), reading, "records")), reading))
    return {
        user: items.tolist()
        for part in log
        for user, items in zip(part.users, np.split(part.column("item"), part.ends), strict=False)
    }


@pytest.fixture
def table(tmp_path):
    def write(header, row="{u},{i},2024-{m:02}-{d:02}", rows=ROWS, name="events.csv"):
        lines = (row.format(u=u, i=i, m=m, d=d) for u, i, m, d in rows)
        (tmp_path / name).write_text("\n".join([header, *lines]).lstrip("\n") + "\n")
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("userId,movieId,rating,timestamp", "{u},{i},4.5,2024-{m:02}-{d:02}"),
        ("Sales\n\nCustomer ID;StockCode;InvoiceDate", "{u};{i};{d}.{m}.2024 9:05"),
        ("Date,Time,User,Product", "{m}/{d}/2024,1:30 PM,{u},{i}"),
        ("user_id:token\titem_id:token\tt:float", "{u}\t{i}\t{m}{d:02}"),
        ("session_id,user_id,sku,watch_time,bought", "1,{u},{i},{d},{d}/{m}/2024"),
        ("用户ID,商品ID,下单时间", "{u},{i},2024年{m}月{d}日"),
        ("user, item, created_at", " {u} , {i} , 2024/{m}/{d}"),
        ("user,item,time", "{u},{i},{m:02}.{d:02}.2024"),
        ("user,item,time", "{u},{i},{d:02}{m:02}2024"),
        ("user,item,time", "{u},{i},{m:02}{d:02}2024"),
        ("user,item,time", "{u},{i},{d:02}/{m:02}/24"),
        ("user,item,date,watch_time", "{u},{i},2024-{m:02}-{d:02},{d}:00"),
    ],
)
def test_usual_tables_give_the_same_histories(table, header, row):
    assert histories(table(header, row)) == HISTORIES
    assert lmkiln.inspect(table(header, row))["files"][0]["preview"] == "007 → b"


def test_fields_can_be_named_or_numbered(table):
    named = {"user_field": "who", "item_field": "What", "time_field": "z"}
    assert histories(table("who,what,z"), **named) == HISTORIES
    assert histories(table(""), header=False) == HISTORIES
    assert histories(table("", "{u},{i}"), header=False) == {"007": ["b", "a"], "7": ["c", "a"]}


@pytest.mark.parametrize("day", ["2024-01-01", "2024-01-01 00:00:00", "1/1/2024 12:00 AM", "45292"])
@pytest.mark.parametrize("clock", ["{m}:{d:02}", "0{m}:{d:02}:00Z", "{m}:{d:02} PM"])
def test_a_time_of_day_in_its_own_column_orders_a_days_events(table, day, clock):
    path = table("user,item,date,time", f"{{u}},{{i}},{day},{clock}")
    assert histories(path) == histories(path, time_field="date") == HISTORIES


def test_a_date_that_has_its_time_of_day_gets_no_other(table):
    row = "{u},{i},2024-01-01 00:0{m}:{d:02},"
    path = table("user,item,date,time", row + "23:00", ROWS[2:])
    path.write_text(path.read_text() + "007,b,2024-01-01 00:02:01,01:00\n")
    assert histories(path) == {"007": ["a", "b"], "7": ["a"]}


def test_a_short_year_that_may_come_first_is_asked_about(table):
    path = table(
        "user,item,time", "{u},{i},24-{m:02}-{d:02}", [("1", "b", 2, 1), ("1", "a", 1, 31)]
    )
    with pytest.raises(UserError, match="--date-order ymd"):
        histories(path)
    assert histories(path, date_order="ymd") == {"1": ["a", "b"]}


@pytest.mark.parametrize("kind", ["datetime64[ns]", "datetime64[ms, Asia/Tokyo]", "date", "int64"])
def test_parquet_and_data_frames_keep_their_times_and_numbers(tmp_path, kind):
    times = pd.Series([datetime(2024, m, d) for *_, m, d in ROWS])
    times = times.dt.date if kind == "date" else times.dt.tz_localize(UTC if "," in kind else None)
    frame = pd.DataFrame({"user": [1.0, 2, 1, 2], "item": [11, 12, 10, 10]})
    frame["time"] = times if kind == "date" else times.astype(kind)
    frame.to_parquet(tmp_path / "events.parquet")
    expected = {1: ["10", "11"], 2: ["10", "12"]}
    assert histories(tmp_path / "events.parquet") == histories(frame) == expected


def test_dates_that_read_both_ways_are_refused_only_if_the_order_of_events_depends_on_it(table):
    path = table("user,item,time", "{u},{i},{d}/{m}/2024", [ROWS[0], ROWS[2]])
    with pytest.raises(UserError, match="--date-order dmy or"):
        histories(path)
    assert histories(path, date_order="dmy") == {"007": ["a", "b"]}
    assert histories(path, date_order="mdy") == {"007": ["b", "a"]}
    assert histories(table("user,item,time", "{u},{i},{m}/1/2024", ROWS[::2])) == {
        "007": ["a", "b"]
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user,item,time\n1,a,25/1/2024\n1,b,1/25/2024", "some dates have the day first"),
        ("user,item,time\n1,a,2024-01-01\n1,b,soon", "line 3: 'soon' is not a date"),
        ("user,item,price\n1,a,3\n1,b,4", "no field for the time.*--time-field"),
        ("user,item,made_at,paid_at\n1,a,2024-01-01,2024-01-02", '"made_at" and "paid_at" could'),
        ("user,item,date,time\n1,b,2024-01-02,900\n1,a,2024-01-01,1345", '"time" and "date" could'),
        ("user::item::time\n1::a::1\n1::b::2", "only one column.*commas"),
        ("person,item,time\n1,a,1\n1,b,2", "no field for the user.*--user-field"),
        ("user,item,time\n", "a header, and no rows"),
    ],
)
def test_a_fault_is_named(tmp_path, text, message):
    (tmp_path / "events.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        histories(tmp_path / "events.csv")


def test_a_repeated_row_counts_once_and_ties_keep_the_order_of_rows(tmp_path):
    path = tmp_path / "events.csv"
    path.write_text("user,item,time\n1,z,5\n1.0,a,5\n1,z,5\n,a,1\nNULL,a,1\n1,z,9\n1,q,\n")
    assert histories(path) == {"1": ["z", "a", "z"]}
    path.write_text("user,item\n1,z\n1,a\n1,z\n")
    assert histories(path) == {"1": ["z", "a", "z"]}
    path.write_text(",user,item\n0,1,z\n1,1,a\n")
    assert histories(path) == {"1": ["z", "a"]}
    path.write_text("user,item,time\n1,z,2024-01-01\n1,a,0000-00-00 00:00:00\n1,b,-\n")
    assert histories(path) == {"1": ["z"]}


def test_histories_are_whole_across_batches_and_files(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "BATCH_ROWS", 7)
    draw = random.Random(0)
    expected = {
        user: [str(draw.randrange(9)) for _ in range(draw.choice([1, 2, 7, 14, 30]))]
        for user in range(40)
    }
    rows = [
        json.dumps({"user": user, "item": item, "time": time})
        for user, items in expected.items()
        for time, item in enumerate(items)
    ]
    draw.shuffle(rows)
    for part in range(2):
        (tmp_path / f"{part}.jsonl").write_text("\n".join(rows[part::2]))
    assert histories(tmp_path) == expected


def stored(folder, split):
    store = open_store(folder)
    tokens = store.splits[split]
    rows = tokens.sequences(np.arange(tokens.documents))
    return [store.tokenizer.decode(row[1:].tolist()).split("\n") for row in rows]


def test_the_newest_events_are_held_out_one_a_user(tmp_path):
    rows = "a,1,1\na,2,2\nb,1,1\nb,3,8\nb,4,9\nc,5,10\nd,2,1\nd,1,7\n"
    (tmp_path / "events.csv").write_text("user,item,time\n" + rows)
    lmkiln.prepare(tmp_path / "events.csv", out=tmp_path / "store", set={"data.held_out": 0.5})
    assert stored(tmp_path / "store", "train") == [["1", "2"], ["1", "3"], ["5"], ["2"]]
    assert stored(tmp_path / "store", "validation") == [["1", "3", "4"], ["2", "1"]]


def test_given_validation_events_follow_the_training_history_and_are_never_trained_on(tmp_path):
    (tmp_path / "old.csv").write_text("user,item,time\na,1,1\na,2,2\nb,1,1\n")
    (tmp_path / "new.csv").write_text("user,item,time\na,3,3\na,4,4\nb,1,1\n")
    lmkiln.prepare(tmp_path / "old.csv", val=tmp_path / "new.csv", out=tmp_path / "store")
    assert stored(tmp_path / "store", "train") == [["1", "2"], ["1"]]
    assert stored(tmp_path / "store", "validation") == [["1", "2", "3", "4"]]


def test_the_order_of_items_owes_nothing_to_held_out_events_or_repeated_rows(tmp_path):
    rows = "a,x,1\na,z,2\nb,x,1\nb,z,2\nc,x,1\nc,z,2\nd,y,1\ne,y,1\n" + "f,w,1\n" * 9
    (tmp_path / "old.csv").write_text("user,item,time\n" + rows)
    (tmp_path / "new.csv").write_text("user,item,time\n" + "".join(f"d,v,{n}\n" for n in "2345"))
    lmkiln.prepare(tmp_path / "old.csv", val=tmp_path / "new.csv", out=tmp_path / "store")
    assert open_store(tmp_path / "store").tokenizer.decode([3, 4, 5, 6, 7]).split() == [*"xywvz"]


def test_reviews_are_text_or_else_both_readings_are_named(table, prose):
    row = '{u},{i},2024-{m:02}-{d:02},"' + prose(3) + '"'
    assert lmkiln.inspect(table("user,item,time,text", row))["files"][0]["text_field"] == "text"
    with pytest.raises(UserError, match=r"--recipe recommend.*\"remark\".*--recipe causal"):
        lmkiln.inspect(table("user,item,time,remark", row))
