"""A folder is read as its owner would publish it."""

import subprocess

import pytest

from lmkiln import UserError
from lmkiln.readers.sources.paths import find_file_groups

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\n" + "b3BlbnNzaC1rZXktdjEAAAAABG5vbmUAAAAEbm9uZQ" * 2


def find_files(data):
    return [path for group in find_file_groups(data) for path in group]


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text or name)
    return folder


def read(folder, pattern=""):
    return [path.relative_to(folder).as_posix() for path in find_files(folder / pattern)]


@pytest.fixture
def git(program, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home/.config"))
    return lambda *words: subprocess.check_output(
        [program("git"), "-C", tmp_path / "repo", *words], text=True, stderr=subprocess.DEVNULL
    )


@pytest.mark.parametrize("pattern", ["", "*", "**/*"])
def test_a_repository_gives_the_files_that_git_would_publish(tmp_path, git, pattern):
    fill(tmp_path, {"home/.config/git/ignore": "*.swp"})
    rules = "/top.txt\nbuild/\n*.log\n!keep.log\ndata/*\n!data/public.txt\n**/deep/*.md\nforced/\n"
    names = """top.txt a/top.txt build/x.txt a/build/y.txt b/build x.log a/keep.log data/raw.txt
        data/public.txt a/deep/z.md a/deep/z.txt a/own.txt own.txt a/x.swp mine.txt forced/in.txt
        forced/out.txt 私/日记.txt"""
    files = dict.fromkeys(names.split()) | {".gitignore": rules + "私\n", "a/.gitignore": "own.txt"}
    repo = fill(tmp_path / "repo", files)
    git("init")
    fill(repo, {".git/info/exclude": "mine.txt"})
    git("add", "--force", "forced/in.txt")
    published = git("ls-files", "--cached", "--others", "--exclude-standard").split()
    assert sorted(read(repo, pattern)) == sorted(x for x in published if ".git" not in x)
    assert read(repo, "a") == ["a/deep/z.txt", "a/keep.log", "a/top.txt"]


def test_ignore_files_count_without_a_repository_and_one_line_says_so(tmp_path, capsys):
    names = {"README.md": "", "deploy/prod.txt": "", "notes/x.txt": ""}
    fill(tmp_path, names | {".gitignore": "deploy/prod.txt\r\nnotes\r\n"})
    assert read(tmp_path) == ["README.md"]
    (line,) = capsys.readouterr().err.splitlines()
    assert "2 that git ignores" in line


@pytest.mark.parametrize("rules", ["data/", "data/*\n!data/README.md", "*.txt\n*.md"])
def test_ignored_data_is_read_when_it_is_named(tmp_path, git, rules, capsys):
    repo = fill(tmp_path / "repo", {"data/a.txt": "", "data/README.md": "", ".gitignore": rules})
    git("init")
    assert read(repo, "data") == ["data/README.md", "data/a.txt"]
    assert read(repo, "data/*.txt") == read(repo, "data/a.txt") == ["data/a.txt"]
    assert not capsys.readouterr().err


def test_keys_and_credentials_are_known_by_name_or_content(tmp_path):
    secret = ["prod.env", "id_ed25519", "tls/server.KEY", "secrets.yaml", "credentials.json"]
    public = {"secrets.py": "", "keys.txt": "", "ssl.py": 'HEAD = "-----BEGIN PRIVATE KEY-----"'}
    fill(tmp_path, dict.fromkeys(secret) | {"deploy": KEY, "gcp.json": repr(KEY)} | public)
    assert read(tmp_path) == sorted(public)
    assert read(tmp_path, "prod.env") == ["prod.env"]
    with pytest.raises(UserError, match="1 of keys or credentials"):
        read(tmp_path, "tls")


@pytest.mark.parametrize("pattern", ["", "**/*.txt"])
def test_links_do_not_lead_to_what_is_private(tmp_path, pattern):
    fill(tmp_path, {"home/diary.txt": ""})
    files = {"a.txt": "", "b.dat": "", ".gitignore": "*.dat", ".own/c": ""}
    folder = fill(tmp_path / "data", files)
    links = {"file.txt": "../home/diary.txt", "dir": "../home", "b.txt": "b.dat", "c.txt": ".own/c"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    assert read(folder, pattern) == ["a.txt"]
    assert read(folder, "file.txt") == ["file.txt"]
    assert read(folder, "dir") == ["dir/diary.txt"]


def test_a_shells_glob_does_not_lead_to_an_ignored_file(git, tmp_path):
    folder = fill(tmp_path / "repo", {".gitignore": "*.cfg", "a.txt": "", "deploy/prod.cfg": ""})
    git("init")
    assert find_files([folder / "a.txt", folder / "deploy"]) == [folder / "a.txt"]


def test_a_readme_does_not_keep_a_linked_corpus_from_being_read(tmp_path):
    fill(tmp_path, {"set/README.md": "", "disk/a.txt": ""})
    (tmp_path / "set/b.txt").symlink_to("../disk/a.txt")
    assert "b.txt" in read(tmp_path / "set")


def test_a_folder_of_links_to_folders_is_read_without_their_keys(tmp_path):
    fill(tmp_path, {"novels/a.txt": "", "novels/id_rsa": "", "poems/b.txt": ""})
    (folder := tmp_path / "all").mkdir()
    for name, target in {"one": "../novels", "two": "../poems", "up": ".."}.items():
        (folder / name).symlink_to(target)
    assert read(folder) == ["one/a.txt", "two/b.txt"]


def test_a_folder_of_nothing_but_links_is_read(tmp_path):
    fill(tmp_path, {"blobs/1": "", "blobs/2": KEY})
    (folder := tmp_path / "snapshot").mkdir()
    (folder / "a.txt").symlink_to("../blobs/1")
    (folder / "b.txt").symlink_to("../blobs/2")
    assert read(folder) == ["a.txt"]
