"""`--deduplicate`, against the Jaccard similarity of Python's own sets."""

import json
import random
import string
import textwrap
import tracemalloc
import uuid

import numpy as np
import pytest

import lmkiln
from lmkiln.cache import cache_folder
from lmkiln.data.dedup.duplicates import duplicate_documents, duplicate_pairs
from lmkiln.data.dedup.external_sort import ExternalSort
from lmkiln.data.store.store import open_store
from lmkiln.readers.passages import Passage
from lmkiln.readers.rows import Row

WORDS = [
    "".join(random.Random(n).choices(string.ascii_lowercase, k=2 + n % 6)) for n in range(3000)
]
KINDS = {  # What a document is drawn from, and how those symbols become one.
    "english": (WORDS, " ".join),
    "chinese": ([chr(0x4E00 + n) for n in range(3000)], "".join),
    "ids": (range(70_000), lambda ids: np.array(ids, np.uint32)),
}


def words(count, seed):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def edited(symbols, edits, draw, alphabet=WORDS):
    symbols = list(symbols)
    for place in draw.sample(range(len(symbols)), edits):
        symbols[place] = draw.choice(alphabet)
    return symbols


def jaccard(*documents):
    def shingles(document):
        is_text = isinstance(document, str)
        data = document.replace(" ", "").encode() if is_text else document.astype("<u2").tobytes()
        return {data[start : start + 16] for start in range(len(data) - 15)}

    first, second = map(shingles, documents)
    return len(first & second) / len(first | second)


def numbers(duplicates, count):
    return [number for number, flag in zip(range(count), duplicates.flags(), strict=False) if flag]


def dropped(documents, passage=10**9):
    passages = (
        Passage(document[start : start + passage], start + passage >= len(document))
        for document in documents
        for start in range(0, len(document), passage)
    )
    return numbers(duplicate_documents(uuid.uuid4().hex, passages), len(documents))


def dropped_pairs(pairs, is_prose=True):
    rows = [Row(*pair) for pair in pairs]
    return numbers(duplicate_pairs(uuid.uuid4().hex, rows, is_prose), len(pairs))


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr("lmkiln.data.dedup.external_sort._RUN_ROWS", 2**11)
    monkeypatch.setattr("lmkiln.data.dedup.external_sort._FAN_IN", 4)
    monkeypatch.setattr("lmkiln.data.dedup.search._BATCH", 2**7)


