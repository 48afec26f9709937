import json
import math
import random
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import lmkiln
from lmkiln.config.recipe import Recipe
from lmkiln.data.schemas.conversations import Conversations, Preferences
from lmkiln.data.truncation import truncated
from lmkiln.objectives.ordered import Ordered
from lmkiln.objectives.tuning.batches import StoredConversations
from lmkiln.objectives.tuning.dpo import DpoTask
from lmkiln.objectives.tuning.reference import reply_log_probs
from lmkiln.objectives.tuning.sft import SftTask
from lmkiln.run.saved_model import find_model
from lmkiln.tokenizer.chat import ChatTemplate, with_chat_template_or_plain

CPU = torch.device("cpu")
COLOURS = "red", "green", "blue"
# TRL learns all that follows the prompt, so no line end comes after the end token here.
CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def turn(role, content):
    return {"role": role, "content": content}


def questions(count):
    choose = random.Random(0).choice
    return [
        {
            "question": f"Glaze pot {number} {(colour := choose(COLOURS))}",
            "answer": f"It is {colour}",
        }
        for number in range(count)
    ]


def preferences(count):
    return [
        {"prompt": x["question"], "chosen": x["answer"], "rejected": "Nobody dropped the bowl"}
        for x in questions(count)
    ]


@pytest.fixture(scope="module")
def base(trained_once):
    """One of lmkiln's own, which has no chat template."""
    return trained_once("qwen3", "bpe")


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    records = [{"ticket": x["question"], "reply": x["answer"]} for x in questions(200)]
    return lmkiln.pretrain(
        records,
        out=tmp_path_factory.mktemp("tuned") / "run",
        recipe="sft",
        from_=base,
        input_field="ticket",
        output_field="reply",
        steps=50,
        batch_size=8,
        lr=0.02,
    )


@pytest.fixture(scope="module")
def chat_model(hub, tmp_path_factory):
    """A random Llama with a published tokenizer."""
    folder = tmp_path_factory.mktemp("chat")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = CHAT_ML
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.3,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def whole_batch(schema, records, saved):
    recipe = replace(Recipe(), data=replace(Recipe().data, held_out=0))
    split = schema.open(records, None, recipe).store(saved.tokenizer).splits["train"]
    return StoredConversations(split, schema.sides).batch(np.arange(len(records)), 512)


def trl_loss(trainer_class, config_class, folder, records, model, **arguments):
    settings = config_class(
        folder / "trl", use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[]
    )
    trainer = trainer_class(
        model=model,
        args=settings,
        train_dataset=Dataset.from_list(records),
        processing_class=AutoTokenizer.from_pretrained(folder),
        **arguments,
    )
    loss = trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    return loss


def assert_same_gradients(ours, theirs):
    gradients = {ours.stored_name(name): x.grad for name, x in ours.named_parameters()}
    views = ours.hf_views(gradients)
    for name, weight in theirs.named_parameters():
        torch.testing.assert_close(views[name], weight.grad, rtol=1e-4, atol=1e-5)


