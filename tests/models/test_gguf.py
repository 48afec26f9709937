"""Against llama.cpp's own programs."""

import io
import json
import struct
import subprocess

import gguf
import pytest
import sentencepiece
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.tokenization_utils_base import generate_merges

import lmkiln
from lmkiln.models.io.folder import save_model
from lmkiln.tokenizer.build import build_bpe, build_characters, build_unigram, build_words
from lmkiln.tokenizer.chat import with_chat_template_or_plain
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
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GEMMA = {
    "model_type": "gemma3_text",
    "num_key_value_heads": 2,
    "sliding_window": 4,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 24,
    "rope_theta": 50.0,
    "rope_local_base_freq": 5.0,
    "tie_word_embeddings": False,
}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def llama(program, tmp_path):
    def run(name, model, prompt, *flags, tries=30):
        (tmp_path / "prompt").write_bytes(prompt.encode())
        words = [program(f"llama-{name}"), "-m", model, "-f", tmp_path / "prompt", "--no-escape"]
        for _ in range(tries):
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
        {"config": {"model_type": "qwen2", "num_key_value_heads": 2}},
        {"config": {"model_type": "mistral", "num_key_value_heads": 2, "sliding_window": 32}},
        {"config": GEMMA},
        {"config": GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}},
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


def byte_level(text, pattern):
    """Its merges cross the pattern's splits, so that a wrong pattern gives other ids."""
    bpe = Tokenizer(models.BPE(ignore_merges=True))
    bpe.pre_tokenizer = to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=to_bytes.alphabet())
    bpe.train_from_iterator([*text.splitlines(keepends=True), *[TEXT] * 9], trainer)
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    bpe.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    bpe.decoder = decoders.ByteLevel()
    return bpe


def sentence_pieces(text, **options):
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.splitlines()),
        model_writer=written,
        model_type="bpe",
        vocab_size=2500,
        byte_fallback=True,
        character_coverage=0.98,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
        **options,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
    vocab = {pieces.id_to_piece(n): n for n in range(len(pieces))}
    scores = {piece: pieces.get_score(n) for piece, n in vocab.items()}
    return {"vocab": vocab, "merges": generate_merges(vocab, scores)}


def tokenizer_like(family, text):
    """A small one, put together by `transformers` as the family's own is."""
    if family in ("llama3", "tekken"):
        bpe = byte_level(text, TEKKEN if family == "tekken" else TikTokenConverter().pattern)
        names = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}
        return transformers.TokenizersBackend(tokenizer_object=bpe, add_bos_token=True, **names)
    if family == "qwen":
        model = json.loads(byte_level(text, ".").to_str())["model"]
        made = transformers.Qwen2Tokenizer(model["vocab"], list(map(tuple, model["merges"])))
        made.add_tokens(["<think>"])
        return made
    if family == "mistral":
        return transformers.LlamaTokenizer(**sentence_pieces(text), add_bos_token=True)
    symbols = ["\n", "\n\n", "<table>"]
    names = {"bos_piece": "<bos>", "eos_piece": "<eos>", "user_defined_symbols": symbols}
    made = transformers.GemmaTokenizer(**sentence_pieces(text, **names), add_bos_token=True)
    made.add_tokens([transformers.AddedToken(x, normalized=False) for x in [*symbols, "▁▁"]])
    return made


@pytest.mark.parametrize("family", ["llama3", "tekken", "qwen", "mistral", "gemma"])
def test_each_familys_kind_of_tokenizer_gives_the_same_ids(
    shared_data, random_model, llama, tmp_path, family
):
    files = "english/books/dracula.txt", "chinese/hongloumeng.txt"
    text = "".join((shared_data / x).read_text(encoding="utf-8")[:10_000] for x in files)
    stock = tokenizer_like(family, text)
    stock.save_pretrained(tmp_path / "tokenizer")
    tokenizer = load_tokenizer(str(tmp_path / "tokenizer"))
    save_model(tmp_path / "hf", random_model(len(tokenizer)), tokenizer)
    path = lmkiln.export(tmp_path / "hf", out=tmp_path, format="gguf")
    text = f"A <table> <think>{TEXT} 1234567 camelCase\n\n\n     x{text}"
    assert ids_of(llama, path, text) == stock.encode(text)