@pytest.mark.parametrize("kind", KINDS)
def test_what_goes_follows_the_true_jaccard_similarity(kind, small_buffers):
    (alphabet, join), draw = KINDS[kind], random.Random(0)
    firsts = [draw.choices(alphabet, k=draw.randrange(150, 500)) for _ in range(400)]
    copies = [edited(x, draw.randrange(len(x) // 14), draw, alphabet) for x in firsts]
    firsts, copies = list(map(join, firsts)), list(map(join, copies))
    similarity = np.array(list(map(jaccard, firsts, copies)))
    gone = np.isin(np.arange(800), dropped(firsts + copies))
    assert not gone[:400].any()
    below, just_above, above = (
        gone[400:][np.digitize(similarity, [0.7, 0.8]) == n] for n in range(3)
    )
    assert min(map(len, (below, just_above, above))) > 50
    assert not below.any()
    assert just_above.mean() >= 0.95
    assert above.mean() >= 0.99


@pytest.mark.parametrize("passage", [10**9, 70_001])
def test_editions_of_a_book_go_however_it_is_cut_into_passages(passage):
    book, draw = words(60_000, seed=0), random.Random(0)
    revised = " ".join(edited(book.split(), 600, draw))
    rewritten = " ".join(edited(book.split(), 4000, draw))
    assert jaccard(book, revised) > 0.75 > 0.65 > jaccard(book, rewritten)
    with_preface = f"{words(200, seed=1)} {book}"
    with_sequel = f"{book} {words(3000, seed=2)}"
    documents = [book, rewritten, revised, with_sequel, with_preface, book.upper()]
    assert dropped(documents, passage) == [2, 4, 5]


def test_a_copy_goes_despite_case_wrapping_a_byline_or_a_lost_end():
    text = words(400, seed=0)
    copies = [text.title(), textwrap.fill(text), f"Posted by Ann on 3 May. {text}", text[:-200]]
    assert dropped([text, *copies]) == [1, 2, 3, 4]


@pytest.mark.parametrize(("shared", "own"), [(60, 12), (300, 300), (1000, 70), (5000, 80)])
def test_documents_that_share_only_a_licence_stay_and_their_copies_go(shared, own):
    licence = words(shared, seed="licence")
    texts = [f"{licence} {words(own, seed)}" for seed in range(40)]
    assert dropped([*texts, texts[7], f"{texts[0]} again"]) == [40, 41]


def test_pages_that_fill_one_template_with_their_own_sentences_stay():
    template = " {} ".join(words(200, seed=f"part {n}") for n in range(6))
    pages = [template.format(*(words(15, f"{page} {n}") for n in range(5))) for page in range(30)]
    assert jaccard(*pages[:2]) > 0.8
    assert dropped(pages) == []


def test_a_chain_of_small_edits_does_not_take_its_far_end_with_it():
    draw, versions = random.Random(0), [words(400, seed=0).split()]
    for _ in range(60):
        versions.append(edited(versions[-1], 4, draw))
    texts = list(map(" ".join, versions))
    gone = dropped(texts)
    assert len(gone) > 30
    for number in gone:
        kept = (text for earlier, text in enumerate(texts[:number]) if earlier not in gone)
        assert max(jaccard(texts[number], text) for text in kept) >= 0.7


def test_short_documents_go_only_for_case_and_spacing():
    line = "On the third of May the kiln reached {} degrees, and then it was left to cool."
    texts = [line.format(900), line.format(901), f" {line.format(900).upper()}", "1 23", "12 3"]
    assert dropped(texts) == [2]


def test_long_texts_of_few_symbols_are_not_taken_for_each_other():
    texts = ["".join(random.Random(seed).choices("01", k=400_000)) for seed in range(2)]
    assert jaccard(*texts) > 0.99
    assert dropped([*texts, texts[1]]) == [2]


def test_pairs_stay_if_a_number_the_question_or_the_output_differs():
    problem = words(50, seed=0) + " Ann has {} apples. Has she enough?"
    article, answer = words(400, seed=1), words(200, seed=2)
    pairs = [
        (problem.format(3), "yes"),
        (problem.format(4), "yes"),
        (problem.format(3), "Yes"),
        (f"{article} Was the kiln fired before the spring came?", "yes"),
        (f"{article} Did the potter ever sell any of those jugs?", "yes"),
        (article, answer),
        (article, f"{answer} not"),
    ]
    copies = [(problem.format(3).upper(), "yes\n"), (article.replace(" ", " so ", 1), answer)]
    assert dropped_pairs(pairs + copies) == [7, 8]


def test_commands_and_item_histories_go_only_if_they_are_the_same():
    history = list(range(1000, 1400))
    pairs = [(history, [7]), ([*history[1:], 5], [7]), (history, [7]), ("a", "x"), ("A", "x")]
    assert dropped_pairs(pairs, is_prose=False) == [2]


@pytest.mark.parametrize("keys", [1, 5, 2**64])
def test_the_sort_on_disk_is_stable(tmp_path, small_buffers, keys):
    rows = np.random.default_rng(0).integers(keys, size=(50_000, 2), dtype=np.uint64)
    rows[:, 1] = np.arange(len(rows))
    with ExternalSort(tmp_path) as sort:
        for block in np.array_split(rows, 70):
            sort.add(*block.T)
        assert not list(tmp_path.iterdir())  # So a kill leaves nothing.
        assert np.concatenate(list(sort.blocks())).tolist() == sorted(rows.tolist())


@pytest.mark.parametrize("shape", ["{own}", "{same}", "{same} {number}"])
def test_memory_does_not_grow_with_the_corpus(small_buffers, monkeypatch, shape):
    monkeypatch.setattr("lmkiln.data.dedup.search.PIECE", 2**12)
    same = words(60, seed=0)

    def peak(count):
        texts = (
            shape.format(own=random.Random(n).randbytes(80).hex(), same=same, number=n)
            for n in range(count)
        )
        tracemalloc.start()
        try:
            found = duplicate_documents(uuid.uuid4().hex, (Passage(text, True) for text in texts))
            assert found.count == (0 if shape == "{own}" else count - 1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(4000) < 1.5 * peak(400)


def test_prepare_keeps_the_first_of_each_group_even_if_its_cache_is_damaged(tmp_path, command):
    texts = [words(100, seed) for seed in range(12)]
    copies = [f"{text} (reprinted)" for text in texts]
    records = [*texts[:6], *copies, *texts[6:]]
    (data := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    for vocab in ("char", "bpe"):
        flags = "--deduplicate", "--vocab", vocab, "--set", "data.held_out=0"
        shown = command("prepare", data, *flags, "--out", tmp_path / vocab)
        assert "12 duplicate or near-duplicate document(s)" in shown.stderr
        store = open_store(tmp_path / vocab)
        kept = store.tokenizer.decode(store.splits["train"].ids[:].tolist())
        assert kept.split("<|endoftext|>")[1:-1] == texts[:6] + copies[6:]
        for path in cache_folder("any").parent.glob("*/duplicates.bin"):
            path.write_bytes(bytes(path.stat().st_size))


def test_prepare_drops_near_copies_of_pairs(tmp_path):
    pairs = [{"input": f"{words(150, n)}.", "output": f"{words(9, -n)}."} for n in range(1, 30)]
    copies = [{**pair, "input": f"Re: {pair['input']}"} for pair in pairs[:5]]
    others = [{**pair, "output": "Nothing."} for pair in pairs[:7]]
    (data := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, pairs + copies + others)))
    options = {"recipe": "seq2seq", "vocab": "char", "deduplicate": True}
    assert lmkiln.prepare(data, out=tmp_path / "store", **options)["duplicates"] == 5
