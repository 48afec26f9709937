"""`lmkiln.extract`: the functions of binaries and listings, without a model and without torch."""

from collections.abc import Iterator
from typing import Any

from lmkiln.asm.extraction import Extractor
from lmkiln.asm.function import FEWEST_INSTRUCTIONS
from lmkiln.readers.sources.inputs import Data


def extract(
    data: Data, *, min_instructions: int = FEWEST_INSTRUCTIONS, skip_bad: bool = False
) -> Iterator[dict[str, Any]]:
    """For each function in turn, what `lmkiln asm extract --json` prints."""
    for function in Extractor(min_instructions, skip_bad).functions(data):
        yield function.place() | {"tokens": function.tokens, "features": function.features.split()}
