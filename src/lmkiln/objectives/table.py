"""The objectives. This imports none of them, so the command line starts without torch."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lmkiln.config.recipe import TaskSettings
from lmkiln.errors import UserError

if TYPE_CHECKING:
    from lmkiln.data.dataset import Schema
    from lmkiln.objectives.objective import Objective


@dataclass(frozen=True, kw_only=True)
class Entry:
    """Classes are named as "module:Class"."""

    summary: str
    objective: str
    schema: str
    backbones: Sequence[str]  # The kinds that it takes: decoder, encoder or encoder-decoder.
    family: str  # Of a new model, by default.
    settings: str = "lmkiln.config.recipe:TaskSettings"
    own_keys: Sequence[str] = ()  # Settings outside [task] that only some objectives honour.
    needs_sentinels: bool = False  # Whether its tokenizer gets <extra_id_0> and so on.
    eval_recipe: str | None = None  # By default the one of its own name.
    example: str = "eval {run} DATA"  # A command to suggest once a run has finished.


# A model that names no objective has the first here that takes its kind of backbone.
OBJECTIVES = {
    "causal": Entry(
        summary="A decoder that predicts the next token.",
        objective="lmkiln.objectives.causal:Causal",
        schema="lmkiln.data.schemas.documents:Documents",
        backbones=["decoder"],
        family="qwen3",
        own_keys=["general.data"],
        example="generate {run}",
    ),
    "sft": Entry(
        summary="A decoder that learns the replies in conversations or pairs.",
        objective="lmkiln.objectives.tuning.sft:Sft",
        schema="lmkiln.data.schemas.conversations:Conversations",
        backbones=["decoder"],
        family="qwen3",
        own_keys=["general.data"],
        example="chat {run}",
    ),
    "dpo": Entry(
        summary="A decoder that learns to prefer the chosen reply to the rejected one.",
        objective="lmkiln.objectives.tuning.dpo:Dpo",
        schema="lmkiln.data.schemas.conversations:Preferences",
        backbones=["decoder"],
        family="qwen3",
        settings="lmkiln.objectives.tuning.settings:DpoSettings",
        example="chat {run}",
    ),
    "recommend": Entry(
        summary="A decoder that predicts each user's next item, from an event table.",
        objective="lmkiln.objectives.recommend.objective:Recommend",
        schema="lmkiln.data.schemas.events:EventTables",
        backbones=["decoder"],
        family="qwen3",
        example="predict {run} EVENTS --exclude-input",
    ),
    "seq2seq": Entry(
        summary="A T5 that writes each pair's output from its input.",
        objective="lmkiln.objectives.seq2seq.objective:Seq2Seq",
        schema="lmkiln.data.schemas.pairs:Pairs",
        backbones=["encoder-decoder"],
        family="t5",
        settings="lmkiln.objectives.seq2seq.settings:PairSettings",
        example="predict {run} ROWS",
    ),
    "span": Entry(
        summary="T5's pre-training on plain text, by span corruption.",
        objective="lmkiln.objectives.span.objective:SpanCorruption",
        schema="lmkiln.data.schemas.documents:Documents",
        backbones=["encoder-decoder"],
        family="t5",
        settings="lmkiln.objectives.span.settings:SpanSettings",
        needs_sentinels=True,
        example="eval {run} TEXT",
    ),
    "similarity": Entry(
        summary="A BERT whose vectors find a compiled function in another build.",
        objective="lmkiln.objectives.similarity.objective:Similarity",
        schema="lmkiln.data.schemas.functions:Functions",
        backbones=["encoder"],
        family="bert",
        settings="lmkiln.objectives.similarity.settings:SimilaritySettings",
        own_keys=["tables.traits"],
        eval_recipe="uniasm",
        example="eval {run} BUILD OTHER_BUILD",
    ),
}


def settings_class(name: str) -> type[TaskSettings]:
    kind: type[TaskSettings] = pkgutil.resolve_name(OBJECTIVES[name].settings)
    return kind


def schema_of(name: str) -> "Schema":
    schema: Schema = pkgutil.resolve_name(OBJECTIVES[name].schema)()
    return schema


def objective_of(settings: TaskSettings) -> "Objective[Any]":
    objective: Objective[Any] = pkgutil.resolve_name(OBJECTIVES[settings.name].objective)(settings)
    return objective


def objectives_for(backbone: str, own: str | None = None) -> list[str]:
    """Those that take this kind of backbone, with a saved model's `own` first."""
    if own is not None and own not in OBJECTIVES:
        raise UserError(f"The model was trained for {own!r}, which this lmkiln lacks. Upgrade it.")
    names = [name for name, entry in OBJECTIVES.items() if backbone in entry.backbones]
    return sorted(names, key=lambda name: name != own)
