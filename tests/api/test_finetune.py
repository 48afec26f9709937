import json
import random
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSeq2SeqLM
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GenerationConfig,
)

import lmkiln
from lmkiln import UserError
from lmkiln.run.folder import RunFolder
from lmkiln.run.samples import Samples

THINGS = "the bowl", "a blue jug", "seven cups"  # The base knows these words.
CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def pairs(count):
    things = random.Random(0).choices(THINGS, k=count)
    return [
        {"prompt": f"Pot {number}, {thing}", "completion": f"The potter fired {thing}"}
        for number, thing in enumerate(things)
    ]


def preferences(count):
    return [
        {"prompt": x["prompt"], "chosen": "Nobody dropped the bowl", "rejected": x["completion"]}
        for x in pairs(count)
    ]


def weights(folder):
    return load_file(folder / "model.safetensors")


def prompt_for(folder):
    turns = [{"role": "user", "content": "Pot 7, the bowl"}]
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(
        turns, add_generation_prompt=True, return_tensors="pt"
    )


def assert_adapter_equals_merged(run, peft=AutoPeftModelForCausalLM, stock=AutoModelForCausalLM):
    merged, adapted = stock.from_pretrained(run / "model"), peft.from_pretrained(run / "adapter")
    last = len(AutoTokenizer.from_pretrained(run / "adapter"))
    ids = torch.arange(last - 12, last)[None]
    inputs = {"input_ids": ids} | ({} if stock is AutoModelForCausalLM else {"labels": ids})
    torch.testing.assert_close(
        adapted(**inputs).logits, merged(**inputs).logits, rtol=1e-4, atol=1e-4
    )


@pytest.fixture(scope="module")
def base(trained_once):
    return trained_once("qwen3", "bpe").path / "model"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in pairs(200)))
    return path


@pytest.fixture(scope="module")
def tuned(base, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("lora") / "run"
    return lmkiln.finetune(base, data, out=out, lora=8, steps=60, batch_size=8)


def test_the_merged_model_has_learnt_and_equals_the_adapter_in_peft(tuned, base):
    assert tuned.summary["val_loss"] < tuned.summary["val_loss_before"] / 2
    before, after = weights(base), weights(tuned.path / "model")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "norm" not in name}
    assert_adapter_equals_merged(tuned.path)


def test_checkpoints_hold_no_frozen_weights_and_name_their_base(tuned, base):
    last = tuned.path / "checkpoints" / "step-60"
    stored = load_file(last / "rank-0.safetensors")
    shapes = {x.shape for x in weights(base).values() if x.ndim == 2}
    assert not shapes & {x.shape for x in stored.values()}
    recorded = json.loads((tuned.path / "base.json").read_text())["weights_hash"]
    assert recorded in (last / "state.json").read_text()


def test_a_checkpoint_loads_with_its_base(tuned, data):
    merged = lmkiln.load(tuned).evaluate(data)["loss"]
    best = tuned.path / "checkpoints" / f"step-{tuned.summary['best_step']}"
    assert lmkiln.load(best).evaluate(data)["loss"] == pytest.approx(merged, rel=1e-4)


@pytest.mark.parametrize("base_type", ["fp32", "bf16", "int8"])
def test_a_stopped_run_resumes_exactly(base, data, tmp_path, clock, outcome, base_type):
    settings = {"lora.base_type": base_type, "lora.tokens": base_type != "bf16"}
    flags = {"lora": 4, "steps": 8, "set": settings}
    lmkiln.finetune(base, data, out=tmp_path / "whole", **flags)
    clock.interrupt_at = 4
    with pytest.raises(KeyboardInterrupt):
        lmkiln.finetune(base, data, out=tmp_path / "stopped", **flags)
    lmkiln.finetune(base, data, out=tmp_path / "stopped", **flags)
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "whole")
    assert {x.dtype for x in weights(tmp_path / "whole/model").values()} == {torch.float32}


