"""Calibrates a model's thresholds on its validation functions."""

from typing import Any

import numpy as np
from torch.nn import functional as F

from lmkiln.asm.calibration import FEWEST_FUNCTIONS, calibrate
from lmkiln.asm.extraction import Extractor
from lmkiln.config.plan import Plan
from lmkiln.data.store.store import Tokens
from lmkiln.objectives.objective import Calibration, LoadedModel
from lmkiln.objectives.similarity.embedder import Embedder

_FEWEST_FORMS, _MOST_FORMS = 256, 2048
_FRACTION_OF_RUN = 0.05  # Between those limits, so many forms for each that is trained on.
_RELATIVE_COST = 0.6  # Of embedding a whole form, against training on its beginning.


def calibration_on(validation: Tokens, plan: Plan) -> Calibration | None:
    ends = validation.groups
    if ends is None or len(ends) < FEWEST_FUNCTIONS:
        return None
    affordable = int(_FRACTION_OF_RUN * plan.steps * plan.train.batch_size)
    count = min(validation.documents, _MOST_FORMS, max(_FEWEST_FORMS, affordable))
    forms = np.arange(count) * validation.documents // count

    def fields(loaded: LoadedModel) -> dict[str, Any]:
        spans = zip(*validation.spans(forms), strict=True)
        encoded = [validation.ids[start:end].astype(np.uint32) for start, end in spans]
        vectors = Embedder(loaded.model, loaded.tokenizer, Extractor()).vectors_of_ids(encoded)
        groups = np.searchsorted(ends, forms, side="right")
        return {"match_thresholds": calibrate(F.normalize(vectors).numpy(), groups)}

    return Calibration(fields, _RELATIVE_COST * count / plan.train.batch_size)
