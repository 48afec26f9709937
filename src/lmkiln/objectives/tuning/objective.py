"""What `sft` and `dpo` share: their sizes, their context, their samples and how `eval` reads."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lmkiln.config.plan import Plan
from lmkiln.config.recipe import Recipe
from lmkiln.data.counts import Counts
from lmkiln.data.schemas.conversations import Conversations
from lmkiln.data.schemas.pairs import row_batches
from lmkiln.data.split.units import row_units
from lmkiln.data.store.index import read_index
from lmkiln.data.store.store import TokenStore, open_split
from lmkiln.data.store.writer import store_writer
from lmkiln.data.truncation import LONGEST_CONTEXT, loses_reply_end, reply_start, truncated
from lmkiln.errors import UserError
from lmkiln.evaluation.ranking import Means
from lmkiln.evaluation.token_loss import TokenLoss, perplexity
from lmkiln.infer.batches import completions
from lmkiln.infer.reading import DecoderLM
from lmkiln.models.family import Lengths, ModelConfig
from lmkiln.models.table import allowed_context
from lmkiln.objectives.cross_entropy import sequence_losses
from lmkiln.objectives.decoder_use import DecoderUse
from lmkiln.objectives.eval_request import EvalRequest
from lmkiln.objectives.objective import LoadedModel, Objective, Settings, Training
from lmkiln.objectives.ordered import Numbers, Ordered, RaggedBatches, StoredSize, ragged_batches
from lmkiln.objectives.tuning.batches import ReplyBatch, StoredConversations
from lmkiln.planning.costs import SequenceCost
from lmkiln.readers.conversations import with_fields_first
from lmkiln.readers.rows import Rows
from lmkiln.terminal import warn
from lmkiln.tokenizer.chat import ChatTemplate, with_chat_template_or_plain
from lmkiln.tokenizer.tokenizer import Tokenizer
from lmkiln.train.distributed.ranks import Ranks

_SAMPLE_PROMPTS = 3
_SHOWN_CHARACTERS = 240  # Of the end of a sample's prompt.
_DESCRIBED = 2048  # Examples whose learnt tokens are counted.


class TuningObjective(DecoderUse, Objective[Settings]):
    schema: ClassVar[Conversations]

    def stored(self, store: TokenStore, split: str) -> StoredConversations:
        return StoredConversations(store.splits[split], self.schema.sides)

    def size(self, store: TokenStore, split: str) -> StoredSize:
        return StoredSize(self.stored(store, split))

    def check_data(self, recipe: Recipe, store: TokenStore) -> None:
        if not all(split.documents for split in store.splits.values()):
            raise UserError("The chat template leaves no example to train or to validate on.")

    def fields_from_data(
        self, recipe: Recipe, fixed: dict[str, Any], store: TokenStore
    ) -> dict[str, Any]:
        """The context is a limit, and not a length: it costs nothing where examples are short."""
        index = read_index(store.folder)
        named = {"input_field": index.input_field, "output_field": index.output_field}
        fields: dict[str, Any] = {key: name for key, name in named.items() if name}
        if recipe.model.context is None:
            longest = max(self.stored(store, split).longest() for split in store.splits)
            fitting = min(LONGEST_CONTEXT, 2 ** math.ceil(math.log2(max(2, longest))))
            base = recipe.model.config if recipe.model.start else None
            fields["context"] = allowed_context(max(fitting, fixed.get("context", 0)), base)
        return fields

    def end_ids(self, store: TokenStore) -> list[int]:
        return ChatTemplate(store.tokenizer).reply_end_ids

    def batches(
        self, plan: Plan, store: TokenStore, context: int, ranks: Ranks
    ) -> tuple[RaggedBatches[ReplyBatch], RaggedBatches[ReplyBatch] | None]:
        """For training, and for validation."""
        return ragged_batches(plan, store, lambda x: self.stored(store, x), context, ranks)

    def sample_writer(self, model: DecoderLM, store: TokenStore) -> Callable[[int], str]:
        """Shows the model's greedy replies to a few prompts, which are held out if any are."""
        tokenizer, context = store.tokenizer, model.config.context
        stored = self.stored(store, "validation" if "validation" in store.splits else "train")
        shown = {}  # By the prompt's ids.
        for sides in stored.examples(stored.spaced(_SAMPLE_PROMPTS)):
            whole, kept = sides[0], truncated(sides, context)[0]
            last_turn = whole.ids[max(whole.user_starts, default=0) : reply_start(whole)].tolist()
            text = tokenizer.decode(last_turn).rstrip()
            cut = "..." if len(text) > _SHOWN_CHARACTERS else ""
            shown[tuple(kept.ids[: reply_start(kept)].tolist())] = cut + text[-_SHOWN_CHARACTERS:]

        def write(length: int) -> str:
            prompts = list(shown)
            replies = completions(model, tokenizer, prompts, tokenizer.stop_ids, 1, length, context)
            return "\n\n".join(
                f"{shown[prompt]}\n→ {tokenizer.decode(ids)}{'' if has_ended else ' ...'}"
                for prompt, (ids, has_ended) in zip(prompts, replies, strict=True)
            )

        return write

    def describe_data(
        self, plan: Plan, config: ModelConfig, store: TokenStore, training: Training
    ) -> dict[str, str]:
        stored = self.stored(store, "train")
        sample = stored.batch(stored.spaced(_DESCRIBED), config.context)
        tokens, learnt = (len(x) / len(sample.numbers) for x in (sample.inputs.ids, sample.targets))
        ends = " or ".join(store.tokenizer.decode([number]) for number in self.end_ids(store))
        return {
            "Data": f"{len(stored):,} examples of {tokens:.1f} tokens on average",
            "Learnt": f"{learnt:.1f} tokens of each: the replies, which end with {ends}",
            "Truncated": _truncation(stored, config.context),
        }

    def source_epochs(self, plan: Plan, store: TokenStore, tokens: int) -> list[tuple[str, float]]:
        return self.stored(store, "train").source_epochs(plan)

    def rows(self, loaded: LoadedModel, request: EvalRequest) -> Rows:
        config, rows = loaded.model.config, self.schema.rows(request.corpus("records"))
        return with_fields_first(rows, config.input_field, config.output_field)

    def score(self, loaded: LoadedModel, request: EvalRequest, rows: Rows) -> dict[str, Any]:
        """What `eval` gives of the replies' likelihood."""
        request.refuse_pool_size()
        config = loaded.model.backbone.config
        request.check_context(config.positions)
        with self._tokenized(rows, with_chat_template_or_plain(loaded.tokenizer)) as stored:
            fitting = min(stored.longest(), LONGEST_CONTEXT, config.positions)
            context = request.context or max(config.context, fitting)
            scores = _likelihood_scores(loaded, Ordered.for_scoring(stored, context))
            cut = len(_too_long(stored, context))
            if cut:
                warn(f"Truncated: {_truncation(stored, context)}.")
        return scores | {
            "rows": len(stored),
            "truncated_rows": cut,
            "unknown_tokens": stored.split.unknown,
            "context": context,
            "trained_fraction": request.seen.fraction(row_units(rows, request.seen.shape)),
        }

    @contextmanager
    def _tokenized(self, rows: Rows, tokenizer: Tokenizer) -> Iterator[StoredConversations]:
        counts = Counts()
        with tempfile.TemporaryDirectory(prefix="lmkiln-", ignore_cleanup_errors=True) as name:
            with store_writer(Path(name), tokenizer) as store:
                for batch in row_batches(("", row) for row in counts.count_rows(rows)):
                    self.schema.write(store, "all", [row for _, row in batch])
            for notice in counts.notices:
                warn(notice)
            split = open_split(Path(name), store.splits["all"], damaged=None)
            if not split.documents:
                raise UserError(f"{rows.corpus}: the chat template leaves no example to score.")
            yield StoredConversations(split, self.schema.sides)


