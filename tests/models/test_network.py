"""`--model`: a network of the user's own, trained and used as a built-in decoder is."""

import json
import math
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_model
from torch import nn
from torch.nn import functional as F
from transformers import PreTrainedTokenizerFast

import lmkiln
from lmkiln.config.recipe import ModelSettings
from lmkiln.models.network.model import described
from lmkiln.models.packed import Packed
from lmkiln.models.table import build_model, config_from_hf
from lmkiln.planning.architecture import Architecture
from lmkiln.train.optim.parameters import parameter_kinds

EXAMPLE = Path(__file__).parents[2] / "examples/decoder.py"
SOURCE = """
import torch
from torch import nn
from layers import WIDTH


class GPT(nn.Module):
    def __init__(self, vocab_size, context):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, WIDTH)
        self.places = nn.Embedding(context, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.scale = nn.Parameter(torch.ones(1))
        self.lm_head = nn.Linear(WIDTH, vocab_size)
        self.register_buffer("mask", torch.ones(context, context).triu(1).bool())
        self.register_buffer("version", torch.tensor(3))

    def forward(self, ids):
        length = ids.size(1)
        x = self.tokens(ids) + self.places.weight[:length]
        for block in self.blocks:
            x = block(x, self.mask[:length, :length])
        return self.lm_head(x * self.scale)
"""
DEPENDING_ON_VALUES = """    static_graph = True
    def forward(self, ids):
        ids.max().item()"""
FLAGS = {"steps": 60, "context": 32, "batch_size": 8, "precision": "fp32", "device": "cpu"}


def written(folder, source=SOURCE):
    (folder / "layers.py").write_text("WIDTH = 32\n")
    (folder / "mine.py").write_text(source)
    return f"{folder / 'mine.py'}:GPT"


