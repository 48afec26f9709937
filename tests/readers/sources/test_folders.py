"""A folder as it lies on a disk."""

import gzip

import pytest

import lmkiln
from lmkiln import UserError

RECORDS = '{"text": "One."}\n{"text": "Two."}\n'
BINARY = bytes(range(256))
TREE = {
    "README.md": "# A tool\n",
    "index.js": 'const end = "x";\n',
    "package.json": '{"name": "tool", "scripts": {"test": "node ."}}\n',
    "test/cases.csv": "a,b\n1,2,3\n",
    "test/train.txt": "a\n<|endoftext|>\nb\n",
}


def test_in_a_source_tree_all_text_is_text_and_the_rest_is_passed_over(lay_out, texts, capsys):
    others = {"logo.png": BINARY, "lib/tool": b"\x7fELF" + BINARY, "test/a.bin": BINARY}
    folder = lay_out(TREE | others)
    assert texts(folder) == list(TREE.values())
    told = capsys.readouterr().err
    assert told.count("passed over") == 1
    assert "3 that are not text" in told


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        (["--include", "*.js", "--include", "*.md"], ["README.md", "index.js"]),
        (["--exclude", "test", "--exclude", "*.json"], ["README.md", "index.js"]),
        (
            ["--exclude", "test/*.csv", "--exclude", "data/README.md"],
            ["index.js", "package.json", "train.txt"],
        ),
        (["--include", "**/*.js"], ["index.js"]),
    ],
)
def test_include_and_exclude_take_globs(lay_out, command, flags, kept):
    shown = command("inspect", lay_out(TREE), *flags).stdout.splitlines()[:-1:3]
    assert [line.rpartition("/")[2] for line in shown] == kept


@pytest.mark.parametrize(
    "data", [{"data/train.jsonl": RECORDS}, {"1.txt": "One.", "2.txt": "Two."}]
)
def test_what_describes_a_dataset_is_not_a_document(lay_out, texts, data):
    about = {
        "README.md": "# The set",
        "LICENSE.txt": "Permission is granted.",
        "dataset_info.json": '{"description": "A set of two texts."}',
        "CITATION.cff": "title: The set",
        "MD5SUMS": "abc  train.jsonl",
        "load.py": "import json",
    }
    folder = lay_out(data | about)
    assert texts(folder) == texts(folder / "**/*") == ["One.", "Two."]
    assert texts(folder / "README.md") == ["# The set"]


def test_a_dataset_with_more_scripts_than_splits_stays_a_dataset(lay_out, texts):
    scripts = dict.fromkeys(["train.py", "model.py", "eval.py", "pyproject.toml"], "x = 1\n" * 99)
    assert texts(lay_out(scripts | {"train.jsonl": RECORDS})) == ["One.", "Two."]


def test_texts_with_names_like_those_of_metadata_or_code_are_read(lay_out, texts):
    names = "authors_note.txt", "changes.txt", "news.cs", "news.en", "news.pl", "notice.txt"
    assert texts(lay_out({name: name for name in names})) == list(names)


def test_a_readme_named_beside_its_folder_is_read(lay_out, texts):
    folder = lay_out({"a.jsonl": RECORDS, "README.md": "# The set"})
    assert sorted(texts([folder, folder / "README.md"])) == ["# The set", "One.", "Two."]


def test_a_readme_among_pages_and_metadata_beside_pictures_are_read(lay_out, texts):
    assert texts(lay_out({"README.md": "One.", "more.md": "Two."}, "manual")) == ["One.", "Two."]
    pictures = {"a.jpg": BINARY, "metadata.jsonl": RECORDS, "README.md": "# The set"}
    assert texts(lay_out(pictures | {"z.txt": "Three."})) == ["One.", "Two.", "Three."]


