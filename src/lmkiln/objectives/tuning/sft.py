"""Supervised fine-tuning: the loss is the mean of -log p(x[t] | x[<t]) over the replies' tokens,
each reply's end token included.
"""

from typing import Any

import torch
from torch import nn

from lmkiln.config.plan import Plan
from lmkiln.config.recipe import TaskSettings
from lmkiln.data.schemas.conversations import Conversations
from lmkiln.data.store.store import TokenStore
from lmkiln.infer.reading import DecoderLM
from lmkiln.objectives.eval_request import EvalRequest
from lmkiln.objectives.objective import LoadedModel, Training
from lmkiln.objectives.questions.answers import pair_answer_scores, wants_answers
from lmkiln.objectives.questions.shots import SHOT_FLAGS
from lmkiln.objectives.tuning.batches import ReplyBatch
from lmkiln.objectives.tuning.objective import TuningObjective
from lmkiln.ops.machine.hardware import moved
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.task import Counts, Outputs, Task


class SftTask(Task[ReplyBatch]):
    def counts(self, batch: ReplyBatch) -> Counts:
        return {"targets": len(batch.targets), "tokens": len(batch.inputs.ids)}

    def forward(self, model: nn.Module, batch: ReplyBatch, device: torch.device) -> Outputs:
        targets = moved(batch.targets, device)
        return Outputs({"targets": model(batch.inputs.to(device), targets)})


class Sft(TuningObjective[TaskSettings]):
    schema = Conversations()
    eval_flags = (*SHOT_FLAGS, "exact_match")

    def training(self, plan: Plan, model: DecoderLM, store: TokenStore, ranks: Ranks) -> Training:
        batches, validation = self.batches(plan, store, model.config.context, ranks)
        return Training(
            task=SftTask(),
            batches=batches,
            validation=validation,
            write_sample=self.sample_writer(model, store),
            samples_before_and_after=True,
        )

    def evaluate(self, loaded: LoadedModel, request: EvalRequest) -> dict[str, Any]:
        rows = self.rows(loaded, request)
        is_generated = wants_answers(rows, request)
        scores = self.score(loaded, request, rows)
        if not is_generated:
            return scores
        return pair_answer_scores(loaded, request, rows) | scores
