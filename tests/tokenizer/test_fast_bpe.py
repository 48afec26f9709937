"""lmkiln's own BPE, against the `tokenizers` library."""

import json
import pickle
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers
from tokenizers.trainers import BpeTrainer
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from lmkiln.ops.machine import native_text
from lmkiln.tokenizer import fast_bpe
from lmkiln.tokenizer.build import build_bpe, build_unigram
from lmkiln.tokenizer.extend import with_tokens
from lmkiln.tokenizer.load import load_tokenizer

PARTS = [
    *"aab  \n\r\t'.!1209½Ⅳ٣é宝玉，\u3000\xa0\x85\x1c\0😀ſ\U000e0041\U00016d70",
    *("'s", "'LL", "'re", "'Ve", "'d", "e\u0301", "the", "ing", "aaaaaaa", "<|pad|>"),
]
TEXTS = st.lists(st.lists(st.sampled_from(PARTS)).map("".join) | st.text(), max_size=20)


def jumble(count):
    return "".join(random.Random(count).choices(PARTS, k=count))


@pytest.fixture(autouse=True)
def _compiled(program):
    program("g++")
    assert native_text.is_available()


@pytest.fixture(scope="module", params=["gpt2", "digits", "llama3", "qwen"])
def library(request):
    """Its merges cross the ends of words, so that a wrong cut gives other ids."""
    text = jumble(30_000)
    trained = build_bpe([], 258).hf_tokenizer()
    trained.pre_tokenizer = to_bytes = pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = BpeTrainer(vocab_size=2000, initial_alphabet=to_bytes.alphabet(), show_progress=False)
    trained.train_from_iterator([text[n : n + 30] for n in range(0, len(text), 30)], trainer)
    config = json.loads(trained.to_str())
    if request.param == "llama3":  # These tokens can then be had only as whole words.
        config["model"] |= {"ignore_merges": True, "merges": config["model"]["merges"][:300]}
    if request.param == "digits":  # As in SmolLM2.
        del config["model"]["vocab"]["z"]
    made = Tokenizer.from_str(json.dumps(config))
    words = {"llama3": TikTokenConverter().pattern, "qwen": PRETOKENIZE_REGEX}.get(request.param)
    steps = [pre_tokenizers.Digits(True)] * (request.param == "digits")
    steps += [pre_tokenizers.Split(Regex(words), "isolated"), to_bytes] if words else []
    made.pre_tokenizer = pre_tokenizers.Sequence(
        steps + [pre_tokenizers.ByteLevel(False)] * (not words)
    )
    made.encode_special_tokens = True
    return made, fast_bpe.Encoder.of(made)


def assert_same_ids(library, texts):
    stock, encoder = library
    expected = [encoding.ids for encoding in stock.encode_batch(texts)]
    assert [ids.tolist() for ids in encoder.encode_batch(texts)] == expected


@given(TEXTS)
def test_any_texts_get_the_ids_of_the_library(library, texts):
    assert_same_ids(library, texts)


def test_so_do_long_texts_and_long_words(library):
    assert_same_ids(library, [jumble(50_000), "a" * 9999, "azb " * 9, " " * 999 + "x", "1" * 99])


@pytest.mark.parametrize("size", [300, 3000, 10**5])
def test_it_learns_the_very_tokenizer_of_the_library(shared_data, size):
    files = "english/books/dracula.txt", "chinese/hongloumeng.txt"
    texts = [(shared_data / x).read_text(encoding="utf-8")[:50_000] for x in files]
    ours, theirs = (build_bpe([*texts, jumble(9000)], size, own) for own in (True, False))
    assert ours.digest() == theirs.digest()


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_tokenizer_is_applied_by_the_kernels(hub, shared_data, name):
    files = "english/books/dracula.txt", "chinese/hongloumeng.txt"
    texts = [(shared_data / x).read_text(encoding="utf-8")[:50_000] for x in files]
    stock = load_tokenizer(name).hf_tokenizer()
    stock.encode_special_tokens = True
    assert_same_ids((stock, fast_bpe.Encoder.of(stock)), [*texts, jumble(9000)])


def test_added_tokens_and_normalising_are_left_to_the_library(monkeypatch):
    monkeypatch.setattr("lmkiln.tokenizer.fast.WORTHWHILE", 0)
    tokenizer = with_tokens(build_bpe([jumble(9000)], 400), ["the 宝"])
    stock = tokenizer.hf_tokenizer()
    stock.normalizer = normalizers.NFC()
    tokenizer = tokenizer.with_hf_tokenizer(stock)
    texts = ["a the 宝玉", "plain", "cafe\u0301", "caf\xe9"]
    assert list(map(tokenizer._encoder.takes, texts)) == [False, True, False, True]
    assert list(map(tokenizer.encode, texts)) == [stock.encode(text).ids for text in texts]
    assert pickle.loads(pickle.dumps(tokenizer)).encode("plain") == tokenizer.encode("plain")
    assert fast_bpe.Encoder.of(build_unigram([jumble(9000)], 300).hf_tokenizer()) is None
