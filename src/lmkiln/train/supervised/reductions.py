"""Finds what a user's loss is a mean over, by watching the PyTorch calls that make it.

A loss is read as a sum of terms. Each is a sum over the batch, or a mean with its denominator.
What cannot be read so, such as a penalty on the weights, is taken to be a mean over the rows.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

SUM, ROWS = "sum", "rows"  # The names of two terms. The others are means, numbered in order.
_MEAN = "mean"
_OTHER_SUM = "other sum"  # Perhaps not over the batch. Divided by a count, it is a mean.

_CLASS_LOSSES = F.cross_entropy, F.nll_loss
_ELEMENT_LOSSES = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.poisson_nll_loss, F.kl_div),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.soft_margin_loss),
    *(F.gaussian_nll_loss, F.hinge_embedding_loss, F.margin_ranking_loss),
)
_ROW_LOSSES = (
    *(F.ctc_loss, F.cosine_embedding_loss, F.triplet_margin_loss, F.multi_margin_loss),
    *(F.multilabel_margin_loss, F.multilabel_soft_margin_loss),
)
_SIGNATURES: dict[Any, inspect.Signature] = {
    loss: inspect.signature(loss) for loss in (*_CLASS_LOSSES, *_ELEMENT_LOSSES, *_ROW_LOSSES)
}
_COPIES = {"float", "double", "to", "type_as", "clone", "contiguous", "squeeze", "nan_to_num"}
_DIVISIONS = {"div", "div_", "truediv", "true_divide", "divide"}


@dataclass(frozen=True)
class Term:
    value: Tensor  # Its part of the loss. A mean over no targets is 0, with a gradient of 0.
    count: float  # A mean's denominator; for a sum, its targets.


class _Origin(IntEnum):
    """How a tensor comes from the batch. A call's result has the highest of its arguments'."""

    UNKNOWN = 0  # The weights, or the work of compiled code.
    PART = 1  # One row, or what is reduced over the rows.
    BATCH = 2
    NORMALISED = 3  # Divided by a scalar of the batch, so its sum may already be a mean.


class _Call(NamedTuple):
    function: Any
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    result: Tensor
    value: Tensor  # A copy, since `loss += ...` changes the result.


@dataclass(frozen=True)
class _Reduced:
    kind: str  # SUM, ROWS, _MEAN or _OTHER_SUM.
    value: Tensor
    count: float = 0


class _Tied(torch.autograd.Function):
    """A part of `loss`. Its backward pass sends `loss` no gradient, but runs its hooks: FSDP2 has
    put its own on the module's output.
    """

    @staticmethod
    def forward(context: Any, part: Tensor, loss: Tensor) -> Tensor:
        return part.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


def mean_name(number: int) -> str:
    return f"{_MEAN} {number}"


class Reductions(TorchFunctionMode):
    """Within it, notes each call that gives a scalar, and which tensors come from the `batch`."""

    def __init__(self, batch: Any) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self._origins: dict[int, tuple[weakref.ref[Tensor], _Origin]] = {}
        self._mark(batch, _Origin.BATCH)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if _is_scalar(result):
            self.calls.append(_Call(func, args, kwargs, result, result.clone()))
        if not torch.compiler.is_compiling() and isinstance(result, Tensor | tuple | list):
            self._follow(func, args, kwargs, result)
        return result

    def terms(self, loss: Tensor, rows: int) -> dict[str, Term]:
        """Those of a scalar that was made within it."""
        known: dict[int, list[_Reduced]] = {}
        latest: dict[int, Tensor] = {}  # Each scalar as it was, by the id of the one in use.
        for call in self.calls:
            arguments = [latest.get(id(argument), argument) for argument in call.arguments]
            found = self._reduction(call) or _arithmetic(call._replace(arguments=arguments), known)
            known[id(call.value)] = found if any(part.kind != ROWS for part in found) else []
            latest[id(call.result)] = call.value
        parts = known.get(id(latest.get(id(loss))), [])
        if not any(part.kind in (SUM, _MEAN) for part in parts):
            parts = [_Reduced(_MEAN, loss, rows)]
        terms: dict[str, Term] = {}
        for part in parts:
            means = len(terms.keys() - {SUM, ROWS})
            name = {_MEAN: mean_name(means), SUM: SUM}.get(part.kind, ROWS)
            earlier = terms.get(name, Term(part.value.new_zeros(()), 0))
            count = rows if name == ROWS else earlier.count + part.count
            value = _Tied.apply(part.value.float(), loss)  # type: ignore[no-untyped-call]
            terms[name] = Term(earlier.value + value, count)
        return terms

    def _mark(self, tensors: Any, saved: _Origin) -> None:
        for tensor in _tensors(tensors):
            self._origins[id(tensor)] = weakref.ref(tensor), saved

    def _origin(self, value: Any) -> _Origin:
        entry = self._origins.get(id(value))
        return entry[1] if entry and entry[0]() is value else _Origin.UNKNOWN

    def _follow(
        self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], result: Any
    ) -> None:
        inputs = _tensors((*arguments, *keywords.values()))
        saved = max(map(self._origin, inputs), default=_Origin.UNKNOWN)
        if saved == _Origin.BATCH:
            name = _name(function)
            second = arguments[1] if len(arguments) > 1 else keywords.get("dim")
            if name in _DIVISIONS and _is_scalar(second) and self._origin(second):
                saved = _Origin.NORMALISED
            elif _drops_rows(name, second):
                saved = _Origin.PART
        if saved:
            self._mark(result, saved)

    def _reduction(self, call: _Call) -> list[_Reduced]:
        if call.function in _SIGNATURES:
            given = _SIGNATURES[call.function].bind(*call.arguments, **call.keywords)
            given.apply_defaults()
            if self._origin(given.arguments.get("target")) == _Origin.PART:
                return []
            return _loss_function(call, given.arguments)
        name = _name(call.function)
        if name not in ("sum", "mean") or not call.arguments or not call.arguments[0].ndim:
            return []
        source = call.arguments[0]
        saved = self._origin(source)
        if name == "mean":
            return [_mean(call.value, source.numel(), source)] if saved >= _Origin.BATCH else []
        if saved == _Origin.PART:
            return []
        return [_Reduced(SUM if saved == _Origin.BATCH else _OTHER_SUM, call.value, source.numel())]


def _loss_function(call: _Call, given: Mapping[str, Any]) -> list[_Reduced]:
    source, reduction = next(iter(given.values())), given["reduction"]
    if given.get("size_average") is False:  # The old spelling.
        reduction = "sum"
    if call.function in _CLASS_LOSSES:
        count = _class_targets(source, given["target"], given["weight"], given["ignore_index"])
    elif call.function in _ROW_LOSSES:
        count = source.size(-2) if source.ndim > 1 else 1
    elif reduction == "batchmean":
        count = len(source)
    elif call.function in (F.mse_loss, F.l1_loss) and given.get("weight") is not None:
        count = _number(given["weight"].sum())
    else:
        count = source.numel()
    if reduction == "sum":
        return [_Reduced(SUM, call.value, count)]
    return [_mean(call.value, count, source)]


def _class_targets(scores: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> float:
    """What `cross_entropy` and `nll_loss` divide by."""
    if target.is_floating_point():  # Probabilities.
        return scores.numel() / scores.size(min(1, scores.ndim - 1))
    counted = target != ignored
    return float(counted.sum() if weight is None else weight[target[counted].long()].sum())


def _mean(value: Tensor, count: float, source: Tensor) -> _Reduced:
    """In place of 0 / 0 is a 0 that depends on `source`, so that every rank's gradients are set."""
    return _Reduced(_MEAN, value if count else source.flatten()[:0].sum(), count)


