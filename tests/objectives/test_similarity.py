import dataclasses
import itertools
import json
import re
import shutil
import subprocess
import tomllib
import zipfile

import numpy as np
import pytest
import torch
import transformers

import lmkiln
from lmkiln.config.reading import Reading
from lmkiln.data.schemas.functions import Functions
from lmkiln.data.store.store import open_store
from lmkiln.objectives.recipes import read_recipe
from lmkiln.objectives.similarity.batches import FunctionRows
from lmkiln.readers.detection import examine
from lmkiln.readers.formats.tfrecord import write_tfrecord
from lmkiln.readers.sources.source import Source
from lmkiln.tokenizer.instructions import RESERVED
from lmkiln.tokenizer.load import load_tokenizer

SMALL = {"model.layers": 2, "model.width": 48, "model.heads": 2, "model.feed_forward": 64}


@pytest.fixture(scope="module")
def run(tmp_path_factory, builds):
    out = tmp_path_factory.mktemp("similarity") / "run"
    options = {"val": builds / "clay", "steps": 60, "batch_size": 32, "set": SMALL}
    return lmkiln.pretrain(builds, recipe="similarity", out=out, **options)


@pytest.fixture(scope="module")
def records(shared_data):
    folder = shared_data / "uniasm"
    return {
        "data": folder / "train-86.tfrec",
        "val": folder / "validate-10.tfrec",
        "vocab": folder / "vocab.txt",
        "recipe": "uniasm",
    }


def lines(result):
    return list(map(json.loads, result.stdout.splitlines()))


def test_eval_tells_how_many_functions_were_trained_on(run, builds):
    for project, wanted in {"kiln": 1, "clay": 0}.items():
        scores = lmkiln.load(run).evaluate([builds / project / "O0", builds / project / "O2"])
        assert scores["trained_fraction"] == wanted


def test_a_trained_model_finds_functions_of_a_project_that_it_never_saw(run, builds, command):
    (scores,) = lines(command("eval", run.path, builds / "clay/O0", builds / "clay/O2", "--json"))
    assert scores["pool"] == 24
    assert scores["recall@1"] > 0.5
    assert scores["tfidf_recall@1"] > 0.9  # Each of these functions has constants of its own.
    assert scores["recall@1"] <= scores["mrr"] <= 1
    pools = lmkiln.load(run).evaluate([builds / "clay/O0", builds / "clay/O2"], pool_size=10)
    assert (pools["pool"], pools["queries"], pools["recall@10"]) == (10, 20, 1)


def test_the_baseline_on_the_originals_listings(uniasm, shared_data):
    scores = lmkiln.load(uniasm[0]).evaluate(sorted(shared_data.glob("uniasm/out-*")))
    assert scores["pool"] == 48
    assert scores["tfidf_recall@1"] == 0.5


def test_a_model_of_x86_finds_functions_in_aarch64(run, builds, c_source, program, tmp_path):
    compiler = [program("aarch64-linux-gnu-gcc"), "-O2", "-c", "-xc", "-", "-o", tmp_path / "all.o"]
    subprocess.run(compiler, input=c_source("clay_", 24, 2), text=True, check=True)
    assert lmkiln.load(run).evaluate([builds / "clay/O0", tmp_path])["recall@1"] > 0.8


def test_the_vocabulary_says_whether_a_model_reads_features(run, builds, shared_data, tmp_path):
    options = {"vocab": "words", "steps": 1, "batch_size": 8, "set": SMALL}
    words = lmkiln.pretrain(builds / "clay", recipe="similarity", out=tmp_path / "run", **options)
    for data in (builds / "clay/O1", shared_data / "uniasm/out-elfedit-gcc-o1"):
        for model, key in ((run, "features"), (words, "tokens")):
            read = [x["tokens"] for x in lmkiln.load(model).embed(data)]
            assert read == [x[key] for x in lmkiln.extract(data)]
    with pytest.raises(lmkiln.UserError, match="features, which UniASM's records do not have"):
        lmkiln.load(run).evaluate(shared_data / "uniasm/validate-10.tfrec")


