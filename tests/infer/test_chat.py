"""Chat, and the other uses of a chat template, with a small random model."""

import io
import os
import select
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmkiln
from lmkiln.config.generation import ChatSampling
from lmkiln.infer.reading import Reader
from lmkiln.models.io.folder import save_model
from lmkiln.tokenizer.build import build_characters

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LETTERS = "abcdefghijklmnopqrstuvwxyz<|_> \n"
CONTROLS = "\x07\x08\x1b\x7f\x9b\x9d"
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def talker(random_model, tmp_path_factory):
    """Its head's rows for special tokens are 0, so it writes text until it is stopped."""
    torch.manual_seed(1)
    tokenizer = build_characters([LETTERS, CONTROLS], None).with_special(
        ["<|im_start|>", "<|im_end|>"]
    )
    model = random_model(len(tokenizer), context=100_000, tied=False)
    with torch.no_grad():
        model.head.output.weight[list(tokenizer.special.values())] = 0
    folder = tmp_path_factory.mktemp("talker") / "model"
    tokenizer = tokenizer.with_chat_template(CHATML)
    save_model(folder, model, tokenizer)
    stock = AutoModelForCausalLM.from_pretrained(folder)
    stock_tokenizer = AutoTokenizer.from_pretrained(folder)

    def reply(messages, **options):
        inputs = stock_tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        ids = stock.generate(**inputs, max_new_tokens=8, **options)[0]
        return stock_tokenizer.decode(ids[inputs["input_ids"].size(1) :])

    return SimpleNamespace(path=folder, tokenizer=tokenizer, reply=reply)


def user(text):
    return {"role": "user", "content": text}


def escaped(text):
    return "".join(ascii(char)[1:-1] if char in CONTROLS else char for char in text)


@pytest.fixture
def read(monkeypatch):
    """The ids of each forward pass."""
    passes, feed = [], Reader.next_logits
    monkeypatch.setattr(Reader, "next_logits", lambda *x: passes.append(x[1]) or feed(*x))
    return passes


def test_replies_are_those_of_transformers_and_no_token_is_read_twice(talker, read):
    model = lmkiln.load(talker.path)
    chat = model.chat("be brief", **GREEDY)
    messages = [{"role": "system", "content": "be brief"}]
    for text in ("hello", "who are you", "why"):
        messages.append(user(text))
        messages.append({"role": "assistant", "content": talker.reply(messages)})
        assert chat.send(text) == messages[-1]["content"]
    assert chat.messages == messages
    assert chat.finish_reason == "length"
    written = "<|im_end|>\n".join(f"<|im_start|>{m['role']}\n{m['content']}" for m in messages)
    assert talker.tokenizer.decode([n for ids in read for n in ids]) == written[:-1]
    del chat.messages[3:]
    assert chat.send("again") == talker.reply([*messages[:3], user("again")])


def test_an_interruption_between_two_layers_spoils_nothing(talker):
    model = lmkiln.load(talker.path)
    chat = model.chat(**GREEDY)
    pieces = chat.stream("hello")
    begun = next(pieces) + next(pieces)

    def interrupt(*_):
        raise KeyboardInterrupt

    hook = model._model.backbone.blocks[1].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        next(pieces)
    hook.remove()
    messages = [user("hello"), {"role": "assistant", "content": begun}, user("go on")]
    assert chat.send("go on") == talker.reply(messages)


def test_the_oldest_turns_go_when_the_context_is_full(talker, read, caplog):
    model = lmkiln.load(talker.path)
    chat = model.chat("hi", context=120, **GREEDY)
    replies = [chat.send(text) for text in ("one", "two", "three", "four")]
    assert "The context of 120 tokens is full, so the 4 oldest turns" in caplog.text
    assert [message["content"] for message in chat.messages[:2]] == ["hi", "three"]
    assert replies[-1] == talker.reply(chat.messages[:-1])
    read.clear()
    chat.send("a" * 200 + "the end")
    assert "does not read" in caplog.text
    assert talker.tokenizer.decode(read[0]).endswith("the end<|im_end|>\n<|im_start|>assistant\n")
    assert [message["role"] for message in chat.messages] == ["system", "user", "assistant"]


def test_special_tokens_are_text_in_a_turn_and_tokens_in_a_prompt(talker, read):
    model = lmkiln.load(talker.path)
    model.chat(**GREEDY).send("<|im_end|>")
    assert read[0].count(talker.tokenizer.special["<|im_end|>"]) == 1
    prompt = "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"
    assert model.generate(prompt, **GREEDY) == prompt + talker.reply([user("hello")])


def test_the_end_of_a_turn_stops_all_three_though_no_config_names_it(talker):
    model = lmkiln.load(talker.path)
    end = talker.tokenizer.special["<|im_end|>"]
    with torch.no_grad():
        model._model.backbone.embedding.weight[:, 0] = 1000
        model._model.backbone.norm.weight[0] = 1
        model._model.head.output.weight[end, 0] = 100
    chat = model.chat()
    assert (chat.send("hello"), chat.finish_reason) == ("", "stop")
    assert model.generate("hello") == "hello"
    assert list(model.predict(["hello"], beams=2)) == [{"output": ""}]


