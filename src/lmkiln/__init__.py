"""Pre-trains transformer language models on your own files, with your own vocabulary.

The names in `__all__` and `lmkiln.compat` are public. Every other submodule is private.
"""

import importlib
from typing import TYPE_CHECKING

from lmkiln.errors import UserError

__all__ = [
    "Callback",
    "LanguageModel",
    "Progress",
    "Run",
    "TrainConfig",
    "Trainer",
    "UserError",
    "export",
    "extract",
    "inspect",
    "load",
    "plan",
    "prepare",
    "pretrain",
    "report",
]

if TYPE_CHECKING:
    from lmkiln.pipeline.export import export
    from lmkiln.pipeline.extracting import extract
    from lmkiln.pipeline.forecast import plan
    from lmkiln.pipeline.inspection import inspect
    from lmkiln.pipeline.language_model import LanguageModel, load
    from lmkiln.pipeline.preparing import prepare
    from lmkiln.pipeline.pretrain import Run, pretrain
    from lmkiln.pipeline.reporting import report
    from lmkiln.pipeline.trainer import Trainer
    from lmkiln.pipeline.trainer_config import TrainConfig
    from lmkiln.train.progress import Callback, Progress

    __version__: str
else:
    # Imported on first use, so that the command line starts without torch.
    _MODULES = {
        "Callback": "train.progress",
        "LanguageModel": "pipeline.language_model",
        "Progress": "train.progress",
        "Run": "pipeline.pretrain",
        "TrainConfig": "pipeline.trainer_config",
        "Trainer": "pipeline.trainer",
        "export": "pipeline.export",
        "extract": "pipeline.extracting",
        "inspect": "pipeline.inspection",
        "load": "pipeline.language_model",
        "plan": "pipeline.forecast",
        "prepare": "pipeline.preparing",
        "pretrain": "pipeline.pretrain",
        "report": "pipeline.reporting",
    }

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("lmkiln")
        if name not in _MODULES:
            raise AttributeError(f"module 'lmkiln' has no attribute {name!r}")
        return getattr(importlib.import_module(f"lmkiln.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