def test_the_order_of_features_does_not_matter(run):
    stock = transformers.AutoModel.from_pretrained(run.path / "model")
    vectors = stock(torch.tensor([[1, 20, 30, 40, 2], [1, 40, 20, 30, 2], [1, 20, 30, 50, 2]]))[1]
    torch.testing.assert_close(vectors[0], vectors[1])
    assert not torch.allclose(vectors[0], vectors[2], atol=1e-3)


def test_link_dropout_takes_strings_and_imports_from_both_of_a_pair(builds, tmp_path):
    lmkiln.prepare(builds, recipe="similarity", out=tmp_path / "store")
    store = open_store(tmp_path / "store")

    def texts(fraction):
        rows = FunctionRows(store.splits["train"], store.tokenizer, 512, False, 256, 0)
        inputs = dataclasses.replace(rows, link_dropout=fraction).batch(range(256)).inputs
        return [store.tokenizer.decode(x.tolist()) for x in inputs.ids.split(list(inputs.lengths))]

    linked = [(a, b) for a, b in zip(texts(0), texts(0.5), strict=True) if "import:" in a]
    assert all(b in (a, re.sub(r" (string|import):\d+", "", a)) for a, b in linked)
    are_dropped = [a != b for a, b in linked]
    assert are_dropped[::2] == are_dropped[1::2]
    assert 0.3 < np.mean(are_dropped) < 0.7


def test_a_vector_is_that_of_transformers_whatever_its_batch(run, builds):
    found = list(lmkiln.load(run).embed(builds / "clay"))
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(run.path / "model")
    stock = transformers.AutoModel.from_pretrained(run.path / "model")
    assert len(found) == 3 * 24
    for function in found[::7]:
        inputs = hf_tokenizer(" ".join(function["tokens"]), truncation=True, return_tensors="pt")
        wanted = stock(**inputs).pooler_output[0]
        torch.testing.assert_close(torch.tensor(function["embedding"]), wanted, atol=1e-5, rtol=0)


def test_bf16_gives_nearly_the_vectors_of_fp32(run, builds, tmp_path):
    exact, rough = (lmkiln.load(run, precision=name) for name in ("fp32", "bf16"))
    a, b = (np.array([x["embedding"] for x in m.embed(builds / "clay/O1")]) for m in (exact, rough))
    assert 0 < abs(a - b).max() < 0.05
    rough.index(builds / "clay/O1", tmp_path / "index")
    found = exact.search(builds / "clay/O1", tmp_path / "index", top_k=1)
    assert [x["top"][0]["score"] for x in found] == pytest.approx([1] * 24, abs=1e-3)


@pytest.fixture
def parts(tmp_path):
    """Prepares builds, and gives the training and the validation functions, each as its forms."""
    folders = (tmp_path / f"store-{n}" for n in itertools.count())

    def functions(part, decode):
        forms = [decode(ids.tolist()) for ids in np.split(part.ids[:], part.ends[:-1])]
        return [frozenset(forms[a:b]) for a, b in itertools.pairwise([0, *part.groups])]

    def prepare(data, **options):
        lmkiln.prepare(data, recipe="similarity", out=(out := next(folders)), **options)
        store = open_store(out)
        return [functions(store.splits[x], store.tokenizer.decode) for x in ("train", "validation")]

    return prepare


def test_builds_give_one_split_however_they_are_named(builds, parts):
    train, held = map(len, parts(builds))
    assert train + held == 120 + 60 + 24
    assert 10 < held < 35
    for data in (sorted(builds.iterdir()), sorted(builds.glob("*/*"))):
        assert list(map(len, parts(data))) == [train, held]
    assert list(map(len, parts(builds, val=builds / "glaze"))) == [144, 60]


def test_copies_of_functions_are_left_out(builds, parts, tmp_path):
    copy = shutil.copytree(builds, tmp_path / "builds")
    shutil.copytree(builds / "kiln", copy / "fork")
    for level in ("O0", "O1", "O2"):
        shutil.copy(builds / "kiln" / level / "all.o", copy / "clay" / level / "vendored.o")
    train, held = parts(copy)
    assert len(train) + len(held) == 120 + 60 + 24
    assert not set().union(*train) & set().union(*held)
    train, held = parts(copy, val=copy / "clay")
    assert (len(train), len(held)) == (60, 120 + 24)