def test_a_changed_or_missing_base_is_refused_and_a_moved_one_serves(tuned, base, data, tmp_path):
    copy, run = shutil.copytree(base, tmp_path / "base"), tmp_path / "run"
    lmkiln.finetune(copy, data, out=run, lora=4, steps=2)
    moved = copy.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"no such model.*only an adapter"):
        lmkiln.finetune(copy, data, out=run, lora=4, steps=4)
    shutil.copytree(tuned.path / "model", copy)
    with pytest.raises(UserError, match="other weights"):
        lmkiln.finetune(copy, data, out=run, lora=4, steps=4)
    with pytest.raises(UserError, match="has changed"):
        lmkiln.load(run / "checkpoints" / "step-2")
    assert (run / "model").is_dir()
    assert lmkiln.finetune(moved, data, out=run, lora=4, steps=4).summary["steps"] == 4
    lmkiln.load(run / "checkpoints" / "step-4")
    assert_adapter_equals_merged(run)


def test_a_step_moves_the_end_tokens_logit_by_well_under_one(tuned):
    """Adam moves each weight by about its learning rate, and a hidden value is about 1."""
    plan = RunFolder(tuned.path).read().plan
    assert plan.optimizer.head_lr * plan.model.config["hidden_size"] < 0.5


def test_a_file_is_not_added_as_a_token(base, data, tmp_path):
    (listed := tmp_path / "tokens.txt").write_text("kiln\n")
    with pytest.raises(UserError, match="For a file of them, pass --vocab"):
        lmkiln.finetune(base, data, out=tmp_path / "run", steps=1, add_tokens=[str(listed)])


def test_it_stops_at_an_end_token_that_the_base_never_learnt(base, data, tmp_path):
    """As in published base models, the unused tokens have the same embedding."""
    tokenizer = AutoTokenizer.from_pretrained(base)
    added = tokenizer.add_tokens(
        ["<|im_start|>", "<|im_end|>", *(f"<|unused_{n}|>" for n in range(8))], special_tokens=True
    )
    tokenizer.chat_template = CHAT_ML
    tokenizer.save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.get_input_embeddings().weight.data[-added:] = 0
    model.get_output_embeddings().weight.data[-added:] = 0
    model.save_pretrained(tmp_path / "base")
    run = lmkiln.finetune(
        tmp_path / "base", data, out=tmp_path / "run", lora=8, steps=80, batch_size=8
    )
    prompt = prompt_for(run.path / "model")
    greedy = GenerationConfig.from_pretrained(
        run.path / "adapter", max_new_tokens=30, do_sample=False
    )
    for loaded in (
        AutoModelForCausalLM.from_pretrained(run.path / "model"),
        AutoPeftModelForCausalLM.from_pretrained(run.path / "adapter"),
    ):
        ids = loaded.generate(**prompt, generation_config=greedy)
        reply = tokenizer.decode(ids[0, prompt["input_ids"].size(1) :])
        assert reply in [f"The potter fired {thing}<|im_end|>" for thing in THINGS]


def test_an_adapter_with_added_tokens_loads_in_peft(base, tmp_path):
    draw = random.Random(0).choices
    words = "горшок", "глазурь", "печь", "чашка", "кувшин"
    texts = [" ".join(draw(words, k=60)) for _ in range(40)]
    run = lmkiln.finetune(base, texts, out=tmp_path / "run", lora=4, steps=5, vocab="char")
    sizes = [len(AutoTokenizer.from_pretrained(x)) for x in (base, run.path / "adapter")]
    assert sizes[1] == sizes[0] + len(set("".join(words)))
    assert_adapter_equals_merged(run.path)


def test_a_t5_is_tuned_with_lora(data, tmp_path):
    first = lmkiln.pretrain(data, out=tmp_path / "t5", recipe="seq2seq", steps=2)
    run = lmkiln.finetune(first, data, out=tmp_path / "run", lora=4, steps=10)
    assert run.summary["val_loss"] < run.summary["val_loss_before"]
    assert_adapter_equals_merged(run.path, AutoPeftModelForSeq2SeqLM, AutoModelForSeq2SeqLM)


