"""The held-out split, seen through the stores that `prepare` writes."""

import itertools
import json
import random
import re
import string
import textwrap
import tracemalloc

import numpy as np
import pytest

import lmkiln
from lmkiln import UserError
from lmkiln.data.split import overlap, seen
from lmkiln.data.split.selection import TEXT, choose_split
from lmkiln.data.split.units import text_units
from lmkiln.data.store.store import open_store
from lmkiln.readers.passages import Passage

EOS = "<|endoftext|>"
WORDS = [
    "".join(random.Random(n).choices(string.ascii_lowercase, k=2 + n % 6)) for n in range(3000)
]


def paragraphs(count, seed=0, words=60):
    """Each has a tag of its own at both ends."""
    draw = random.Random(seed)
    texts = (" ".join(draw.choices(WORDS, k=words)) for _ in range(count))
    return [f"P{seed}x{n} {text} P{seed}x{n}." for n, text in enumerate(texts)]


def tags(text):
    return {tag.upper() for tag in re.findall(r"(?i)\bP\d+x\d+", text)}


def edited(text, seed=0):
    words, draw = text.split(), random.Random(seed)
    for place in draw.sample(range(1, len(words) - 1), 3):
        words[place] = draw.choice(WORDS)
    return " ".join(words)


COPIES = {
    "exact": str,
    "space": lambda text: text + " ",
    "case": str.upper,
    "wrapped": textwrap.fill,
    "words": edited,
}


@pytest.fixture
def split(tmp_path):
    """Gives the decoded parts. A list of texts, or of rows, is a file of JSON Lines."""
    numbers = itertools.count()

    def write(data):
        path = tmp_path / f"file-{next(numbers)}.{'txt' if isinstance(data, str) else 'jsonl'}"
        lines = data if isinstance(data, str) else "\n".join(map(json.dumps, data))
        path.write_text(lines, encoding="utf-8")
        return path

    def prepare(*files, val=None, **options):
        options = {"vocab": "char", "out": tmp_path / f"store-{next(numbers)}"} | options
        lmkiln.prepare(list(map(write, files)), val=val and write(val), **options)
        store = open_store(options["out"])
        columns = dict(store.splits)
        for name, own in store.splits.items():
            columns |= {f"{name}-{key}": column for key, column in own.columns.items()}
        return {name: store.tokenizer.decode(x.ids[:].tolist()) for name, x in columns.items()}

    return prepare


def rows_of(parts, name):
    sides = (parts[name + side].split(EOS)[:-1] for side in ("-inputs", ""))
    return list(zip(*sides, strict=True))


