"""What the loop asks of an objective. It never looks inside a batch."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lmkiln.train.batches import Batch, MicroBatch
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.distributed.replica import Replica, Sums
from lmkiln.train.distributed.watchdog import pulse

Counts = Mapping[str, float]


class Outputs(NamedTuple):
    """Named sums over a micro-batch. Sums add up over any split of a batch; means do not."""

    losses: Sums  # Each is divided by its count over the whole step, and they are added.
    metrics: Sums = MappingProxyType({})  # Each is divided alike, and only reported.

    def counted(self, real: bool) -> "Outputs":
        """Detached; and 0 for a micro-batch that only keeps its rank in step."""
        return Outputs(*({name: real * x.detach() for name, x in sums.items()} for sums in self))


class Totals(NamedTuple):
    """Over all micro-batches and ranks."""

    losses: Mapping[str, float]
    metrics: Mapping[str, float]
    counts: Counts  # For each loss and metric, and "tokens".

    def means(self, sums: Mapping[str, float]) -> dict[str, float]:
        return {name: total / max(1, self.counts[name]) for name, total in sums.items()}


class Tally:
    """Adds up one rank's outputs, in double precision."""

    def __init__(self, outputs: Sequence[Outputs] = ()) -> None:
        self._losses, self._metrics = Counter[str](), Counter[str]()
        self.add(outputs)

    def add(self, outputs: Sequence[Outputs]) -> None:
        if sums := _device_sums(outputs):
            self._take(sums, torch.stack(list(sums.values())).tolist())

    @classmethod
    def of_step(
        cls, outputs: Sequence[Outputs], norm: Tensor, ranks: Ranks, counts: Counts
    ) -> tuple[Totals, float]:
        """Over all ranks, with the gradient's norm. This is a step's one read from the device."""
        tally, sums = cls(), _device_sums(outputs)
        if not sums:
            return Totals({}, {}, counts), float(norm)
        if norm.is_cpu and ranks.size == 1:  # There is no device to wait for.
            *values, gradient_norm = map(float, (*sums.values(), norm))
        else:
            totals = ranks.add(torch.stack(list(sums.values())))
            *values, gradient_norm = torch.cat([totals, norm.to(totals)[None]]).tolist()
        tally._take(sums, values)
        return tally.over(Ranks(), counts), gradient_norm

    def _take(self, keys: Iterable[tuple[int, str]], values: Sequence[float]) -> None:
        for (kind, name), value in zip(keys, values, strict=True):
            (self._losses, self._metrics)[kind].update({name: value})

    def over(self, ranks: Ranks, counts: Counts) -> Totals:
        """`counts` are already those of all ranks."""
        metrics = ranks.sum(self._metrics) if self._metrics else {}
        return Totals(ranks.sum(self._losses), metrics, counts)


class Task(ABC, Generic[Batch]):
    metric_names: tuple[str, ...] = ("loss",)

    @abstractmethod
    def counts(self, batch: Batch) -> Counts:
        """How many items each loss and metric sums over, and how many "tokens" there are."""

    @abstractmethod
    def forward(self, model: nn.Module, batch: Batch, device: torch.device) -> Outputs: ...

    def replay_of(self, model: nn.Module, batch: Batch) -> tuple[Hashable, list[Tensor]] | None:
        """If `forward` can be replayed: a key of all that its path depends on, and its inputs."""
        return None

    def metrics(self, totals: Totals) -> dict[str, float]:
        """Those of `metric_names`. The lowest "loss" on validation marks the best model."""
        return {"loss": sum(totals.means(totals.losses).values()), **totals.means(totals.metrics)}

    def count(self, parts: Iterable[MicroBatch[Batch]]) -> Counts:
        """This rank's counts."""
        totals: dict[str, float] = {}
        for batch, real in parts:
            for name, count in self.counts(batch).items():
                totals[name] = totals.get(name, 0) + real * count
        return totals

    def accumulate(
        self, replica: Replica, parts: Sequence[MicroBatch[Batch]], counts: Counts, scale: float
    ) -> Sequence[Outputs]:
        """Leaves the gradient of `scale` times the step's loss, and returns this rank's outputs,
        still on the device.

        `counts` are those of all ranks. A task whose losses span micro-batches overrides this.
        If no rank has a target, all may return nothing, and the step then makes no update.
        """
        passes = functools.partial(self._passes, replica, parts, counts, scale)
        (batch, _), *others = parts
        if not (
            replica.replayed and not others and (found := self.replay_of(replica.model, batch))
        ):
            return passes()
        key, inputs = found
        weights = list(replica.weights.values())
        return replica.replayed.run(passes, (key, *counts.items(), scale), inputs, weights)

    def _passes(
        self, replica: Replica, parts: Sequence[MicroBatch[Batch]], counts: Counts, scale: float
    ) -> Sequence[Outputs]:
        outputs: list[Outputs] = []

        def losses(model: nn.Module, part: MicroBatch[Batch]) -> Sums:
            found = self.forward(model, part.batch, replica.backend.device)
            outputs.append(found.counted(part.real))
            return found.losses

        for number, part in enumerate(parts, start=1):
            scales = {name: part.real * scale / max(1, count) for name, count in counts.items()}
            replica.backward(functools.partial(losses, part=part), scales, number == len(parts))
        return outputs

    def evaluate(self, replica: Replica, parts: Iterable[MicroBatch[Batch]]) -> Totals:
        """Over all ranks. No tensor outlives its micro-batch: small ones fragment the heap."""
        tally, counts = Tally(), Counter[str]()
        with replica.evaluating():
            for part in parts:
                found = self.forward(replica.model, part.batch, replica.backend.device)
                tally.add([found.counted(part.real)])
                pulse.advance()
                counts.update(self.count([part]))
        return tally.over(replica.ranks, replica.ranks.sum(counts))


def gathered(
    replica: Replica, parts: Iterable[MicroBatch[Batch]], run: Callable[[Batch], Sequence[Tensor]]
) -> list[Tensor]:
    """For scores that are no means. Every rank gets what `run` gives for all examples, on the CPU
    and in the order of the first tensor.
    """
    own = []
    with replica.evaluating():
        for part in parts:
            found = [tensor.cpu().numpy() for tensor in run(part.batch)]
            own += [found] * part.real
            pulse.advance()
    everyones = itertools.chain.from_iterable(replica.ranks.gather(lambda: own))
    joined = [np.concatenate(column) for column in zip(*everyones, strict=True)]
    order = joined[0].argsort()
    return [torch.from_numpy(column[order]) for column in joined]


def _device_sums(outputs: Sequence[Outputs]) -> dict[tuple[int, str], Tensor]:
    """By the field of `Outputs` and the name, in an order that is the same on every rank."""
    terms = defaultdict(list)
    for output in outputs:
        for kind, sums in enumerate(output):
            for name, value in sums.items():
                terms[kind, name].append(value.float() if value.is_mps else value.double())
    return {key: functools.reduce(torch.add, terms[key]) for key in sorted(terms)}
