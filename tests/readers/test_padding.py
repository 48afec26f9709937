import io
from pathlib import Path

import numpy as np
import pytest

from lmkiln.readers.formats.tfrecord import write_tfrecord


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def rows(count=40, longest=30):
    """Every id occurs, those that pad too, but never at an edge."""
    draw = np.random.default_rng(0)
    middles = (draw.integers(0, 50, draw.integers(1, longest)).tolist() for _ in range(count))
    return [[60, *middle, 61] for middle in middles]


@pytest.mark.parametrize("token", [0, 1, 50256])
@pytest.mark.parametrize("leads", [False, True])
def test_padding_is_found_from_the_data(read, token, leads):
    fills = [[token] * (64 - len(row)) for row in rows()]
    padded = [fill + row if leads else row + fill for row, fill in zip(rows(), fills, strict=True)]
    assert read("a.npy", npy(padded)) == rows()
    assert read("a.jsonl", "\n".join(map(str, padded))) == rows()
    assert read("a.npy", npy(padded), padding="none") == padded


def test_the_end_of_a_flat_array_may_be_padding(read):
    (row,) = rows(1, 500)
    assert read("a.npy", npy(row + [0] * 3 * len(row))) == [row]


def test_a_zero_that_ends_a_row_is_a_token(read, tmp_path):
    wanted = [[5, 6, 7, 0], [8, 0, 9, 3], [4, 0]]
    with (tmp_path / "a").open("wb") as stream:
        write_tfrecord(stream, ({"ids": np.array(row)} for row in wanted))
    content = (tmp_path / "a").read_bytes()
    assert read("a.tfrecord", content) == wanted
    assert read("a.tfrecord", content, padding=0) == [[5, 6, 7], [8, 0, 9, 3], [4]]


def test_an_id_that_repeats_everywhere_is_no_padding(read):
    bits = np.random.default_rng(0).integers(0, 2, (200, 64)).tolist()
    assert read("a.npy", npy(bits)) == bits


@pytest.mark.parametrize("padding", ["auto", 0])
def test_padded_rows_may_lie_end_to_end(read, padding):
    flat = [token for row in rows() for token in row + [0] * (64 - len(row))]
    assert read("a.npy", npy(flat), padding=padding) == [[x for row in rows() for x in row]]


def test_indentation_and_leading_zeros_are_no_padding(read):
    code = list(Path(np.__file__).read_bytes())
    assert read("a.npy", npy(code)) == [code]
    digits = [list(map(int, f"{n * 37:08}")) for n in range(1, 2000)]
    assert read("a.npy", npy(digits)) == digits