def test_sft_has_the_loss_and_gradients_of_trl(chat_model):
    prompts = [
        [turn("system", "Be brief."), turn("user", "Is it hot?")],
        [turn("user", "Hello"), turn("assistant", "Hello to you."), turn("user", "青花?")],
        [turn("user", "Count.")],
    ]
    replies = "Yes.", "Blue and white, under a glaze.", "1 2 3"
    records = [
        {"prompt": prompt, "completion": [turn("assistant", reply)]}
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    theirs = AutoModelForCausalLM.from_pretrained(chat_model)
    expected = trl_loss(SFTTrainer, SFTConfig, chat_model, records, theirs)
    saved = find_model(chat_model)
    ours, batch = saved.build(), whole_batch(Conversations(), records, saved)
    loss = SftTask().forward(ours, batch, CPU).losses["targets"] / len(batch.targets)
    loss.backward()
    torch.testing.assert_close(loss, expected)
    assert_same_gradients(ours, theirs)
    scores = lmkiln.load(chat_model).evaluate(records)
    assert scores["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert scores["perplexity"] == pytest.approx(math.exp(expected.item()), rel=1e-4)


def test_dpo_has_the_loss_and_gradients_of_trl(chat_model, tmp_path):
    records = [
        {
            "prompt": [turn("user", x["prompt"])],
            "chosen": [turn("assistant", x["chosen"])],
            "rejected": [turn("assistant", x["rejected"])],
        }
        for x in preferences(3)
    ]
    theirs, reference = (AutoModelForCausalLM.from_pretrained(chat_model) for _ in range(2))
    for weight in theirs.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path)
    expected = trl_loss(DPOTrainer, DPOConfig, chat_model, records, theirs, ref_model=reference)
    saved = find_model(chat_model)
    batch, ours = whole_batch(Preferences(), records, saved), find_model(tmp_path).build()
    task = DpoTask(0.1, reply_log_probs(saved.build(), batch, CPU).detach())
    loss = task.forward(ours, batch, CPU).losses["pairs"] / len(records)
    loss.backward()
    torch.testing.assert_close(loss, expected)
    assert_same_gradients(ours, theirs)


def test_the_tuned_model_stops_in_transformers(tuned):
    tokenizer = AutoTokenizer.from_pretrained(tuned.path / "model")
    model = AutoModelForCausalLM.from_pretrained(tuned.path / "model")
    prompt = tokenizer.apply_chat_template(
        [turn("user", "Glaze pot 7 red")], add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**prompt, max_new_tokens=30, do_sample=False)[0]
    reply = tokenizer.decode(ids[prompt["input_ids"].size(1) :])
    assert reply in [f"It is {colour}<|endoftext|>" for colour in COLOURS]


def test_the_report_has_replies_before_and_after(tuned):
    samples = json.loads((tuned.path / "history.json").read_text())["samples"]
    assert [step for step, _ in samples] == [0, 50]
    assert "→ It is" in samples[1][1]
    assert "→ It is" not in samples[0][1]
    assert "Before training" in (tuned.path / "report.html").read_text()


def test_the_model_remembers_its_fields_and_is_scored_by_the_schema(tuned, corpus):
    model = lmkiln.load(tuned)
    records = [{"ticket": "Glaze pot 900 red", "reply": "It is red"}]
    assert model.evaluate(records)["loss"] < tuned.summary["val_loss_before"] / 4
    assert next(model.predict(records))["output"].startswith("It is")
    talk = [{"messages": [turn("user", records[0]["ticket"]), turn("assistant", "Unread")]}]
    assert list(model.predict(talk)) == list(model.predict(records))
    assert "bits_per_byte" in model.evaluate(corpus)


@pytest.mark.parametrize(
    ("messages", "context", "kept"),
    [
        (
            ["Be brief.", "one " * 30, "Old reply", "Second", "Kept", "Third", "Last"],
            40,
            "system\nBe brief.|user\nSecond|assistant\nKept|user\nThird|assistant\nLast|",
        ),
        (
            ["Hi", "a " + "b " * 50 + "c", "The whole answer"],
            32,
            "system\nHi|user\na" + " b" * 14 + " c|assistant\nThe whole answer|",
        ),
        (["Hi", "a", "b " * 50], 55, "system\nHi|user\na|assistant\n" + "b " * 41 + "b"),
    ],
)
def test_truncation_keeps_the_answer(chat_model, messages, context, kept):
    tokenizer = find_model(chat_model).tokenizer
    roles = ["system", *["user", "assistant"] * 3]
    whole = ChatTemplate(tokenizer).encode_batch([list(map(turn, roles, messages))])
    ((ids, learnt, _),) = truncated(whole, context)
    text = tokenizer.decode(ids.tolist()).replace("<|im_start|>", "").replace("<|im_end|>", "|")
    assert text == kept
    assert len(ids) <= context + 1
    last_reply = kept.rpartition("assistant\n")[2].replace("|", "<|im_end|>")
    assert tokenizer.decode(ids[learnt].tolist()).endswith(last_reply)


def test_a_prepared_store_trains_and_truncation_is_told(base, tmp_path, command):
    records = [*questions(60), {"question": "Glaze it " * 60, "answer": "It is red"}]
    data, store = tmp_path / "a.json", tmp_path / "store"
    data.write_text(json.dumps(records))
    no_split = "--set", "data.held_out=0"
    command("prepare", data, "--recipe", "sft", "--from", base.path, "--out", store, *no_split)
    flags = "--recipe", "sft", "--from", base.path, "--steps", 2, "--context", 64
    said = command("train", store, *flags, "--out", tmp_path / "run").stderr
    assert "1 example(s), 1.6%, to the context of 64 tokens; 0 of them" in " ".join(said.split())


def test_validation_holds_out_whole_prompts_under_a_long_system_prompt(base, prose):
    records = [
        {"system": prose(30), "question": x["question"], "answer": f"{x['answer']}, take {take}"}
        for x in questions(100)
        for take in range(3)
    ]
    dataset = Conversations().open(records, None, Recipe())
    parts = list(zip(dataset.stats.split.parts(), range(len(records)), strict=False))
    held = [number for part, number in parts if part == "validation"]
    assert held
    assert len(held) == 3 * len({number // 3 for number in held})
    assert not dataset.stats.split.dropped


def test_inspect_marks_what_is_learnt(base, tmp_path, command):
    (tmp_path / "a.csv").write_text("question,answer\nIs it hot?,Yes\nIs it cold?,No\n")
    shown = command("inspect", tmp_path / "a.csv", "--from", base.path).stdout
    assert "<|endoftext|>User:\nIs it hot?\n\nAssistant:\n⟦Yes<|endoftext|>⟧" in shown
    found = lmkiln.inspect(tmp_path / "a.csv", from_=base)
    assert found["learnt_tokens"] == sum(
        len(find_model(base).tokenizer.encode(reply)) + 1 for reply in ("Yes", "No")
    )


def test_dpo_pays_only_for_its_budget_and_resumes_exactly(tuned, tmp_path, clock, outcome):
    def train(name, steps=12):
        flags = {"recipe": "dpo", "from_": tuned, "batch_size": 4, "steps": steps}
        return lmkiln.pretrain(preferences(300), out=tmp_path / name, **flags)

    def known(name):
        return int(load_file(tmp_path / name / "reference.safetensors")["train"].isfinite().sum())

    summary = train("whole").summary
    assert summary["val_loss_before"] == pytest.approx(math.log(2), abs=0.01)
    assert summary["val_loss"] < 0.6
    assert summary["val_reward_accuracy"] == 1
    assert summary["val_reward_margin"] > 0
    assert known("whole") == 2 * 12 * 4
    clock.interrupt_at = 5
    with pytest.raises(KeyboardInterrupt):
        train("killed")
    train("killed")
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "whole")
    train("whole", steps=20)
    assert known("whole") == 2 * 20 * 4
    assert lmkiln.load(tmp_path / "whole").evaluate(preferences(9))["accuracy"] == 1


@pytest.mark.parametrize("recipe", ["sft", "causal"])
def test_general_text_limits_forgetting(base, corpus, tmp_path, recipe):
    data = questions(200) if recipe == "sft" else [" ".join(x.values()) for x in questions(400)]

    def train(weight):
        flags = {"recipe": recipe, "from_": base, "steps": 20, "batch_size": 4, "lr": 0.02}
        flags |= {"general": corpus, "set": {"general.weight": weight}}
        return lmkiln.pretrain(data, out=tmp_path / str(weight), **flags)

    scored, mixed = train(0).summary, train(0.5).summary
    before = scored["val_general_loss_before"]
    assert mixed["val_general_loss_before"] == before
    assert mixed["val_loss_before"] == scored["val_loss_before"]
    assert mixed["val_general_loss"] - before < (scored["val_general_loss"] - before) / 2
    assert f"{before:.4f} → " in (tmp_path / "0" / "report.html").read_text()


def test_general_text_that_is_conversations_gets_advice_that_applies(base, tmp_path):
    (general := tmp_path / "more.jsonl").write_text('{"prompt": "Hot?", "completion": "Yes."}\n')
    flags = {"recipe": "sft", "from_": base, "steps": 1, "general": general}
    with pytest.raises(lmkiln.UserError, match="give them as more data") as raised:
        lmkiln.pretrain(questions(20), out=tmp_path / "run", **flags)
    assert "--text-field" not in str(raised.value)


def test_holding_out_one_of_two_prompts_is_told(base, tmp_path, capsys):
    prompts = "Write a poem.", "Tell a joke."
    data = [{"prompt": prompts[n % 2], "completion": f"Thing {n} here."} for n in range(40)]
    lmkiln.prepare(data, out=tmp_path / "store", recipe="sft", from_=base)
    assert "20 of 40 examples are held out" in capsys.readouterr().err


def test_a_t5_learns_from_conversations(tmp_path):
    records = [
        {"messages": [turn("user", x["question"]), turn("assistant", x["answer"])]}
        for x in questions(100)
    ]
    run = lmkiln.pretrain(records, out=tmp_path / "run", recipe="seq2seq", steps=40)
    assert next(lmkiln.load(run).predict(records[:1]))["output"].startswith("It is")
    assert lmkiln.load(run).evaluate(records[:5])["rows"] == 5


def test_a_record_that_the_template_refuses_is_named_or_skipped(base):
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
    tokenizer = find_model(base).tokenizer.with_chat_template(refusing + CHAT_ML)
    records = [{"system": "Be brief" * (n == 1), **x} for n, x in enumerate(questions(3))]

    def store(skip_bad):
        recipe = Recipe(data=replace(Recipe().data, held_out=0, skip_bad=skip_bad))
        return Conversations().open(records, None, recipe).store(tokenizer)

    with pytest.raises(lmkiln.UserError, match=r"line 2: .* No system"):
        store(skip_bad=False)
    assert store(skip_bad=True).splits["train"].documents == 2


def test_weighted_sources_have_their_fractions_of_the_examples(base, tmp_path):
    for name, count in ("few", 10), ("many", 90):
        records = [{"question": f"{name} {n}", "answer": name} for n in range(count)]
        (tmp_path / f"{name}.json").write_text(json.dumps(records))
    recipe = Recipe(data=replace(Recipe().data, held_out=0, weights=(1.0, 1.0)))
    dataset = Conversations().open([tmp_path / "few.json", tmp_path / "many.json"], None, recipe)
    store = dataset.store(with_chat_template_or_plain(find_model(base).tokenizer))
    stored = StoredConversations(store.splits["train"], Conversations.sides)
    batch = Ordered.for_training(stored, 64, 0, store.weights).batch(range(40))
    assert store.tokenizer.decode(batch.targets.tolist()).count("few<|endoftext|>") == 20


def test_the_plain_template_chats_and_stops_in_llama_cpp(tuned, tmp_path, program):
    path = lmkiln.export(tuned, out=tmp_path / "tuned.gguf", format="gguf")
    flags = [
        "--jinja",
        "-cnv",
        "-st",
        "-p",
        "Glaze pot 7 red",
        "-n",
        "30",
        "--temp",
        "0",
        "-t",
        "1",
    ]
    words = [program("llama-completion"), "-m", path, *flags, "--no-display-prompt"]
    for _ in range(30):  # The program does not always wait for the thread that prints.
        done = subprocess.run(words, capture_output=True, stdin=subprocess.DEVNULL, check=True)
        if b"total time" in done.stderr:
            break
    reply = lmkiln.load(tuned).chat(temperature=0).send("Glaze pot 7 red")
    assert done.stdout.decode().strip() == f"{reply} [end of text]"