def _likelihood_scores(loaded: LoadedModel, examples: Ordered[ReplyBatch]) -> dict[str, Any]:
    """Of preferences, it is the chosen replies' loss, and how often the chosen is the likelier."""
    usual = StoredSize(examples.stored).sequence_tokens(examples.context)
    cost = SequenceCost(loaded.model.config, Lengths(0, usual), loaded.backend.hardware())
    size = cost.micro_batch(len(examples))
    loss, means = TokenLoss(), Means()
    for batch, _ in RaggedBatches(examples, size, usual=usual).whole(size):
        nats, tokens = sequence_losses(loaded.model, batch.inputs, batch.targets)
        sides = len(nats) // len(batch.numbers)
        loss.add(nats[::sides], tokens[::sides])
        if sides > 1:
            means.add({"accuracy": (nats[::sides] < nats[1::sides]).astype(np.float64)})
    return loss.result() | perplexity(loss.result()) | means.result() | {"tokens": loss.tokens}


def _too_long(stored: StoredConversations, context: int) -> Numbers:
    return np.flatnonzero(stored.lengths(stored.spaced(0)).max(0) > context)


def _truncation(stored: StoredConversations, context: int) -> str:
    """A line for the user, or nothing."""
    if not len(numbers := _too_long(stored, context)):
        return ""
    cut_replies = 0
    for part in np.array_split(numbers, 1 + len(numbers) // _DESCRIBED):
        cut_replies += sum(loses_reply_end(x, context) for x in stored.examples(part))
    return (
        f"{len(numbers):,} example(s), {len(numbers) / len(stored):.1%}, to the context of "
        f"{context:,} tokens; {cut_replies:,} of them lose the end of their reply"
    )
