"""`predict` on decoders, against `transformers`' `generate`."""

import itertools
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmkiln
from lmkiln.infer.batches import completions
from lmkiln.models.io.folder import save_model
from lmkiln.models.kv_cache import KVCache
from lmkiln.tokenizer.build import build_characters

TOKENIZER = build_characters(["abcdefghijk"], None)  # After its EOS, padding and unknown.
STOPS = [0, 5]
WINDOWS = {"sliding_window": 4, "num_key_value_heads": 2, "tie_word_embeddings": False}
FAMILIES = [
    {"family": "qwen3"},
    {"family": "gpt2", "tied": False},
    {"config": {"model_type": "mistral", **WINDOWS}},
    {"config": {"model_type": "gemma3_text", "sliding_window_pattern": 2, **WINDOWS}},
]


def prompts_with(prefix):
    lengths = [1, 2, 2, 3, 5, 7, 9, 12, 12, 4, 6, 15]
    return [(*prefix, *torch.randint(6, 14, (n,)).tolist()) for n in lengths]


@pytest.mark.parametrize(("beams", "kernels"), [(1, True), (4, True), (1, False)])
@pytest.mark.parametrize("settings", FAMILIES, ids=str)
def test_outputs_are_those_of_transformers(
    random_model, tmp_path, monkeypatch, settings, beams, kernels
):
    if not kernels:
        monkeypatch.setattr("lmkiln.ops.machine.native._library", lambda: "they are turned off")
    monkeypatch.setattr("lmkiln.infer.batches._PREFILL_TOKENS", 40)
    monkeypatch.setattr("lmkiln.infer.batches._SLOTS", 7 * beams)
    model = random_model(len(TOKENIZER), context=64, **settings).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():  # So that the context decides each token.
            weight *= 0.1 if name.endswith("bias") else 2
    save_model(tmp_path / "hf", model, TOKENIZER)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    lengths = set()
    for prefix in [(), (7, 8, 9, 3, 4)]:
        prompts = prompts_with(prefix)
        expected = []
        for prompt in prompts:
            ids = torch.tensor([prompt])
            row = stock.generate(ids, num_beams=beams, max_new_tokens=10, eos_token_id=STOPS)
            new = list(
                itertools.takewhile(lambda n: n not in STOPS, row[0, len(prompt) :].tolist())
            )
            expected.append((new, len(new) < 10))
            lengths.add(len(new))
        assert completions(model, TOKENIZER, prompts, STOPS, beams, 10, 64) == expected
    assert len(lengths) > 1


def test_what_prompts_share_is_read_once_and_finished_ones_leave(random_model):
    model, shapes = random_model(len(TOKENIZER), context=64).eval(), []
    model.backbone.register_forward_pre_hook(
        lambda _, given: shapes.append((given[0].rows, len(given[0].ids) // given[0].rows))
    )
    prompts = prompts_with((7, 8, 9))
    completions(model, TOKENIZER, prompts * 2, STOPS, 3, 12, 64)
    _, prefix, rest, *steps = shapes
    assert (prefix, rest) == ((1, 3), (12, 15))
    assert steps == sorted(steps, reverse=True)
    assert steps[0] == (36, 1) != steps[-1]


def test_tokens_with_which_only_some_prompts_begin_are_computed_once(random_model):
    model, counts = random_model(len(TOKENIZER), context=64).eval(), []
    prompts = [(7, 8, 9, 6), (9, 9), (7, 8, 9, 7, 7), (9, 9, 6), (7, 8, 6)]
    alone = [completions(model, TOKENIZER, [x], [], 1, 5, 64)[0] for x in prompts]
    model.backbone.blocks[0].register_forward_pre_hook(
        lambda _, given: counts.append(given[0].shape[:2].numel())
    )
    assert completions(model, TOKENIZER, prompts, [], 1, 5, 64) == alone
    assert counts[1] == len({x[:n] for x in prompts for n in range(1, len(x) + 1)}) == 10


def test_a_row_that_ends_leaves_its_slot_to_the_next_prompt(random_model, monkeypatch):
    monkeypatch.setattr("lmkiln.infer.batches._SLOTS", 2)
    model, rows = random_model(len(TOKENIZER), context=64).eval(), []
    model.backbone.register_forward_pre_hook(lambda _, given: rows.append(given[0].rows))
    prompts = [(6,) * 30, (7,) * 9, (8,) * 8, (9,) * 7]  # The context leaves the first 3 tokens.
    outputs = completions(model, TOKENIZER, prompts, [], 1, 10, 32)
    assert [len(ids) for ids, _ in outputs] == [3, 10, 10, 10]
    assert rows[1:7] == [2, 2, 2, 1, 1, 2]  # The second goes on, and the third is read beside it.


@pytest.mark.parametrize("rows", [[2, 0, 0], [0, 2], [1, 1, 2, 2, 0]])
def test_the_cache_keeps_the_rows_that_are_selected(rows):
    cache, keys, new = KVCache(9), torch.randn(3, 5, 2, 4), torch.randn(len(rows), 1, 2, 4)
    cache.extend(keys, -keys)
    cache.select(torch.tensor(rows))
    expected = torch.cat([keys[rows], new], 1)
    torch.testing.assert_close(cache.extend(new, -new), (expected, -expected), atol=0, rtol=0)


def test_a_model_without_a_template_continues_each_record(trained_once, command, tmp_path):
    run = trained_once("qwen3", "bpe")
    texts = ["Nobody fired", "The old miller glazed the bowl. " * 9 + "A baker", "Her"]
    records = [json.dumps({"id": n, "prompt": text}) for n, text in enumerate(texts)]
    (tmp_path / "a.jsonl").write_text("\n".join(records))
    flags = "--key-field", "id", "--max-tokens", 4, "--json"
    done = command("predict", run.path, tmp_path / "a.jsonl", *flags)
    first, long, last = map(json.loads, done.stdout.splitlines())
    whole = lmkiln.load(run).generate(texts[::2], temperature=0, max_tokens=4)
    assert [texts[0] + first["output"], texts[2] + last["output"]] == whole
    assert (first["id"], long["id"], first["finish_reason"]) == (0, 1, "length")
    length = len(AutoTokenizer.from_pretrained(run.path / "model").encode(texts[1]))
    assert (long["input_tokens"], long["truncated_tokens"]) == (length, length - (32 - 4))
    assert "1 input(s) were truncated" in done.stderr
    assert "3 output(s) had not ended" in done.stderr
    (result,) = lmkiln.load(run).predict(["Her"], max_tokens=500)
    assert len(result["output"]) < 200  # It ends with the context.
    with pytest.raises(lmkiln.UserError, match="--key-field output"):
        lmkiln.load(run).predict(texts, key_field="output")
