"""The base model of a LoRA run, which holds the weights that its checkpoints leave out."""

from dataclasses import asdict, dataclass
from typing import Any

from lmkiln.files import read_record, write_json
from lmkiln.run.folder import RunFolder
from lmkiln.train.progress import Callback

FORMAT = 1


@dataclass(frozen=True)
class BaseModel(Callback):
    """It is in the run's base.json, and as a callback's state in each checkpoint."""

    name: str  # On the Hub, or an absolute path.
    revision: str | None  # The commit, on the Hub.
    weights_hash: str
    tokens: int  # How many its tokenizer has.
    format: int = FORMAT

    @classmethod
    def of(cls, run: RunFolder) -> "BaseModel":
        return read_record(run.base, cls, FORMAT)

    def save(self, run: RunFolder) -> None:
        write_json(run.base, asdict(self))

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)
