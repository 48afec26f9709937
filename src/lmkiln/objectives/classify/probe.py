"""Fits a new head to the frozen backbone's features, before any tuning: LP-FT (Kumar et al., 2022).

A random head would first spend steps on itself, and its gradients would distort the features.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lmkiln.config.reading import LabelKind
from lmkiln.models.classifier import ClassifierHead
from lmkiln.models.model import Model
from lmkiln.objectives.classify.batches import LabelledBatch, label_kind
from lmkiln.objectives.classify.scoring import row_losses
from lmkiln.objectives.ordered import RaggedBatches
from lmkiln.ops.shards import edited_whole
from lmkiln.terminal import say
from lmkiln.train.backend import Backend
from lmkiln.train.distributed.replica import Replica
from lmkiln.train.task import gathered

_FEWEST, _MOST = 16, 2**14  # Examples.
_MOST_LOGITS = 2**22
_SPREAD = 0.5  # Of each feature. A pooler's activation is nearly linear over that.
_PENALTIES = 1000.0, 100.0, 10.0, 1.0, 0.1  # Of the squared weights, against the summed loss.
_ITERATIONS = 25


def fit_head(
    model: Model[Any, ClassifierHead],
    batches: RaggedBatches[LabelledBatch],
    count: int,
    micro_batch: int,
    backend: Backend,
) -> None:
    """On every rank, from so many examples. They are those that the first epoch comes to last."""
    examples, head = batches.examples, model.head
    most = min(_MOST, _MOST_LOGITS // len(model.config.labels), len(examples))
    count = min(most, max(count, _FEWEST))
    last = replace(
        examples,
        count=count,
        numbers_at=lambda at: examples.numbers_at([len(examples) - 1 - x for x in at]),
    )
    if backend.ranks.is_first:
        say(f"Fitting the new head to {count:,} examples.")

    def run(batch: LabelledBatch) -> tuple[Tensor, ...]:
        hidden = model(batch.inputs.to(backend.device), with_hidden=True)
        return batch.numbers, hidden, batch.targets

    replica = Replica(model, backend, trains=False)
    _, hidden, targets = gathered(replica, replace(batches, examples=last).whole(micro_batch), run)
    fitted = backend.ranks.first(lambda: _fitted(head, hidden, targets))
    with edited_whole(list(head.parameters())) as weights:
        for weight, values in zip(weights, fitted, strict=True):
            weight.copy_(torch.from_numpy(values))


def _fitted(head: ClassifierHead, hidden: Tensor, targets: Tensor) -> list[Any]:
    """The head's weights, as arrays. A pooler standardises the features."""
    kind, has_bias = label_kind(head.config), head.output.bias is not None
    centre = hidden.mean(0) * has_bias
    deviations = (hidden - centre).square().mean(0).sqrt()
    gains = _SPREAD / (deviations + 0.1 * deviations.mean() + 1e-6)
    features = (hidden - centre) * gains
    shift = 0.0
    if kind == "number":
        shift = float(targets.mean()) * has_bias
        targets = (targets - shift) / head.lr_scale
    if not head.pooler:
        weight, _ = _linear_fit(features, targets, kind, len(head.config.labels), has_bias)
        return [(weight * gains * head.lr_scale).numpy()]
    features = head.activated(features + head.linear_point)
    means = features.mean(0)
    weight, bias = _linear_fit(features - means, targets, kind, len(head.config.labels), has_bias)
    pooler = gains.diag(), head.linear_point - centre * gains
    output = weight * head.lr_scale, (bias - weight @ means) * head.lr_scale + shift
    return [values.numpy() for values in (*pooler, *output)]


def _linear_fit(
    features: Tensor, targets: Tensor, kind: LabelKind, labels: int, has_bias: bool
) -> tuple[Tensor, Tensor]:
    """Logistic or ridge regression. The penalty falls for as long as that helps on a fifth of the
    examples, which are left out until the last fit.
    """
    weight = torch.zeros(labels, features.size(1), requires_grad=True)
    bias = torch.zeros(labels, requires_grad=True)
    is_left_out = torch.arange(len(features)) % 5 == 4

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return row_losses(torch.addmm(bias * has_bias, x, weight.T), y, kind, 1.0).sum()

    def fit(x: Tensor, y: Tensor, penalty: float) -> None:
        optimizer = torch.optim.LBFGS(
            [weight, bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
        )

        def objective() -> Tensor:
            optimizer.zero_grad()
            # The bias of a label that no example has would otherwise fall without end.
            total = loss(x, y) + (penalty * weight.square().sum() + 0.1 * bias.square().sum()) / 2
            (total / len(x)).backward()
            return total.detach() / len(x)

        optimizer.step(objective)

    lowest, chosen = math.inf, _PENALTIES[0]
    for penalty in _PENALTIES:
        fit(features[~is_left_out], targets[~is_left_out], penalty)
        found = float(loss(features[is_left_out], targets[is_left_out]).detach())
        if not found < lowest:
            break
        lowest, chosen = found, penalty
    fit(features, targets, chosen)
    return weight.detach(), bias.detach()
