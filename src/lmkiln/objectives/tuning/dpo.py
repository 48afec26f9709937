"""Direct preference optimization (Rafailov et al., 2023).

The loss is the mean of -log sigmoid(r(chosen) - r(rejected)), where a reply's reward is
r(y) = beta (log p(y | x) - log p_ref(y | x)), and the reference is the model that the run began as.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn.functional import logsigmoid

from lmkiln.config.plan import Plan
from lmkiln.config.recipe import Recipe
from lmkiln.data.schemas.conversations import Preferences
from lmkiln.data.store.store import TokenStore
from lmkiln.errors import UserError
from lmkiln.infer.reading import DecoderLM
from lmkiln.objectives.eval_request import EvalRequest
from lmkiln.objectives.objective import LoadedModel, Training
from lmkiln.objectives.tuning.batches import ReplyBatch
from lmkiln.objectives.tuning.objective import TuningObjective
from lmkiln.objectives.tuning.reference import Reference, reply_log_probs
from lmkiln.objectives.tuning.settings import DpoSettings
from lmkiln.ops.machine.hardware import moved
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.task import Counts, Outputs, Task


@dataclass
class DpoTask(Task[ReplyBatch]):
    metric_names = ("loss", "reward_accuracy", "reward_margin")

    beta: float
    reference: torch.Tensor  # [N, 2]: for each example of the split, as `reply_log_probs` gives.

    def counts(self, batch: ReplyBatch) -> Counts:
        counts = dict.fromkeys(["pairs", "reward_accuracy", "reward_margin"], len(batch.numbers))
        return counts | {"tokens": len(batch.inputs.ids)}

    def forward(self, model: nn.Module, batch: ReplyBatch, device: torch.device) -> Outputs:
        reference = moved(self.reference[batch.numbers.cpu()], device)
        rewards = self.beta * (reply_log_probs(model, batch, device) - reference)
        margins = rewards[:, 0] - rewards[:, 1]
        metrics = {"reward_accuracy": (margins > 0).sum(), "reward_margin": margins.sum()}
        return Outputs({"pairs": -logsigmoid(margins).sum()}, metrics)


class Dpo(TuningObjective[DpoSettings]):
    schema = Preferences()

    def check_data(self, recipe: Recipe, store: TokenStore) -> None:
        super().check_data(recipe, store)
        if not recipe.model.start:
            raise UserError("--recipe dpo adjusts a model that can already reply. Pass --from too.")

    def transform(self, plan: Plan, model: DecoderLM, store: TokenStore) -> None:
        """The reference has no dropout, so the model's own would be noise in every reward."""
        if plan.model.dropout is None:
            model.backbone.set_dropout(0.0)

    def training(self, plan: Plan, model: DecoderLM, store: TokenStore, ranks: Ranks) -> Training:
        batches, validation = self.batches(plan, store, model.config.context, ranks)
        reference = Reference(batches, validation, plan)
        beta = self.settings.beta
        return Training(
            task=DpoTask(beta, reference.log_probs["train"]),
            batches=replace(batches, examples=reference.covered),
            validation=validation,
            validation_task=DpoTask(beta, reference.log_probs["validation"])
            if validation
            else None,
            write_sample=self.sample_writer(model, store),
            samples_before_and_after=True,
            reference=reference,
        )

    def evaluate(self, loaded: LoadedModel, request: EvalRequest) -> dict[str, Any]:
        request.refuse_search()
        return self.score(loaded, request, self.rows(loaded, request))
