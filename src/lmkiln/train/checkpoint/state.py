"""All that a resumed run needs, as tensors and JSON."""

import base64
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmkiln.errors import UserError
from lmkiln.ops.shards import is_sharded, local, own_rows
from lmkiln.ops.tensor_files import in_memory
from lmkiln.train.checkpoint.checkpoints import Checkpoint
from lmkiln.train.distributed.replica import Replica
from lmkiln.train.optim.optimizers import Optimizer
from lmkiln.train.optim.parameters import base_weights, stored_name, stored_parameters
from lmkiln.train.progress import Progress, Stateful, Timing

MODEL, OTHER = "model.", "other."  # Prefixes of tensors' names.
_NO_STATE: dict[str, Any] = {"dict": []}  # An empty state, packed.


@dataclass
class TrainingState:
    replica: Replica
    optimizers: Sequence[Optimizer]
    parts: Mapping[str, Stateful]
    progress: Progress
    timing: Timing
    optional: Collection[str] = ()  # The parts that may join or leave a run between launches.
    step_seconds: float | None = None  # The median of the launch before.

    def weights(self) -> dict[str, Tensor]:
        """The model's part of `tensors`."""
        return {MODEL + name: local(tensor) for name, tensor in self._model().items()}

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors: this rank's rows of sharded ones, and the others whole."""
        model = self.weights()
        for optimizer in self.optimizers:
            model |= {f"optimizer.{name}": tensor for name, tensor in optimizer.state().items()}
        return model

    def first_rows(self) -> dict[str, int]:
        """Where this rank's rows begin, for each sharded tensor."""
        starts = {
            name: own_rows(tensor).start
            for name, tensor in self._model().items()
            if is_sharded(tensor)
        }
        owners = {
            key: key.partition(".")[2].partition(":")[0]
            for key, tensor in self.tensors().items()
            if tensor.ndim
        }
        return {key: starts[owner] for key, owner in owners.items() if owner in starts}

    def median_step_seconds(self) -> float | None:
        return statistics.median(self.timing.recent) if self.timing.recent else self.step_seconds

    def values(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """This rank's other state: JSON, and copies of the tensors that it refers to."""
        packer = _Packer(f"{OTHER}{self.replica.ranks.rank}.")
        timing = {name: value for name, value in vars(self.timing).items() if name != "recent"}
        return {
            "progress": asdict(self.progress),
            "timing": timing | {"median": self.median_step_seconds()},
            "parts": {
                name: packer.pack(part.state_dict(), name) for name, part in self.parts.items()
            },
            "extra": packer.pack(self._extra(), "the model"),
        }, packer.tensors

    def load_values(self, checkpoint: Checkpoint, goes_on: bool) -> None:
        """Loads all but `tensors`, and checks that those are there. A run that `goes_on` must have
        the same parts with state as before. An added rank takes the state of rank 0.
        """
        checkpoint.check_tensors(self.tensors(), self.first_rows(), others=OTHER)
        saved = checkpoint.state()["ranks"]
        rank = self.replica.ranks.rank if self.replica.ranks.rank < len(saved) else 0
        values = saved[rank]
        prefix = f"{OTHER}{rank}."
        tensors = in_memory(checkpoint.tensors(prefix))
        packed = {name: values["parts"][name] for name in self.parts if name in values["parts"]}
        try:
            states = {name: _unpack(state, tensors) for name, state in packed.items()}
            extra = _unpack(values["extra"], tensors)
        except KeyError as error:
            raise checkpoint.mismatch(f"lacks the tensor {prefix}{error.args[0]}") from error
        needed = {name for name, part in self.parts.items() if _has_state(part)}
        missing = (needed - {*states, *self.optional}) | (self._extra().keys() - extra.keys())
        if missing and goes_on:
            raise checkpoint.mismatch(f"lacks the state of {min(missing)}")
        unused = {name for name, state in values["parts"].items() if state != _NO_STATE}
        unused -= {*self.parts, *self.optional}
        if unused and goes_on and rank == self.replica.ranks.rank:
            raise checkpoint.mismatch(f"holds the state of {min(unused)}, which this run lacks")
        vars(self.progress).update(values["progress"], rank=self.progress.rank)
        timing = dict(values["timing"])
        self.step_seconds = timing.pop("median")
        vars(self.timing).update(timing)
        for name, state in states.items():
            self.parts[name].load_state_dict(state)
        if extra:
            self.replica.model.load_state_dict(extra, strict=False)

    def _model(self) -> dict[str, Tensor]:
        """Each parameter and persistent buffer once, however many names it has."""
        model = self.replica.model
        kept = model.state_dict().keys()
        buffers = {stored_name(model, name): x for name, x in model.named_buffers() if name in kept}
        left_out = base_weights(model)
        return {
            name: x for name, x in stored_parameters(model).items() if x not in left_out
        } | buffers

    def _extra(self) -> dict[str, Any]:
        state = self.replica.model.state_dict()
        return {name: value for name, value in state.items() if name.endswith("_extra_state")}


@dataclass
class _Packer:
    prefix: str
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def pack(self, value: Any, owner: str) -> Any:
        """JSON that gives back the same types. Every object in it is a tag, so no key can clash."""
        match value:
            case np.generic():
                return self.pack(value.item(), owner)
            case None | bool() | int() | float() | str():
                return value
            case list():
                return [self.pack(item, owner) for item in value]
            case tuple():
                return {"tuple": self.pack(list(value), owner)}
            case set():
                return {"set": self.pack(list(value), owner)}
            case Mapping():
                return {"dict": [self.pack(list(item), owner) for item in value.items()]}
            case bytes():
                return {"bytes": base64.b64encode(value).decode()}
            case Tensor():
                number = str(len(self.tensors))
                self.tensors[self.prefix + number] = value.detach().to("cpu", copy=True)
                return {"tensor": number}
            case np.ndarray() if value.dtype.kind in "biuf":
                return {"array": self.pack(torch.from_numpy(value.copy()), owner)}
        raise UserError(
            f"The state of {owner} holds a {type(value).__name__}, which cannot be saved without "
            "pickle. Use numbers, strings, bytes, tensors, arrays, lists, tuples, sets and dicts."
        )


def _has_state(part: Stateful) -> bool:
    return type(part).state_dict is not Stateful.state_dict


def _unpack(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_unpack(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    builders: dict[str, Any] = {
        "tuple": tuple,
        "set": set,
        "dict": dict,
        "bytes": base64.b64decode,
        "tensor": lambda number: tensors[number].clone(),  # Apart from the file, which may go.
        "array": Tensor.numpy,
    }
    return builders[tag](_unpack(content, tensors))