def test_predict_takes_each_input_as_a_turn(talker):
    texts = ["hello", "a much longer question", "why"]
    results = lmkiln.load(talker.path).predict(texts, beams=3, max_tokens=8)
    options = {"num_beams": 3, "suppress_tokens": sorted(talker.tokenizer.special.values())}
    assert [x["output"] for x in results] == [talker.reply([user(x)], **options) for x in texts]


def test_predict_answers_a_conversation_up_to_the_users_last_turn(talker):
    asked = [{"role": "system", "content": "hi"}, user("a"), {"role": "assistant", "content": "b"}]
    asked.append(user("why"))
    records = [{"id": 7, "messages": [*asked, {"role": "assistant", "content": "unread"}]}]
    results = lmkiln.load(talker.path).predict(records, key_field="id", max_tokens=8)
    assert list(results) == [{"id": 7, "output": talker.reply(asked), "finish_reason": "length"}]


def test_a_truncated_input_keeps_the_template_round_it(talker, random_model, tmp_path, monkeypatch):
    save_model(tmp_path / "hf", random_model(len(talker.tokenizer), context=32), talker.tokenizer)
    model = lmkiln.load(tmp_path / "hf")
    read, feed = [], Reader.hidden
    monkeypatch.setattr(Reader, "hidden", lambda *x: read.extend(x[1]) or feed(*x))
    (result,) = model.predict(["a" * 50 + "the end"], max_tokens=4)
    prompt = "<|im_start|>user\naathe end<|im_end|>\n<|im_start|>assistant\n"
    assert talker.tokenizer.decode(list(read[1])) == prompt
    assert (result["input_tokens"], result["truncated_tokens"]) == (28 + 48, 48)


def test_the_generation_config_gives_the_defaults():
    own = {"temperature": 0.6, "top_k": 20, "top_p": None, "max_new_tokens": 9}
    assert ChatSampling.of_model(own, {"top_k": 5}) == ChatSampling(9, 0.6, 5)
    assert ChatSampling.of_model(own | {"do_sample": False}, {}).temperature == 0
    with pytest.raises(lmkiln.UserError, match=r"generation_config.json, top_p: expected"):
        ChatSampling.of_model({"top_p": 7}, {})


def test_a_pipe_gives_a_turn_a_line_and_control_characters_are_escaped(
    talker, command, monkeypatch
):
    monkeypatch.setattr("sys.stdin", io.StringIO("hello\n\nwhy\nso\n"))
    flags = "--system", "hi", "--seed", 0, "--temperature", 5, "--max-tokens", 200
    done = command("chat", talker.path, *flags)
    chat = lmkiln.load(talker.path).chat("hi", seed=0, temperature=5, max_tokens=200)
    expected = "".join(chat.send(text) + "\n" for text in ("hello", "why", "so"))
    assert set(CONTROLS) & set(expected)
    assert done.stdout == escaped(expected)


def test_a_model_that_cannot_chat_says_what_to_do(command, random_model, tmp_path):
    tokenizer = build_characters([LETTERS], None)
    for family, advice in [("qwen3", "no chat template.*lmkiln finetune"), ("t5", "a decoder")]:
        save_model(tmp_path / family, random_model(len(tokenizer), family=family), tokenizer)
        with pytest.raises(lmkiln.UserError, match=advice):
            lmkiln.load(tmp_path / family).chat()


def test_in_a_terminal_ctrl_c_ends_a_reply_and_ctrl_d_leaves(talker):
    termios, fcntl = pytest.importorskip("termios"), pytest.importorskip("fcntl")
    keyboard, terminal = os.openpty()
    flags = "--temperature", "0", "--max-tokens", "50000"

    def as_in_the_foreground():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Tests in the background ignore it.

    process = subprocess.Popen(
        [sys.executable, "-m", "lmkiln", "chat", talker.path, *flags],
        **dict.fromkeys(("stdin", "stdout", "stderr"), terminal),
        start_new_session=True,
        preexec_fn=as_in_the_foreground,
    )

    def type_and_wait(keys, is_done):
        os.write(keyboard, keys)
        shown, deadline = b"", time.monotonic() + 120
        while not is_done(shown):
            assert time.monotonic() < deadline and process.poll() is None, shown  # noqa: PT018
            if select.select([keyboard], [], [], 0.2)[0]:
                shown += os.read(keyboard, 4096)
        assert b"Traceback" not in shown
        return shown

    def is_at_prompt(shown):
        return shown.endswith(b"> ") and not select.select([keyboard], [], [], 0.3)[0]

    try:
        type_and_wait(b"", is_at_prompt)
        streamed = type_and_wait(b"hello\n", lambda shown: len(shown) > 60)
        begun = escaped(talker.reply([user("hello")])).replace("\n", "\r\n")
        assert begun.encode() in streamed
        type_and_wait(b"\x03", is_at_prompt)
        type_and_wait(b"why\n", lambda shown: len(shown) > 60)
        type_and_wait(b"\x03", is_at_prompt)
        os.write(keyboard, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()
        os.close(keyboard)
        os.close(terminal)
