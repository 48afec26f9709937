"""On three ranks: what test_sharded_models.py checks. The first prints it as JSON."""

import json
import sys
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lmkiln
from lmkiln.config.recipe import ModelSettings
from lmkiln.models.io.folder import save_model
from lmkiln.models.table import FAMILIES, build_model
from lmkiln.ops import embeddings
from lmkiln.planning.architecture import Architecture
from lmkiln.run.saved_model import find_model
from lmkiln.tokenizer.lists import number_list
from lmkiln.train.backend import Backend
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.distributed.sharding import shard
from lmkiln.train.loop import Loop

folder, jobs = Path(sys.argv[1]), json.loads(sys.argv[2])
ranks = Ranks.join()
backend = Backend.choose("cpu", "fp32", ranks)


def config_of(family, vocab_size=50, layers=2):
    settings = ModelSettings(family=family, layers=layers, width=32, heads=4, context=16)
    return Architecture(settings, family).config(1e5, 1e5, vocab_size)


def sharded(config):
    with torch.device("meta"):
        model = build_model(config)
    shard(model, backend, ranks.size)
    for weight in model.parameters():
        weight.detach().fill_(torch.nan)
    return model


def are_equal(in_shards, whole):
    pairs = zip(in_shards.parameters(), whole.parameters(), strict=True)
    return all(torch.equal(shards.full_tensor(), weight) for shards, weight in pairs)


def initialises_and_loads(family):
    models = sharded(config_of(family)), build_model(config_of(family))
    for model in models:
        torch.manual_seed(3)
        model.initialise()
    initialises = are_equal(*models)
    for weight in models[1].parameters():
        weight.detach().normal_()
    ranks.first(lambda: save_model(folder / family, models[1], number_list(50, False)))
    grown = config_of(family, 57)
    models = sharded(grown), build_model(grown)
    for model in models:
        find_model(folder / family).load_into(model, 57)
    return {"initialises": initialises, "loads": are_equal(*models)}


def host_collectives(name, flags):
    """In each step, from its start to that of the next."""
    counts, step = [], Loop._step
    reduce, gather = dist.all_reduce, dist.all_gather_object

    def counted_step(loop, span):
        counts.append(0)
        return step(loop, span)

    def counted_reduce(tensor, *arguments, group=None):
        if counts and group is ranks._host:
            counts[-1] += 1
        return reduce(tensor, *arguments, group=group)

    def counted_gather(results, own, group):
        if counts and group is ranks._host:
            counts[-1] += 1
        return gather(results, own, group)

    Loop._step, dist.all_reduce, dist.all_gather_object = (
        counted_step,
        counted_reduce,
        counted_gather,
    )
    lmkiln.pretrain(**flags, out=folder / name)
    Loop._step, dist.all_reduce, dist.all_gather_object = step, reduce, gather
    return counts


class LargestTotal(TorchDispatchMode):
    """The most bytes that the tensors made within it have held at once."""

    def __init__(self):
        super().__init__()
        self.most, self._held = 0, []

    def __torch_dispatch__(self, func, types, arguments=(), keywords=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # It comes again with the local tensors.
        result = func(*arguments, **keywords or {})
        made = [x for x in tree_leaves(result) if type(x) is torch.Tensor and x.is_cpu]
        self._held = [x for x in self._held if x()]
        self._held += [weakref.ref(x.untyped_storage()) for x in made]
        storages = {x.data_ptr(): x.nbytes() for held in self._held if (x := held())}
        self.most = max(self.most, sum(storages.values()))
        return result


def fraction_held():
    """Of a model's weights, while it is built and initialised."""
    config = config_of("llama", layers=12)
    with LargestTotal() as total:
        model = sharded(config)
        model.initialise()
    return total.most / sum(4 * weight.numel() for weight in model.parameters())


def tune_in_shards(name):
    settings = jobs[name]["set"] | {"train.shard": True}
    lmkiln.pretrain(**jobs[name] | {"set": settings}, out=folder / f"{name}-sharded")


embeddings._BLOCK_VALUES = 400  # So that shards and blocks of rows cut each other.
found = {
    "families": {family: initialises_and_loads(family) for family in FAMILIES},
    "collectives": {name: host_collectives(name, flags) for name, flags in jobs.items()},
    "fraction_held": fraction_held(),
    "folder": str(folder),
}
for name in ("sft", "dpo", "classify", "embed"):
    tune_in_shards(name)
if ranks.is_first:
    print(json.dumps(found))
