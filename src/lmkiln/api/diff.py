"""`lmkiln.diff`: what changed between two binaries, without a model and without torch."""

import os
from pathlib import Path
from typing import Any

from lmkiln.asm.diff.changes import Differ
from lmkiln.asm.extraction import Extractor
from lmkiln.asm.function import FEWEST_INSTRUCTIONS
from lmkiln.config import values
from lmkiln.config.generation import Matching
from lmkiln.readers.sources.inputs import Data

SymbolFile = str | os.PathLike[str] | None


def diff(
    old: Data,
    new: Data,
    *,
    threshold: float | None = None,
    ghidra: SymbolFile = None,
    radare2: SymbolFile = None,
    min_instructions: int = FEWEST_INSTRUCTIONS,
    skip_bad: bool = False,
) -> list[dict[str, Any]]:
    """What `lmkiln asm diff OLD NEW --json` prints. `LanguageModel.diff` uses a model."""
    differ = Differ(Extractor(min_instructions, skip_bad), thresholds=given_thresholds(threshold))
    return differ.changes(old, new, symbol_files(ghidra, radare2))


def given_thresholds(threshold: float | None) -> list[float]:
    """The user's, which holds for a pool of any size."""
    checked = values.decode(Matching, {"threshold": threshold}).threshold
    return [] if checked is None else [checked]


def symbol_files(ghidra: SymbolFile, radare2: SymbolFile) -> dict[str, Path]:
    given = {"ghidra": ghidra, "radare2": radare2}
    return {program: Path(path).expanduser() for program, path in given.items() if path}