def _arithmetic(call: _Call, known: Mapping[int, list[_Reduced]]) -> list[_Reduced]:
    """The terms of a linear function of scalars. Any other function has none."""
    name, arguments = _name(call.function), call.arguments
    left = known.get(id(arguments[0]), []) if arguments else []
    if name in _COPIES or name in ("sum", "mean"):
        return left
    if name in ("clamp", "clamp_min", "clip") and _is_guarded_count(left, call):
        return left
    if name == "neg":
        return _times(left, -1)
    if len(arguments) != 2 or call.keywords:
        return []
    first, second = arguments
    right = known.get(id(second), [])
    if name in _DIVISIONS:
        return _divided(left, second, right)
    if name in ("mul", "mul_", "rmul") and not (left and right):
        parts, factor = (left, second) if left else (right, first)
        may_be_a_mean = isinstance(factor, Tensor) and any(part.kind == SUM for part in parts)
        return [] if may_be_a_mean else _times(parts, factor)
    if name not in ("add", "add_", "radd", "sub", "sub_", "rsub") or not (left or right):
        return []
    signs = {"sub": (1, -1), "sub_": (1, -1), "rsub": (-1, 1)}.get(name, (1, 1))
    if first is call.result:  # Changed in place, and never seen before.
        return []
    left, right = left or _unread(first, call), right or _unread(second, call)
    return _times(left, signs[0]) + _times(right, signs[1])


def _is_guarded_count(parts: Sequence[_Reduced], call: _Call) -> bool:
    """As in `mask.sum().clamp(min=1)`, where a micro-batch without targets must still count 0."""
    only_floor = len(call.arguments) + len(call.keywords) == 2 and "max" not in call.keywords
    return only_floor and _is_sum(parts) and _number(call.value) <= 1


def _is_sum(parts: Sequence[_Reduced]) -> bool:
    return any(part.kind in (SUM, _OTHER_SUM) for part in parts)


def _divided(
    parts: Sequence[_Reduced], divisor: Any, divisor_parts: Sequence[_Reduced]
) -> list[_Reduced]:
    """A sum becomes a mean, and its divisor is taken to count what the batch holds."""
    if not parts or not _number(divisor) >= 0:
        return []
    summed, count = {SUM}, _number(divisor)
    if _is_sum(divisor_parts):
        summed.add(_OTHER_SUM)
        count = sum(_number(part.value) for part in divisor_parts)  # From before any guard.
    found = [
        replace(part, value=part.value / divisor, count=part.count * _number(divisor))
        for part in parts
        if part.kind not in summed
    ]
    if sums := [part.value for part in parts if part.kind in summed]:
        total = torch.stack(sums).sum()
        found.append(_mean(total / divisor, count, total))
    return found


def _times(parts: Sequence[_Reduced], factor: Any) -> list[_Reduced]:
    return [replace(part, value=part.value * factor) for part in parts]


def _unread(scalar: Any, call: _Call) -> list[_Reduced]:
    if isinstance(scalar, Tensor):
        return [_Reduced(ROWS, scalar)]
    return [_Reduced(ROWS, torch.full_like(call.value, scalar))] if scalar else []


def _drops_rows(name: str, index: Any) -> bool:
    """Whether a call with this index or dimension picks one row, or reduces over the rows."""
    first = index[0] if isinstance(index, tuple | list) and index else index
    if name == "getitem":
        return isinstance(first, int)
    return name in ("unbind", "sum", "mean") and first in (0, None)


def _name(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return name.strip("_") if name.startswith("__") else name


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0


def _number(scalar: Any) -> float:
    return float(scalar.detach() if isinstance(scalar, Tensor) else scalar)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)
    elif isinstance(value, Mapping):
        yield from _tensors(list(value.values()))
