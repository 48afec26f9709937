import itertools
import json
import re
import resource
import shutil
import sys
from functools import partial

import pytest
import torch

import lmkiln
from lmkiln.config.merging import parse_override
from lmkiln.objectives.causal import NextTokens
from lmkiln.ops.machine import host, memory

LARGE = {"model.layers": 40, "model.width": 8192}


@pytest.fixture(autouse=True)
def few_trial_steps(monkeypatch):
    monkeypatch.setattr("lmkiln.run.trial_steps._SECONDS", 0)


@pytest.mark.parametrize("recipe", ["causal", "span", "seq2seq", "similarity"])
def test_a_plan_is_of_the_run_that_follows(corpus, builds, tmp_path, recipe):
    (rows := tmp_path / "rows.txt").write_text("".join(f"{n} {n + 1}\t{n}\n" for n in range(200)))
    data = {"seq2seq": rows, "similarity": builds}.get(recipe, corpus)
    options = {"out": tmp_path / "run", "recipe": recipe, "steps": 3}
    options["set"] = {"tables.sparse": recipe == "seq2seq"}
    plan = lmkiln.plan(data, **options)
    assert list(tmp_path.iterdir()) == [rows]
    summary = lmkiln.pretrain(data, **options).summary
    assert (plan["parameters"], plan["steps"]) == (summary["parameters"], summary["steps"])
    assert plan["epochs"] == pytest.approx(summary["epochs"])
    assert plan["tokens"] == pytest.approx(summary["tokens"], rel=0.25)
    assert plan["memory_bytes"]["weights"] == pytest.approx(4 * summary["parameters"], rel=0.3)
    on_disk = sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    assert 0.9 * on_disk < plan["disk_bytes"] < 3 * on_disk


def test_the_command_prints_the_parts_and_json_alone(command, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = command("plan", corpus, "--minutes", 0.05, "--set", "model.width=512", "--json")
    plan = json.loads(result.stdout)
    assert plan["seconds"] == 3
    assert plan["peak_memory_bytes"] == sum(plan["memory_bytes"].values())
    assert re.search("weights .* gradients .* optimizer .* activations .* loss", result.stderr)
    assert not list(tmp_path.iterdir())


def test_a_plan_does_not_charge_its_tokenizing_to_the_minutes(corpus, monkeypatch):
    monkeypatch.setattr("lmkiln.ops.matmul_speed.usual_flops", lambda *_: 1e10)
    steps = lmkiln.plan(corpus, minutes=1)["steps"]
    monkeypatch.setattr("time.monotonic", partial(next, itertools.count(step=20)))
    assert lmkiln.plan(corpus, minutes=1)["steps"] == steps


def test_a_model_that_cannot_fit_is_refused_untokenized_with_one_that_would(
    corpus, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(memory, "total_bytes", lambda device: 2**29)
    assert not lmkiln.plan(corpus, steps=1, set=LARGE)["fits"]
    assert "would refuse" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.delattr("lmkiln.data.schemas.records.RecordDataset.store")
        with pytest.raises(lmkiln.UserError, match="the device has 512 MiB") as refusal:
            lmkiln.pretrain(corpus, out=tmp_path / "run", steps=1, context=4096, set=LARGE)
    assert not (tmp_path / "run").exists()
    advice = dict(map(parse_override, re.findall(r"--set ([\w.]+=\w+)", str(refusal.value))))
    assert advice.keys() == LARGE.keys()
    assert lmkiln.plan(corpus, minutes=1, context=4096, set=advice)["fits"]


def test_activations_that_cannot_fit_get_their_own_remedy(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "total_bytes", lambda device: 2**29)
    options = {"batch_size": 4096, "context": 64, "set": {"train.micro_batch": 4096}}
    with pytest.raises(lmkiln.UserError, match=r"its activations.*fit: --set train.micro_batch=1"):
        lmkiln.pretrain(corpus, out=tmp_path / "run", steps=1, **options)


def test_a_micro_batch_counts_for_no_more_sequences_than_a_step_has(corpus, capsys, trained):
    options = {"steps": 10**12, "batch_size": 8, "context": 16, "out": trained}
    plans = [lmkiln.plan(corpus, set={"train.micro_batch": n}, **options) for n in (8, 10**6)]
    assert plans[0]["memory_bytes"]["activations"] == plans[1]["memory_bytes"]["activations"]
    assert re.search(r"(?s)holds a run.*years", capsys.readouterr().err)


def test_a_run_is_refused_a_disk_that_is_too_small(corpus, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(lmkiln.UserError, match=r"of disk.*1 MiB is free"):
        lmkiln.pretrain(corpus, out=tmp_path / "run", steps=1)
    assert not (tmp_path / "run").exists()


def test_a_longer_budget_needs_room_only_for_what_it_adds(corpus, tmp_path, monkeypatch, outcome):
    train = partial(lmkiln.pretrain, corpus, out=tmp_path / "run", context=16)
    before, usage = outcome(train(steps=10).path), shutil.disk_usage(tmp_path)
    needed = lmkiln.plan(corpus, steps=20, context=16)["disk_bytes"]
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=2**20))
    with pytest.raises(lmkiln.UserError, match=r"more of disk.* 1 MiB is free"):
        train(steps=20)
    assert outcome(tmp_path / "run") == before
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=needed - 2**20))
    assert train(steps=20).summary["steps"] == 20


