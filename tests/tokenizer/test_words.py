import gzip
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lmkiln import UserError
from lmkiln.tokenizer.build import build_words
from lmkiln.tokenizer.extend import with_tokens_of
from lmkiln.tokenizer.fields import find_separator
from lmkiln.tokenizer.load import Listing, load_tokenizer, saved_tokenizer
from lmkiln.tokenizer.word_index import Lines, WordIndex, joined

ORIGINAL = Listing("#", reserved=["cls", "sep", "unk", "mask", "0", "1"])
words = st.lists(st.text("01a é\0梦", max_size=20), max_size=30)


@pytest.mark.parametrize("colliding", [False, True])
@given(listed=words.filter(bool), asked=words)
def test_the_index_finds_what_a_dict_finds(colliding, listed, asked):
    with pytest.MonkeyPatch.context() as patch:
        if colliding:
            patch.setattr(Lines, "hashes", lambda lines: np.diff(lines.offsets).astype("u8") % 3)
        index, lines = WordIndex(joined(listed)), {word: n for n, word in enumerate(listed)}
        found = index.find(Lines.split(joined(asked + listed)))
    assert found.tolist() == [lines.get(word, -1) for word in asked + listed]
    assert index.repeated.tolist() == [n for n, word in enumerate(listed) if lines[word] != n]


@pytest.fixture
def parts(tmp_path):
    folder = tmp_path / "words"
    folder.mkdir()
    (folder / "part-00001.gz").write_bytes(gzip.compress(b"18446744073709551615\n7\nseparate"))
    (folder / "part-00000").write_bytes("\ufeff007\r\n 7 \r\n\r\nNew York\r\n".encode())
    (folder / "part-00002").touch()
    (folder / "_SUCCESS").touch()
    (folder / "notes.txt").write_text("not a word\n")
    return folder


@pytest.mark.parametrize("pattern", ["", "/part-*"])
def test_a_list_has_the_ids_of_the_original(parts, pattern, capsys, tmp_path):
    tokenizer = load_tokenizer(f"{parts}{pattern}", ORIGINAL)
    assert f"listed again, first '7' of {parts}/part-00000, line 2" in capsys.readouterr().err
    text = "0#1#007#7#New York#18446744073709551615#separate#07# 7#cls#sep"
    ids = [4, 5, 6, 11, 9, 10, 12, 2, 2, 2, 2]
    assert (len(tokenizer), tokenizer.encode(text)) == (13, ids)
    assert tokenizer.unsampled_ids == [0, 2, 3, 7, 8]
    tokenizer.save(tmp_path / "saved", "end")
    assert saved_tokenizer(tmp_path / "saved").encode(text) == ids
    assert AutoTokenizer.from_pretrained(tmp_path / "saved")(text)["input_ids"] == [*ids, 1]


def test_files_are_taken_in_the_order_given(parts):
    names = [str(parts / "part-00001.gz"), str(parts / "part-00000")]
    assert load_tokenizer(names, Listing("#")).encode("separate#007") == [2, 3]


def test_a_listed_word_may_spell_a_special_token(tmp_path):
    (tmp_path / "a.txt").write_text("sep\nx\n")
    tokenizer = load_tokenizer(str(tmp_path / "a.txt"), ORIGINAL)
    tokenizer.save(tmp_path / "saved", "end")
    assert tokenizer.encode("sep#cls") == [6, 2]
    assert AutoTokenizer.from_pretrained(tmp_path / "saved")("sep#cls")["input_ids"] == [6, 2, 1]


def test_a_longer_list_keeps_the_old_ids(tmp_path):
    old = build_words([["b", "b", "a"]], None, None)
    (tmp_path / "a.txt").write_text("new\na\nnewer\nb\n")
    grown = with_tokens_of(old, load_tokenizer(str(tmp_path / "a.txt")), None)
    assert (len(grown), grown.encode("b a new newer")) == (7, [3, 4, 5, 6])


def test_a_huge_list_has_no_object_for_each_word_and_no_tokenizer_file(tmp_path):
    count = 600_000
    (tmp_path / "a.txt").write_text("".join(f"{n:07}\n" for n in range(count)))
    load_tokenizer(str(tmp_path / "a.txt")).save(tmp_path / "saved")
    tracemalloc.start()
    tokenizer = saved_tokenizer(tmp_path / "saved")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16 * count
    assert tokenizer.encode("0599999 0000000 599999") == [599_999, 0, tokenizer.unk_id]
    assert not (tmp_path / "saved/tokenizer.json").exists()
    with (tmp_path / "saved/words.txt").open("a") as stream:
        stream.write("more\n")
    with pytest.raises(UserError, match=r"words\.txt: has changed"):
        saved_tokenizer(tmp_path / "saved")


@pytest.mark.parametrize(
    ("texts", "separator"),
    [
        (["1#2#3", "4", "5#6"], "#"),
        (["New York#Los Angeles#Rome", "Rio de Janeiro#Oslo"], "#"),
        (["a|b", "c|d"], "|"),
        (["a | b c", "c | d"], " | "),
        (["1,2,3", "4"], ","),
        (["1, 2, 3", "4, 5"], ", "),
        (["jump twice", "walk"], None),
        (["Well, it was a dark night.", "Yes, and a stormy one."], None),
        (["so good #kiln #clay", "look #bowl"], None),
        ([], None),
    ],
)
def test_the_separator_is_found(texts, separator):
    assert find_separator(texts) == separator
