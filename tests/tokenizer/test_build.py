import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lmkiln import UserError
from lmkiln.tokenizer.build import build_bpe, build_characters, build_unigram, build_words
from lmkiln.tokenizer.load import saved_tokenizer

TEXT = "The kiln's  hot .\r\n\t红楼梦，🙂 é e\u0301 \0 <|endoftext|> <|unk|> <|pad|>\n"
known_text = st.lists(st.sampled_from([*TEXT, "<|endoftext|>", " kiln"])).map("".join)


@pytest.fixture(scope="module", params=["char", "bpe", "unigram"])
def saved(request, tmp_path_factory):
    build = {"char": build_characters, "bpe": build_bpe, "unigram": build_unigram}[request.param]
    built = build([TEXT], 300)
    folder = tmp_path_factory.mktemp("vocabulary")
    built.save(folder)
    return built, saved_tokenizer(folder), AutoTokenizer.from_pretrained(folder)


@given(known_text)
def test_text_comes_back_exactly_and_never_becomes_a_special_token(saved, text):
    built, _, stock = saved
    ids = built.encode(text)
    assert built.decode(ids) == "".join(built.decode_stream(ids)) == stock.decode(ids) == text
    assert not {built.eos_id, *built.unsampled_ids} & set(ids)


@given(known_text | st.text())
def test_ids_survive_saving_and_are_those_of_transformers(saved, text):
    built, loaded, stock = saved
    assert built.encode(text) == loaded.encode(text) == stock(text)["input_ids"]


@given(st.text())
def test_bpe_spells_any_text(text):
    tokenizer = build_bpe([TEXT], 270)
    assert "".join(tokenizer.decode_stream(tokenizer.encode(text))) == text


def test_a_stream_that_ends_inside_a_character_shows_that():
    tokenizer = build_bpe(["a"], 258)
    assert list(tokenizer.decode_stream(tokenizer.encode("a红梦")[:-1])) == ["a", "红", "\ufffd"]


def test_a_size_keeps_the_most_frequent_characters():
    tokenizer = build_characters(["abbccc", "dddd"], 5)
    assert len(tokenizer) == 5
    assert tokenizer.unknown_parts("abcda") == ["a", "b"]


def test_a_size_below_the_alphabet_is_refused():
    with pytest.raises(UserError, match="at least 258"):
        build_bpe([TEXT], 100)


def test_truncation_and_padding_that_transformers_saved_are_not_applied(saved, tmp_path):
    saved[0].save(tmp_path)
    stock = AutoTokenizer.from_pretrained(tmp_path)
    stock(TEXT, truncation=True, padding="max_length", max_length=5)
    stock.save_pretrained(tmp_path)
    for text in (TEXT, "e"):
        assert saved_tokenizer(tmp_path).encode(text) == saved[0].encode(text)


@pytest.mark.parametrize("separator", [None, "#", ", ", "*"])
def test_words_stay_exact_and_never_become_a_special_token(tmp_path, separator):
    words = ["007", "7", "18446744073709551615", "红楼", "a.b"] + ["New York"] * bool(separator)
    join = (separator or " ").join
    built = build_words([[*words, "<|endoftext|>"]], None, separator)
    built.save(tmp_path)
    stock, ids = AutoTokenizer.from_pretrained(tmp_path), built.encode(join(words))
    assert len(built) == len(set(ids)) + 3 == len(words) + 3
    assert built.decode(ids) == stock.decode(ids) == join(words)
    assert "".join(built.decode_stream(ids[2:], after=ids[:2])) == join(["", *words[2:]])
    odd = join(["<|endoftext|>", "<|pad|>", "07"]) + "\n7"
    expected = [built.unk_id] * 3 + [ids[1]]
    assert saved_tokenizer(tmp_path).encode(odd) == stock(odd)["input_ids"] == expected
