"""Sentence embeddings (Reimers and Gurevych, 2019).

Matching pairs and triplets: -log softmax(scale · cos(anchor, the step's other texts))[positive].
Scored pairs: (cos(one, other) - score)², with the scores scaled to run from 0 to 1.
"""

from dataclasses import replace
from typing import Any

import torch
from more_itertools import chunked

from lmkiln.config.plan import Plan
from lmkiln.config.recipe import ModelSettings, Recipe
from lmkiln.data.schemas.texts import Matches, columns_of
from lmkiln.data.store.store import TokenStore
from lmkiln.errors import UserError
from lmkiln.evaluation.labels import jackknifed
from lmkiln.infer.encoding import CHUNK_TEXTS
from lmkiln.models.encoder_heads import PoolingHead
from lmkiln.models.family import ModelConfig, Pooling
from lmkiln.models.model import Model
from lmkiln.objectives.embed.batches import MatchBatch, StoredMatches, hashes_of
from lmkiln.objectives.embed.embedder import TextEmbedder, prompt_length
from lmkiln.objectives.embed.loss import EmbedTask, ValidationTask
from lmkiln.objectives.embed.scoring import Embedded, metric_names
from lmkiln.objectives.embed.settings import EmbedSettings
from lmkiln.objectives.eval_request import EvalRequest
from lmkiln.objectives.objective import LoadedModel, Training
from lmkiln.objectives.sentences import SentenceObjective, told
from lmkiln.planning.dataset_size import DatasetSize
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.progress import Criterion

_FEWEST_IN_A_STEP = 32


class Embed(SentenceObjective[EmbedSettings, MatchBatch]):
    head = PoolingHead
    schema = Matches()
    use = "This model gives vectors of texts. Use lmkiln embed, or index and search."
    repeats_micro_batches = True
    tuning_lr = 0.03

    def stored(self, store: TokenStore, split: str, config: ModelConfig | None) -> StoredMatches:
        tokenizer, pooling = store.tokenizer, (config and config.pooling) or Pooling()
        stored = StoredMatches(store.splits[split], tokenizer.template("pair"), 0, pooling, ())
        prompts = self.schema.prompts(tokenizer, len(stored.columns), stored.values is not None)
        return replace(stored, prompt_lengths=[prompt_length(tokenizer, x) for x in prompts])

    def model_fields(self, settings: ModelSettings, found: dict[str, Any]) -> dict[str, Any]:
        pooling = found.get("pooling") or Pooling(normalises=True)
        return super().model_fields(settings, found) | {"pooling": pooling}

    def fewest_in_a_step(self, train: DatasetSize, context: int) -> int:
        """A step's examples are compared with each other, so few would teach little."""
        return min(_FEWEST_IN_A_STEP, train.sequences(context))

    def check_data(self, recipe: Recipe, store: TokenStore) -> None:
        stored = self.stored(store, "train", None)
        if recipe.train.batch_size == 1 or len(stored) < 2:
            raise UserError(
                "A step compares its examples with each other, so it needs two or more."
            )
        if stored.score_range and len(set(stored.score_range)) == 1:
            raise UserError(
                "All pairs have the same score. If they are all matches, leave that column out."
            )

    def training(
        self, plan: Plan, model: Model[Any, Any], store: TokenStore, ranks: Ranks
    ) -> Training:
        batches, validation = self.batches(plan, store, model.config, ranks)
        stored, scale = self.stored(store, "train", None), self.settings.scale
        names = metric_names(stored.values is not None, len(stored.columns))
        held = ValidationTask(scale, stored.score_range, plan.train.batch_size, ("loss", *names))
        criterion = Criterion(names[0], is_maximised=True)
        task = EmbedTask(scale, stored.score_range)
        return Training(task, batches, validation, held, criterion=criterion)

    def describe_data(
        self, plan: Plan, config: ModelConfig, store: TokenStore, training: Training
    ) -> dict[str, str]:
        stored = self.stored(store, "train", config)
        what = "triplets" if stored.columns[2:] else "matching pairs"
        facts = self.described(store, config, what if stored.values is None else "scored pairs")
        normalised = ", normalised" * stored.pooling.normalises
        return facts | {"Pooling": " and ".join(stored.pooling.modes) + normalised}

    def evaluate(self, loaded: LoadedModel, request: EvalRequest) -> dict[str, Any]:
        rows, tokenizer = self.scored_rows(loaded, request), loaded.tokenizer
        embedder = TextEmbedder(loaded, request.context or loaded.model.config.context)
        columns = columns_of(rows)
        prompts = self.schema.prompts(tokenizer, len(columns.texts), bool(columns.targets))
        vectors, contents = [], []
        for chunk in chunked(told(rows), CHUNK_TEXTS):
            encoded = [
                tokenizer.encode_batch([self.schema.prompted(prompt, x.input[n]) for x in chunk])
                for n, prompt in enumerate(prompts)
            ]
            lengths = (prompt_length(tokenizer, prompt) for prompt in prompts)
            vectors.append(torch.stack(list(map(embedder.vectors_of_ids, encoded, lengths)), 1))
            if columns.targets:
                contents.append(torch.tensor([row.output[0] for row in chunk]))
            else:
                contents.append(hashes_of(list(zip(*encoded, strict=True))))
        embedder.tell_truncation()
        embedded = Embedded(torch.cat(vectors), torch.cat(contents))
        return jackknifed(embedded.scores, len(embedded.vectors)) | {
            "rows": len(embedded.vectors),
            "trained_fraction": request.seen.fraction(self.schema.units(iter(rows))),
        }