def test_a_misspelt_keyword_is_named(corpus):
    with pytest.raises(TypeError, match=r"'minuts'.*minutes"):
        lmkiln.plan(corpus, minuts=1)


def test_trial_steps_make_only_a_small_part_of_a_large_batch(corpus, monkeypatch):
    sizes, batch = [], NextTokens.batch

    def counted(examples, positions):
        sizes.append(len(positions))
        return batch(examples, positions)

    monkeypatch.setattr(NextTokens, "batch", counted)
    shape = {"model.layers": 1, "model.width": 16, "train.micro_batch": 2}
    assert lmkiln.plan(corpus, steps=1, context=64, batch_size=2**16, set=shape)["fits"]
    assert sum(sizes) < 100


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces these limits.")
@pytest.mark.parametrize(("name", "flag"), [("RLIMIT_DATA", "-d"), ("RLIMIT_AS", "-v")])
def test_a_run_is_refused_what_the_process_may_not_allocate(corpus, tmp_path, name, flag):
    kind, shape = getattr(resource, name), {"model.layers": 12, "model.width": 1024}
    before = resource.getrlimit(kind)
    used = host.status_bytes("VmData" if flag == "-d" else "VmSize")
    resource.setrlimit(kind, (used + 2**30, before[1]))
    try:
        with pytest.raises(lmkiln.UserError, match=f"ulimit {flag} allows .* What would fit"):
            lmkiln.pretrain(corpus, out=tmp_path / "large", steps=1, device="cpu", set=shape)
        run = lmkiln.pretrain(corpus, out=tmp_path / "small", steps=1, device="cpu")
    finally:
        resource.setrlimit(kind, before)
    assert run.summary["steps"] == 1


@pytest.mark.parametrize("place", ["run.rank.save_model", "run.rank._set_initial_weights"])
def test_a_failed_allocation_in_a_run_is_a_message(corpus, tmp_path, monkeypatch, place):
    monkeypatch.setattr(f"lmkiln.{place}", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(lmkiln.UserError, match=r"Out of memory .*ulimit"):
        lmkiln.pretrain(corpus, out=tmp_path / "run", steps=1)


def test_a_failed_allocation_in_generation_is_a_message(trained_once, monkeypatch):
    monkeypatch.setattr("lmkiln.infer.reading.Reader.next_logits", lambda *_: bytes(2**60))
    with pytest.raises(lmkiln.UserError, match="Out of memory"):
        lmkiln.load(trained_once("qwen3", "bpe")).generate("The")


def test_train_takes_the_size_of_the_plan_though_the_machine_seems_slower(
    corpus, tmp_path, monkeypatch
):
    speeds = iter([4e10, 1e9])
    monkeypatch.setenv("LMKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("lmkiln.ops.matmul_speed.measure_flops", lambda *_: next(speeds))
    monkeypatch.setattr("lmkiln.ops.matmul_speed._UNDISTURBED", -1)
    monkeypatch.setattr("lmkiln.run.rank.fit", lambda job: sys.exit(job.plan))
    planned = lmkiln.plan(corpus, minutes=2, device="cpu")
    with pytest.raises(SystemExit) as ending:
        lmkiln.pretrain(corpus, out=tmp_path / "run", minutes=2, device="cpu")
    plan = ending.value.code
    assert (plan.model.config, plan.steps) == (planned["model"], planned["steps"])
    assert next(speeds) == 1e9
