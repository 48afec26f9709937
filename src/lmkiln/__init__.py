"""Pre-trains transformer language models on your own files, with your own vocabulary.

The names in `__all__`, `lmkiln.nn` and `lmkiln.compat` are public. Other submodules are private.
"""

import importlib
import random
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
    "cache_list",
    "cache_prune",
    "diff",
    "evaluate",
    "export",
    "extract",
    "finetune",
    "inspect",
    "load",
    "plan",
    "prepare",
    "pretrain",
    "report",
    "status",
    "sweep",
]

if TYPE_CHECKING:
    from lmkiln.api.cache import cache_list, cache_prune
    from lmkiln.api.diff import diff
    from lmkiln.api.export import export
    from lmkiln.api.extract import extract
    from lmkiln.api.finetune import finetune
    from lmkiln.api.inspect import inspect
    from lmkiln.api.language_model import LanguageModel, load
    from lmkiln.api.plan import plan
    from lmkiln.api.prepare import prepare
    from lmkiln.api.pretrain import pretrain
    from lmkiln.api.report import report
    from lmkiln.api.side_by_side import evaluate
    from lmkiln.api.status import status
    from lmkiln.api.sweep import sweep
    from lmkiln.api.trainer.config import TrainConfig
    from lmkiln.api.trainer.trainer import Trainer
    from lmkiln.run.result import Run
    from lmkiln.train.progress import Callback, Progress

    __version__: str
else:
    # Imported on first use, so that the command line starts without torch.
    _MODULES = {
        "Callback": "train.progress",
        "LanguageModel": "api.language_model",
        "Progress": "train.progress",
        "Run": "run.result",
        "TrainConfig": "api.trainer.config",
        "Trainer": "api.trainer.trainer",
        "cache_list": "api.cache",
        "cache_prune": "api.cache",
        "diff": "api.diff",
        "evaluate": "api.side_by_side",
        "export": "api.export",
        "extract": "api.extract",
        "finetune": "api.finetune",
        "inspect": "api.inspect",
        "load": "api.language_model",
        "plan": "api.plan",
        "prepare": "api.prepare",
        "pretrain": "api.pretrain",
        "report": "api.report",
        "status": "api.status",
        "sweep": "api.sweep",
    }

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("lmkiln")
        if name == "nn":
            return importlib.import_module("lmkiln.nn")
        if name not in _MODULES:
            raise AttributeError(f"module 'lmkiln' has no attribute {name!r}")
        state = random.getstate()  # Importing rich draws from it.
        try:
            return getattr(importlib.import_module(f"lmkiln.{_MODULES[name]}"), name)
        finally:
            random.setstate(state)

    def __dir__() -> list[str]:
        return __all__
