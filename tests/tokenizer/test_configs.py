"""A tokenizer carries all that its checkpoint had."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, GenerationConfig, LlamaConfig, LlamaForCausalLM

import lmkiln
from lmkiln.data.store.store import open_store
from lmkiln.tokenizer.build import build_bpe, build_words
from lmkiln.tokenizer.load import find_tokenizer, load_tokenizer, saved_tokenizer

BOS, END, TURN, TOOL = range(256, 260)
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
NAMED = {"bos_token": "<s>", "eos_token": "<turn>", "pad_token": "<end>", "unk_token": "<end>"}
SETTINGS = {"model_max_length": 77, "padding_side": "left", "add_bos_token": True}
GENERATION = {"eos_token_id": [TURN, END], "do_sample": True, "temperature": 0.6}


def write(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")


def change(path, **values):
    write(path, json.loads(path.read_bytes()) | values)


@pytest.fixture
def checkpoint(tmp_path):
    folder = tmp_path / "base"
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    ids = {"vocab_size": 260, "bos_token_id": BOS, "eos_token_id": TOOL}
    config = LlamaConfig(num_hidden_layers=1, **ids, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "<end>", "<turn>", "<tool>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    stock = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    write(folder / "tokenizer_config.json", NAMED | SETTINGS | stock)
    write(folder / "generation_config.json", GENERATION | {"suppress_tokens": [END, 7]})
    return folder


def test_everything_survives_a_store_a_run_and_an_export(checkpoint, tmp_path):
    (tmp_path / "a.txt").write_text(" ".join(map(str, range(900))))
    lmkiln.prepare(tmp_path / "a.txt", out=tmp_path / "store", vocab=str(checkpoint))
    flags = {"from_": checkpoint, "steps": 1, "context": 16, "batch_size": 2}
    run = lmkiln.pretrain(tmp_path / "store", out=tmp_path / "run", **flags).path
    exported = lmkiln.export(run / "checkpoints/step-1", out=tmp_path / "out")
    assert open_store(tmp_path / "store").splits["train"].ids[:1].tolist() == [BOS]
    for folder in (tmp_path / "store", run / "vocabulary", run / "model", exported):
        ours = saved_tokenizer(folder)
        assert (ours.chat_template, ours.template_tokens) == (TEMPLATE, NAMED)
        assert (ours.bos_id, ours.stop_ids) == (BOS, [TURN, END, TOOL])
        assert ours.digest() == find_tokenizer(checkpoint).digest()
    before, chat = AutoTokenizer.from_pretrained(checkpoint), [{"role": "user", "content": "Hi"}]
    for folder in (run / "model", exported):
        after = AutoTokenizer.from_pretrained(folder)
        assert after.special_tokens_map == before.special_tokens_map
        assert after.apply_chat_template(chat) == before.apply_chat_template(chat)
        assert after("a<end>").input_ids == before("a<end>").input_ids
        assert (after.model_max_length, after.padding_side) == (77, "left")
        generation = GenerationConfig.from_pretrained(folder)
        assert generation.eos_token_id == [TURN, END, TOOL]
        assert (generation.temperature, generation.suppress_tokens) == (0.6, [7])


def test_a_bos_that_is_also_the_eos_survives_a_store(checkpoint, tmp_path):
    change(checkpoint / "tokenizer_config.json", eos_token="<s>")
    (tmp_path / "a.txt").write_text(" ".join(map(str, range(900))))
    lmkiln.prepare(tmp_path / "a.txt", out=tmp_path / "store", vocab=str(checkpoint))
    flags = {"from_": checkpoint, "steps": 1, "context": 16, "batch_size": 2}
    run = lmkiln.pretrain(tmp_path / "store", out=tmp_path / "run", **flags).path
    assert AutoTokenizer.from_pretrained(run / "model")("hi").input_ids[0] == BOS


def test_a_store_without_the_models_bos_is_warned_of_and_loses_no_setting(
    checkpoint, tmp_path, capsys
):
    bare = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    bare.post_processor = None
    bare.save(str(tmp_path / "bare.json"))
    (tmp_path / "a.txt").write_text(" ".join(map(str, range(900))))
    lmkiln.prepare(tmp_path / "a.txt", out=tmp_path / "store", vocab=str(tmp_path / "bare.json"))
    flags = {"from_": checkpoint, "steps": 1, "context": 16, "batch_size": 2}
    run = lmkiln.pretrain(tmp_path / "store", out=tmp_path / "run", **flags).path
    assert "lack the BOS" in capsys.readouterr().err
    assert AutoTokenizer.from_pretrained(run / "model").chat_template == TEMPLATE
    assert GenerationConfig.from_pretrained(run / "model").temperature == 0.6


@pytest.mark.parametrize("place", ["jinja", "json", "list"])
def test_a_template_is_found_wherever_it_is(checkpoint, tmp_path, place):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "chat"}]
    change(checkpoint / "tokenizer_config.json", chat_template=named if place == "list" else None)
    if place == "jinja":
        (checkpoint / "chat_template.jinja").write_text("chat")
    if place == "json":
        write(checkpoint / "chat_template.json", {"chat_template": "chat"})
    found = load_tokenizer(str(checkpoint))
    assert found.chat_template == "chat"
    found.with_chat_template("new").save(tmp_path / "saved")
    expected = {"tool_use": "tools", "default": "new"} if place == "list" else "new"
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template == expected


@pytest.mark.parametrize("plain", [build_bpe(["a b"], 258), build_words([["a", "b"]], None, None)])
def test_an_own_tokenizer_takes_a_template_and_stop_ids(plain, tmp_path):
    turn = len(plain)
    grown = plain.with_special(["<turn>"])
    assert turn in grown.unsampled_ids
    chatty = grown.with_chat_template("chat").with_stop_ids([turn, plain.eos_id])
    chatty.with_special(["<more>"]).save(tmp_path / "saved")
    again = saved_tokenizer(tmp_path / "saved")
    assert (again.chat_template, again.stop_ids) == ("chat", [plain.eos_id, turn])
    assert turn not in chatty.unsampled_ids
    assert chatty.digest() != grown.digest()
    assert (grown.chat_template, grown.stop_ids) == (None, [plain.eos_id])


@pytest.mark.parametrize(("pad", "pad_id"), [("<end>", END), ("!", 0)])
def test_a_pad_id_that_is_a_real_token_stays_in_ready_ids(checkpoint, tmp_path, pad, pad_id):
    change(checkpoint / "tokenizer_config.json", pad_token=pad, unk_token=None)
    write(tmp_path / "a.jsonl", {"input_ids": [5, pad_id, 6, pad_id, pad_id, pad_id]})
    write(tmp_path / "b.jsonl", {"input_ids": [8, 9]})
    flags = {"val": tmp_path / "b.jsonl", "vocab": str(checkpoint)}
    lmkiln.prepare(tmp_path / "a.jsonl", out=tmp_path / "store", **flags)
    stored = open_store(tmp_path / "store").splits["train"].ids[:].tolist()
    assert stored == [BOS, 5, pad_id, 6, pad_id, TURN]
