"""Checkpoints whose tokenizers are of a family's own class in transformers, made small."""

import json

import pytest
import sentencepiece
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmkiln
from lmkiln.tokenizer.load import find_tokenizer

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}
TEXT = "the  kiln 12\n<tool> é"
TEMPLATE = "{{ bos_token or '' }}{{ messages[0].content }}<turn>"


def qwen2():
    tokens = [*sorted(ByteLevel.alphabet()), "th", "<|endoftext|>"]
    vocab = {token: number for number, token in enumerate(tokens)}
    return transformers.Qwen2Tokenizer(vocab, [("t", "h")], unk_token=None, eos_token="<turn>")


def gemma3_text():
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<turn>"]
    tokens = [*special, *(f"<0x{n:02X}>" for n in range(256)), *"▁thekiln", "th"]
    vocab = {token: number for number, token in enumerate(tokens)}
    more = {"add_bos_token": True, "extra_special_tokens": {"boi_token": "<turn>"}}
    return transformers.GemmaTokenizer(vocab, [("t", "h")], **more)


@pytest.mark.parametrize("make", [qwen2, gemma3_text])
def test_a_tokenizer_does_the_same_after_an_export(tmp_path, make):
    base, made = tmp_path / "base", make()
    made.add_tokens(["<tool>"])
    made.chat_template = TEMPLATE
    made.save_pretrained(base)
    stops = [made.convert_tokens_to_ids("<turn>"), 1]
    keys = {"vocab_size": len(made) + 3, "eos_token_id": stops, **SIZES, **HEADS}
    config = transformers.AutoConfig.for_model(make.__name__, **keys)
    AutoModelForCausalLM.from_config(config).save_pretrained(base)

    before, ours = AutoTokenizer.from_pretrained(base), find_tokenizer(base)
    bos = [] if ours.bos_id is None else [ours.bos_id]
    assert bos + ours.encode(TEXT) == before.encode(TEXT)
    assert (ours.template_tokens, ours.stop_ids) == (before.special_tokens_map, stops)
    after = AutoTokenizer.from_pretrained(lmkiln.export(base, out=tmp_path / "out"))
    assert after.get_vocab() == before.get_vocab()
    assert after.special_tokens_map == before.special_tokens_map
    assert after.encode(TEXT) == before.encode(TEXT)
    chat = [{"role": "user", "content": TEXT}]
    assert after.apply_chat_template(chat) == before.apply_chat_template(chat)


def test_a_sentencepiece_model_alone_gets_the_bos_that_its_config_asks_for(tmp_path, prose):
    with (tmp_path / "tokenizer.model").open("wb") as stream:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(prose(30).split(".")),
            model_writer=stream,
            model_type="bpe",
            vocab_size=80,
            minloglevel=2,
        )
    config = {"add_bos_token": True, "bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    find_tokenizer(tmp_path).save(tmp_path / "saved")
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    expected = theirs.encode("the potter", add_bos=True)
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").encode("the potter") == expected