def test_functions_that_were_trained_on_stay_in_training(builds, parts, tmp_path):
    lmkiln.prepare(builds, recipe="similarity", out=tmp_path / "all")
    (trained, _), (_, held) = (parts(x, vocab=tmp_path / "all") for x in (builds / "kiln", builds))
    assert held
    assert not set(trained) & set(held)


def test_a_store_a_stop_and_a_checkpoint_change_nothing(builds, tmp_path, outcome):
    options = {
        "recipe": "similarity",
        "steps": 8,
        "batch_size": 16,
        "dropout": 0.1,
        "save_every": 3,
    }
    options["set"] = SMALL | {"checkpoint.keep": 9, "train.micro_batch": 6}
    lmkiln.prepare(builds, recipe="similarity", out=tmp_path / "store")
    whole = lmkiln.pretrain(builds, out=tmp_path / "whole", **options).path
    other = lmkiln.pretrain(tmp_path / "store", out=tmp_path / "other", **options).path
    assert outcome(other) == outcome(whole)
    (other / "summary.json").unlink()
    for path in other.glob("checkpoints/step-[4-8]"):
        shutil.rmtree(path)
    assert lmkiln.pretrain(tmp_path / "store", out=other, **options).summary["resumed_from"] == 3
    assert outcome(other) == outcome(whole)
    best = (
        whole / f"checkpoints/step-{json.loads((whole / 'summary.json').read_text())['best_step']}"
    )
    vectors = [next(lmkiln.load(x).embed(builds / "clay")) for x in (best, whole, other)]
    assert vectors[0] == vectors[1] == vectors[2]


@pytest.mark.parametrize("shard", [False, True])
def test_the_similarity_loss_sees_the_rows_of_all_ranks(builds, tmp_path, column, shard):
    options = {"recipe": "similarity", "steps": 4, "batch_size": 10, "precision": "fp32"}
    settings = SMALL | {"task.generation": shard, "train.validations": 2}
    one = lmkiln.pretrain(builds, out=tmp_path / "one", set=settings, **options).path
    settings |= {"train.micro_batch": 2, "train.shard": shard}
    three = lmkiln.pretrain(builds, out=tmp_path / "3", devices=3, set=settings, **options).path
    for name in ("similarity_loss", "loss", "gradient_norm", "val_loss"):
        assert column(three, name) == pytest.approx(column(one, name), rel=1e-3)


def test_the_originals_recipe_keeps_and_validates_every_epoch(records, tmp_path, column):
    run = lmkiln.pretrain(**records, out=tmp_path / "run", epochs=4, set=SMALL)
    kept = {path.name for path in run.path.glob("checkpoints/*")}
    assert kept == {"step-10", "step-20", "step-30", "step-40"}
    assert set(column(run.path, "lr")) == {5e-5}
    terms = (np.array(column(run.path, f"val_{x}_loss")) for x in ("seq2seq", "similarity"))
    assert sum(terms).tolist() == pytest.approx(losses := column(run.path, "val_loss"))
    assert len(losses) == 4
    assert transformers.AutoConfig.from_pretrained(run.path / "model").vocab_size == 21000
    assert lmkiln.load(run).evaluate(records["val"])["loss"] == pytest.approx(min(losses), abs=0.02)


def test_the_originals_batch_and_learning_rate_are_for_each_device(records, tmp_path, column):
    options = {"epochs": 6, "devices": 2, "context": 32, "set": SMALL}
    run = lmkiln.pretrain(**records, out=tmp_path / "run", **options).path
    assert tomllib.loads((run / "config.toml").read_text())["train"]["batch_size"] == 16
    assert column(run, "lr")[::5] == pytest.approx([5e-5, 6.25e-5, 7.5e-5, 8.75e-5, 1e-4, 9e-5])


def test_a_converted_model_can_be_continued_on_builds(uniasm, builds, tmp_path):
    run = lmkiln.pretrain(
        builds, recipe="similarity", from_=uniasm[0], out=tmp_path / "run", steps=2
    )
    words = (path / "words.txt" for path in (run.path / "model", uniasm[0]))
    assert len({path.read_text() for path in words}) == 1


