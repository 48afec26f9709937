"""Classification: the cross-entropy of a text's label, with label smoothing (Szegedy et al., 2016),
or of each of its labels apart; or for a number, the squared error over its variance.
"""

import functools
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from more_itertools import chunked

from lmkiln.config.generation import Search
from lmkiln.config.plan import Plan
from lmkiln.config.recipe import Recipe
from lmkiln.data.labels import Labels
from lmkiln.data.schemas.texts import SHOWN, LabelledTexts
from lmkiln.data.store.index import read_index
from lmkiln.data.store.store import TokenStore
from lmkiln.errors import UserError
from lmkiln.evaluation.labels import jackknifed
from lmkiln.infer.encoding import CHUNK_TEXTS
from lmkiln.models.classifier import ClassifierHead
from lmkiln.models.family import ModelConfig
from lmkiln.models.io.inputs import framing_of
from lmkiln.models.model import Model
from lmkiln.objectives.classify.batches import (
    PROBLEM_TYPES,
    LabelledBatch,
    StoredLabelled,
    label_kind,
    targets_of,
)
from lmkiln.objectives.classify.predictor import Predictor
from lmkiln.objectives.classify.probe import fit_head
from lmkiln.objectives.classify.scoring import Predictions
from lmkiln.objectives.classify.settings import ClassifySettings
from lmkiln.objectives.classify.task import ClassifyTask, ValidationTask
from lmkiln.objectives.eval_request import EvalRequest
from lmkiln.objectives.objective import LoadedModel, Training
from lmkiln.objectives.sentences import SentenceObjective, told
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.rows import Rows
from lmkiln.reports.labels import LabelReport
from lmkiln.terminal import warn
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.progress import Criterion

_SAMPLE = 2**16  # Examples whose numbers stand for those of all.
_LISTED = 6


