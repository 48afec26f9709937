"""Nothing that lmkiln writes is more open than the data that it came from."""

import os
import shutil
import stat
from pathlib import Path

import pytest

import lmkiln
from lmkiln.access import as_private_as

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Windows has no such modes.")

TINY = {"steps": 2, "context": 16, "set": {"model.layers": 1, "model.width": 32}}


@pytest.fixture(autouse=True)
def usual_umask(tmp_path, monkeypatch):
    monkeypatch.setenv("LMKILN_CACHE", str(tmp_path / "cache"))
    before = os.umask(0o022)
    yield
    assert os.umask(before) == 0o022


def rights_of_others(path):
    """What anyone but the owner may do with it, or with anything in it."""
    rights = 0
    for inner in [path, *path.rglob("*")]:
        rights |= stat.S_IMODE(inner.stat().st_mode) & 0o077
    return rights


def write(path, text, mode):
    path.write_text(text)
    path.chmod(mode)
    return path


@pytest.mark.parametrize(("mode", "rights"), [(0o600, 0), (0o640, 0o050), (0o644, 0o055)])
def test_all_that_comes_of_the_data_is_as_open_as_it(tmp_path, prose, mode, rights):
    data = write(tmp_path / "diary.txt", prose(300), mode)
    public = write(tmp_path / "public.txt", prose(300, seed=1), 0o644)
    lmkiln.prepare([data, public], out=tmp_path / "store")
    lmkiln.pretrain(tmp_path / "store", out=tmp_path / "of-store", **TINY)
    run = lmkiln.pretrain(public, val=data, out=tmp_path / "run", **TINY)
    lmkiln.pretrain(public, from_=run.path, out=tmp_path / "continued", steps=1, incremental=False)
    lmkiln.export(run, out=tmp_path / "exported")
    lmkiln.export(run, out=tmp_path / "model.gguf", format="gguf")
    lmkiln.report([run, tmp_path / "of-store"], out=tmp_path / "both.html")
    for name in ("store", "of-store", "run", "continued", "exported"):
        assert rights_of_others(tmp_path / name) == rights, name
    for name in ("model.gguf", "both.html", "run/model/model.safetensors"):
        assert rights_of_others(tmp_path / name) == rights & 0o044, name
    (own,) = (tmp_path / "cache").iterdir()
    assert stat.S_IMODE(own.stat().st_mode) == 0o700
    assert {rights_of_others(path) for path in own.rglob("train.bin")} == {0}


def test_an_index_is_as_open_as_its_binaries(tmp_path, builds):
    model = lmkiln.load(Path(__file__).parent / "released/set-1/bert/model")
    project = shutil.copytree(builds / "clay", tmp_path / "clay")
    (secret := project / "O0/all.o").chmod(0o600)
    model.index(project / "O1", tmp_path / "index")
    assert rights_of_others(tmp_path / "index") == 0o055
    model.index(secret, tmp_path / "index")
    assert stat.S_IMODE((tmp_path / "index").stat().st_mode) == 0o700


def test_a_closed_folder_guards_its_files(tmp_path):
    (home := tmp_path / "home").mkdir(mode=0o700)
    data = write(home / "a.txt", "text", 0o644)
    for place, rights in ((tmp_path, 0), (home, 0o044)):
        with as_private_as([data], place / "out"):
            (place / "out").touch()
        assert rights_of_others(place / "out") == rights
