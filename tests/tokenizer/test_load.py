"""Tokenizers of other tools. The expected ids are those tools' own."""

import pickle

import pytest
from huggingface_hub import hf_hub_download
from sentencepiece import SentencePieceProcessor
from tokenizers import BertWordPieceTokenizer
from transformers import AutoTokenizer

from lmkiln import UserError
from lmkiln.data.encoding import encoded
from lmkiln.readers.passages import Passage
from lmkiln.tokenizer.build import build_bpe, build_characters, build_words
from lmkiln.tokenizer.extend import with_tokens
from lmkiln.tokenizer.load import find_tokenizer, load_tokenizer

TEXT = "The kiln's unbelievably HOT, café 红楼梦 12345.\nNext line"


@pytest.fixture
def stock_ids(tmp_path):
    """The ids that transformers gives once lmkiln has saved the tokenizer."""

    def ids(tokenizer, text):
        tokenizer.save(tmp_path / "saved")
        stock = AutoTokenizer.from_pretrained(tmp_path / "saved")
        assert len(stock) == len(tokenizer)
        assert stock.pad_token_id is None or stock.pad_token_id in tokenizer.unsampled_ids
        assert load_tokenizer(str(tmp_path / "saved")).encode(text) == tokenizer.encode(text)
        return stock(text)["input_ids"]

    return ids


@pytest.mark.parametrize(
    ("model", "file", "eos_id"),
    [
        ("distilbert/distilgpt2", None, 50256),
        ("distilbert/distilgpt2", "tokenizer.json", 50256),
        ("google-t5/t5-small", "tokenizer.json", 1),
        ("google-bert/bert-base-uncased", "vocab.txt", 102),
        ("google-bert/bert-base-cased", "vocab.txt", 102),
    ],
)
def test_a_published_tokenizer_keeps_its_ids(hub, stock_ids, tmp_path, model, file, eos_id):
    if file:  # Alone, without the files that describe it.
        with open(hf_hub_download(model, file), "rb") as stream:
            (tmp_path / file).write_bytes(stream.read())
    ours = load_tokenizer(str(tmp_path / file) if file else model)
    theirs = AutoTokenizer.from_pretrained(model)
    assert (
        ours.encode(TEXT) == stock_ids(ours, TEXT) == theirs.encode(TEXT, add_special_tokens=False)
    )
    assert (len(ours), ours.eos_id) == (len(theirs), eos_id)
    assert eos_id not in ours.encode("a </s> b [SEP] c <|endoftext|>")


def test_sentencepiece_keeps_its_ids_across_the_cuts_in_a_long_text(shared_data, stock_ids):
    path = shared_data / "gpt2_chinese/ch.model"
    ours, theirs = load_tokenizer(str(path)), SentencePieceProcessor(str(path))
    assert ours.encode(TEXT) == stock_ids(ours, TEXT) == theirs.encode(TEXT)
    assert (len(ours), ours.eos_id, ours.unsampled_ids) == (50_000, 2, [0, 1])
    text = "满纸荒唐言，一把辛酸泪。" * 4000
    parts = [ids.tolist() for _, ids in encoded([(0, Passage(text, True))], ours)]
    assert len(parts) > 2
    assert [n for part in parts for n in part] == theirs.encode(text)


def test_a_list_of_words_has_the_ids_of_its_lines(tmp_path, stock_ids, capsys):
    (tmp_path / "words").write_bytes("007\r\n7\r\n\r\n红楼 \r\n7\r\nend".encode("utf-16"))
    ours = load_tokenizer(str(tmp_path / "words"))
    text = "007 7\nend 红楼 07"
    assert ours.encode(text) == stock_ids(ours, text) == [0, 4, 5, 3, ours.unk_id]
    assert {ours.unk_id, ours.eos_id} == {6, 7}
    assert f"listed again, first '7' of {tmp_path}/words, line 2" in capsys.readouterr().err


BERT_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
CHARACTERS = list("那只灰猫在灶边睡觉，。")


@pytest.mark.parametrize("longer", [[], ["……"]])
def test_a_list_of_characters_may_have_a_few_longer_entries(tmp_path, stock_ids, longer):
    tokens = [*BERT_SPECIAL, *CHARACTERS, *longer]
    (tmp_path / "vocab.txt").write_text("\n".join(tokens), encoding="utf-8")
    ours = load_tokenizer(str(tmp_path / "vocab.txt"))
    parts = ["灰", "猫", *longer, "\n", "睡", "。"]
    text, wanted = "".join(parts), [[*tokens, "\n"].index(part) for part in parts]
    assert ours.encode(text) == stock_ids(ours, text) == wanted
    assert ours.decode(wanted) == text
    assert len(find_tokenizer(tmp_path)) == len(tokens)  # A model has no row for the line end.


