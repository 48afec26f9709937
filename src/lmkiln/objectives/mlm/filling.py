"""Fills in the masks that a text spells."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lmkiln.errors import UserError
from lmkiln.models.packed import Packed
from lmkiln.objectives.mlm.masking import mask_id
from lmkiln.objectives.objective import LoadedModel
from lmkiln.readers.rows import Rows
from lmkiln.tokenizer.framing import MASKS


@torch.no_grad()
def _filled(loaded: LoadedModel, text: str, top_k: int | None) -> dict[str, Any]:
    """Either spelling of a mask serves. "top" is for the first."""
    model, tokenizer, mask = loaded.model, loaded.tokenizer, mask_id(loaded.tokenizer)
    *parts, last = text.replace(*MASKS[::-1]).split(MASKS[0])
    if not parts:
        return {"output": text} | ({"top": []} if top_k else {})
    encoded = tokenizer.encode_batch([*(part.rstrip(" ") for part in parts), last])
    whole = np.concatenate([x for ids in encoded for x in (ids, [mask])][:-1])
    ids, _ = tokenizer.template("pair").apply([whole], model.config.context)
    wanted = torch.from_numpy(np.flatnonzero(ids == mask))
    if len(wanted) < len(parts):
        raise UserError(f"{text[:40]!r}... has a mask after its first {len(ids):,} tokens.")
    logits = model(Packed.of_sequences([ids])._replace(wanted=wanted).to(model.device)).float()
    scores = logits.softmax(1)[:, : len(tokenizer)]
    scores[:, list(tokenizer.special.values())] = 0
    words = [
        tokenizer.decode([best]).strip().removeprefix("##") for best in scores.argmax(1).tolist()
    ]
    found: dict[str, Any] = {"output": "".join(map(str.__add__, parts, words)) + last}
    if top_k:
        values, top = (x.tolist() for x in scores[0].topk(min(top_k, scores.size(1))))
        named = zip((tokenizer.decode([number]).strip() for number in top), values, strict=True)
        found["top"] = [{"word": word, "score": score} for word, score in named]
    return found


def fill_masks(loaded: LoadedModel, rows: Rows, top_k: int | None) -> Iterator[dict[str, Any]]:
    for row in rows:
        key = {rows.key_field: row.key} if rows.key_field else {}
        yield key | _filled(loaded, str(row.input[0]), top_k)
