import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from lmkiln import UserError
from lmkiln.data.store.checked_array import CheckedArray, CheckedFile, ChecksummedWriter

BLOCK = 2**16  # Bytes. It is part of the format.


def write(path, values, piece=10_007):
    content = values.tobytes()
    with closing(ChecksummedWriter(path)) as writer:
        for start in range(0, len(content), piece):
            writer.write(content[start : start + piece])


def opened(path, values):
    return CheckedFile(path, values.dtype.str, len(values), lambda at: UserError(f"{at}: damaged"))


@pytest.mark.parametrize("size", [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK + 5])
@pytest.mark.parametrize("piece", [10_007, 4 * BLOCK])
def test_each_block_has_its_xxh3_however_it_was_written(tmp_path, size, piece):
    content = np.random.default_rng(0).bytes(size)
    write(tmp_path / "a.bin", np.frombuffer(content, np.uint8), piece)
    blocks = [content[start : start + BLOCK] for start in range(0, size, BLOCK)]
    assert (tmp_path / "a.bin").read_bytes() == content
    sums = np.fromfile(tmp_path / "a.bin.sums", "<u8")
    assert sums.tolist() == list(map(xxhash.xxh3_64_intdigest, blocks))


@given(
    st.lists(st.sampled_from([0, 1, 2, 7, 40, BLOCK // 4, BLOCK + 3]), min_size=1, max_size=4),
    st.sampled_from(["<u1", "<u2", "<u4", "<i8"]),
    st.data(),
)
def test_slices_takes_and_views_over_shards_are_numpys(lengths, dtype, data):
    random = np.random.default_rng(0)
    shards = [random.integers(256, size=length).astype(dtype) for length in lengths]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        paths = [Path(folder, f"{n}.bin") for n in range(len(shards))]
        for path, shard in zip(paths, shards, strict=True):
            write(path, shard)
        array, expected = CheckedArray(list(map(opened, paths, shards))), np.concatenate(shards)
        near_edges = [max(0, int(end) + n) for end in np.cumsum([0, *lengths]) for n in (-1, 0, 1)]
        for _ in range(3):  # The array, a view of it, and a view of that.
            size = len(expected)
            positions = st.sampled_from(near_edges) | st.integers(0, size + 2)
            bounds = st.none() | positions | st.integers(-size - 2, -1)
            part = slice(data.draw(bounds), data.draw(bounds))
            assert len(array) == size
            np.testing.assert_array_equal(array[part], expected[part], strict=True)
            if size:
                wanted = np.reshape(data.draw(st.lists(positions, min_size=6, max_size=6)), (2, 3))
                taken = expected.take(wanted, mode="clip")
                np.testing.assert_array_equal(array.take(wanted), taken, strict=True)
                np.testing.assert_array_equal(array[wanted[0, :0]], taken[0, :0], strict=True)
                assert array[int(wanted[0, 0])] == taken[0, 0]
            np.testing.assert_array_equal(np.asarray(array), expected, strict=True)
            start, stop = sorted([data.draw(positions), data.draw(positions)])
            array, expected = array.view(start, stop), expected[start:stop]


@pytest.mark.parametrize("block", [0, 1, 2])
def test_only_a_read_of_the_damaged_block_of_the_damaged_shard_fails(tmp_path, block):
    values = np.arange(40_000, dtype="<u4")  # Two blocks of 16,384, and part of a third.
    paths = [tmp_path / "0.bin", tmp_path / "1.bin"]
    for path in paths:
        write(path, values)
    content = bytearray(paths[1].read_bytes())
    content[block * BLOCK + 9] ^= 1
    paths[1].write_bytes(content)
    array, expected = CheckedArray([opened(path, values) for path in paths]), np.tile(values, 2)
    start = 40_000 + block * 16_384
    stop = min(80_000, start + 16_384)

    view = array.view(start, stop)
    assert np.array_equal(array[:start], expected[:start])
    assert np.array_equal(array[stop:], expected[stop:])
    assert array.take(np.array([0, start - 1])).tolist() == [0, expected[start - 1]]
    reads = [
        lambda: array[start - 1 : start + 1],
        lambda: array[stop - 1 :],
        lambda: array.take(np.array([[0, stop - 1]])),
        lambda: array[start],
        lambda: np.asarray(view),
    ]
    for read in reads:  # A failed check must not count as done.
        with pytest.raises(UserError, match=r"1\.bin: damaged"):
            read()