def test_blocks_come_from_all_through_the_books_but_not_from_their_licence(split):
    licence = "\n".join(paragraphs(50, seed=9))
    books = ["\n".join(paragraphs(400, seed)) + "\n" + licence for seed in range(5)]
    parts = split(*books)
    held = [tuple(map(int, tag[1:].split("X"))) for tag in tags(parts["validation"])]
    books_held = {book for book, _ in held}  # About 20 blocks may well miss one book of five.
    assert books_held <= {0, 1, 2, 3, 4}
    assert len(books_held) >= 4
    assert {number // 100 for _, number in held} == {0, 1, 2, 3}
    assert len(parts["validation"]) == pytest.approx(50 * len("".join(books)) ** 0.5, rel=0.5)
    assert sorted("".join(parts.values()).replace(EOS, "")) == sorted("".join(books))


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("count", [4, 30, 300])
def test_a_cut_is_never_marked_as_an_ending(split, count, pack):
    books = ["\n".join(paragraphs(count, seed)) + " THE END" for seed in range(3)]
    parts = split(*books, set={"data.pack": pack})
    assert len(parts["validation"]) > 100
    if pack:
        assert sum(part.count(EOS) - 1 for part in parts.values()) == 3
    # Where documents are not packed, an EOS also opens each piece.
    ending = EOS if pack else EOS * 2
    assert all(x.endswith("THE END") for part in parts.values() for x in part.split(ending)[1:-1])


def test_short_documents_are_held_out_whole(split):
    animals, verbs = "cat dog hen fox owl ram".split(), "sleeps eats runs waits sings".split()  # noqa: SIM905
    lines = [f"The {a} {v} by the old barn tonight." for a in animals for v in verbs]
    train, held = (x.split(EOS)[1:-1] for x in split("\n".join(lines), documents="lines").values())
    assert sorted(train + held) == sorted(lines)
    assert 2 <= len(held) <= 7


@pytest.mark.parametrize("deduplicate", [False, True])
@pytest.mark.parametrize("copied", [100, 400])
@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_near_copies_stay_on_one_side(split, copy, copied, deduplicate):
    texts = paragraphs(400)
    texts += map(copy, texts[:copied])
    random.Random(0).shuffle(texts)
    train, held = map(tags, split(texts, deduplicate=deduplicate).values())
    assert not train & held
    assert 15 < len(held) < 60
    assert len(train | held) == 400


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_two_editions_of_a_book_stay_on_one_side(split, copy):
    book = paragraphs(400)
    train, held = map(tags, split("\n\n".join(book), "\n\n".join(map(copy, book))).values())
    assert len(held) > 10
    assert len(train & held) <= 0.1 * len(held)  # At the edges of blocks that are cut unalike.


def test_chinese_near_copies_stay_on_one_side(split):
    draw, characters = random.Random(0), [chr(0x4E00 + n) for n in range(500)]
    poems = ["".join(draw.choices(characters, k=64)) for _ in range(300)]
    parts = split(poems + [f"{x[:30]}之{x[31:]}" for x in poems])
    held = parts["validation"].split(EOS)[1:-1]
    assert len(held) > 15
    assert not any(poem[:20] in parts["train"] for poem in held)


GROWTHS = {
    "after": lambda old: old + paragraphs(600, seed=1),
    "before": lambda old: paragraphs(600, seed=1) + old,
    "copies": lambda old: old + list(map(edited, old)),
}


@pytest.mark.parametrize("shape", [list, "\n".join], ids=["documents", "one file"])
@pytest.mark.parametrize("grow", GROWTHS.values(), ids=GROWTHS)
def test_what_was_trained_on_stays_in_training_as_the_corpus_grows(split, shape, grow):
    old = paragraphs(600)
    trained = tags(split(shape(old))["train"])
    held = tags(split(shape(grow(old)))["validation"])
    assert len(held) > 20
    assert not trained & held


def test_documents_that_grow_stay_in_training(split):
    old = ["\n".join(paragraphs(8, seed)) for seed in range(60)]
    grown = [f"{text}\n{new}" for text, new in zip(old, paragraphs(60, seed=99), strict=True)]
    held = tags(split(grown)["validation"])
    assert held
    assert not held & tags(split(old)["train"])


@pytest.mark.parametrize("shape", [list, "\n".join], ids=["documents", "one file"])
@pytest.mark.parametrize("count", [50, 500])
def test_only_the_sentences_of_the_validation_data_leave_training(split, shape, count):
    lines = paragraphs(3000, words=8)
    train, held = map(tags, split("\n".join(lines), val=shape(lines[:: 3000 // count])).values())
    assert (len(train), len(held), len(train | held)) == (3000 - count, count, 3000)


@pytest.mark.parametrize("shape", [list, "\n".join], ids=["documents", "one file"])
def test_copies_of_a_sentence_stay_on_one_side(split, shape):
    lines = paragraphs(1000, words=8)
    lines += [line.replace(".", "!") for line in lines]
    random.Random(0).shuffle(lines)
    train, held = map(tags, split(shape(lines)).values())
    assert len(held) > 50
    assert not train & held


@pytest.mark.parametrize("count", [12, 400])
def test_the_end_of_the_book_as_validation_data_is_not_trained_on(split, count, capsys):
    book = "\n".join(paragraphs(count))
    end = book[-len(book) // 7 :].partition("\n")[2]
    parts = split(book, val=end.upper(), vocab="bpe")
    train, held = map(tags, parts.values())
    assert not train & held
    assert len(train | held) > 0.9 * count
    assert "overlap the validation data" in capsys.readouterr().err


def test_a_template_or_a_small_grammar_is_not_taken_for_overlap(split, prose):
    header = paragraphs(1, seed=9, words=25)[0]
    texts = [f"{header} {text}" for text in paragraphs(105, words=100)]
    assert len(tags(split(texts[:100], val=texts[100:])["train"])) == 101
    assert len(split(prose(2000), val=prose(300, seed=1))["train"]) > len(prose(2000))


def test_validation_data_that_is_all_of_the_training_data_is_refused(split):
    with pytest.raises(UserError, match="Give --val other data"):
        split(paragraphs(20), val=paragraphs(20))


def test_ids_are_split_as_text_is(tmp_path):
    rows = np.random.default_rng(0).integers(0, 5000, (300, 100))
    near = rows.copy()
    near[:, 50] = 7
    np.save(tmp_path / "a.npy", np.concatenate([rows, near]))
    lmkiln.prepare(tmp_path / "a.npy", out=tmp_path / "store")
    parts = open_store(tmp_path / "store").splits.values()
    train, held = ({tuple(row[:9]) for row in x.ids[1:].reshape(-1, 101)} for x in parts)
    assert not train & held
    assert len(held) > 15


def histories(users, window=50, seed=0):
    draw, rows = random.Random(seed), []
    for _ in range(users):
        items = [str(draw.randrange(5000)) for _ in range(draw.randint(4, 14))]
        for n in range(1, len(items)):
            rows.append({"input": "#".join(items[max(0, n - window) : n]), "output": items[n]})
    return rows


@pytest.mark.parametrize("window", [3, 8, 50])
@pytest.mark.parametrize("is_given", [False, True])
def test_no_held_out_answer_is_inside_a_training_row(split, window, is_given):
    rows, val = histories(400, window), None
    if is_given:
        val = rows[::40]
    parts = split(rows, val=val, recipe="seq2seq", vocab="items.txt")
    train = "\n".join(f"#{x.strip('#')}#{y.strip('#')}#" for x, y in rows_of(parts, "train"))
    held = [(x.strip("#").split("#"), y.strip("#")) for x, y in rows_of(parts, "validation")]
    assert len(held) > 25
    assert not any(f"#{'#'.join(items[-2:])}#{answer}#" in train for items, answer in held)
    assert train.count("\n") > 0.8 * len(rows)


@pytest.mark.parametrize("answers", [1, 2])
def test_histories_are_known_without_digits_or_a_separator(split, answers):
    draw, rows = random.Random(0), []
    for _ in range(400):
        items = draw.choices(WORDS, k=10)
        ends = range(1, 11 - answers)
        rows += [
            {"input": " ".join(items[:n]), "output": " ".join(items[n:][:answers])} for n in ends
        ]
    parts = split(rows, recipe="seq2seq")
    train = "\n".join(f"{x} {y}" for x, y in rows_of(parts, "train"))
    held = rows_of(parts, "validation")
    assert len(held) > 20
    assert not any(f"{x} {y}" in train for x, y in held)


@pytest.mark.parametrize(("symbols", "length"), [("01", 20), ("0123456789", 12)])
def test_rows_of_digits_are_not_taken_for_copies_of_each_other(split, symbols, length):
    draw = random.Random(0)
    inputs = list(dict.fromkeys(" ".join(draw.choices(symbols, k=length)) for _ in range(3000)))
    rows = [{"input": x, "output": str(sum(map(int, x.split())) % len(symbols))} for x in inputs]
    assert len(rows_of(split(rows, recipe="seq2seq"), "validation")) > 200
    parts = split(rows[300:], val=rows[:300], recipe="seq2seq")
    assert len(rows_of(parts, "train")) > 0.99 * len(rows[300:])


@pytest.fixture(autouse=True)
def items(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "items.txt").write_text("\n".join(map(str, range(5000))))


def test_rows_that_share_an_input_stay_on_one_side(split):
    inputs = paragraphs(300, words=8)
    rows = [{"input": x, "output": "one"} for x in inputs]
    others = [{"input": f" {x.upper()}", "output": "two"} for x in inputs]
    for parts in (
        split(rows + others, recipe="seq2seq"),
        split(rows, val=others[:30], recipe="seq2seq", vocab="bpe"),
    ):
        train, held = tags(parts["train-inputs"]), tags(parts["validation-inputs"])
        assert not train & held
        assert len(train | held) == 300 > len(held) > 15


def test_rows_that_were_trained_on_stay_in_training(split):
    rows = [{"input": x, "output": "y"} for x in paragraphs(9000, words=3)]
    trained = tags(split(rows[2000:6000], recipe="seq2seq")["train-inputs"])
    held = tags(split(rows, recipe="seq2seq")["validation-inputs"])
    assert not trained & held
    assert len(held) == pytest.approx(8 * 9000**0.5, rel=0.15)


def test_memory_is_bounded_and_copies_are_still_found_when_fingerprints_are_subsampled(monkeypatch):
    monkeypatch.setattr(overlap, "_MOST_MARKS", 2**13)
    monkeypatch.setattr(seen, "_MOST", 2**12)

    def peak(thousands):
        def read():
            texts = (x for n in range(thousands) for x in paragraphs(100, n, words=1000))
            return text_units(Passage(text, True) for text in texts)

        given = text_units(Passage(edited(x), True) for x in paragraphs(50, words=1000))
        assert choose_split(read, given, TEXT, 0).dropped == len("".join(paragraphs(50, 0, 1000)))
        tracemalloc.start()
        choose_split(read, None, TEXT, 0.3)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(8) < 1.2 * peak(2)
