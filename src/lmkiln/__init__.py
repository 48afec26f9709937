"""Pre-trains transformer language models on your own files, with your own vocabulary.

The names in `__all__` are the whole public interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING

from lmkiln.errors import UserError

__all__ = ["LanguageModel", "Run", "UserError", "load", "pretrain"]

if TYPE_CHECKING:
    from lmkiln.pipeline.language_model import LanguageModel, load
    from lmkiln.pipeline.pretrain import Run, pretrain
else:
    # Imported on first use, so that the command line starts without torch.
    _MODULES = {
        "LanguageModel": "language_model",
        "load": "language_model",
        "Run": "pretrain",
        "pretrain": "pretrain",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'lmkiln' has no attribute {name!r}")
        return getattr(importlib.import_module(f"lmkiln.pipeline.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