def test_a_list_with_many_longer_entries_is_of_words(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(map(str, range(11))))
    ours = load_tokenizer(str(tmp_path / "vocab.txt"))
    assert ours.decode(ours.encode("1 0 10")) == "1 0 10"


@pytest.mark.parametrize("file", ["vocab.txt", "tokenizer.json"])
@pytest.mark.parametrize(
    "text",
    ["那只灰猫，在灶边睡觉。", "灰猫 grey cats 在睡觉。", "那12只“灰猫”", "12 grey cats.", "한 국"],
)
def test_word_pieces_put_no_spaces_into_chinese(tmp_path, file, text):
    tokens = [*BERT_SPECIAL, *CHARACTERS, *"“”.한국A", "grey", "cat", "##s", "1", "##2"]
    (tmp_path / "vocab.txt").write_text("\n".join(tokens), encoding="utf-8")
    theirs = BertWordPieceTokenizer(str(tmp_path / "vocab.txt"), lowercase=False)
    theirs.save(str(tmp_path / "tokenizer.json"))
    ours = load_tokenizer(str(tmp_path / file))
    ids = ours.encode(text)
    assert ids == theirs.encode(text, add_special_tokens=False).ids
    assert ours.decode(ids) == "".join(ours.decode_stream(ids)) == text
    assert text[0] + "".join(ours.decode_stream(ids[1:], after=ids[:1])) == text
    ours.save(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").decode(ids) == text


def test_the_characters_of_nano_gpt_load_but_no_code_runs(tmp_path, stock_ids):
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"itos": dict(enumerate("\n ab"))}))
    ours = load_tokenizer(str(tmp_path / "meta.pkl"))
    assert ours.encode("a b\n") == stock_ids(ours, "a b\n") == [2, 1, 3, 0]
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"itos": {0: "a"}, "call": print}))
    with pytest.raises(UserError, match="more than plain data"):
        load_tokenizer(str(tmp_path / "meta.pkl"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", b'{"model": 3}', "cannot read the tokenizer"),
        ("a.model", b"not a model", "SentencePiece"),
        ("vocab.txt", b"\n", "holds no tokens"),
        ("vocab", bytes(99), "not a tokenizer.json"),
        ("missing.txt", None, "no such file"),
    ],
)
def test_a_bad_tokenizer_is_named(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load_tokenizer(str(tmp_path / name))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (build_characters(["a b"], None), ["梦", "é"]),
        (build_words([["a", "b"]], None, None), ["kiln", "café"]),
        (build_bpe(["a b"], 258), ["<user>", "梦"]),
    ],
    ids=["char", "words", "bpe"],
)
def test_new_tokens_come_after_the_old(stock_ids, old, new):
    grown, text = with_tokens(old, ["a", *new, *new]), " ".join(["a", *new, "b"])
    assert grown.begins_with(old)
    assert [grown.encode(token) for token in new] == [[len(old)], [len(old) + 1]]
    assert grown.encode(text) == stock_ids(grown, text)
    assert grown.decode(grown.encode(text)) == text


def test_a_token_that_would_come_back_garbled_is_refused():
    with pytest.raises(UserError, match="'café': this tokenizer would not give it back"):
        with_tokens(build_bpe(["a b"], 258), ["café"])


def test_tokens_added_to_sentence_pieces_bring_no_spaces(shared_data, stock_ids):
    old, text = load_tokenizer(str(shared_data / "gpt2_chinese/ch.model")), "我说刘皇叔啊你好𠀀 a"
    grown = with_tokens(old, ["刘皇叔啊", "𠀀", "我", "，"])
    ids = grown.encode(text)
    assert len(grown) == len(old) + 2
    assert grown.begins_with(old)
    assert {len(old), len(old) + 1} <= set(ids)
    assert grown.decode(ids) == text
    assert ids == stock_ids(grown, text)


def test_marks_do_not_turn_a_list_of_characters_into_words(tmp_path):
    (tmp_path / "a.txt").write_text("[PAD]\n[unused1]\n[UNK]\n你\n好\n", encoding="utf-8")
    assert load_tokenizer(str(tmp_path / "a.txt")).encode("你好吗") == [3, 4, 2]
