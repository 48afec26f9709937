"""The objectives. This imports none of them, so the command line starts without torch."""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lmkiln.config.recipe import TaskSettings
from lmkiln.errors import UserError

if TYPE_CHECKING:
    from lmkiln.data.dataset import Schema
    from lmkiln.models.family import ModelConfig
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
    needs_marks: bool = False  # Whether a new one gets [CLS], [SEP] and [MASK].
    # A model can be scored by the objectives that have its own one's head, and by those with none.
    head: str | None = "lm"
    tuning: Mapping[str, Any] = field(default_factory=dict)  # Its own defaults under `finetune`.
    eval_recipe: str | None = None  # By default the one of its own name.
    example: str = "eval {run} DATA"  # A command to suggest once a run has finished.


# A decoder or a T5 that names no objective has the first here that takes its kind of backbone.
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
    "mlm": Entry(
        summary="An encoder that fills in masked tokens.",
        objective="lmkiln.objectives.mlm.objective:MaskedLM",
        schema="lmkiln.data.schemas.documents:Documents",
        backbones=["encoder"],
        family="bert",
        settings="lmkiln.objectives.mlm.settings:MaskSettings",
        needs_marks=True,
        example="finetune {run} LABELLED.csv --out classifier",
    ),
    "classify": Entry(
        summary="A model that gives each text a label, several labels or a number.",
        objective="lmkiln.objectives.classify.objective:Classify",
        schema="lmkiln.data.schemas.texts:LabelledTexts",
        backbones=["encoder", "decoder"],
        family="bert",
        settings="lmkiln.objectives.classify.settings:ClassifySettings",
        needs_marks=True,
        head="classifier",
        tuning={"train.patience": 0},
        example="predict {run} TEXTS.csv --out labelled.csv",
    ),
    "embed": Entry(
        summary="An encoder whose vectors are near for texts that belong together.",
        objective="lmkiln.objectives.embed.objective:Embed",
        schema="lmkiln.data.schemas.texts:Matches",
        backbones=["encoder"],
        family="bert",
        settings="lmkiln.objectives.embed.settings:EmbedSettings",
        needs_marks=True,
        head=None,
        tuning={"train.patience": 0},
        example="index {run} DOCUMENTS --index index",
    ),
    "similarity": Entry(
        summary="A BERT whose vectors find a compiled function in another build.",
        objective="lmkiln.objectives.similarity.objective:Similarity",
        schema="lmkiln.data.schemas.functions:Functions",
        backbones=["encoder"],
        family="bert",
        settings="lmkiln.objectives.similarity.settings:SimilaritySettings",
        own_keys=["tables.traits"],
        head="pre-training",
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


def objectives_for(backbone: str) -> list[str]:
    """Those that take this kind of backbone."""
    return [name for name, entry in OBJECTIVES.items() if backbone in entry.backbones]


def objectives_of(config: "ModelConfig", tokenizer_kind: str) -> list[str]:
    """Those that a saved model can be scored by, its own first."""
    names = objectives_for(config.kind)
    own = config.objective or _implied(config, tokenizer_kind) or names[0]
    if own not in OBJECTIVES:
        raise UserError(f"The model was trained for {own!r}, which this lmkiln lacks. Upgrade it.")
    heads = {OBJECTIVES[own].head, *[None] * (own != "similarity")}
    return [own, *(name for name in names if name != own and OBJECTIVES[name].head in heads)]


def _implied(config: "ModelConfig", tokenizer_kind: str) -> str | None:
    """UniASM's models have lists of instructions, or only ids."""
    if config.labels:
        return "classify"
    if config.kind == "encoder" and tokenizer_kind in ("words", "numbers"):
        return "similarity"
    return "embed" if config.pooling else None