@pytest.mark.parametrize("family", ["llama3", "qwen", "gemma"])
def test_a_chat_by_the_plain_template_has_the_same_ids_and_one_bos(
    shared_data, random_model, llama, tmp_path, family
):
    text = (shared_data / "english/books/dracula.txt").read_text(encoding="utf-8")[:20_000]
    tokenizer_like(family, text).save_pretrained(tmp_path / "tokenizer")
    tokenizer = with_chat_template_or_plain(load_tokenizer(str(tmp_path / "tokenizer")))
    save_model(tmp_path / "hf", random_model(len(tokenizer), context=64), tokenizer)
    path = lmkiln.export(tmp_path / "hf", out=tmp_path, format="gguf")
    # The log may be cut short, but the prompt cache is always written: magic, version, count, ids.
    flags = "--jinja", "-cnv", "-st", "-t", "1", "-n", "1", "--prompt-cache", tmp_path / "cache"
    llama("completion", path, "Who is he?", *flags, "--prompt-cache-all", tries=1)
    cache = (tmp_path / "cache").read_bytes()
    (count,) = struct.unpack_from("<I", cache, 8)
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    turn = {"role": "user", "content": "Who is he?"}
    expected = stock.apply_chat_template([turn], add_generation_prompt=True)["input_ids"]
    assert list(struct.unpack_from(f"<{count}i", cache, 12)) == expected


def test_a_published_model_tokenizes_alike_chats_and_stops(hub, llama, shared_data, tmp_path):
    path = lmkiln.export(SMOLLM2, out=tmp_path, format="gguf")
    assert path.stat().st_size < 2.1 * 135e6  # Its weights came in 16 bits.
    text = (shared_data / "english/books/dracula.txt").read_text(encoding="utf-8")[:20_000] + TEXT
    assert ids_of(llama, path, text) == Tokenizer.from_pretrained(SMOLLM2).encode(text).ids
    question = "What is the capital of France?"
    chat = lmkiln.load(SMOLLM2).chat(temperature=0)
    reply = chat.send(question)
    assert "Paris" in reply
    assert chat.finish_reason == "stop"
    flags = "--jinja", "-cnv", "-st", "--temp", "0", "-t", "1", "-c", "256", "-n", "99"
    assert llama("completion", path, question, *flags).strip().endswith(f"\n{reply} [end of text]")


@pytest.mark.parametrize(
    ("outtype", "error"), [("f32", 0), ("f16", 2**-11), ("bf16", 2**-8), ("q8_0", 1 / 225)]
)
def test_each_type_holds_the_weights_and_runs(trained_once, llama, tmp_path, outtype, error):
    run = trained_once("qwen3", "bpe")
    path = lmkiln.export(run, out=tmp_path, format="gguf", outtype=outtype)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    stored = tensors["blk.0.ffn_down.weight"]
    assert stored.tensor_type.name.lower() == outtype
    assert tensors["output_norm.weight"].tensor_type.name == "F32"
    stock = transformers.AutoModelForCausalLM.from_pretrained(run.path / "model")
    weight = stock.model.layers[0].mlp.down_proj.weight.detach().numpy()
    values = gguf.dequantize(stored.data, stored.tensor_type)
    assert abs(values - weight).max() <= error * abs(weight).max()
    wanted = lmkiln.load(run).generate("Nobody fired the 青", max_tokens=2, temperature=0)
    assert greedy(llama, path, "Nobody fired the 青", 2) == wanted


def test_the_file_has_the_template_and_stops_at_every_stop_token(random_model, llama, tmp_path):
    template = "{% for m in messages %}{{ m.content }}<over>{% endfor %}"
    tokenizer = build_characters(["abc"], None).with_special(["<over>", "<out>"])
    tokenizer = tokenizer.with_chat_template(template).with_stop_ids([tokenizer.special["<out>"]])
    for number, stop in enumerate(["<|endoftext|>", "<over>", "<out>"]):
        model = random_model(len(tokenizer), tied=False)
        with torch.no_grad():
            model.backbone.embedding.weight[:, 0] = 1000
            model.backbone.norm.weight[0] = 1
            model.head.output.weight[tokenizer.special[stop], 0] = 100
        save_model(tmp_path / f"{number}", model, tokenizer)
        path = lmkiln.export(tmp_path / f"{number}", out=tmp_path / f"{number}.gguf", format="gguf")
        assert greedy(llama, path, "abc", 5).strip() == "abc [end of text]"
    assert gguf.GGUFReader(path).fields["tokenizer.chat_template"].contents() == template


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
    for format, outtype, message in [("gguf", "q4", "one of f32"), ("hf", "q8_0", "--format gguf")]:
        with pytest.raises(lmkiln.UserError, match=message):
            lmkiln.export(trained, out=tmp_path / "n", format=format, outtype=outtype)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["years"]
