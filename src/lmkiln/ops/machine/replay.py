"""Records the kernels and operators that a function calls, to run them again without its Python.

It is to the CPU what a CUDA graph is to a GPU. A replay reads and writes the very memory that the
recording did, so the caller changes its inputs in place. The function must take the same path
whatever their values, and keep its weights where they are.
"""

import functools
import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lmkiln.ops.machine import cores, native

T = TypeVar("T")
Step = Callable[[], object]

aten = torch.ops.aten
_ALLOCATING = aten.empty, aten.empty_like, aten.new_empty
_ALIASING = aten._unsafe_view, aten.lift_fresh  # Views, though their schemas do not all say so.
_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_one_at_a_time = threading.RLock()  # A dispatch mode sets and restores flags of the whole process.


def can_record() -> bool:
    """In inference mode, an operator such as `to` comes as a view though it may copy."""
    return not torch.is_inference_mode_enabled()


class Recording(Generic[T]):
    """Making it calls the function. Its `result` holds the values of the latest replay."""

    def __init__(self, function: Callable[[], T]) -> None:
        assert can_record()
        recorder = _Recorder()
        token = native.listener.set(recorder.add_call)
        try:
            with _one_at_a_time, recorder:
                self.result = function()
        finally:
            native.listener.reset(token)
        self._memory = recorder.memory
        self._steps: list[Step] = []
        for are_calls, group in itertools.groupby(recorder.steps, lambda x: isinstance(x, tuple)):
            steps = list(group)
            self._steps += [native.Calls(steps)] if are_calls else steps

    def replay(self) -> T:
        cores.watch.check()
        # The operators are those that autograd and autocast have already chosen.
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
            for step in self._steps:
                step()
        return self.result


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Any] = []
        self.memory: dict[int, torch.UntypedStorage] = {}  # All that a step uses, by its address.
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # By size.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def add_call(self, name: str, given: bytes, tensors: list[Tensor]) -> None:
        self.steps.append((name, given))
        for tensor in tensors:
            self._hold(tensor)

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        result = operator(*arguments, **keywords)
        if operator.is_view or operator.overloadpacket in _ALIASING:
            return result
        if operator.overloadpacket in _ALLOCATING:
            return self._pooled(result) if result.numel() else result
        if _READING & {*operator.tags} and operator.overloadpacket != aten.index:
            raise RuntimeError(f"{operator} depends on values, so it cannot be replayed.")
        arguments, keywords, out = tree_map_only(Tensor, self._alias, (arguments, keywords, result))
        self.steps.append(_step(operator, arguments, keywords, out))
        return result

    def _pooled(self, like: Tensor) -> Tensor:
        """In memory that a dead tensor had, if there is any: it is likely to be in the cache."""
        size = like.untyped_storage().nbytes()
        free = self._free[size]
        block = free.pop() if free else torch.empty(size, dtype=torch.uint8)
        self._hold(block)
        lent = block.numpy()  # It lives as long as any tensor that is made from it.
        weakref.finalize(lent, free.append, block).atexit = False
        return _placed(like, torch.from_numpy(lent).untyped_storage())

    def _hold(self, tensor: Tensor) -> torch.UntypedStorage:
        storage = tensor.untyped_storage()
        return self.memory.setdefault(storage.data_ptr(), storage)

    def _alias(self, tensor: Tensor) -> Tensor:
        """The same memory, without keeping it from the pool."""
        return _placed(tensor, self._hold(tensor))


def _placed(like: Tensor, storage: torch.UntypedStorage) -> Tensor:
    empty = torch.empty(0, dtype=like.dtype)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def _step(operator: Any, arguments: Any, keywords: dict[str, Any], out: Any) -> Step:
    """Leaves the operator's result where `out` is."""
    if operator._schema.is_mutable:
        return functools.partial(operator._op, *arguments, **keywords)
    if operator.overloadpacket in (aten._to_copy, aten.clone):
        return functools.partial(out.copy_, arguments[0])
    if into := _out_variant(operator):
        return functools.partial(into._op, *arguments, **keywords, out=out)
    targets = tree_leaves(out)

    def compute_and_copy() -> None:
        for target, value in zip(
            targets, tree_leaves(operator(*arguments, **keywords)), strict=True
        ):
            if target is not None:
                target.copy_(value)

    return compute_and_copy


@functools.cache
def _out_variant(operator: Any) -> Any:
    """The overload that takes the same arguments, and `out`."""

    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in overload._schema.arguments]

    packet, wanted = operator.overloadpacket, [*signature(operator), ("out", "Tensor")]
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((overload for overload in overloads if signature(overload) == wanted), None)
