"""Published checkpoints compute as in transformers, and go out with all that they had."""

import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import lmkiln
from lmkiln.models.packed import Packed

TEXT = "In 1984,  the potter's 青花 vase\n\tbroke. Translate to German: The kiln is"
NEW_TOKENS = 6


@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google/flan-t5-small"],
)
@torch.no_grad()
def test_logits_greedy_text_and_a_round_trip(hub, tmp_path, name):
    is_t5 = AutoConfig.from_pretrained(name).is_encoder_decoder
    auto = AutoModelForSeq2SeqLM if is_t5 else AutoModelForCausalLM
    stock, tokenizer = auto.from_pretrained(name), AutoTokenizer.from_pretrained(name)

    exported = lmkiln.export(name, out=tmp_path / "out")
    assert_same_model(auto.from_pretrained(exported), stock)
    assert_same_tokenizer(AutoTokenizer.from_pretrained(exported), tokenizer)
    shutil.rmtree(exported)

    ours, stock = lmkiln.load(name, device="cpu"), stock.float()
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    assert ours._tokenizer.encode(TEXT) == tokenizer.encode(TEXT, add_special_tokens=False)
    greedy = stock.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False)
    written = ours.generate(TEXT, max_tokens=NEW_TOKENS, temperature=0)
    assert written == tokenizer.decode(greedy[0], skip_special_tokens=True)
    batch = Packed.of_rows(greedy)._replace(source=Packed.of_rows(ids) if is_t5 else None)
    expected = stock(ids, decoder_input_ids=greedy) if is_t5 else stock(greedy)
    torch.testing.assert_close(ours._model(batch), expected.logits[0], atol=1e-3, rtol=0)


def assert_same_model(after, before):
    for name, weight in before.named_parameters():
        again = after.get_parameter(name)
        assert (again.dtype, torch.equal(again, weight)) == (weight.dtype, True), name
    old, new = (model.generation_config.to_dict() for model in (before, after))
    changed = {key for key in old if new[key] != old[key]}
    assert changed <= {"transformers_version", "_from_model_config"}


def assert_same_tokenizer(after, before):
    assert after.get_vocab() == before.get_vocab()
    assert after.special_tokens_map == before.special_tokens_map
    assert after.model_max_length == before.model_max_length
    assert after.chat_template == before.chat_template
    text = TEXT + "".join(sorted(before.all_special_tokens))
    assert after(text).input_ids == before(text).input_ids