def test_an_empty_part_is_told_but_a_file_without_the_text_is_an_error(lay_out, capsys):
    folder = lay_out({"part-0.csv": "id,text\n", "part-1.csv": "id,text\n1,One.\n"})
    assert lmkiln.inspect(folder)["documents"] == 1
    assert "part-0.csv: no documents" in capsys.readouterr().err
    with pytest.raises(UserError, match="a header, and no rows"):
        lmkiln.inspect(folder, include="part-0*")
    with pytest.raises(UserError, match="null, missing or blank"):
        lmkiln.inspect(lay_out({"part-2.csv": "id,text\n1,\n"}))


def test_a_folder_with_nothing_to_read_says_why(lay_out, texts):
    with pytest.raises(UserError, match=r"no files to read.*compiled code"):
        texts(lay_out({"tool": b"\x7fELF" + BINARY}))
    with pytest.raises(UserError, match="Check --include"):
        texts(lay_out({"a.txt": "One."}), include=("*.md",))


def test_word_files_in_the_datas_folder_are_left_out_everywhere(lay_out, tmp_path):
    pairs = "".join(f"a{n % 7} b\tb a{n % 5}\n" for n in range(99))
    folder = lay_out({"rows/part-0": pairs, "words/part-0": "a0\na1\na2\na3\na4\na5\na6\nb\n"})
    flags = {"recipe": "seq2seq", "vocab": folder / "words"}
    assert lmkiln.inspect(folder, **flags)["documents"] == 99
    model = lmkiln.load(lmkiln.pretrain(folder, out=tmp_path / "run", steps=1, **flags))
    assert model.evaluate(folder, max_tokens=1)["rows"] == 99
    assert len(list(model.predict(folder, max_tokens=1))) == 99


MANY = RECORDS * 999


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("shard_0.gz", gzip.compress(MANY.encode())),
        ("shard_0", gzip.compress(MANY.encode())),
        ("corpus.jsonl.gz", gzip.compress(MANY.encode())),
        ("examples/corpus.jsonl", MANY),
        ("part-00000", MANY),
    ],
    ids=lambda value: value[:21] if isinstance(value, str) and value != MANY else "",
)
@pytest.mark.parametrize("scripts", [1, 2, 21])
def test_scripts_beside_data_are_passed_over(lay_out, texts, name, content, scripts):
    files = {f"{number}.sh": "ls\n" for number in range(scripts)}
    assert texts(lay_out(files | {name: content})) == ["One.", "Two."] * 999


def test_a_project_with_large_fixtures_stays_a_source_tree(lay_out, texts):
    assert texts(lay_out(TREE | {"test/z.jsonl": MANY})) == [*TREE.values(), MANY]


@pytest.mark.parametrize("folders", [["a_files", "b_files", "c-Dateien"], ["assets"]])
def test_saved_pages_are_read_without_their_scripts_and_styles(lay_out, texts, folders):
    pytest.importorskip("inscriptis")
    pages = {f"{name}.html": f"<html><p>Page {name}.</p></html>" for name in "abc"}
    parts = {f"{x}/{name}": "x = 1;\n" * 999 for x in folders for name in ("j.js", "s.css")}
    assert [x.strip() for x in texts(lay_out(pages | parts))] == ["Page a.", "Page b.", "Page c."]


def test_a_model_saved_among_the_data_is_passed_over(lay_out, texts):
    names = "config.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt", "README.md"
    folder = lay_out(dict.fromkeys([*names, "pytorch_model.bin"], '{"a": "b"}'))
    with pytest.raises(UserError, match=r"no files to read.*of models"):
        texts(folder)
    assert texts(lay_out({"corpus.txt": "One."})) == ["One."]


def test_a_compressed_file_beside_its_content_is_passed_over(lay_out, texts):
    files = {"a.txt": "One.", "a.txt.gz": gzip.compress(b"One.")}
    files |= {"b.txt": "Two.", "b.txt.gz": gzip.compress(b"Two. More.")}
    assert texts(lay_out(files)) == ["One.", "Two.", "Two. More."]
