import gzip
import io
import random
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import PyRecordReader_New, masked_crc32c
from tfrecord import example_pb2 as pb
from tfrecord.reader import tfrecord_iterator

from lmkiln import UserError
from lmkiln.readers.formats.tfrecord import is_tfrecord, read_tfrecord, write_tfrecord
from lmkiln.readers.records import LARGEST_RECORD, Faults

DTYPES = {"float_list": "float32", "int64_list": "int64"}
NAMES = st.sampled_from(["ids", "text", "a/b", "青花", "", "n" * 130])
INT64 = st.integers(-(2**63), 2**63 - 1)
VALUES = {
    "bytes_list": st.binary(max_size=200),
    "float_list": st.floats(width=32, allow_nan=False),
    "int64_list": INT64 | st.integers(0, 2**29),
}


def checked(data):
    return data + struct.pack("<I", masked_crc32c(data))


def header(length):
    return checked(struct.pack("<Q", length))


def frame(*payloads):
    return b"".join(header(len(payload)) + checked(payload) for payload in payloads)


def example(**features):
    return pb.Example(features={"feature": features}).SerializeToString(deterministic=True)


def text(*values):
    return {"bytes_list": {"value": values}}


def ids(*values):
    return {"int64_list": {"value": values}}


def sequence(context, lists):
    steps = {name: {"feature": features} for name, features in lists.items()}
    message = pb.SequenceExample(
        context={"feature": context}, feature_lists={"feature_list": steps}
    )
    return message.SerializeToString(deterministic=True)


def features_of(kind):
    return st.lists(VALUES[kind], max_size=3).map(lambda values: {kind: {"value": values}})


def comparable(value):
    return (value.dtype.name, repr(value.tolist())) if isinstance(value, np.ndarray) else value


def read(data, fields=None, skip_bad=False):
    faults = Faults("a.tfrecord", "record", skip_bad)
    records = read_tfrecord(io.BytesIO(data) if isinstance(data, bytes) else data, faults, fields)
    rows = {n: {name: comparable(value) for name, value in row.items()} for n, row in records}
    return rows, faults


def parsed(payload, fields=None):
    """What TensorFlow's own schema finds in it."""
    message, row = pb.SequenceExample.FromString(payload), {}
    lists = {name: steps.feature for name, steps in message.feature_lists.feature_list.items()}
    context = {name: [feature] for name, feature in message.context.feature.items()}
    for name, steps in (lists | context).items():
        found = [field for step in steps for field in step.ListFields()]
        values = [value for _, held in found for value in held.value]
        if found and found[0][0].name in DTYPES:
            row[name] = DTYPES[found[0][0].name], repr(values)
        else:
            row[name] = values[0] if name in context and len(values) == 1 else values
    return {name: value for name, value in row.items() if fields is None or name in fields}


class Trickle(io.RawIOBase):
    """Unseekable, and gives fewer bytes than were asked for."""

    def __init__(self, data, most):
        self.data, self.most = io.BytesIO(data), most

    def read(self, size):
        return self.data.read(min(size, self.most))


KINDS = st.sampled_from(list(VALUES))
CONTEXTS = st.dictionaries(NAMES, KINDS.flatmap(features_of) | st.just({}), max_size=3)
STEPS = KINDS.flatmap(lambda kind: st.lists(features_of(kind) | st.just({}), max_size=3))
PAYLOADS = CONTEXTS.map(lambda context: example(**context)) | st.builds(
    sequence, CONTEXTS, st.dictionaries(NAMES, STEPS, max_size=2)
)
GOOD = example(text=text(b"kiln"))
ROW = {"text": b"kiln"}


@given(st.lists(PAYLOADS, max_size=3), st.none() | st.sets(NAMES), st.sampled_from([7, 2**20]))
def test_what_another_library_wrote_is_read(payloads, fields, most):
    rows, _ = read(Trickle(frame(*payloads) * 2, most), fields)
    assert rows == {n: parsed(payload, fields) for n, payload in enumerate(payloads * 2, 1)}