def test_dpo_with_lora_starts_at_its_reference_and_resumes(tuned, tmp_path, clock, outcome):
    records = preferences(100)
    flags = {"lora": 4, "steps": 8}
    whole = lmkiln.finetune(tuned, records, out=tmp_path / "whole", **flags)
    assert whole.summary["val_loss_before"] == pytest.approx(0.6931, abs=1e-3)
    assert whole.summary["val_loss"] < 0.6
    clock.interrupt_at = 4
    with pytest.raises(KeyboardInterrupt):
        lmkiln.finetune(tuned, records, out=tmp_path / "stopped", **flags)
    lmkiln.finetune(tuned, records, out=tmp_path / "stopped", **flags)
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "whole")


@pytest.mark.parametrize(
    ("recipe", "rank", "shard"), [("sft", 4, False), ("sft", 4, True), ("dpo", 0, False)]
)
def test_two_ranks_learn_what_one_does(base, data, tmp_path, column, recipe, rank, shard):
    if recipe == "dpo":
        data = tmp_path / "preferences.jsonl"
        data.write_text("".join(json.dumps(record) + "\n" for record in preferences(100)))
    flags = {"lora": rank, "steps": 4, "batch_size": 8, "precision": "fp32"}
    lmkiln.finetune(base, data, out=tmp_path / "one", **flags)
    flags |= {"devices": 2, "set": {"train.shard": shard}}
    lmkiln.finetune(base, data, out=tmp_path / "two", **flags)
    assert column(tmp_path / "two") == pytest.approx(column(tmp_path / "one"), rel=1e-3)
    if rank:
        assert_adapter_equals_merged(tmp_path / "two")


def test_a_killed_lora_run_resumes_exactly(base, data, assert_resumes_exactly):
    flags = "--recipe", "finetune", "--from", base, "--lora", 4, "--save-every", 5
    assert_resumes_exactly(data, *flags, steps=40, killed_after=12)


def test_the_plan_says_whether_it_chose_lora(base, data, corpus, tmp_path, command, monkeypatch):
    def said(model, files, *flags):
        shown = command("plan", files, "--recipe", "finetune", "--from", model, *flags)
        return shown.stdout + shown.stderr

    assert "Tuning all weights, since the model is small" in said(base, data, "--epochs", 1)
    assert "The objective is causal" in said(base, corpus, "--epochs", 1)
    monkeypatch.setattr("lmkiln.planning.tuning.SMALL_MODEL", 1000)
    narrow = lmkiln.export(base, out=tmp_path / "bf16", outtype="bf16")
    chosen = said(narrow, data, "--epochs", 1)
    assert "The objective is sft" in chosen
    assert "LoRA of rank 16" in chosen
    assert "frozen ones in bf16" in chosen
    assert "LoRA" not in said(narrow, data, "--epochs", 1, "--lora", 0)


def test_minutes_leave_time_for_the_last_sample(base, data, tmp_path, clock, monkeypatch):
    show = Samples._show

    def slowly(*arguments):
        clock.now += 1
        show(*arguments)

    monkeypatch.setattr(Samples, "_show", slowly)
    lmkiln.finetune(base, data, out=tmp_path / "run", lora=4, minutes=0.1)
    assert clock.now == pytest.approx(6, abs=2 * clock.step_seconds)


def test_general_text_needs_no_recipe(base, data, corpus, tmp_path):
    run = lmkiln.finetune(base, data, out=tmp_path / "run", general=corpus, lora=4, steps=2)
    assert run.summary["val_general_loss"] != run.summary["val_general_loss_before"]


def test_lora_without_a_model_is_refused(corpus, tmp_path):
    with pytest.raises(UserError, match="--lora adapts a trained model"):
        lmkiln.pretrain(corpus, out=tmp_path / "run", lora=4, steps=2)
