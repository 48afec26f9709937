"""The loss of any module: one that it returns itself, or a function of its output and a target."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lmkiln.errors import UserError
from lmkiln.train.batches import MicroBatch
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.distributed.replica import Replica, Sums
from lmkiln.train.distributed.watchdog import pulse
from lmkiln.train.seeding import own_randomness
from lmkiln.train.supervised.metrics import Metric, MetricSums
from lmkiln.train.supervised.reductions import ROWS, SUM, Reductions, Term, mean_name
from lmkiln.train.supervised.signatures import mismatch
from lmkiln.train.supervised.wrappers import unwrapped
from lmkiln.train.task import Counts, Outputs, Task, Totals

LossFunction = Callable[[Any, Any], Tensor]
_Terms = Mapping[str, Term]  # Of one micro-batch.

_WITHOUT_LOSS = (
    "Without loss=, it gets the whole example and must return the loss. If it takes only the "
    "inputs, pass a loss to the Trainer, such as loss=torch.nn.functional.cross_entropy."
)
_WITH_LOSS = (
    'With loss=, it gets all of the example but its last item, or its "labels". '
    "If it computes its own loss, leave loss= out."
)


class Rows(NamedTuple):
    data: Any  # As collated: a tensor, a sequence of arguments or a mapping of keywords.
    size: int


class SupervisedTask(Task[Rows]):
    """Any split of a batch gives the whole batch's loss and gradient.

    A loss's denominators are known only after the forward pass. So each micro-batch is weighted by
    its own, and the gradient is divided by their total afterwards. Where one divisor cannot serve
    all the terms, forward passes without gradients find the totals first.
    """

    def __init__(
        self,
        loss: LossFunction | None,
        validates_on_stream: bool = False,
        metrics: Mapping[str, Metric] | None = None,
    ) -> None:
        self._metrics = MetricSums(metrics or {})
        self.metric_names = ("loss", *self._metrics.functions)
        self._loss = loss
        self._validates_on_stream = validates_on_stream
        self._counts_first = False  # It saves time, and changes no result.

    def counts(self, batch: Rows) -> Counts:
        """Tokens are the integer targets that are not negative; without any, the examples."""
        targets = _targets(batch.data)
        tokens = batch.size
        if isinstance(targets, Tensor) and not targets.is_floating_point():
            tokens = int((targets >= 0).sum())
        return {"rows": batch.size, "tokens": tokens}

    def forward(self, model: nn.Module, batch: Rows, device: torch.device) -> Outputs:
        terms = self._terms(model, batch, device)
        return Outputs({name: _sum(name, term) for name, term in terms.items()})

    def metrics(self, totals: Totals) -> dict[str, float]:
        """`accumulate` and `evaluate` have divided already."""
        return {"loss": sum(totals.losses.values(), 0.0), **self._metrics.means(totals.metrics)}

    def accumulate(
        self, replica: Replica, parts: Sequence[MicroBatch[Rows]], counts: Counts, scale: float
    ) -> Sequence[Outputs]:
        """A step with no targets on any rank has no sums."""
        if len(parts) == replica.ranks.size == 1:
            found = self._backward(replica, parts, scale, lambda terms: dict.fromkeys(terms, 1.0))
            totals = _totals(found, replica.ranks)
        else:
            found, totals = self._accumulate_split(replica, parts, counts["rows"], scale)
        if not _has_targets(totals):
            return []
        loss = torch.zeros((), device=replica.backend.device)
        for terms in found:
            loss += _weighted(terms, _fractions(terms, totals))
        sums = {key: loss.new_tensor(total) for key, total in self._metrics.sums.items()}
        return [Outputs({"loss": loss}, sums)]

    def evaluate(self, replica: Replica, parts: Iterable[MicroBatch[Rows]]) -> Totals:
        sums, counts = Counter[str](), Counter[str]()
        self._metrics.clear()
        with replica.evaluating(reads_alone=not self._validates_on_stream):
            for batch, real in parts:
                terms = self._terms(replica.model, batch, replica.backend.device, real)
                pulse.advance()
                if real:
                    sums.update({name: float(_sum(name, term)) for name, term in terms.items()})
                    counts.update({name: term.count for name, term in terms.items()})
        totals = _over_ranks(counts, replica.ranks)
        if not _has_targets(totals):
            raise UserError("The validation set has no targets: the loss ignores all its labels.")
        means = {
            name: total if name == SUM else total / totals[name]
            for name, total in _over_ranks(sums, replica.ranks).items()
            if totals[name]
        }
        return Totals(means, replica.ranks.sum(self._metrics.sums), totals)

    def _accumulate_split(
        self, replica: Replica, parts: Sequence[MicroBatch[Rows]], rows: float, scale: float
    ) -> tuple[list[_Terms], Counts]:
        ranks = replica.ranks
        may_overflow = replica.backend.precision == "fp16"  # If it were divided only afterwards.
        counts_first = self._counts_first or may_overflow
        provisional = functools.partial(_provisional, rows=rows)
        restore_buffers = _buffer_restorer(replica.model)
        with own_randomness():  # So that a repeat draws the same masks.
            if counts_first:
                found = self._forward(replica, parts)
            else:
                found = self._backward(replica, parts, scale, provisional)
        totals = _totals(found, ranks)
        factor = None if may_overflow else _common_factor(found, totals, rows, ranks)
        if counts_first or factor is None:
            self._counts_first = True
            replica.clear_gradients()
            restore_buffers()
            weigh = provisional if factor else functools.partial(_fractions, totals=totals)
            try:
                found = self._backward(replica, parts, scale, weigh)
            finally:
                replica.exchanging = ranks.size > 1  # No rank can repeat the count alone.
        if factor and factor != 1 and (gradients := replica.gradients()):
            torch._foreach_mul_(gradients, factor)
        return found, totals

    def _forward(self, replica: Replica, parts: Sequence[MicroBatch[Rows]]) -> list[_Terms]:
        """The terms of each real micro-batch."""
        replica.exchanging = replica.sharded
        with torch.no_grad(), replica.backend.autocast():
            found = [self._terms(replica.model, x.batch, replica.backend.device) for x in parts]
        return [terms for terms, part in zip(found, parts, strict=True) if part.real]

    def _backward(
        self,
        replica: Replica,
        parts: Sequence[MicroBatch[Rows]],
        scale: float,
        weigh: Callable[[_Terms], Mapping[str, float]],
    ) -> list[_Terms]:
        """Adds the gradient of the weighted terms, and returns those of each real micro-batch."""
        found: list[_Terms] = []
        self._metrics.clear()

        def forward(model: nn.Module, part: MicroBatch[Rows]) -> Sums:
            terms = self._terms(model, part.batch, replica.backend.device, part.real)
            if part.real:
                found.append({name: Term(x.value.detach(), x.count) for name, x in terms.items()})
            return {"loss": _weighted(terms, weigh(terms))}

        for number, part in enumerate(parts, start=1):
            scales = {"loss": part.real * scale}
            replica.backward(functools.partial(forward, part=part), scales, number == len(parts))
        return found

    def _terms(
        self, model: nn.Module, batch: Rows, device: torch.device, is_measured: bool = False
    ) -> _Terms:
        data = _on_device(batch.data, device)
        targets = _targets(data)
        if self._loss is None:
            with (reductions := Reductions(data)):
                output = _call(model, data, _WITHOUT_LOSS)
                loss = _scalar(_returned_loss(output))
        elif targets is None:
            raise UserError(
                'With a loss function, an example is (*inputs, target) or has "labels". Where '
                "they are two tensors, pass torch.utils.data.TensorDataset(inputs, targets)."
            )
        else:
            output = _call(model, _inputs(data), _WITH_LOSS)
            with (reductions := Reductions([output, data])):
                loss = _scalar(self._loss(output, targets))
        if is_measured:
            self._metrics.add(output, targets, batch.size)
        return reductions.terms(loss, batch.size)


def _sum(name: str, term: Term) -> Tensor:
    return term.value if name == SUM else term.value.cpu().double() * term.count


def _weighted(terms: _Terms, weights: Mapping[str, float]) -> Tensor:
    return torch.stack([term.value * weights[name] for name, term in terms.items()]).sum()


def _fractions(terms: _Terms, totals: Counts) -> dict[str, float]:
    """The weight of each of a micro-batch's terms in the whole batch's loss."""
    return {
        name: 1.0 if name == SUM else term.count / (totals.get(name) or 1)
        for name, term in terms.items()
    }


def _provisional(terms: _Terms, rows: float) -> dict[str, float]:
    """Weights that need no totals: all go by the denominator of the first mean."""
    first = terms.get(mean_name(0))
    return dict.fromkeys(terms, first.count / rows if first else 1.0)


def _common_factor(
    found: Sequence[_Terms], totals: Counts, rows: float, ranks: Ranks
) -> float | None:
    """What turns every provisional weight on every rank into the right one, if anything does."""
    factor = rows / (totals.get(mean_name(0)) or rows)
    fits = all(
        math.isclose(weight * factor, _fractions(terms, totals)[name], rel_tol=1e-6)
        for terms in found
        for name, weight in _provisional(terms, rows).items()
        if terms[name].count
    )
    (any_differs,) = ranks.max(not fits)
    return None if any_differs else factor


def _totals(found: Sequence[_Terms], ranks: Ranks) -> Counts:
    counts = Counter[str]()
    for terms in found:
        counts.update({name: term.count for name, term in terms.items()})
    return _over_ranks(counts, ranks)


def _over_ranks(values: Mapping[str, float], ranks: Ranks) -> dict[str, float]:
    """Adds up each term. A rank may lack some."""
    (means,) = ranks.max(len(values.keys() - {SUM, ROWS}))
    names = [SUM, ROWS, *map(mean_name, range(int(means)))]
    return ranks.sum({name: values.get(name, 0) for name in names})


def _has_targets(totals: Counts) -> bool:
    return any(count for name, count in totals.items() if name != ROWS)


def _buffer_restorer(model: nn.Module) -> Callable[[], None]:
    """A function that undoes what forward passes do from now on, such as to running statistics."""
    saved = {name: buffer.clone() for name, buffer in model.named_buffers()}

    def restore() -> None:
        for name, buffer in model.named_buffers():
            if name in saved and saved[name].shape == buffer.shape:
                buffer.detach().copy_(saved[name])

    return restore


def _scalar(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        raise UserError(f"The loss is a {type(loss).__name__}. Return a tensor, without .item().")
    if torch.is_grad_enabled() and not loss.requires_grad:
        raise UserError(
            "The loss has no gradient. Compute it from the model's output, without argmax, "
            "detach or NumPy on the way."
        )
    return loss.float().mean() if loss.ndim else loss


def _targets(data: Any) -> Any:
    if isinstance(data, Mapping):
        return data.get("labels")
    return data[-1] if isinstance(data, tuple | list) and len(data) > 1 else None


def _inputs(data: Any) -> Any:
    if isinstance(data, Mapping):
        return {name: value for name, value in data.items() if name != "labels"}
    return data[:-1]


def _call(model: nn.Module, data: Any, advice: str) -> Any:
    """`advice` is for a model that takes other arguments."""
    arguments, keywords = [], {}
    if isinstance(data, Mapping):
        keywords = dict(data)
    else:
        arguments = list(data) if isinstance(data, tuple | list) else [data]
    try:
        return model(*arguments, **keywords)
    except TypeError as error:
        if not (reason := mismatch(model, *arguments, **keywords)):
            raise
        given = ", ".join(keywords) or f"{len(arguments)} argument(s)"
        name = type(unwrapped(model)).__name__
        raise UserError(f"{name}.forward cannot take {given} ({reason}). {advice}") from error


def _returned_loss(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(output, Tensor) and output.ndim == 0:
        loss = output
    elif loss is None and isinstance(output, tuple | list) and len(output) > 1:
        # transformers puts the loss first in a tuple, and minGPT second.
        loss = output[0] if getattr(output[0], "ndim", None) == 0 else output[1]
    if not isinstance(loss, Tensor):
        raise UserError(
            "The model returned no loss. Return a scalar, (logits, loss) or something with a .loss "
            '(a transformers model needs "labels"), or pass loss= to the Trainer.'
        )
    return loss


def _on_device(data: Any, device: torch.device) -> Any:
    if hasattr(data, "to"):
        return data.to(device)
    if isinstance(data, Mapping):
        return {key: _on_device(value, device) for key, value in data.items()}
    if isinstance(data, tuple | list):
        moved = [_on_device(value, device) for value in data]
        return type(data)(*moved) if hasattr(data, "_fields") else type(data)(moved)
    return data