@pytest.mark.parametrize("last", [0, 2**28 - 1, 2**28, 2**63 - 1, -1])
def test_ids_of_every_width_are_read_from_records_of_one_length(last):
    values = [2**bits + step for bits in range(28) for step in (-1, 0)] * 2 + [last]
    runs = [random.Random(seed).sample(values, len(values)) for seed in range(5)]
    rows, _ = read(frame(*(example(ids=ids(*run)) for run in runs)))
    assert list(rows.values()) == [{"ids": ("int64", repr(run))} for run in runs]


def test_unpacked_ids_are_read():
    payload = bytes.fromhex("0a19 0a17 0a0169 1212 1a10 0801 08ac02 08ffffffffffffffffff01")
    row = {"i": ("int64", "[1, 300, -1]")}
    assert read(frame(payload, payload))[0] == {1: row, 2: row}


def test_a_record_may_span_many_blocks():
    stream = io.BytesIO()
    write_tfrecord(stream, [{"ids": np.arange(size)} for size in (3, 100_000, 3)])
    stream.seek(0)
    rows = [row["ids"] for _, row in read_tfrecord(stream, Faults("a"))]
    assert [row.tolist() for row in rows] == [list(range(size)) for size in (3, 100_000, 3)]


@pytest.mark.parametrize(
    ("name", "count", "features"),
    [
        ("singles.tfrecord", 3, 3),
        ("deepconsensus_eval.tfrecord.gz", 65, 8),
        ("tfx_sequence_example.tfrecord.gz", 4500, 3),
        ("tfx_penguin.tfrecord", 234, 5),
    ],
)
def test_real_files_are_read(shared_data, name, count, features):
    path, packed = shared_data / "tfrecord" / name, name.endswith(".gz")
    with (gzip.open if packed else open)(path, "rb") as stream:
        assert is_tfrecord(stream.peek(12))
        rows, _ = read(stream)
    assert (len(rows), len(set().union(*rows.values()))) == (count, features)
    payloads = tfrecord_iterator(str(path), compression_type="gzip" if packed else None)
    assert list(rows.values()) == [parsed(bytes(payload)) for payload in payloads]


@pytest.mark.parametrize("fields", [None, ["text"]])
def test_a_real_file_of_other_messages_is_refused(shared_data, fields):
    data = (shared_data / "tfrecord/ranking_elwc.tfrecord").read_bytes()
    rows, faults = read(data, fields, skip_bad=True)
    assert (rows, faults.skipped) == ({}, 10)
    assert "record 1: it is not a tf.train.Example" in faults.first_bad


def test_writing_gives_the_bytes_that_tensorflow_wrote(shared_data):
    data = (shared_data.parent / "reference/gpt2/news.tfrecord").read_bytes()
    rows = (row for _, row in read_tfrecord(io.BytesIO(data), Faults("news")))
    assert write_tfrecord(stream := io.BytesIO(), rows) == 58
    assert stream.getvalue() == data


@given(st.lists(st.dictionaries(NAMES, st.lists(INT64, max_size=4), max_size=3), max_size=3))
def test_writing_gives_the_bytes_of_another_library(rows):
    assert write_tfrecord(stream := io.BytesIO(), rows) == len(rows)
    payloads = [example(**{name: ids(*values) for name, values in row.items()}) for row in rows]
    assert stream.getvalue() == frame(*payloads)


def test_tensorboard_reads_what_is_written(tmp_path):
    with (tmp_path / "a").open("wb") as stream:
        write_tfrecord(stream, [{"ids": np.array([n, 65535], np.uint16)} for n in range(3)])
    reader = PyRecordReader_New(str(tmp_path / "a"))
    for n in range(3):
        reader.GetNext()
        assert parsed(reader.record()) == {"ids": ("int64", f"[{n}, 65535]")}


@pytest.mark.parametrize("head", [b"", bytes(12), header(5)[:11], b"Once upon a time"])
def test_other_files_are_not_taken_for_tfrecord(head):
    assert not is_tfrecord(head)


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (frame(GOOD).replace(b"kiln", b"kilt"), "its checksum does not match"),
        (frame(b"plain text"), "it is not a tf.train.Example"),
        (frame(b"\x09" + struct.pack("<d", 1.5)), "it is not a tf.train.Example"),
        (frame(sequence({}, {"s": [ids(1), text(b"a")]})), 'the steps of its feature list "s"'),
    ],
    ids=["checksum", "text", "event", "mixed"],
)
def test_a_bad_record_is_named_or_skipped(record, reason):
    data = frame(GOOD) + record + frame(GOOD)
    records = read_tfrecord(io.BytesIO(data), Faults("a", "record"))
    assert next(records) == (1, ROW)
    with pytest.raises(UserError, match=f"a, record 2: {reason}"):
        next(records)
    rows, faults = read(data, skip_bad=True)
    assert (rows, faults.skipped, faults.abandoned) == ({1: ROW, 3: ROW}, 1, None)


