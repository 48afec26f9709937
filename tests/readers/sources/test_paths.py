import os

import pytest

from lmkiln import UserError
from lmkiln.readers.sources.outputs import OUTPUT_MARKER
from lmkiln.readers.sources.paths import find_file_groups


def find_files(data):
    return [path for group in find_file_groups(data) for path in group]


@pytest.fixture
def tree(tmp_path):
    for name in ["b.txt", "a.txt", "sub/c [1].txt", ".hidden", ".git/d.txt", "run/metrics.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "run" / OUTPUT_MARKER).touch()
    (tmp_path / "empty.txt").touch()
    return tmp_path


def names(data):
    return [path.name for path in find_files(data)]


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*.txt"])
def test_files_are_sorted_without_hidden_or_empty_ones_or_runs(tree, pattern):
    assert names(tree / pattern) == ["a.txt", "b.txt", "c [1].txt"]


def test_sources_keep_their_order_and_a_file_is_listed_once(tree):
    assert names([tree / "b.txt", tree]) == ["b.txt", "a.txt", "c [1].txt"]


def test_a_name_that_looks_like_a_glob_is_taken_literally(tree):
    assert names(tree / "sub" / "c [1].txt") == ["c [1].txt"]


def test_a_loop_of_links_ends(tree):
    (tree / "sub" / "up").symlink_to(tree)
    assert names(tree) == ["a.txt", "b.txt", "c [1].txt"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("nope.txt", "no such file"), ("empty.txt", "is empty"), ("*.md", "found no files")],
)
def test_a_source_without_data_is_named(tree, name, message):
    with pytest.raises(UserError, match=message) as error:
        find_files([tree / "a.txt", tree / name])
    assert name in str(error.value)


def test_what_a_job_leaves_beside_its_parts_is_passed_over(tmp_path):
    for name in ["part-00001", "part-00000", "_notes", "_committed_12", "a.crc", "_temporary/0"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    for name in ["_SUCCESS", "part-00002"]:
        (tmp_path / name).touch()
    expected = ["_notes", "part-00000", "part-00001"]
    assert names(tmp_path) == expected
    assert names(sorted(filter(os.path.isfile, tmp_path.iterdir()))) == expected  # As a shell does.


def test_a_broken_link_is_not_passed_over(tree):
    (tree / "lost.txt").symlink_to(tree / "gone")
    with pytest.raises(UserError, match=r"lost\.txt: a broken link"):
        find_files(tree)


@pytest.mark.parametrize("pattern", ["**/*.txt", "**", "**/**/*.txt"])
def test_a_glob_enters_each_folder_once_where_links_loop(tree, pattern):
    for name in ("one", "two", "sub/three"):
        (tree / name).symlink_to(tree)
    assert names(tree / pattern) == ["a.txt", "b.txt", "c [1].txt"]


@pytest.mark.parametrize("pattern", ["", "**/*"])
def test_a_model_in_the_datas_folder_is_passed_over(tree, pattern):
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        (tree / "exported").mkdir(exist_ok=True)
        (tree / "exported" / name).write_text("{}")
    assert names(tree / pattern) == ["a.txt", "b.txt", "c [1].txt"]


def test_a_device_is_refused():
    with pytest.raises(UserError, match="not a regular file"):
        find_files("/dev/zero")
