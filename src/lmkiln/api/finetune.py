"""`lmkiln.finetune`: `train --from`, with the objective and the defaults that suit it."""

import os
from pathlib import Path
from typing import Any

from lmkiln.api.arguments import tuning_recipe, without_factory
from lmkiln.api.pretrain import run_recipe
from lmkiln.readers.sources.inputs import Data, inputs_of
from lmkiln.run.folder import RunFolder
from lmkiln.run.invocation import Invocation
from lmkiln.run.result import Run


def finetune(
    model: str | os.PathLike[str],
    /,
    data: Data,
    *,
    out: str | os.PathLike[str],
    recipe: str | os.PathLike[str] | None = None,
    val: Data | None = None,
    **flags: Any,
) -> Run:
    """Adapts `model`, a Hub name or a folder, to `data`. The keywords are those of `pretrain`.

    The objective follows from the data and the model, unless `recipe` names one.
    """
    if flags.get("from_"):
        raise TypeError("finetune takes its model as the first argument, and no from_.")
    flags, factory = without_factory(flags)
    invocation = Invocation(factory=factory)
    folder, inputs = RunFolder(Path(out).expanduser()), inputs_of(data)
    given = tuning_recipe(recipe, inputs, flags | {"from_": model}, folder)
    return run_recipe(given, inputs, val, folder, invocation)
