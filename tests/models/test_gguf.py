"""Against llama.cpp's own programs."""

import json
import subprocess

import pytest
import torch

import lmkiln
from lmkiln.models.io.folder import save_model
from lmkiln.tokenizer.build import build_bpe, build_characters, build_unigram, build_words
from lmkiln.tokenizer.extend import with_tokens
from lmkiln.tokenizer.lists import number_list
from lmkiln.tokenizer.load import load_tokenizer

TEXT = "  It's 1984, and we'LL see:\n\n\tcafé ½ 😀!  却说宝玉，见了青花瓷。\n x  y <|pad|>"
ROPE_SCALING = {
    "rope_type": "llama3",
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}


@pytest.fixture
def llama(program, tmp_path):
    def run(name, model, prompt, *flags):
        (tmp_path / "prompt").write_bytes(prompt.encode())
        words = [program(f"llama-{name}"), "-m", model, "-f", tmp_path / "prompt", "--no-escape"]
        for _ in range(10):
            done = subprocess.run([*words, *flags], capture_output=True, stdin=subprocess.DEVNULL)
            assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
            # A thread prints the text and then the timings, and the program does not wait for it.
            if name != "completion" or b"total time" in done.stderr:
                break
        return done.stdout.decode(errors="replace")

    return run


def ids_of(llama, path, text):
    return json.loads(llama("tokenize", path, text, "--ids", "--no-parse-special"))


def greedy(llama, path, prompt, count):
    flags = "--temp", "0", "-no-cnv", "-t", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32"
    return llama("completion", path, prompt, "-n", str(count), *flags).removesuffix("\n\n")


def test_a_trained_model_writes_the_same_text(trained, llama, command, tmp_path):
    command("export", trained.path, "--format", "gguf", "--out", path := tmp_path / "m.gguf")
    prompt = "Nobody fired the 青"
    wanted = lmkiln.load(trained).generate(prompt, max_tokens=10, temperature=0)
    assert greedy(llama, path, prompt, 10) == wanted


@pytest.mark.parametrize(
    "settings",
    [
        {"family": "qwen3", "config": {"model_type": "qwen3", "num_key_value_heads": 2}},
        {"family": "qwen3", "tied": True},
        {"family": "gpt2", "feed_forward": 48},
        {"family": "gpt2", "tied": False},
        {"family": "llama"},
        {
            "config": {
                "model_type": "llama",
                "rope_scaling": ROPE_SCALING | {"original_max_position_embeddings": 16},
            }
        },
    ],
    ids=str,
)
def test_every_weight_reaches_its_place(random_model, llama, tmp_path, settings):
    tokenizer = build_characters([TEXT, "abcdefghijklmnopqrstuvwxyz"], None)
    model = random_model(len(tokenizer) + 5, context=64, **settings)
    scaled = "backbone.blocks", "backbone.positions"
    with torch.no_grad():
        for name, weight in model.named_parameters():  # So that the context decides each token.
            weight *= 3 if name.startswith(scaled) and weight.ndim == 2 else 1
            weight *= 0.1 if name.endswith("bias") else 1
        model.head.output.weight[:3] = 0  # The special tokens'.
    save_model(tmp_path / "hf", model, tokenizer)
    path = lmkiln.export(tmp_path / "hf", out=tmp_path / "m.gguf", format="gguf")
    wanted = lmkiln.load(tmp_path / "hf").generate("see 宝玉", max_tokens=20, temperature=0)
    assert len(set(wanted[6:])) > 3
    assert greedy(llama, path, "see 宝玉", 20) == wanted


@pytest.mark.parametrize("kind", ["bpe", "added", "char", "gpt2"])
def test_english_and_chinese_get_the_same_ids(
    shared_data, random_model, llama, request, tmp_path, kind
):
    files = "english/books/dracula.txt", "chinese/hongloumeng.txt", "chinese/sanguo_yanyi.txt"
    text = "".join((shared_data / x).read_text(encoding="utf-8")[:20_000] for x in files) + TEXT
    if kind == "gpt2":
        request.getfixturevalue("hub")
        tokenizer = load_tokenizer("distilbert/distilgpt2")
    else:
        tokenizer = build_characters([text], None) if kind == "char" else build_bpe([text], 3000)
    if kind == "added":
        tokenizer = with_tokens(tokenizer, ["Count Dracula", "宝玉"])
    save_model(tmp_path / "hf", random_model(len(tokenizer)), tokenizer)
    path = lmkiln.export(tmp_path / "hf", out=tmp_path, format="gguf")
    assert ids_of(llama, path, text) == tokenizer.encode(text)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda text: build_words([text.split()], None, None), "whole words"),
        (lambda text: build_unigram([text], 300), "Unigram tokenizer"),
        (lambda text: build_characters([text + "▁"], None), "for itself"),
        (lambda text: number_list(9, True), "has none"),
    ],
)
def test_a_vocabulary_that_does_not_fit_is_refused(random_model, prose, tmp_path, build, reason):
    tokenizer = build(prose(200))
    save_model(tmp_path / "hf", random_model(len(tokenizer)), tokenizer)
    with pytest.raises(lmkiln.UserError, match=f"GGUF cannot hold this tokenizer.*{reason}"):
        lmkiln.export(tmp_path / "hf", out=tmp_path / "new/m.gguf", format="gguf")
    assert not (tmp_path / "new").exists()


def test_other_mistakes_are_refused(uniasm, trained, tmp_path):
    (tmp_path / "m.gguf").write_text("years")
    for model, out, format, message in [
        (uniasm[0], "n.gguf", "gguf", "is for decoders"),
        (trained, "m.gguf", "gguf", "already exists"),
        (trained, "n.gguf", "hf", "Pass --format gguf"),
        (trained, "n", "onnx", "expected hf or gguf"),
    ]:
        with pytest.raises(lmkiln.UserError, match=message):
            lmkiln.export(model, out=tmp_path / out, format=format)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["years"]
