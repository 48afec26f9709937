import gzip
import io
import json
import os
import tarfile
import tracemalloc
import zipfile

import pandas as pd
import pytest

import lmkiln
from lmkiln import UserError
from lmkiln.readers.sources import unpacking

FILES = {
    "set/b.jsonl.gz": gzip.compress(b'{"text": "Second."}\n'),
    "set/a.txt": "最初的一篇，写在很久以前的一个早上。".encode("gbk"),
    "set/c.parquet": pd.DataFrame({"text": ["Third."]}).to_parquet(),
    "set/README.md": b"# About",
    "set/logo.png": b"\x89PNG\r\n\x1a\n",
    "set/id_rsa": b"secret",
    "set/.git/HEAD": b"ref",
    "__MACOSX/set/._a.txt": b"\0\5\x16\7",
}
TEXTS = ["最初的一篇，写在很久以前的一个早上。", "Second.", "Third."]


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


def tarred(files, mode="w", **options):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode=mode, **options) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.zip", zipped(FILES)),
        ("a.zip", zipped(FILES, zipfile.ZIP_BZIP2)),
        ("a.tar", tarred(FILES)),
        ("a.tar.gz", tarred(FILES, "w:gz")),
        ("a.txz", tarred(FILES, "w:xz")),
        ("download", tarred({"inner.zip": zipped(FILES)}, "w:bz2")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_archive_reads_as_its_folder_does(lay_out, texts, name, content):
    folder = lay_out({name: content})
    assert texts(folder / name) == texts(folder) == texts(lay_out(FILES, "unpacked")) == TEXTS
    assert texts(folder / name, include=("*.gz", "*.parquet"), exclude=("c.*",)) == ["Second."]


def test_no_name_in_an_archive_becomes_a_path(tmp_path, texts, monkeypatch):
    monkeypatch.setenv("LMKILN_CACHE", str(tmp_path / "deep" / "cache"))
    files = {"../../../../up.txt": b"One.", f"{tmp_path}/absolute.txt": b"Two."}
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        link = tarfile.TarInfo("link.txt")
        link.type, link.linkname = tarfile.SYMTYPE, __file__
        archive.addfile(link)
    (tmp_path / "b.tar").write_bytes(tarred(files))
    (tmp_path / "a.zip").write_bytes(zipped(files))
    assert sorted(texts(tmp_path / "?.*")) == ["One.", "One.", "Two.", "Two."]
    assert not list(tmp_path.rglob("*.txt"))


def test_the_splits_in_an_archive_are_known_by_their_names(lay_out, tmp_path, prose):
    parts = {f"set/{name}.txt": prose(50, n) for n, name in enumerate(["train", "valid", "test"])}
    archive = lay_out({"a.zip": zipped(parts)}) / "a.zip"
    archive.chmod(0o600)
    found = lmkiln.prepare(archive, out=tmp_path / "store", vocab="char")
    assert (found["documents"], found["validation_tokens"] > 1000) == (1, True)
    assert not (tmp_path / "store").stat().st_mode & 0o077


@pytest.mark.parametrize("pack", [zipped, tarred, lambda files: tarred(files, "w:gz")])
@pytest.mark.parametrize("end", [0.3, 0.5, 0.6])
def test_a_cut_archive_is_never_taken_for_whole(lay_out, texts, pack, end):
    content = pack({f"{n:02}.txt": os.urandom(256).hex().encode() for n in range(20)})
    with pytest.raises(UserError, match=r"a\.zip.*cut short or damaged"):
        texts(lay_out({"a.zip": content[: int(end * len(content)) // 512 * 512]}) / "a.zip")


def test_the_files_before_a_cut_can_be_kept(lay_out, texts):
    content = tarred({"a.txt": b"One.", "b.txt": b"Two." * 999})[:2000]
    assert texts(lay_out({"a.tar": content}), skip_bad=True) == ["One."]


@pytest.mark.parametrize("pack", [zipped, lambda files: tarred(files, "w:gz")])
def test_an_archive_that_unpacks_to_too_much_is_refused_in_little_memory(
    lay_out, texts, pack, monkeypatch
):
    monkeypatch.setattr(unpacking, "ARCHIVE_BYTES", 2**24)
    half = {"a.txt": b"a " * 2**22}
    assert len(texts(lay_out({"a.zip": pack(half)}))) == 1
    folder = lay_out({"a.zip": zipped({f"{n}.zip": pack(half) for n in range(9)})})
    tracemalloc.start()
    with pytest.raises(UserError, match="the limit for a file of its size"):
        texts(folder)
    assert tracemalloc.get_traced_memory()[1] < 2**23
    tracemalloc.stop()


def test_a_size_that_a_tar_header_claims_is_refused_before_it_is_read(lay_out, texts):
    for kind, message in [(tarfile.REGTYPE, "the limit"), (tarfile.GNUTYPE_LONGNAME, "claims")]:
        entry = tarfile.TarInfo("a.txt")
        entry.size, entry.type = 2**32, kind
        with pytest.raises(UserError, match=message):
            texts(lay_out({"a.tar.gz": gzip.compress(entry.tobuf() + bytes(2**16))}))


def test_archives_may_be_nested_four_deep(lay_out, texts):
    content = zipped({"a.json": json.dumps(["Deep."])})
    for _ in range(3):
        content = zipped({"a.zip": content})
    assert texts(lay_out({"a.zip": content})) == ["Deep."]
    with pytest.raises(UserError, match="nested too deeply"):
        texts(lay_out({"a.zip": zipped({"a.zip": content})}))


def test_a_damaged_copy_in_the_cache_is_made_again(lay_out, texts, tmp_path, monkeypatch):
    monkeypatch.setenv("LMKILN_CACHE", str(tmp_path / "cache"))
    folder = lay_out({"a.zip": zipped(FILES)})
    texts(folder)
    os.truncate(next(tmp_path.rglob("members.bin")), 9)
    assert texts(folder) == TEXTS


def test_saved_weights_and_slides_are_no_archives(lay_out, texts):
    for name, member in [("a.dat", "archive/data.pkl"), ("a.pptx", "[Content_Types].xml")]:
        with pytest.raises(UserError, match="does not read"):
            texts(lay_out({name: zipped({member: "text"})}) / name)


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_names_in_gbk_lose_no_file_and_match_globs(lay_out, texts, kind):
    titles = ["红楼梦", "西游记", "水浒传", "乗", "僜"]  # The last two end with a backslash's byte.
    names = {f"{title}.txt".encode("gbk"): title for title in titles}
    if kind == "tar":
        files = {x.decode(errors="surrogateescape"): names[x].encode() for x in names}
        content = tarred(files, format=tarfile.GNU_FORMAT)
    else:  # zipfile writes only ASCII or UTF-8.
        blanks = {name: str(number) * len(name) for number, name in enumerate(names)}
        content = zipped({blanks[name]: title for name, title in names.items()})
        for name, blank in blanks.items():
            content = content.replace(blank.encode(), name)
    archive = lay_out({f"a.{kind}": content}) / f"a.{kind}"
    assert texts(archive) == [names[name] for name in sorted(names, key=os.fsdecode)]
    assert texts(archive, include=("红楼梦*",)) == ["红楼梦"]
    assert json.dumps(lmkiln.inspect(archive))


def test_a_zip_may_separate_folders_with_backslashes(lay_out, texts):
    assert texts(lay_out({"a.zip": zipped({"a\\.git\\HEAD": "ref", "a\\b": "One."})})) == ["One."]


@pytest.mark.parametrize("into", ["", "a/"])
def test_an_archive_beside_its_unpacked_copy_is_passed_over(lay_out, texts, capsys, into):
    pd.DataFrame({"text": ["Fourth."]}).to_excel(book := io.BytesIO(), index=False)
    files = FILES | {"set/d.xlsx": book.getvalue()}
    folder = lay_out({into + name: files[name] for name in files} | {"a.zip": zipped(files)})
    assert texts(folder) == [*TEXTS, "Fourth."]
    assert "4 that are also there unpacked" in capsys.readouterr().err


def test_a_member_that_only_has_the_name_and_size_of_a_file_is_read(lay_out, texts):
    assert texts(lay_out({"a.txt": "One.", "b.zip": zipped({"a.txt": "Two."})})) == ["One.", "Two."]


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_runs_and_models_in_an_archive_are_passed_over(lay_out, texts, pack):
    run = {"all/run/.lmkiln": b"", "all/run/logs/log.txt": b"step 1"}
    model = dict.fromkeys(["config.json", "model.safetensors", "notes.txt"], b"{}")
    files = run | {f"all/model/{name}": model[name] for name in model} | {"all/a.txt": b"One."}
    folder = lay_out({"a.zip": pack(files), "run.zip": pack(run)})
    assert texts(folder / "a.zip") == texts(folder) == ["One."]
    named = lay_out({"b.zip": pack(model | {"notes.txt": b"Two."})}, "other") / "b.zip"
    assert texts(named) == ["Two."]