def test_records_train_without_a_vocabulary_as_they_do_with_one(tmp_path, column, command):
    functions = np.random.default_rng(0).integers(10, 40, (16, 2, 6)).tolist()
    rows = [
        {"id": np.array([1, *a, 2, *b, 2, 4]), "seg": np.array([0] * 8 + [1] * 7 + [0])}
        for pair in functions
        for a, b in (pair, pair[::-1])
    ]
    train, val, vocab = (tmp_path / name for name in ("train.tfrec", "val.tfrec", "vocab.txt"))
    for path, content in {train: rows[:24], val: rows[24:]}.items():
        with path.open("wb") as stream:
            write_tfrecord(stream, content)
    vocab.write_text("\n".join([*RESERVED, *(f"op_{n}" for n in range(30))]))
    (tmp_path / "f").write_text(".name f\n.offset 0000000000000010\n.file a\n" + "op 7\n" * 10)

    options = {"recipe": "uniasm", "val": val, "epochs": 1, "context": 16, "set": SMALL}
    bare = lmkiln.pretrain(train, out=tmp_path / "bare", **options)
    listed = lmkiln.pretrain(train, out=tmp_path / "listed", vocab=vocab, **options)
    assert column(bare.path, "loss") == column(listed.path, "loss")
    assert lmkiln.load(bare).evaluate(val) == lmkiln.load(listed).evaluate(val)
    lmkiln.pretrain(train, out=tmp_path / "continued", from_=bare, **options)

    with pytest.raises(lmkiln.UserError, match="lmkiln export MODEL --vocab"):
        lmkiln.load(bare).embed(tmp_path / "f")
    command("export", bare.path, "--vocab", vocab, "--out", tmp_path / "model")
    ours, wanted = (
        list(lmkiln.load(x).embed(tmp_path / "f")) for x in (tmp_path / "model", listed)
    )
    assert ours == wanted != []


def test_bad_records_are_refused_by_their_number(records, tmp_path):
    file = examine(Source.of(records["data"]), Reading())
    rows = [row for _, row in file.records(file.faults(False))]
    options = records | {"data": tmp_path / "bad.tfrec", "out": tmp_path / "run", "set": SMALL}
    spoilt = {
        "record 5: the next record is not the same two": rows[:5] + rows[6:],
        'record 1: it lacks .* "seg"': [{"id": row["id"]} for row in rows],
        "record 1: it holds the id": [row | {"id": row["id"] * 999} for row in rows],
        r"record 1: it is not \[CLS\] A": [row | {"seg": 1 - row["seg"]} for row in rows],
    }
    for message, content in spoilt.items():
        with options["data"].open("wb") as stream:
            write_tfrecord(stream, content)
        with pytest.raises(lmkiln.UserError, match=message):
            lmkiln.pretrain(**options)
    assert not options["out"].exists()


