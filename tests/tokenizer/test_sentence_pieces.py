import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import Tokenizer

from lmkiln.tokenizer.sentence_pieces import convert, train_unigram

SPECIAL = ("<|endoftext|>", "<|pad|>", "<|unk|>")
LITERALS = ["<s>", "</s>", "<unk>", "<0x41>", "<sep>", *SPECIAL]
GRAPHEMES = ["\r\n", "e\u0301", "Ａ\u0301", "ｶﾞ", "\u1112\u1161\u11ab", "\u0628\u0651\u064e"]
PARTS = [*"the <s>/ａ，青花梦🙂\t\n\0\x01\xa0\u3000ﬁ¨É", "  ", " potter", *LITERALS, *GRAPHEMES]
awkward = st.lists(st.sampled_from(PARTS), max_size=8).map("".join)

MARKUP = "< s > / u n k 0 x 4 1"  # Makes the characters of the reserved pieces known.
SYMBOLS = {"user_defined_symbols": ["<sep>", "ot", "tte", "\n", "，"]}
VERBATIM = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
OPTIONS = {
    "defaults": ("", {}),
    "bytes": ("", {"byte_fallback": True, **SYMBOLS}),
    "verbatim": (MARKUP, {"byte_fallback": True, **VERBATIM, **SYMBOLS}),
    "folded": (MARKUP, {"normalization_rule_name": "nmt_nfkc_cf", "add_dummy_prefix": False}),
    "bare": ("", {"add_dummy_prefix": False, **VERBATIM, **SYMBOLS}),
}


def train(text, **options):
    written = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(text.splitlines()),
        model_writer=written,
        vocab_size=340,
        hard_vocab_limit=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
        **{"normalization_rule_name": "nmt_nfkc"} | options,
    )
    return written.getvalue()


def reloaded(tokenizer):
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.encode_special_tokens = True
    return copy


def both(model):
    tokenizer, _ = convert(model)
    return SentencePieceProcessor(model_proto=model), tokenizer, reloaded(tokenizer)


def assert_agree(original, tokenizer, copy, text):
    ids = original.encode(text)
    assert tokenizer.encode(text).ids == copy.encode(text).ids == ids
    assert copy.decode(ids, skip_special_tokens=False) == original.decode(ids)


@pytest.fixture(scope="module")
def chinese(shared_data):
    return both((shared_data / "gpt2_chinese/ch.model").read_bytes())


@pytest.fixture(scope="module")
def learned(prose):
    return reloaded(train_unigram([prose(100), "▅ zebra, zebra. " * 9], 400, SPECIAL))


@pytest.mark.parametrize("kind", ["unigram", "bpe", "char"])
@pytest.mark.parametrize("name", OPTIONS)
def test_ids_and_text_are_those_of_sentencepiece(prose, kind, name):
    extra, options = OPTIONS[name]
    original, tokenizer, copy = both(train(prose(60) + extra, model_type=kind, **options))
    assert copy.get_vocab_size() == original.get_piece_size()
    for text in [*PARTS, "".join(PARTS), prose(20, seed=1)]:
        assert_agree(original, tokenizer, copy, text)

    @settings(max_examples=25)
    @given(awkward)
    def check(text):
        assert_agree(original, tokenizer, copy, text)

    check()


def test_the_chinese_model_agrees_on_its_news(chinese, shared_data):
    for line in (shared_data / "gpt2_chinese/news.txt").read_text(encoding="utf-8").splitlines():
        for article in json.loads(line):
            assert_agree(*chinese, article)
            assert_agree(*chinese, f"丨{article}丨")


@given(awkward | st.text("0.a ") | st.text())
def test_the_chinese_model_agrees_on_any_text(chinese, text):
    assert_agree(*chinese, text)


def test_a_literal_of_unknown_characters_is_one_unknown_token():
    original, tokenizer, _ = both(train("青花 青"))
    assert tokenizer.encode("青</s>青").ids == original.encode("青</s>青")
    assert original.encode("青</s>青").count(original.unk_id()) == 1


def test_the_special_pieces_that_exist_are_named_and_registered():
    tokenizer, names = convert(train("a b", bos_id=-1, pad_id=1, control_symbols=["<cls>"]))
    assert names == {"eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    added = tokenizer.get_added_tokens_decoder()
    special = {n: token.content for n, token in added.items() if token.special}
    assert special == {0: "<unk>", 1: "<pad>", 2: "</s>", 3: "<cls>"}
    assert tokenizer.post_processor is None


@pytest.mark.parametrize("model", [b"", b"{}", b"\n\x03abc", train("a b")[:999]], ids=len)
def test_other_bytes_are_refused(model, capfd):
    with pytest.raises(ValueError, match="not a SentencePiece model"):
        convert(model)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("options", [{"model_type": "word"}, {"treat_whitespace_as_suffix": True}])
def test_options_that_would_give_other_ids_are_refused(options):
    with pytest.raises(ValueError, match="not supported"):
        convert(train("a b", **options))


def test_custom_rules_apply_if_each_reads_one_character(tmp_path):
    rules = tmp_path / "rules.tsv"
    options = {"normalization_rule_name": "", "normalization_rule_tsv": str(rules)}
    rules.write_text("41\t62 62\n")
    assert_agree(*both(train("a b", **options)), "aA A\u0301")
    rules.write_text("41 42\t62\n")
    with pytest.raises(ValueError, match="several characters"):
        convert(train("a b", **options))


@given(awkward | st.text("▁▅ a") | st.text())
def test_a_learned_vocabulary_spells_any_text_without_special_tokens(learned, text):
    ids = learned.encode(text).ids
    assert learned.decode(ids, skip_special_tokens=False) == text
    assert not {0, 1, 2} & set(ids)


def test_a_learned_vocabulary_has_words_and_newlines(learned):
    assert [learned.token_to_id(token) for token in SPECIAL] == [0, 1, 2]
    assert learned.encode(" zebra\n").tokens == [" zebra", "\n"]


def test_training_is_silent_and_repeats(prose, capfd):
    first, second = (train_unigram([prose(100)], 320, SPECIAL).to_str() for _ in range(2))
    assert first == second
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("texts", [[], [""], ["a"], [" \t"]])
def test_a_tiny_corpus_gives_fewer_tokens(texts):
    tokenizer = train_unigram(texts, 4096, SPECIAL)
    assert tokenizer.get_vocab_size() < 300
    assert tokenizer.encode("\n").tokens == ["\n"]


def test_rare_characters_fall_back_to_bytes():
    text = "".join(map(chr, range(0x4E00, 0x5200))) + "，青" * 50
    tokenizer = train_unigram([text], 300, SPECIAL)
    assert tokenizer.get_vocab_size() <= 300
    assert [len(tokenizer.encode(char).ids) for char in "青\u51ff"] == [1, 3]
    assert tokenizer.decode(tokenizer.encode(text).ids) == text
