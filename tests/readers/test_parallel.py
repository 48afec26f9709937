import gzip
import json
import tracemalloc
from pathlib import Path

import pytest

import lmkiln
from lmkiln.config.reading import Reading
from lmkiln.data.schemas.pairs import Pairs
from lmkiln.data.schemas.records import sources_of
from lmkiln.objectives.detection import detect_objective
from lmkiln.objectives.recipes import read_recipe
from lmkiln.readers.sources.inputs import inputs_of

PAIRS = [
    ("Two dogs play in the snow.", "Zwei große Hunde spielen im weißen Schnee."),
    ("A girl is reading.", "Ein Mädchen liest ein schönes Buch über Vögel."),
    ("The men eat cheese.", "Die Männer essen Käse und süße Äpfel."),
]
AWKWARD = [
    ('{"input": "a", "output": "b"}', '{"input": "c", "output": "d"}'),
    ("input,output", '"never closed, it'),
    ("a\ttab", "\tund\tnoch\t"),
    ("one\u2028line\x0b\x0c\x85", "eine\rZeile"),
    ("[1, 2, 3]", "<|endoftext|>"),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(first, second, pairs=PAIRS):
    for name, lines in zip((first, second), zip(*pairs, strict=True), strict=True):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes("".join(f"{line}\n" for line in lines).encode())
    return [first, second]


def sources(data, val=None, **flags):
    return sources_of(data, val, read_recipe("seq2seq", flags, {}), "records")


def pairs_in(corpus):
    return [row[:2] for row in Pairs().rows(corpus)]


def read(data, **flags):
    return pairs_in(sources(data, **flags).train[0])


@pytest.mark.parametrize(
    "names",
    [
        ("train.en", "train.de"),
        ("source.txt", "target.txt"),
        ("europarl.de-en.en", "europarl.de-en.de"),
        ("a.en.txt", "a.pt-BR.txt"),
        ("english.txt", "german.txt"),
        ("eng/all", "deu/all"),
    ],
    ids=" ".join,
)
def test_two_files_are_read_line_by_line_whatever_the_lines_hold(names):
    pairs = AWKWARD + PAIRS
    assert read(write(*names, pairs)) == pairs
    assert read(names[::-1]) == [pair[::-1] for pair in pairs]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\n\ufeff", 1).encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("cp1252"),
        lambda text: text.rstrip().encode(),
        lambda text: f"{text}\n \n".encode(),
        lambda text: gzip.compress(text.encode()),
    ],
)
@pytest.mark.parametrize("side", ["a.en", "a.de"])
def test_either_side_may_be_saved_in_its_own_way(save, side):
    write("a.en", "a.de")
    Path(side).write_bytes(save(Path(side).read_text("utf-8")))
    assert read(["a.en", "a.de"]) == PAIRS


def test_a_blank_or_bad_line_takes_its_partner_with_it_and_is_counted(capsys):
    files = write("a.en", "a.de", [("x", ""), PAIRS[0], ("", ""), (" ", "y"), ("z", "@"), PAIRS[1]])
    Path("a.de").write_bytes(Path("a.de").read_bytes().replace(b"@", b"\xff"))
    options = {"encoding": "*.de=utf-8"}
    with pytest.raises(lmkiln.UserError, match=r"a\.de, line 5: not valid UTF-8"):
        read(files, **options)
    assert read(files, skip_bad=True, **options) == PAIRS[:2]
    found = lmkiln.inspect(files, recipe="seq2seq", skip_bad=True, **options)
    assert (found["documents"], found["empty"], found["skipped"]) == (2, 3, 4)
    assert "a.en → a.de" in capsys.readouterr().err


@pytest.mark.parametrize("names", [("a.en", "a.de"), ("one.txt", "two.txt")], ids=" ".join)
def test_unequal_lengths_are_refused_with_both_counts(names, capsys):
    write(*names)
    Path(names[1]).write_text("eins\nzwei\n\n\n")
    for files, counts in [(names, r"has 3 line.* has 2\."), (names[::-1], r"has 2 line.* has 3\.")]:
        with pytest.raises(lmkiln.UserError, match=counts):
            lmkiln.prepare(files, recipe="seq2seq", out="store", skip_bad=True)
    Path(names[1]).write_text("eins\nzwei\n\n")
    assert lmkiln.inspect(names, recipe="seq2seq")["documents"] == 2
    assert "its last sentence is on line 2" in capsys.readouterr().err


def test_several_corpora_pair_by_name_and_each_has_one_weight(capsys):
    write("a.en", "a.de", PAIRS[:1])
    write("b.en", "b.de", PAIRS[1:])
    for data in (
        ["a.en", "a.de", "b.en", "b.de"],
        ["a.en", "b.en", "b.de", "a.de"],
        ["*.en", "*.de"],
    ):
        assert read(data) == PAIRS
    weighted = sources(["a.en", "a.de", "b.en", "b.de"], weights=[3, 1]).train
    assert list(map(pairs_in, weighted)) == [PAIRS[:1], PAIRS[1:]]
    assert "Warning" not in capsys.readouterr().err
    sources(["a.en", "a.de"], ["b.de", "b.en"])
    assert "Warning: b.de has the inputs" in capsys.readouterr().err
    with pytest.raises(lmkiln.UserError, match="both named en"):
        read(["a.en", "b.en"])
    with pytest.raises(lmkiln.UserError, match="two by two"):
        read([*write("x.txt", "y.txt"), "a.en"])


