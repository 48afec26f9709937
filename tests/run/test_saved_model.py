"""Opening and continuing the models of other tools and of earlier runs."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import processors
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import lmkiln
from lmkiln import UserError
from lmkiln.tokenizer.build import build_bpe

# A run that leaves the weights as they were.
STILL = {"steps": 1, "lr": 1e-12, "batch_size": 1, "precision": "fp32"}


def stock_loss(folder, ids):
    with torch.no_grad():
        stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return stock(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()


def test_distilgpt2_has_the_loss_that_transformers_gives_it(hub, tmp_path, prose, column):
    name, text = "distilbert/distilgpt2", prose(8)
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    ids = [50256, *AutoTokenizer.from_pretrained(name).encode(text), 50256]
    expected = pytest.approx(stock_loss(name, ids), abs=1e-5)
    assert lmkiln.load(name).evaluate(tmp_path / "a.txt")["loss"] == expected

    settings = {"data.pack": False, "data.held_out": 0, "optimizer.name": "adamw"}
    options = {"from_": name, "context": 128, "dropout": 0, "set": settings, **STILL}
    run = lmkiln.pretrain(tmp_path / "a.txt", out=tmp_path / "run", **options)
    assert column(run.path) == [expected]
    assert AutoTokenizer.from_pretrained(run.path / "model").encode(text) == ids[1:-1]
    shutil.rmtree(run.path)


@pytest.fixture(scope="module")
def llama(tmp_path_factory, prose):
    """As they are published: in bf16 and in shards, with a tokenizer that adds a first token."""
    folder = tmp_path_factory.mktemp("llama")
    build_bpe([prose(50)], 298).save(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"bos_token": "<s>", "pad_token": "<|endoftext|>"})
    template = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 298)])
    tokenizer.backend_tokenizer.post_processor = template
    del tokenizer.init_kwargs["lmkiln"]
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 300}
    torch.manual_seed(0)
    config = LlamaConfig(**sizes, num_attention_heads=4, initializer_range=0.3, eos_token_id=0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="30KB")
    return folder


def test_a_llama_scores_and_writes_as_in_transformers(llama, tmp_path):
    text, tokenizer = "The potter fired the bowl", AutoTokenizer.from_pretrained(llama)
    (tmp_path / "a.txt").write_text(text)
    ours, ids = lmkiln.load(llama), tokenizer.encode(text)
    assert ids[0] == 298
    expected = stock_loss(llama, [*ids, 0])
    assert ours.evaluate(tmp_path / "a.txt")["loss"] == pytest.approx(expected, abs=1e-5)
    stock = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    greedy = stock.generate(torch.tensor([ids]), max_new_tokens=6, suppress_tokens=[1, 298, 299])
    assert ours.generate(text, max_tokens=6, temperature=0) == tokenizer.decode(greedy[0, 1:])


def test_added_tokens_get_new_rows_and_the_old_rows_stay(llama, corpus, tmp_path):
    options = {"from_": llama, "add_tokens": ["<user>", "青花瓷"], "context": 16, **STILL}
    folder = lmkiln.pretrain(corpus, out=tmp_path / "run", **options).path / "model"
    old, new = (AutoTokenizer.from_pretrained(path) for path in (llama, folder))
    assert old.get_vocab().items() <= new.get_vocab().items()
    assert new.encode("<user>青花瓷") == [298, 299, 300]
    assert new.pad_token == old.pad_token == "<|endoftext|>"
    before, after = (
        AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for path in (llama, folder)
    )
    for name, weight in before.state_dict().items():
        if len(weight) == 300:
            mean = weight[:299].mean(0).bfloat16().float()  # It is saved as it came, in bf16.
            weight = torch.cat([weight[:299], mean.expand(2, -1)])
        torch.testing.assert_close(after.state_dict()[name], weight)


def test_a_run_goes_on_with_new_characters_and_resumes_without_its_base_model(
    corpus, tmp_path, column
):
    flags = {"steps": 30, "vocab": "char", "context": 16, "set": {"train.validations": 1}}
    first = lmkiln.pretrain(corpus, out=tmp_path / "first", **flags)
    (tmp_path / "a.txt").write_text("The potter fired the Ωbowl. " * 99, encoding="utf-8")
    options = {"out": tmp_path / "second", "from_": first, "vocab": "char"}
    second = lmkiln.pretrain(tmp_path / "a.txt", steps=3, **options)
    old, new = (AutoTokenizer.from_pretrained(run.path / "model") for run in (first, second))
    assert new.get_vocab() == old.get_vocab() | {"Ω": len(old)}
    assert column(second.path)[0] < column(first.path)[0] / 2
    shutil.rmtree(first.path)
    longer = lmkiln.pretrain(tmp_path / "a.txt", steps=9, **options).summary
    assert (longer["resumed_from"], longer["steps"]) == (1, 9)  # The decay began in step 1.


def test_a_checkpoint_opens_as_a_model(trained, tmp_path):
    checkpoint = trained.path / f"checkpoints/step-{trained.summary['best_step']}"
    folders = lmkiln.export(checkpoint, out=tmp_path / "model"), trained.path / "model"
    torch.testing.assert_close(
        *(load_file(f / "model.safetensors") for f in folders), atol=0, rtol=0
    )
    with pytest.raises(UserError, match="already holds"):
        lmkiln.export(checkpoint, out=tmp_path / "model")


def test_an_older_folder_with_pickled_weights_opens(trained, corpus, tmp_path):
    folder = shutil.copytree(trained.path / "model", tmp_path / "old")
    torch.save(
        AutoModelForCausalLM.from_pretrained(folder).state_dict(), folder / "pytorch_model.bin"
    )
    (folder / "model.safetensors").unlink()
    texts = [lmkiln.load(path).generate("A", max_tokens=20, seed=0) for path in (folder, trained)]
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"set": {"model.layers": 3}}, "layers = 2, not 3"),
        ({"context": 64}, "32 positions"),
        ({"from_": "./nowhere"}, "no such file or folder"),
    ],
)
def test_a_model_that_cannot_be_continued_so_is_refused(reference, tmp_path, options, message):
    (tmp_path / "a.jsonl").write_text(json.dumps({"ids": list(range(199)) * 9}))
    with pytest.raises(UserError, match=message):
        lmkiln.pretrain(
            tmp_path / "a.jsonl",
            out=tmp_path / "run",
            **{"from_": reference / "gpt2", **STILL, **options},
        )
    assert not (tmp_path / "run").exists()


def test_an_export_keeps_a_chat_template_and_bars_padding(trained, tmp_path):
    folder = shutil.copytree(trained.path / "model", tmp_path / "chat")
    tokenizer = AutoTokenizer.from_pretrained(folder, split_special_tokens=False)
    tokenizer.chat_template = "{{ messages[0].content }}<|endoftext|>"
    tokenizer.init_kwargs.pop("lmkiln")
    tokenizer.save_pretrained(folder)
    out, messages = lmkiln.export(folder, out=tmp_path / "out"), [{"content": "The"}]
    ids = AutoTokenizer.from_pretrained(out).apply_chat_template(messages)["input_ids"]
    assert ids == [*tokenizer.encode("The"), tokenizer.eos_token_id]
    stock = AutoModelForCausalLM.from_pretrained(out)
    assert tokenizer.pad_token_id in stock.generation_config.suppress_tokens
