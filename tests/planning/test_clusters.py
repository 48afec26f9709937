"""Plans for GPUs that are not here, and their memory beside that of real ranks on fake tensors."""

import json
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

import lmkiln
from lmkiln.config.gpus import GPUS, gpu_matching, gpu_named
from lmkiln.models.packed import Packed
from lmkiln.models.table import build_model, config_from_hf
from lmkiln.objectives.recipes import read_recipe
from lmkiln.objectives.table import objective_of
from lmkiln.ops.shards import local
from lmkiln.planning.architecture import Architecture
from lmkiln.planning.dataset_size import EstimatedSize, TokenizedSize
from lmkiln.planning.planner import Planner
from lmkiln.train.backend import Backend
from lmkiln.train.distributed import ranks
from lmkiln.train.distributed.replica import Replica
from lmkiln.train.distributed.sharding import shard
from lmkiln.train.optim.optimizers import build_optimizers

GIB = 2**30
STATE = "weights", "gradients", "optimizer"


def llama(layers, width, feed_forward, heads, tied=False):
    return {
        "model_type": "llama",
        "vocab_size": 128_256,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": feed_forward,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": tied,
        "torch_dtype": "bfloat16",
    }


GPT2 = {"model_type": "gpt2", "vocab_size": 50_257, "n_positions": 1024}
MODELS = {
    "124M": GPT2 | {"n_layer": 12, "n_embd": 768, "n_head": 12},
    "1B": llama(16, 2048, 8192, 32, tied=True),
    "8B": llama(32, 4096, 14_336, 32),
    "70B": llama(80, 8192, 28_672, 64),
}


@pytest.fixture
def plan(corpus, tmp_path):
    def make(model, hardware, devices, tunes=False, **flags):
        (folder := tmp_path / model).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(MODELS[model]))
        given = (
            {"from_": folder, "recipe": "finetune"}
            if tunes
            else {"model_config": folder / "config.json"}
        )
        flags = {"steps": 100, "batch_size": 4 * devices, "context": 1024} | given | flags
        return lmkiln.plan(corpus, hardware=hardware, devices=devices, **flags)

    return make


def planned(gpu, devices, corpus_tokens, **budget):
    recipe = read_recipe("causal", budget, {})
    hardware = Backend.describing(GPUS[gpu], devices, "auto").hardware()
    planner = Planner(
        recipe, Architecture(recipe.model, "qwen3", objective_of(recipe.task)), hardware
    )
    vocab_size = planner.vocab_size(4 * corpus_tokens)
    sizes = EstimatedSize(corpus_tokens), EstimatedSize(1e5)
    found, _ = planner.plan(TokenizedSize(*sizes, vocab_size, is_word_list=False))
    config = config_from_hf(found.model.config, "the plan")
    return found, config, found.train.batch_size * config.context


@pytest.mark.parametrize("gpu", ["h100", "t4"])
@pytest.mark.parametrize("corpus_tokens", [3e3, 3e5, 6e6])
@pytest.mark.parametrize("minutes", [10, 600])
def test_minutes_never_buy_more_than_sixty_epochs(gpu, corpus_tokens, minutes):
    found, _, step_tokens = planned(gpu, 1, corpus_tokens, minutes=minutes)
    assert 1 < found.steps * step_tokens / corpus_tokens <= 60 * 1.05  # A last sequence is short.
    assert found.most_steps * step_tokens / corpus_tokens <= 60 * 1.05


def test_the_model_and_the_batch_grow_with_the_devices():
    plans = [planned("h100", devices, 1e13, minutes=60) for devices in (1, 8, 64)]
    weights = [config.hidden_weights for _, config, _ in plans]
    step_tokens = [tokens for _, _, tokens in plans]
    assert weights == sorted(set(weights))
    assert step_tokens == sorted(set(step_tokens))
    assert step_tokens[-1] >= 64 * 8192


def test_the_choices_are_within_three_times_nanochats():
    """Its d20 has 393M weights in its blocks, and 11.2B tokens in steps of 524,288."""
    found, config, step_tokens = planned("h100", 8, 1e13, minutes=180)
    flops = (
        found.steps
        * found.train.batch_size
        * config.block_flops(EstimatedSize(1).lengths(config.context))
    )
    assert 0.5 < flops / 3.9e19 < 2
    assert 1 / 3 < config.hidden_weights / 393e6 < 3
    assert 1 / 3 < step_tokens / 524_288 < 3
    assert found.optimizer.lr == 0.02


def test_llama_3_8b_is_sharded_over_eight_h100s(plan):
    found = plan("8B", "h100", 8, context=8192)
    assert (found["fits"], found["shards"], found["parameters"]) == (True, 8, 8_030_261_248)
    assert sum(found["memory_bytes"][part] for part in STATE) < 24 * GIB
    assert found["peak_memory_bytes"] < 79 * GIB
    assert {"seconds", "memory_bytes"} <= set(found["estimates"])


def test_a_model_that_fits_a_machine_is_not_sharded_beyond_it(plan):
    assert plan("124M", "h100", 64)["shards"] == 1
    assert plan("8B", "h100", 64)["shards"] == 8


def test_70b_fits_sixty_four_h100s_and_not_eight(plan, capsys):
    found = plan("70B", "h100", 64, context=4096)
    assert found["fits"]
    assert found["activation_checkpointing"] > 0
    assert not plan("70B", "h100", 8)["fits"]
    assert "What would fit:" in capsys.readouterr().err


def test_tuning_needs_no_weights_and_takes_lora_where_nothing_else_fits(plan):
    found = plan("8B", "rtx4090", 1, tunes=True)
    assert (found["fits"], found["lora"]) == (True, 16)
    assert found["memory_bytes"]["optimizer"] < GIB
    assert not plan("8B", "rtx4090", 1, tunes=True, lora=0)["fits"]
    assert plan("8B", "a100", 8, tunes=True, lora=0)["fits"]