@pytest.mark.parametrize(
    "names", [("my_english.txt", "my_german.txt"), ("wiki.en.complex", "wiki.en.simple")]
)
def test_a_shared_word_that_could_be_a_language_does_not_keep_two_files_apart(names):
    assert read(write(*names)) == PAIRS


@pytest.mark.parametrize(("first", "second"), [("en", "cs"), ("source", "target")])
def test_a_folder_has_its_splits_and_needs_a_direction(first, second):
    for split, pair in zip(("train", "val", "test"), PAIRS, strict=True):
        write(f"data/{split}.{first}", f"data/{split}.{second}", [pair])
    flags = {}
    if first == "en":
        with pytest.raises(lmkiln.UserError, match="--input-field en --output-field cs"):
            read("data")
        assert read("data", output_field="en") == [PAIRS[0][::-1]]
        Path("data/train.fr").write_text("Deux chiens.\n")
        flags = {"input_field": "en", "output_field": "cs"}
    found = sources("data", **flags)
    assert (pairs_in(found.train[0]), pairs_in(found.validation)) == (PAIRS[:1], PAIRS[1:2])


@pytest.mark.parametrize("names", [("a.txt", "b.txt"), ("qa_en.txt", "qa_de.txt")], ids=" ".join)
@pytest.mark.parametrize(
    "text",
    [
        "".join(f"{x}\t{y}\n" for x, y in PAIRS),
        "".join(json.dumps({"input": x, "output": y}) + "\n" for x, y in PAIRS),
        json.dumps([{"input": x, "output": y} for x, y in PAIRS], indent=1),
        "".join(f"{x},{y}\n" for x, y in [("input", "output"), *PAIRS]),
    ],
    ids=["tabs", "jsonl", "json", "csv"],
)
def test_two_files_of_whole_records_are_not_parallel(names, text):
    for name in names:
        Path(name).write_text(text, "utf-8")
    assert read(names) == PAIRS * 2


def test_a_changed_target_changes_the_datas_identity():
    before = sources(write("a.en", "a.de")).files
    assert sources(write("a.en", "a.de", [(x, y + "!") for x, y in PAIRS])).files != before


def test_memory_does_not_grow_with_the_files():
    def peak(lines):
        files = write("a.en", "a.de", [("word " * 400, "Wort " * 400)] * lines)
        tracemalloc.start()
        assert sum(1 for _ in Pairs().rows(sources(files).train[0])) == lines
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    small = peak(1000)
    assert peak(8000) < small + 2**20


def test_the_objective_follows_from_the_names_and_the_model():
    def objective(data, kind):
        return detect_objective(inputs_of(data), Reading(), kind)

    named, plain = write("a.en", "a.de"), write("one.txt", "two.txt")
    assert objective(named, "encoder-decoder") == "seq2seq"
    assert objective(plain, "decoder") == "causal"
    for data, kind in [(named, "decoder"), (plain, "encoder-decoder")]:
        with pytest.raises(lmkiln.UserError, match=r"parallel text of .* Choose with --recipe"):
            objective(data, kind)
    Path("two.txt").write_text("A book.\n")
    assert objective(plain, "encoder-decoder") == "span"


def test_a_model_trains_scores_and_predicts_as_on_the_same_records(command, column):
    pairs = [(f"the number {n}", f"die Zahl {n}") for n in range(40)]
    for split, own in {"train": pairs[:30], "val": pairs[30:]}.items():
        write(f"data/{split}.en", f"data/{split}.de", own)
    records = [{"input": x, "output": y} for x, y in pairs]
    tiny = {"model.layers": 1, "model.width": 16, "model.heads": 2}
    options = {"recipe": "seq2seq", "steps": 2, "batch_size": 8, "vocab": "bpe", "set": tiny}
    train, val = (["data/train.en", "data/train.de"], ["data/val.en", "data/val.de"])
    run = lmkiln.pretrain(train, val=val, out="run", **options)
    same = lmkiln.pretrain(records[:30], val=records[30:], out="same", **options)
    assert column(run.path) == column(same.path)
    model = lmkiln.load(run)
    wanted = model.evaluate(records[30:], max_tokens=2)
    assert model.evaluate(val, max_tokens=2) == model.evaluate("data", max_tokens=2) == wanted
    write("test.en", "test.de", [*AWKWARD, ("", "x"), *(x[::-1] for x in AWKWARD[2:4]), *PAIRS])
    printed = command("predict", "run", "test.en", "--max-tokens", 1, "--json").stdout
    assert len(printed.splitlines()) == 11
