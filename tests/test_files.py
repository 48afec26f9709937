import pytest

from lmkiln.files import atomic, remove_drafts, write_text


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    target = tmp_path / "a.txt"
    write_text(target, "old")

    def fail():
        with atomic(target) as draft:
            draft.write_text("half")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        fail()
    assert list(tmp_path.iterdir()) == [target]
    assert target.read_text() == "old"


def test_a_folder_appears_only_when_it_is_whole(tmp_path):
    target = tmp_path / "model"
    with atomic(target) as draft:
        draft.mkdir()
        (draft / "a").write_text("a")
        assert not target.exists()
    assert (target / "a").read_text() == "a"


def test_a_killed_writers_drafts_are_cleared_away_and_nothing_else(tmp_path):
    kept = [".hidden", "a.txt", "notes.tmp"]
    for name in [*kept, ".a.txt.1a2b3c4d.tmp", ".tmpX7q2"]:
        (tmp_path / name).touch()
    (tmp_path / ".model.1a2b3c4d.tmp/inner").mkdir(parents=True)
    remove_drafts(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == kept
