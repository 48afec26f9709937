"""Causal language modelling: the loss is the mean of -log p(x[t] | x[<t])."""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lmkiln.config.generation import Sampling
from lmkiln.config.plan import Plan
from lmkiln.config.recipe import TaskSettings
from lmkiln.data.store.store import Tokens, TokenStore
from lmkiln.errors import UserError
from lmkiln.evaluation.token_loss import perplexity
from lmkiln.infer.decoding import continuation
from lmkiln.infer.reading import DecoderLM
from lmkiln.models.family import Lengths
from lmkiln.models.packed import Packed
from lmkiln.objectives.cross_entropy import CrossEntropy, TokenBatch
from lmkiln.objectives.decoder_use import DecoderUse
from lmkiln.objectives.eval_request import EvalRequest
from lmkiln.objectives.objective import LoadedModel, Training
from lmkiln.objectives.text.documents import DocumentWindows
from lmkiln.objectives.text.objective import TextObjective
from lmkiln.objectives.text.sources import SourcedExamples, SourceTask, source_metrics
from lmkiln.objectives.text.windows import Windows, training_windows
from lmkiln.tokenizer.tokenizer import Tokenizer
from lmkiln.train.batches import Examples, SeekableBatches
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.task import Totals


class CausalTask(CrossEntropy):
    metric_names = ("loss", "bits_per_byte")

    def __init__(self, tokens: Tokens, bytes_a_target: float | None = None) -> None:
        """`bytes_a_target` is that of the windows to be scored; by default of all `tokens`."""
        self._bytes_a_target = bytes_a_target or tokens.bytes / max(1, len(tokens))
        self._spelling_bits = None  # For each byte of the text.
        if tokens.bytes and tokens.lost is not None:
            self._spelling_bits = 8 * tokens.lost / tokens.bytes

    def replay_of(
        self, model: nn.Module, batch: TokenBatch
    ) -> tuple[Hashable, list[Tensor]] | None:
        inputs, key = batch.inputs, getattr(model.backbone, "replay_key", None)
        if inputs.is_ragged or key is None:
            return None
        return (inputs.rows, len(inputs.ids), key), [inputs.ids, batch.targets]

    def metrics(self, totals: Totals) -> dict[str, float]:
        """Bytes that the ids do not give back, as of unknown words, cost 8 bits each.

        Data that came as token ids has no bytes, and so no bits per byte.
        """
        metrics = super().metrics(totals)
        if self._spelling_bits is not None:
            predicted_bits = metrics["loss"] / math.log(2) / self._bytes_a_target
            metrics["bits_per_byte"] = predicted_bits + self._spelling_bits
        return metrics


@dataclass(frozen=True)
class NextTokens:
    windows: Examples[Windows]
    isolating_id: int | None = None  # Attention does not cross this token: an EOS or a BOS.

    def __len__(self) -> int:
        return len(self.windows)

    def batch(self, positions: Sequence[int]) -> TokenBatch:
        ids, targets, begins = self.windows.batch(positions)
        begins = begins if self.isolating_id is None else ids == self.isolating_id
        return TokenBatch(Packed.of_rows(ids, begins), targets.flatten())


class Causal(DecoderUse, TextObjective[TaskSettings]):
    hastens_short_runs = True
    embedding_decay = 1.5
    eval_flags = ("stride",)

    def lengths(self, window: int) -> Lengths:
        return Lengths(0, window)

    def training(self, plan: Plan, model: DecoderLM, store: TokenStore, ranks: Ranks) -> Training:
        tokenizer = store.tokenizer
        config = model.backbone.config
        size = plan.train.batch_size
        train, held = store.splits["train"], store.splits.get("validation")
        opening = (held or train).ids[1:9].tolist()
        prompt = list(itertools.takewhile(lambda token: token != tokenizer.eos_id, opening))

        def write_sample(length: int) -> str:
            new = continuation(model, tokenizer, prompt, Sampling(length, 0.8, seed=0))
            return tokenizer.decode([*prompt, *new])

        windows = training_windows(store, config.context, plan.train.seed)
        examples = NextTokens(windows, tokenizer.first_id if config.isolate_documents else None)
        batches = SeekableBatches(examples, size, ranks)
        task = CausalTask(train)
        if not held:
            return Training(task, batches, None, write_sample=write_sample)
        scored = self.scored_windows(held, tokenizer, config.context, plan.validation_rows)
        held_task, held_examples = self.scoring(scored, tokenizer, config)
        if sources := source_metrics(store):
            by_source = SeekableBatches(SourcedExamples(held_examples, scored), size, ranks)
            own = SourceTask(held_task, sources, store.weights[0] if store.weights else 0.0)
            return Training(task, batches, by_source, own, write_sample, criterion=own.criterion)
        validation = SeekableBatches(held_examples, size, ranks)
        return Training(task, batches, validation, held_task, write_sample)

    def scored_windows(
        self, tokens: Tokens, tokenizer: Tokenizer, context: int, limit: int = 0
    ) -> DocumentWindows:
        return DocumentWindows(tokens, tokenizer, context, limit)

    def scoring(
        self, windows: DocumentWindows, tokenizer: Tokenizer, config: Any
    ) -> tuple[CausalTask, NextTokens]:
        return CausalTask(windows.tokens, windows.bytes_a_target()), NextTokens(windows)

    def evaluate(self, loaded: LoadedModel, request: EvalRequest) -> dict[str, Any]:
        request.check_context(loaded.model.backbone.config.positions)
        stride, context = request.scoring.stride, request.context or loaded.model.config.context
        if stride and stride > context:
            raise UserError(
                f"--stride {stride}: windows of {context:,} tokens would then leave some out. "
                "Give that many or fewer."
            )
        return super().evaluate(loaded, request) | ({"stride": stride} if stride else {})

    def windows_for_eval(
        self, tokens: Tokens, tokenizer: Tokenizer, context: int, request: EvalRequest
    ) -> DocumentWindows:
        return DocumentWindows(tokens, tokenizer, context, stride=request.scoring.stride)

    def with_derived(self, scores: dict[str, Any]) -> dict[str, Any]:
        """The standard error of bits per byte takes the bytes of a token as given."""
        error = scores["loss_stderr"]
        derived = {"loss": scores["loss"], "loss_stderr": error} | perplexity(scores)
        if "bits_per_byte" in scores:
            scale = scores["tokens"] / scores["bytes"] / math.log(2)
            derived["bits_per_byte"] = scores["bits_per_byte"]
            derived["bits_per_byte_stderr"] = error and error * scale
        return derived | scores