def test_a_cut_varint_does_not_run_into_the_next_record():
    good = example(ids=ids(1, 2))
    rows, _ = read(frame(good, good[:-1] + b"\x82", good), skip_bad=True)
    assert rows == {1: parsed(good), 3: parsed(good)}


@pytest.mark.parametrize(
    ("start", "reason"),
    [
        (b"\x01" + header(2)[1:], "the checksum of its length"),
        (header(2**60), "it claims 1,152,921,504,606,846,976 bytes"),
        (header(LARGEST_RECORD + 1), "it claims"),
        (header(10**8), "the file ends inside it"),
    ],
    ids=["checksum", "huge", "over", "false"],
)
def test_a_false_length_ends_the_file_and_is_not_allocated(tmp_path, start, reason):
    (tmp_path / "a").write_bytes(frame(GOOD) + start + frame(GOOD) * 30)
    tracemalloc.start()
    try:
        with (tmp_path / "a").open("rb") as stream:
            rows, faults = read(stream, skip_bad=True)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert rows == {1: ROW}
    assert f"record 2: {reason}" in faults.abandoned
    assert peak < 2**20


def test_a_file_cut_anywhere_keeps_its_whole_records():
    record = frame(GOOD)
    for size in range(1, len(record)):
        rows, faults = read(record + record[:size], skip_bad=True)
        assert rows == {1: ROW}
        assert "record 2: the file ends inside it" in faults.abandoned


def test_records_come_before_the_error_of_a_cut_gzip_stream():
    stream = gzip.open(io.BytesIO(gzip.compress(frame(GOOD) * 3)[:-8]))  # noqa: SIM115
    records = read_tfrecord(stream, Faults("a"))
    assert [next(records) for _ in range(3)] == [(1, ROW), (2, ROW), (3, ROW)]
    with pytest.raises(EOFError):
        next(records)


SEEDS = [
    GOOD,
    example(text=text(bytes(range(130)))),
    example(ids=ids(0, 1, 127, 128, 50_000, 2**27, 9, 300)),
    example(ids=ids(-1, 2**40)),
    example(ids=ids(7), text=text(b"a", b""), f={"float_list": {"value": [0.5]}}, none={}),
    sequence({"ids": ids(3)}, {"text": [text(b"a"), text(b"b", b"c")], "i": [ids(1), ids(2)]}),
]


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([0, 1, 1, 2, 4])):
        at = rng.randrange(len(data) + 1)
        byte = bytes([rng.choice([rng.randrange(256), rng.randrange(32), 0x0A, 0x12, 0x1A, 0x80])])
        data[at : at + rng.choice([0, 1, 1, 1, 1, 3])] = rng.choice([byte, byte, byte, b""])
    return bytes(data)


def check_mutations(rng):
    seed, fields = rng.choice(SEEDS), rng.choice([None, ["ids", "text"]])
    payloads = [mutate(seed, rng) for _ in range(6)]
    data = frame(*payloads)
    rows, faults = read(data, fields, skip_bad=True)
    assert (len(rows) + faults.skipped, faults.abandoned) == (len(payloads), None)
    for number, payload in enumerate(payloads, 1):
        alone, _ = read(frame(payload), fields, skip_bad=True)  # Never takes the fast path.
        assert rows.get(number) == alone.get(1)
        if number in rows:
            assert rows[number] == parsed(payload, fields)
        else:
            assert payload != seed
    kept, _ = read(mutate(data, rng), fields, skip_bad=True)
    assert kept.items() <= rows.items()


def test_mutated_files_give_what_protobuf_finds_or_a_fault():
    rng = random.Random(0)
    for _ in range(300):
        check_mutations(rng)