def test_mistakes_get_their_remedy(run, builds, records, corpus, tmp_path):
    def train(data, recipe="similarity", **options):
        lmkiln.pretrain(data, recipe=recipe, out=tmp_path / "run", steps=1, **options)

    model = lmkiln.load(run)
    shutil.copytree(builds / "clay/O0", tmp_path / "lone/clay/O0")
    mistakes = {
        "project/build/binary": lambda: train(builds / "clay/O0/all.o"),
        "is for --recipe similarity": lambda: train(builds, "causal"),
        "--recipe uniasm": lambda: train(records["data"], "causal"),
        "two different builds": lambda: train(tmp_path / "lone"),
        "even number": lambda: train(builds, batch_size=7),
        "--recipe similarity": lambda: train(corpus, "causal", from_=run),
        "Name two builds": lambda: model.evaluate(builds / "clay/O0"),
        "0 function": lambda: model.evaluate([builds / "clay/O0", builds / "kiln/O2"]),
        "asm embed": lambda: model.generate("mov"),
        "not an index": lambda: list(model.search(builds, tmp_path / "none")),
        'Did you mean "clay_3"': lambda: list(model.compare(builds, builds, name="clay3")),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(lmkiln.UserError, match=message):
            mistake()
    assert not (tmp_path / "run").exists()


def test_an_index_grows_and_finds_and_refuses_another_model(run, builds, uniasm, tmp_path, command):
    model, index, own = lmkiln.load(run), tmp_path / "index", tmp_path / "own.o"
    shutil.copy(builds / "glaze/O2/all.o", own)
    command("asm", "index", run.path, own, builds / "kiln/O2", "--index", index)
    files = {path: path.stat().st_mtime_ns for path in index.glob("part-*/*")}
    shutil.copy(builds / "clay/O2/all.o", own)
    counts = model.index([own, builds / "kiln/O2"], index)
    assert counts == {
        "functions": 144,
        "added": 24,
        "replaced": 60,
        "unchanged": 120,
        "forgotten": 0,
    }
    assert {path: path.stat().st_mtime_ns for path in files} == files

    query = "asm", "search", run.path, builds / "clay/O2", "--index", index, "--name", "clay_3"
    (found,) = lines(command(*query, "--top-k", 200, "--json"))
    place = {"file": str(own), "name": "clay_3", "address": found["address"]}
    assert found["top"][0] == place | {"score": pytest.approx(1)}
    assert len(found["top"]) == 144
    (pair,) = model.compare(own, builds / "kiln/O2", name="clay_3", other_name="kiln_5")
    scores = {x["name"]: x["score"] for x in found["top"]}
    assert pair["score"] == pytest.approx(scores["kiln_5"], abs=1e-5)

    whole = own.read_bytes()
    own.write_bytes(whole[:999])
    assert model.index([own, builds / "kiln/O2"], index, skip_bad=True)["functions"] == 144
    own.write_bytes(whole)
    exported = lmkiln.load(lmkiln.export(run, out=tmp_path / "model"))
    assert exported.index(own, index)["unchanged"] == 24
    for use in (lmkiln.load(uniasm[0]).index, lmkiln.load(uniasm[0]).search):
        with pytest.raises(lmkiln.UserError, match="another model"):
            list(use(own, index))


def test_search_and_compare_tell_when_nothing_matches(run, builds, tmp_path, command):
    model, index = lmkiln.load(run), tmp_path / "index"
    model.index(builds / "glaze/O2", index)
    assert all(x["matched"] for x in model.search(builds / "glaze/O2", index))
    unrelated = list(model.search(builds / "clay/O2", index))
    assert sum(x["matched"] for x in unrelated) <= 4
    assert {len(x["top"]) for x in unrelated} == {5}
    shown = command("asm", "search", run.path, builds / "clay/O2", "--index", index).stdout
    assert shown.count("\tno match\n") == sum(not x["matched"] for x in unrelated)
    compared = list(model.compare(builds / "clay/O2", builds / "glaze/O2"))
    assert [x["matched"] for x in compared] == [x["matched"] for x in unrelated]

    model.index(builds / "kiln", index)
    assert next(model.search(builds / "clay/O2", index))["threshold"] > unrelated[0]["threshold"]
    assert all(x["matched"] for x in model.search(builds / "clay/O2", index, threshold=0))
    with pytest.raises(lmkiln.UserError, match="--threshold"):
        model.search(builds / "clay/O2", index, threshold=80)


def test_thresholds_go_with_the_weights_that_they_are_of(run, builds, tmp_path, capsys):
    def verdict(model, **options):
        found = next(lmkiln.load(model).compare(builds / "clay/O0", builds / "clay/O2", **options))
        return found["matched"], found["threshold"]

    assert verdict(lmkiln.export(run, out=tmp_path / "model")) == verdict(run) != (None, None)
    options = {"recipe": "similarity", "from_": run, "steps": 2, "set": {"data.held_out": 0}}
    continued = lmkiln.pretrain(builds / "clay", out=tmp_path / "run", **options)
    assert verdict(continued) == (None, None)
    assert "no calibrated threshold" in capsys.readouterr().err
    assert verdict(continued, threshold=0.125) == (True, 0.125)


def test_a_model_recovers_the_names_of_a_differently_compiled_binary(
    run, gcc, c_source, tmp_path, command
):
    sources, flags = {"a.c": c_source("f", 24, seed=9)}, ("-shared", "-fvisibility=hidden")
    old, new = (gcc(tmp_path / x, sources, f"-{x}", *flags) for x in ("O1", "O2"))
    truth = {x["address"]: x["name"] for x in lmkiln.extract(new) if x["name"][1:].isdigit()}
    stripped = gcc(tmp_path / "stripped", sources, "-O2", "-s", *flags)
    found = lines(command("asm", "diff", run.path, old, stripped, "--json"))
    names = {x["new"]["address"]: x["old"]["name"] for x in found if x["old"] and x["new"]}
    recovered = {address: names[address] for address in truth if address in names}
    assert recovered.items() <= truth.items()
    assert len(recovered) > len(truth) * 3 / 4


@pytest.fixture
def indexed(run, builds, tmp_path):
    """An index of three files, and a function that tells which of them a search finds."""
    for name, project in {"a.o": "clay/O0", "b.o": "clay/O1", "sub/c.o": "clay/O2"}.items():
        (tmp_path / "known" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(builds / project / "all.o", tmp_path / "known" / name)
    model, index = lmkiln.load(run), tmp_path / "index"
    model.index(tmp_path / "known", index)

    def searched(**options):
        top = next(model.search(builds / "clay/O0", index, top_k=999, **options))["top"]
        return {x["file"].rpartition("/")[2] for x in top}

    return model, index, searched


def test_an_index_forgets_files_that_are_gone_and_loses_nothing(indexed, tmp_path):
    model, index, searched = indexed
    away = (tmp_path / "known/a.o").rename(tmp_path / "a.o")
    assert searched() == {"b.o", "c.o"}
    shutil.rmtree(tmp_path / "known/sub")
    counts = model.index(tmp_path / "known", index)
    assert (counts["functions"], counts["forgotten"]) == (24, 48)
    assert searched() == {"b.o"}
    assert searched(keep_missing=True) == {"a.o", "b.o", "c.o"}
    away.rename(tmp_path / "known/a.o")
    assert model.index(tmp_path / "known", index)["functions"] == 48
    assert searched() == {"a.o", "b.o"}


@pytest.mark.parametrize("leaves_mount_point", [False, True])
def test_an_index_keeps_the_files_of_an_unmounted_drive(
    indexed, builds, tmp_path, capsys, leaves_mount_point
):
    model, index, searched = indexed
    shutil.rmtree(tmp_path / "known")
    if leaves_mount_point:
        (tmp_path / "known").mkdir()
    assert model.index(builds / "clay/O0", index)["forgotten"] == 0
    assert "--prune" in capsys.readouterr().err
    assert searched() == {"a.o", "b.o", "c.o", "all.o"}
    assert model.index(builds / "clay/O0", index, prune=True)["forgotten"] == 72
    assert searched() == {"all.o"}


def test_an_index_forgets_what_has_left_an_archive(indexed, builds, tmp_path):
    model, index, searched = indexed
    for names in (["x.o", "y.o"], ["x.o"]):
        with zipfile.ZipFile(tmp_path / "more.zip", "w") as archive:
            for name in names:
                archive.write(builds / "clay/O0/all.o", name)
        model.index(tmp_path / "more.zip", index)
        model.index(tmp_path / "known", index)
        assert searched() == {"a.o", "b.o", "c.o", *names}


def test_records_are_translated_into_the_vocabulary_of_the_model(records, shared_data):
    def first_tokens(listed):
        given = read_recipe("uniasm", {"vocab": records["vocab"]}, {})
        tokenizer = load_tokenizer(str(listed))
        store = Functions().open(records["data"], None, given).store(tokenizer)
        ids = store.splits["train"].ids[:30]
        return ids.tolist(), tokenizer.decode(ids)

    own, other = first_tokens(records["vocab"]), first_tokens(shared_data / "uniasm/vocab_base.txt")
    assert own[1] == other[1]
    assert own[0] != other[0]


def test_a_build_that_pairs_little_is_told_of(builds, gcc, c_source, tmp_path, capsys):
    copy = shutil.copytree(builds / "clay", tmp_path / "clay")
    gcc(copy / "bare/a.so", {"a.c": c_source("x", 9)}, "-s", "-shared", "-fvisibility=hidden")
    lmkiln.prepare(copy, recipe="similarity", out=tmp_path / "store")
    assert re.findall(r"(\w+): only 0 of its functions", capsys.readouterr().err) == ["bare"]


def test_model_config_counts_before_a_file_that_lies_beside_the_weights(reference, tmp_path):
    config = json.loads((reference / "uniasm/config.json").read_text())
    (path := tmp_path / "two.json").write_text(json.dumps(config | {"num_attention_heads": 2}))
    out = lmkiln.export(reference / "uniasm/weights.h5", out=tmp_path / "out", model_config=path)
    assert transformers.AutoConfig.from_pretrained(out).num_attention_heads == 2
