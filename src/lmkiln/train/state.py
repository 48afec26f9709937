"""All that a resumed run needs, as tensors and JSON."""

import base64
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from lmkiln.errors import UserError
from lmkiln.train.optimizers import Optimizer
from lmkiln.train.progress import Progress, Stateful, Timing
from lmkiln.train.replica import Replica, local

MODEL = "model."  # The prefix of the model's tensors.


@dataclass
class TrainingState:
    replica: Replica
    optimizers: Sequence[Optimizer]
    parts: Mapping[str, Stateful]
    progress: Progress
    timing: Timing
    step_seconds: float | None = None  # The median of the launch before.

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors: this rank's rows of sharded ones, and the others whole."""
        model = {MODEL + name: local(tensor) for name, tensor in self._model().items()}
        for optimizer in self.optimizers:
            model |= {f"optimizer.{name}": tensor for name, tensor in optimizer.state().items()}
        return model

    def first_rows(self) -> dict[str, int]:
        """Where this rank's rows begin, for each sharded tensor."""
        starts = {
            name: self.replica.ranks.share(len(tensor)).start
            for name, tensor in self._model().items()
            if hasattr(tensor, "to_local")
        }
        owners = {
            key: key.partition(".")[2].partition(":")[0]
            for key, tensor in self.tensors().items()
            if tensor.ndim
        }
        return {key: starts[owner] for key, owner in owners.items() if owner in starts}

    def median_step_seconds(self) -> float | None:
        return statistics.median(self.timing.recent) if self.timing.recent else self.step_seconds

    def values(self) -> dict[str, Any]:
        """This rank's state apart from `tensors`, for JSON."""
        timing = {name: value for name, value in vars(self.timing).items() if name != "recent"}
        return {
            "progress": asdict(self.progress),
            "timing": timing | {"median": self.median_step_seconds()},
            "parts": {name: _pack(part.state_dict(), name) for name, part in self.parts.items()},
            "extra": _pack(self._extra(), "the model"),
        }

    def load_values(self, values: Mapping[str, Any]) -> None:
        vars(self.progress).update(values["progress"], rank=self.progress.rank)
        timing = dict(values["timing"])
        self.step_seconds = timing.pop("median")
        vars(self.timing).update(timing)
        for name, part in self.parts.items():
            if name in values["parts"]:
                part.load_state_dict(_unpack(values["parts"][name]))
        if extra := _unpack(values["extra"]):
            self.replica.model.load_state_dict(extra, strict=False)

    def _model(self) -> dict[str, Tensor]:
        """Each parameter and persistent buffer once, however many names it has."""
        model, kept = self.replica.model, self.replica.model.state_dict().keys()
        buffers = {name: buffer for name, buffer in model.named_buffers() if name in kept}
        return {**dict(model.named_parameters()), **buffers}

    def _extra(self) -> dict[str, Any]:
        state = self.replica.model.state_dict()
        return {name: value for name, value in state.items() if name.endswith("_extra_state")}


def _pack(value: Any, owner: str) -> Any:
    """JSON that gives back the same types. Every object in it is a tag, so no key can clash."""
    match value:
        case np.generic():
            return _pack(value.item(), owner)
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [_pack(item, owner) for item in value]
        case tuple():
            return {"tuple": _pack(list(value), owner)}
        case set():
            return {"set": _pack(list(value), owner)}
        case Mapping():
            return {"dict": [_pack(list(item), owner) for item in value.items()]}
        case bytes():
            return {"bytes": base64.b64encode(value).decode()}
        case Tensor():
            stored = safetensors.torch.save({"value": value.detach().cpu().contiguous()})
            return {"tensor": _pack(stored, owner)}
        case np.ndarray():
            return {"array": _pack(torch.from_numpy(value.copy()), owner)}
    raise UserError(
        f"The state of {owner} holds a {type(value).__name__}, which cannot be saved without "
        "pickle. Use numbers, strings, bytes, tensors, arrays, lists, tuples, sets and dicts."
    )


def _unpack(value: Any) -> Any:
    if isinstance(value, list):
        return [_unpack(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    builders: dict[str, Any] = {
        "tuple": tuple,
        "set": set,
        "dict": dict,
        "bytes": base64.b64decode,
        "tensor": lambda stored: safetensors.torch.load(stored)["value"],
        "array": Tensor.numpy,
    }
    return builders[tag](_unpack(content))