class Classify(SentenceObjective[ClassifySettings, LabelledBatch]):
    head = ClassifierHead
    schema = LabelledTexts()
    use = "This model labels texts. Use lmkiln predict."

    def stored(self, store: TokenStore, split: str, config: ModelConfig | None) -> StoredLabelled:
        tokenizer, index = store.tokenizer, read_index(store.folder)
        template = tokenizer.template(framing_of(config) if config else "pair")
        stored = StoredLabelled(store.splits[split], template, tokenizer.eos_id or 0, config)
        if not config or index.label_kind in (None, "number"):
            return stored
        labels = Labels(index.label_kind, index.labels).after(config.labels)
        return replace(stored, model_ids=np.array(list(map(labels.id_of, index.labels))))

    def check_data(self, recipe: Recipe, store: TokenStore) -> None:
        index = read_index(store.folder)
        if index.label_kind == "number" and not _spread(self.stored(store, "train", None)):
            raise UserError(
                f'"{index.output_field}" is the same in every row. Nothing can be learnt.'
            )
        if index.label_kind != "number" and len(index.labels) < 2 and not recipe.model.start:
            raise _too_few(index.labels)

    def check_model(self, config: ModelConfig, store: TokenStore) -> None:
        super().check_model(config, store)
        if label_kind(config) == "one" and len(config.labels) < 2:
            raise _too_few(config.labels)

    def fields_from_data(
        self, recipe: Recipe, fixed: dict[str, Any], store: TokenStore
    ) -> dict[str, Any]:
        """A classifier that has all the data's labels keeps its own, and so its head."""
        index, base = read_index(store.folder), recipe.model.config or {}
        assert index.label_kind
        names, problem_type = index.labels, PROBLEM_TYPES[index.label_kind]
        known = tuple(base.get("id2label", ())) if recipe.model.start else ()
        is_alike = base.get("problem_type", PROBLEM_TYPES["one"]) == problem_type
        if is_alike and all(map(Labels(index.label_kind, known).has, names)):
            names = known
        fields = super().fields_from_data(recipe, fixed, store)
        return fields | {"labels": names, "problem_type": problem_type}

    def transform(self, plan: Plan, model: Model[Any, Any], store: TokenStore) -> None:
        super().transform(plan, model, store)
        if label_kind(model.config) == "number":
            model.head.lr_scale = _spread(self.stored(store, "train", None))

    def training(
        self, plan: Plan, model: Model[Any, Any], store: TokenStore, ranks: Ranks
    ) -> Training:
        config, kind = model.config, label_kind(model.config)
        batches, validation = self.batches(plan, store, config, ranks)
        task = ClassifyTask(
            kind, model.head.lr_scale, label_smoothing=self.settings.label_smoothing
        )
        held = ValidationTask(kind, task.spread, config.labels)

        def report() -> LabelReport:
            assert held.latest
            predictions, numbers = held.latest
            shown = store.splits["validation"].columns[SHOWN]
            return predictions.report(
                lambda row: shown.sequences(numbers.numpy()[[row]])[0].tobytes().decode()
            )

        # A forward pass takes a third of a step's time.
        probed = int(3 * self.settings.probe * plan.steps * plan.train.batch_size)
        fit = functools.partial(fit_head, model, batches, probed, plan.train.micro_batch)
        return Training(
            task=task,
            batches=batches,
            validation=validation,
            validation_task=held,
            # The loss rises with confidence while accuracy still gains, and accuracy is noisy.
            criterion=Criterion("loss" if kind == "number" else "brier"),
            fit_head=fit if self.settings.probe else None,
            label_report=report,
        )

    def describe_data(
        self, plan: Plan, config: ModelConfig, store: TokenStore, training: Training
    ) -> dict[str, str]:
        kind, names = label_kind(config), config.labels
        listed = ", ".join(names[:_LISTED]) + ", ..." * bool(names[_LISTED:])
        labels = {
            "one": f"one of {len(names):,} for each text: {listed}",
            "several": f"any of {len(names):,} for each text: {listed}",
            "number": "a number for each text",
        }[kind]
        if not plan.data.label_kind and (kind != "one" or names[0].lstrip("-").isdecimal()):
            labels += f"; --label-kind {'number' if kind == 'one' else 'one'} reads them otherwise"
        return self.described(store, config, "examples") | {"Labels": labels}

    def rows_to_predict(self, loaded: LoadedModel, corpus: Corpus) -> Rows:
        config = loaded.model.config
        count = len(config.input_field.split(",")) if config.input_field else None
        rows = replace(
            self.schema.rows(corpus), remembered=(config.input_field, config.output_field)
        )
        return replace(rows, counts=range(2, 3)) if count == 2 else rows

    def predict(self, loaded: LoadedModel, rows: Rows, search: Search) -> Iterator[dict[str, Any]]:
        if replace(search, top_k=None) != Search():
            raise UserError("Of the flags for decoding, a classifier takes only --top-k.")
        for row, result in Predictor(loaded, loaded.model.config.context).results(
            rows, search.top_k
        ):
            yield result if rows.key_field is None else {rows.key_field: row.key} | result

    def evaluate(self, loaded: LoadedModel, request: EvalRequest) -> dict[str, Any]:
        config, rows = loaded.model.config, self.scored_rows(loaded, request)
        kind = label_kind(config)
        if kind == "number" and config.labels[1:]:
            raise UserError(
                "This model gives several numbers for a text, and eval scores only one."
            )
        labels = self.schema.labels([rows], Labels(kind, config.labels))
        assert labels
        rows = replace(rows, parse=labels.parse)
        predictor = Predictor(loaded, request.context or config.context)
        logits, outputs = [], []
        for chunk in chunked(told(rows), CHUNK_TEXTS):
            logits.append(predictor.logits(chunk))
            outputs += [np.array(row.output) for row in chunk]
        predictor.tell_truncation()
        names = (
            config.labels
            if kind == "number"
            else (*config.labels, *labels.names[len(config.labels) :])
        )
        targets = targets_of(outputs, kind, len(names))
        _check_known(names[len(config.labels) :], np.concatenate(outputs), config)
        spread = float(targets.std(correction=0)) if kind == "number" else 1.0
        predictions = Predictions(torch.cat(logits), targets, kind, names, spread or 1.0)
        found: dict[str, Any] = jackknifed(predictions.scores, len(targets))
        request.samples.extend(predictions.samples())
        found |= {"rows": len(targets), "truncated_rows": predictor.truncated}
        found["trained_fraction"] = request.seen.fraction(self.schema.units(iter(rows)))
        return found | (
            {} if kind == "number" else {"labels": list(map(asdict, predictions.figures()))}
        )


def _spread(stored: StoredLabelled) -> float:
    assert stored.values is not None
    return float(stored.values.ids[stored.spaced(_SAMPLE)].std(dtype=np.float64))


def _too_few(names: tuple[str, ...]) -> UserError:
    return UserError(
        f"Every row has the label {', '.join(names) or 'none'}, so there is nothing to tell apart. "
        "Add examples of other labels, or name another field with --label-field."
    )


def _check_known(unknown: tuple[str, ...], ids: np.ndarray, config: ModelConfig) -> None:
    if not unknown:
        return
    own, others = (", ".join(names[:_LISTED]) for names in (config.labels, unknown))
    if ids.min() >= len(config.labels):
        raise UserError(f"The data's labels ({others}) are none of the model's ({own}).")
    warn(
        f"The model lacks {len(unknown):,} of the data's labels, which count as mistakes: {others}."
    )