@pytest.fixture(scope="module")
def own(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("own")
    code = written(folder)
    return lmkiln.pretrain(corpus, out=folder / "run", model=code, **FLAGS), code


class Mean(nn.Module):
    """Each position has the mean of the embeddings so far."""

    def __init__(self, vocab_size, context, ending="plain"):
        super().__init__()
        self.ending = ending
        self.tokens = nn.Embedding(vocab_size, 16)
        self.mix = nn.Linear(16, 16)
        self.across = nn.Parameter(torch.rand(context, context))
        self.head = nn.Linear(16, vocab_size + 3 * (ending == "spare"), bias=False)
        if ending == "tied":
            self.head.weight = self.tokens.weight

    def forward(self, ids):
        x = self.head.weight[ids] if self.ending == "read" else self.tokens(ids)
        length = None if self.ending == "fixed" else ids.size(1)
        x = self.mix(self.across.tril()[:length, :length] @ x / 8).tanh()
        if self.ending == "product":
            return x @ self.tokens.weight.T
        logits = self.head(x)
        if self.ending == "in place":
            logits /= 2
        return {"capped": 3 * (logits / 3).tanh(), "tuple": (logits, None)}.get(self.ending, logits)


def wrapped(factory, vocab_size=40, context=12):
    sizes = {"vocab_size": vocab_size, "max_position_embeddings": context}
    names = {"network_name": "", "network_hash": ""}
    config = config_from_hf(described(factory, context) | sizes | names, "")
    torch.manual_seed(1)
    return build_model(config, factory=factory)


@pytest.mark.parametrize(
    ("ending", "keeps_logits"),
    [(x, False) for x in ("plain", "tied", "tuple", "spare", "fixed")]
    + [(x, True) for x in ("capped", "in place", "product", "read")],
)
def test_losses_and_gradients_are_those_of_each_sequence_alone(ending, keeps_logits):
    model = wrapped(lambda *sizes: Mean(*sizes, ending))
    assert model.config.keeps_logits == keeps_logits
    torch.manual_seed(1)
    plain = Mean(40, 12, ending)
    sequences = [torch.randint(40, (n,)) for n in (5, 12, 1, 3, 4)]
    targets = torch.randint(40, (25,))
    outputs = [plain(F.pad(x, (0, 12 - len(x)))[None]) for x in sequences]
    logits = [
        (y[0] if ending == "tuple" else y)[0, : len(x)]
        for x, y in zip(sequences, outputs, strict=True)
    ]
    expected = F.cross_entropy(torch.cat(logits), targets, reduction="sum")
    loss = model(Packed.of_sequences([x.numpy() for x in sequences]), targets)
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    gradients = {model.stored_name(name): x.grad for name, x in model.named_parameters()}
    torch.testing.assert_close(gradients, {name: x.grad for name, x in plain.named_parameters()})


@pytest.mark.parametrize("ending", ["plain", "capped"])
def test_muon_gets_the_hidden_matrices_alone(ending):
    kinds = parameter_kinds(wrapped(lambda *sizes: Mean(*sizes, ending)))
    names = [list(kinds[kind]) for kind in ("matrix", "embedding", "head")]
    assert names == [["mix.weight"], ["tokens.weight"], ["head.weight"]]


def test_the_example_computes_what_the_built_in_decoder_does(logits):
    example = runpy.run_path(str(EXAMPLE))["build"](50, 16)
    settings = ModelSettings(layers=3, width=128, context=16, config={"model_type": "qwen3"})
    built_in = build_model(Architecture(settings, "qwen3").config(1e5, 1e5, 50))
    for ours, theirs in zip(example.parameters(), built_in.parameters(), strict=True):
        theirs.data = nn.init.normal_(ours, std=0.3).data
    ids = torch.randint(50, (2, 16))
    torch.testing.assert_close(example(ids), logits(built_in, ids), atol=1e-4, rtol=1e-4)


def test_a_static_graph_is_replayed_to_the_same_weights(corpus, tmp_path, outcome):
    dynamic = tmp_path / "dynamic.py"
    dynamic.write_text(EXAMPLE.read_text().replace("static_graph = True", "static_graph = False"))
    for path in (EXAMPLE, dynamic):
        lmkiln.pretrain(corpus, out=tmp_path / path.stem, model=f"{path}:build", steps=6)
    assert outcome(tmp_path / "decoder") == outcome(tmp_path / "dynamic")


def test_a_run_learns_and_its_model_is_what_the_plain_network_computes(own, prose, monkeypatch):
    run, code = own
    assert run.summary["val_loss"] < math.log(256) / 2
    assert run.summary["val_bits_per_byte"] > 0
    assert len(json.loads((run.path / "history.json").read_text())["samples"]) == 4
    tokenizer = PreTrainedTokenizerFast.from_pretrained(run.path / "model")
    monkeypatch.syspath_prepend(run.path.parent)
    network = runpy.run_path(str(run.path / "network/mine.py"))["GPT"](len(tokenizer), 32).eval()
    load_model(network, run.path / "model/model.safetensors")
    model, texts = lmkiln.load(run, model=code), ["The potter fired", "A baker"]

    total = 0.0
    for text in texts:
        ids = torch.tensor(
            [tokenizer.eos_token_id, *tokenizer.encode(text), tokenizer.eos_token_id]
        )
        total += F.cross_entropy(network(ids[None, :-1])[0], ids[1:], reduction="sum").item()
    scores = model.evaluate([{"text": text} for text in texts])
    assert scores["loss"] * scores["tokens"] == pytest.approx(total, rel=1e-4)

    expected = []
    for text in texts:
        ids = tokenizer.encode(text)
        for _ in range(5):
            ids.append(int(network(torch.tensor([ids]))[0, -1].argmax()))
        expected.append(tokenizer.decode(ids))
    assert model.generate(texts, temperature=0, max_tokens=5) == expected
    results = model.predict([{"prompt": text} for text in texts], max_tokens=5)
    assert [text + x["output"] for text, x in zip(texts, results, strict=True)] == expected
    assert model.stream(prose(30), max_tokens=40).truncated_tokens


def test_no_command_runs_code_that_it_does_not_name(own, corpus, tmp_path, command):
    marker = tmp_path / "ran"
    code = written(tmp_path, f"open({str(marker)!r}, 'w').close()\n{SOURCE}")
    run = tmp_path / "run"
    command("train", corpus, "--model", code, "--out", run, "--steps", 2)
    marker.unlink()
    for words in (
        ["generate", run],
        ["eval", run / "checkpoints/step-2", corpus],
        ["train", corpus, "--out", run, "--steps", 3],
        ["train", corpus, "--out", tmp_path / "b", "--from", run / "checkpoints/step-2"],
        ["train", corpus, "--out", tmp_path / "b", "--recipe", run / "config.toml"],
    ):
        assert "model" in command(*words, status=2).stderr
    command("report", run)
    command("export", run, "--out", tmp_path / "copy")
    assert not marker.exists()
    command("generate", tmp_path / "copy", "--model", code, "--max-tokens", 2)
    assert marker.exists()


@pytest.mark.parametrize("file", ["mine.py", "layers.py"])
def test_a_changed_file_is_noticed_and_a_moved_one_is_not(own, corpus, tmp_path, command, file):
    run, code = shutil.copytree(own[0].path, tmp_path / "run"), written(tmp_path)
    assert "changed" not in command("generate", run, "--model", code, "--max-tokens", 1).stderr
    lmkiln.pretrain(corpus, out=run, model=code, **FLAGS)
    with (tmp_path / file).open("a") as stream:
        stream.write("OTHER = 1\n")
    assert "changed" in command("generate", run, "--model", code, "--max-tokens", 1).stderr
    with pytest.raises(lmkiln.UserError, match="GPT"):
        lmkiln.pretrain(corpus, out=run, model=code, **FLAGS)


def test_each_network_gets_the_modules_beside_it_and_prints_to_no_result(corpus, tmp_path, command):
    sizes = []
    for width in (16, 24):
        (folder := tmp_path / str(width) / "parts").mkdir(parents=True)
        (folder / "sizes.py").write_text(f"WIDTH = {width}\nprint('Hello')")
        code = written(folder.parent, SOURCE.replace("from layers", "from parts.sizes"))
        sizes.append(
            json.loads(
                command(
                    "plan", corpus, "--model", code, "--tokens", 10**9, "--hardware", "t4", "--json"
                ).stdout
            )
        )
    assert [plan["model"]["hidden_size"] for plan in sizes] == [16, 24]


def test_a_stopped_run_resumes_exactly(own, corpus, tmp_path, outcome, clock):
    clock.interrupt_at = 25
    with pytest.raises(KeyboardInterrupt):
        lmkiln.pretrain(corpus, out=tmp_path / "run", model=own[1], **FLAGS)
    lmkiln.pretrain(corpus, out=tmp_path / "run", model=own[1], **FLAGS)
    assert outcome(tmp_path / "run") == outcome(own[0].path)


def test_a_class_in_python_trains_and_continues_with_more_tokens(corpus, tmp_path, prose):
    first = lmkiln.pretrain(corpus, out=tmp_path / "a", model=Mean, **FLAGS)
    assert lmkiln.plan(corpus, model=Mean, **FLAGS)["parameters"] == first.summary["parameters"]
    options = {"from_": first, "add_tokens": ["kiln"], "steps": 2}
    second = lmkiln.pretrain([prose(300, 99)], out=tmp_path / "b", model=Mean, **options)
    assert second.summary["parameters"] == first.summary["parameters"] + 2 * 16
    assert second.summary["val_loss_before"] < 1.3 * first.summary["val_loss"]
    with pytest.raises(lmkiln.UserError, match="Put the network in a file"):
        lmkiln.pretrain(corpus, out=tmp_path / "c", model=Mean, devices=2)


@pytest.mark.parametrize("shard", [False, True])
def test_two_ranks_train_as_one_does(corpus, tmp_path, column, shard):
    code = written(
        tmp_path,
        SOURCE.replace("64, batch", "64, 0.0, batch").replace(
            "torch.tensor(3)", "torch.tensor([3])"
        ),
    )
    flags = FLAGS | {"steps": 4, "model": code}
    one = lmkiln.pretrain(corpus, out=tmp_path / "1", **flags)
    two = lmkiln.pretrain(
        corpus, out=tmp_path / "2", devices=2, set={"train.shard": shard}, **flags
    )
    assert column(two.path) == pytest.approx(column(one.path), rel=1e-3)
    first, second = (lmkiln.load(x, model=code).evaluate(corpus)["loss"] for x in (one, two))
    assert second == pytest.approx(first, rel=1e-3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (".triu(1)", ".triu(2)", "change with later tokens"),
        ("x * self.scale", "x + x[:, (torch.arange(length) | 1) % length]", "later tokens"),
        ("x * self.scale", "x.cumsum(0)", "batch_first"),
        ("    def forward(self, ids):", DEPENDING_ON_VALUES, "Remove static_graph"),
        ("x * self.scale)", "x[:, -1:])", r"returns a tensor of shape \(2, 1, 509\)"),
        ("x * self.scale", "y", r"mine.py, line 26: NameError"),
        ("import torch\n", "import torch,\n", r"SyntaxError.*mine.py"),
        ("vocab_size, context):", "config):", r"must take \(vocab_size, context\)"),
        ("class GPT", "class Gpt", 'Did you mean "Gpt"'),
    ],
)
def test_a_faulty_network_is_refused_before_anything_is_written(
    corpus, tmp_path, old, new, message
):
    code = written(tmp_path, SOURCE.replace(old, new))
    with pytest.raises(lmkiln.UserError, match=message):
        lmkiln.pretrain(corpus, out=tmp_path / "run", model=code, steps=2)
    assert not (tmp_path / "run").exists()


def test_what_does_not_apply_is_refused(own, corpus, tmp_path, command, trained_once):
    (run, code), train = own, ["train", corpus, "--out", tmp_path / "run"]
    for words, message in [
        ([*train, "--model", "gpt2"], "--from"),
        ([*train, "--model", code, "--set", "model.layers=3"], "model.layers"),
        (["generate", trained_once("qwen3", "bpe").path, "--model", code], "this is a qwen3"),
        (["generate", run.path, "--model", code, "--precision", "int8"], "int8"),
        (["generate", run.path, "--model", f"{EXAMPLE}:build"], "does not match the network"),
        (["export", run.path, "--format", "gguf", "--out", tmp_path / "a.gguf"], "your own"),
    ]:
        assert message in command(*words, status=2).stderr