def test_slow_links_cost_time(plan):
    def seconds(gpu):
        return plan("1B", gpu, 8, batch_size=8)["seconds"]

    assert seconds("h100-pcie") > 2 * seconds("h100")  # Its FLOP/s are only a quarter fewer.


def test_the_command_says_what_it_estimates_and_why_it_ends_early(command, corpus):
    result = command("plan", corpus, "--hardware", "NVIDIA H100", "--json")
    found = json.loads(result.stdout)
    assert found["ends_early"]
    assert found["epochs"] <= 60
    assert found["seconds"] < 60
    assert "more epochs would only overfit" in result.stderr
    assert "from the data sheet" in result.stderr
    assert "Choose from: h200," in command("plan", corpus, "--hardware=h1000", status=2).stderr


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie"),
        ("NVIDIA A100-PCIE-40GB", "a100-pcie-40gb"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("A100-40G", "a100-40gb"),
        ("h100 80gb", "h100"),
        ("Tesla V100-SXM2-32GB", "v100-32gb"),
        ("NVIDIA H200 NVL", "h200-nvl"),
        ("NVIDIA L4", "l4"),
        ("NVIDIA L40S", "l40s"),
        ("Tesla T4", "t4"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
    ],
)
def test_a_gpu_is_known_by_its_drivers_name(name, key):
    assert gpu_matching(name) == gpu_named(name) == gpu_named(key.upper()) == GPUS[key]


@pytest.mark.parametrize("name", ["A100 20GB", "NVIDIA GH200 480GB", "b200"])
def test_another_card_is_never_taken_for_a_known_one(name):
    with pytest.raises(lmkiln.UserError, match="no such GPU"):
        gpu_named(name)


def test_where_only_shards_fit_all_weights_are_tuned_and_no_fewer_gpus_are_advised(plan, capsys):
    found = plan("70B", "h100", 64, tunes=True, context=4096, batch_size=8)
    assert (found["fits"], found["lora"]) == (True, 0)
    assert {"corpus_tokens", "epochs"} <= set(found["estimates"])  # It has no tokenizer.
    assert "--batch-size 64 would keep them busy" in " ".join(capsys.readouterr().err.split())
    assert not plan("70B", "h100", 64, tunes=True, context=4096, lora=16)["fits"]
    assert "--lora 0" in capsys.readouterr().err


def test_the_disk_holds_a_merged_model_in_the_type_of_its_base(plan):
    found = plan("8B", "h100", 1, tunes=True, lora=16)
    assert 2 * 16e9 < found["disk_bytes"] < 2.5 * 16e9  # The old and the new, of 16 GB each.


def test_a_host_that_cannot_hold_a_save_is_refused(plan, monkeypatch, capsys):
    settings = {"optimizer.name": "adamw"}
    found = plan("8B", "h100", 8, set=settings)
    assert 12 * 8.03e9 < found["host_memory_bytes"] < 14 * 8.03e9  # Weights and two moments.
    described = Backend.hardware
    small = {"host_memory_bytes": 64 * GIB}
    monkeypatch.setattr(Backend, "hardware", lambda *a, **k: replace(described(*a, **k), **small))
    assert not plan("8B", "h100", 8, set=settings)["fits"]
    assert "--mem=0" in capsys.readouterr().err


@pytest.fixture
def fake_cluster(monkeypatch):
    """Makes this process the first of so many ranks, whose collectives do nothing."""
    new_groups = dist.new_subgroups_by_enumeration
    monkeypatch.setattr(dist, "new_subgroups_by_enumeration", lambda ranks, **_: new_groups(ranks))

    def join(size):
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
        return Backend(torch.device("cpu"), "fp32", ranks.Ranks(size=size))

    yield join
    ranks._tensor_groups.cache_clear()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("model", "devices", "optimizer"),
    [("124M", 1, "muon"), ("124M", 1, "adamw"), ("1B", 1, "adamw"), ("8B", 64, "muon")],
)
def test_the_estimate_is_within_a_tenth_of_what_a_rank_allocates(
    plan, fake_cluster, monkeypatch, model, devices, optimizer
):
    found = plan(model, "h100", devices, set={"optimizer.name": optimizer})
    settings, _, _ = planned("h100", 1, 1e6, steps=1)
    backend, shards = fake_cluster(devices), found["shards"]
    backend.ranks.mesh(backend.device, shards)  # Its groups are made of real tensors.
    config = config_from_hf(found["model"], "the plan")
    if shards > 1:  # Its shards get real memory, which nothing touches.
        with torch.device("meta"):
            network = build_model(config)
        shard(network, backend, shards)
    with FakeTensorMode(allow_non_fake_inputs=True):
        network = network.to_empty(device="cpu") if shards > 1 else build_model(config)
        monkeypatch.setattr(network, "to", lambda _: network)  # Fake tensors cannot be swapped.
        replica = Replica(network, backend, shards)
        optimizers = build_optimizers(replica, replace(settings.optimizer, name=optimizer))
        ids = torch.zeros(1, 8, dtype=torch.long)
        replica.backward(lambda x: {"": x(Packed.of_rows(ids), ids[0])}, {"": 1.0}, last=True)
        held = {
            "weights": map(local, replica.weights.values()),
            "gradients": replica.gradients(),
            "optimizer": [x for optimizer in optimizers for x in optimizer.state().values()],
        }
        allocated = {part: sum(x.nbytes for x in tensors) for part, tensors in held.items()}
    assert {part: found["memory_bytes"][part] for part in STATE} == pytest.approx(
        allocated, rel=0.1
    )
