"""Every format gives the same documents, however it is packed and encoded."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import zlib
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import ipc, parquet
from tfrecord import TFRecordWriter, example_pb2

from lmkiln import UserError
from lmkiln.readers.compression import zstd
from lmkiln.readers.passages import passages


def table(texts, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **dialect).writerows([("id", "text"), *enumerate(texts)])
    return stream.getvalue().encode()


def columns(texts):
    stream = io.BytesIO()
    rows = pa.table({"id": list(range(len(texts))), "text": pa.array(texts, pa.string())})
    parquet.write_table(rows, stream, row_group_size=3, write_page_checksum=True)
    return stream.getvalue()


def arrow(texts, new_writer):
    stream, rows = io.BytesIO(), pa.table({"id": list(range(len(texts))), "text": texts})
    with new_writer(stream, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=3)
    return stream.getvalue()


def examples(texts):
    framed = b""
    for text in texts:
        example = example_pb2.Example()
        example.features.feature["text"].bytes_list.value.append(text.encode())
        data = example.SerializeToString()
        length = len(data).to_bytes(8, "little")
        framed += (
            length + TFRecordWriter.masked_crc(length) + data + TFRecordWriter.masked_crc(data)
        )
    return framed


def array(values, **options):
    stream = io.BytesIO()
    np.save(stream, np.array(values, **options))
    return stream.getvalue()


WRITERS = {
    "a.jsonl": lambda texts: "".join(json.dumps({"text": t}) + "\n" for t in texts).encode(),
    "strings.json": lambda texts: json.dumps(texts, ensure_ascii=False).encode(),
    "objects.json": lambda texts: json.dumps(
        [{"n": 1.5, "text": t} for t in texts], indent=1
    ).encode(),
    "arrays.jsonl": lambda texts: "".join(json.dumps([t]) + "\n" for t in texts).encode(),
    "a.csv": table,
    "semicolons.csv": lambda texts: table(texts, delimiter=";"),
    "a.tsv": lambda texts: table(texts, delimiter="\t"),
    "a.parquet": columns,
    "a.arrow": lambda texts: arrow(texts, ipc.new_stream),
    "a.feather": lambda texts: arrow(texts, ipc.new_file),
    "a.tfrecord": examples,
}
PACKERS = {
    "gz": gzip.compress,
    "zst": zstd.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zz": zlib.compress,
}
TEXTS = [
    'The kiln, "hot"; cold\tnow.',
    "满纸荒唐言，\n一把辛酸泪。都云作者痴，谁解其中味？" * 3,
    "a\\b",
]
any_text = st.text(st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from('\n\t",;\\ '))


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=25)
@given(texts=st.lists(any_text, min_size=1, max_size=8))
def test_a_format_gives_back_every_document_that_is_not_blank(read, name, texts):
    found = read(name, WRITERS[name]([*texts, "last"]), encoding=("*=utf-8",))
    assert found == [text for text in [*texts, "last"] if text.strip()]


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("name", WRITERS)
def test_compression_is_found_by_content_and_streams_may_be_joined(read, name, packing):
    if name in ("a.parquet", "a.feather") and packing == "zz":
        pytest.skip("It is read from its end, and a bare zlib stream cannot seek.")
    data = WRITERS[name](TEXTS * 20)
    packed = PACKERS[packing](data[:-9]) + PACKERS[packing](data[-9:])
    assert read(f"{name}.{packing}", packed) == read(name, packed) == TEXTS * 20


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.tfrecord", "a.bin"])
def test_a_cut_compressed_file_is_never_taken_for_whole(read, name, packing):
    packed = PACKERS[packing](WRITERS.get(name, WRITERS["a.jsonl"])(TEXTS * 50))
    with pytest.raises(UserError, match=rf"{name}.*cut short"):
        read(name, packed[:-3], format="text" if name == "a.txt" else None)


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "arrays.jsonl"])
def test_a_part_without_a_suffix_is_known_by_its_content(read, name):
    assert read("part-00000", WRITERS[name](TEXTS)) == TEXTS


@pytest.mark.parametrize("text", ['"Go," he said.\n', "[1] A note.\n", "x^2 + y^2\n", "{a, b}\n"])
def test_text_that_begins_like_a_format_stays_text(read, text):
    assert read("part-00000", text) == [text]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "gbk"])
def test_encodings_and_line_ends_do_not_change_the_documents(read, encoding, line_end):
    lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
    files = {"a.jsonl": lines, "a.csv": table(TEXTS, lineterminator="\n").decode()}
    for name, text in files.items():
        assert read(name, text.replace("\n", line_end).encode(encoding)) == TEXTS
    assert read("a.txt", TEXTS[1].replace("\n", line_end).encode(encoding)) == [TEXTS[1]]


def test_an_encoding_may_be_named_for_all_files_or_for_some(read):
    data = "紅樓夢".encode("big5")
    assert read("a.txt", data, encoding=("big5",)) == ["紅樓夢"]
    assert read("a.txt", data, encoding=("a.*=big5", "b.txt=cp1252", "gbk")) == ["紅樓夢"]
    assert read("a.txt", "紅樓夢".encode("utf-16-be"), encoding=("utf-16-be",)) == ["紅樓夢"]
    with pytest.raises(UserError, match="no such encoding"):
        read("a.txt", data, encoding=("base64",))


def test_a_named_encoding_leaves_plain_unicode_alone(read):
    for encoding in ("utf-8", "utf-16", "utf-16-le", "gbk"):
        assert read("a.txt", TEXTS[1].encode(encoding), encoding=("gbk",)) == [TEXTS[1]]


@given(st.lists(st.text("ab \n", max_size=9), max_size=9), st.integers(1, 6))
def test_lines_and_paragraphs_do_not_depend_on_where_blocks_end(read, lines, block):
    text = "x" + "\n".join(lines)
    paragraphs = "\n".join(line if line.strip() else "\0" for line in text.split("\n")).split("\0")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lmkiln.readers.formats.text._BLOCK", block)
        patch.setattr("lmkiln.readers.formats.text._LONGEST_WHOLE_LINE", block)
        by_line, by_paragraph = (read("a.txt", text, documents=d) for d in ("lines", "paragraphs"))
    assert by_line == [line for line in text.split("\n") if line.strip()]
    assert by_paragraph == [part.strip("\n") for part in paragraphs if part.strip()]


@given(st.lists(st.text("ab 。\n", max_size=40), max_size=6), st.integers(2, 30))
def test_passages_are_bounded_and_lose_nothing(blocks, limit):
    found = list(passages(["x", *blocks], limit))
    assert "".join(passage.content for passage in found) == "x" + "".join(blocks)
    assert all(0 < len(passage.content) <= limit for passage in found)
    assert [passage.ends_document for passage in found] == [False] * (len(found) - 1) + [True]


@given(st.lists(st.integers(0, 2**16 - 1), min_size=1, max_size=60), st.integers(1, 9))
def test_a_flat_array_is_one_document(read, ids, length):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lmkiln.readers.formats.arrays.PASSAGE_LENGTH", length)
        assert read("a.npy", array(ids, dtype=">i4")) == [ids]
    assert read("a.bin", np.array([5, *ids], "<u2").tobytes()) == [[5, *ids]]


def test_rows_of_ids_are_documents_in_any_format(read):
    rows = [[5, 70_000, 0], [7, 8, 9]]
    assert read("a.npy", array(rows)) == rows
    assert read("a.jsonl", "\n".join(map(json.dumps, rows))) == rows
    masked = [json.dumps({"input_ids": row, "attention_mask": [1, 1, 1]}) for row in rows]
    assert read("a.jsonl", "\n".join(masked)) == rows
    assert read("a.npy", array(rows), padding=0) == [[5, 70_000], [7, 8, 9]]


def test_wide_ids_and_a_header_in_a_bin_are_recognised(read):
    ids = list(range(65_500, 65_600))
    assert read("a.bin", np.array(ids, "<u4").tobytes()) == [ids]
    header = np.array([20240520, 1, 3, *[0] * 253], "<i4").tobytes()
    assert read("a.bin", header + np.array([9, 8, 7], "<u2").tobytes()) == [[9, 8, 7]]


SAMPLES = {name: write(TEXTS * 2) for name, write in WRITERS.items()} | {
    "a.txt": "\n".join(TEXTS).encode("gbk"),
    "a.npy": array([[1, 2, 3], [4, 5, 6]]),
    "a.bin": bytes(range(200)),
    **{f"a.jsonl.{name}": pack(WRITERS["a.jsonl"](TEXTS)) for name, pack in PACKERS.items()},
}


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        place = chance.randrange(len(data) + 1)
        stop = place + chance.choice([0, 1, 1, 1, 8, len(data)])
        data[place:stop] = chance.choice([b"", chance.randbytes(1), b'"', b"[", b"\xff" * 8, b"\n"])
    return bytes(data)


@pytest.mark.parametrize("name", SAMPLES)
def test_damage_gives_a_message_or_documents_and_nothing_else(read, name):
    chance = random.Random(name)
    for number in range(30):
        with suppress(UserError):
            for document in read(name, mutated(SAMPLES[name], chance), skip_bad=number % 2):
                assert isinstance(document, list) or document.encode()
