"""Span corruption: sentinels replace spans of a window, and the output restores them.

The loss is the mean cross-entropy of the output's tokens.
"""

from lmkiln.config.plan import Plan
from lmkiln.data.store.store import Tokens, TokenStore
from lmkiln.infer.beams import Seq2SeqLM
from lmkiln.models.encoder_decoder import EncoderDecoderConfig
from lmkiln.models.family import Lengths
from lmkiln.objectives.cross_entropy import CrossEntropy
from lmkiln.objectives.objective import Training
from lmkiln.objectives.seq2seq.encoder_decoder import EncoderDecoderObjective, sample_writer
from lmkiln.objectives.span.corruption import CorruptedWindows, Corruption
from lmkiln.objectives.span.settings import SpanSettings
from lmkiln.objectives.text.documents import DocumentWindows
from lmkiln.objectives.text.objective import TextObjective
from lmkiln.objectives.text.windows import training_windows
from lmkiln.tokenizer.tokenizer import Tokenizer
from lmkiln.train.batches import SeekableBatches
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.progress import Criterion


class SpanCorruption(TextObjective[SpanSettings], EncoderDecoderObjective[SpanSettings]):
    @property
    def corruption(self) -> Corruption:
        return Corruption(self.settings.noise, self.settings.span_length)

    def lengths(self, window: int) -> Lengths:
        return self.corruption.lengths(window)

    def training(self, plan: Plan, model: Seq2SeqLM, store: TokenStore, ranks: Ranks) -> Training:
        config, tokenizer = model.backbone.config, store.tokenizer
        size, seed = plan.train.batch_size, plan.train.seed
        windows = training_windows(store, config.context, seed)
        examples = CorruptedWindows(windows, self.corruption, tokenizer, config.start_id, seed)
        batches = SeekableBatches(examples, size, ranks)
        validation = None
        if held := store.splits.get("validation"):
            scored = self.scored_windows(held, tokenizer, config.context, plan.validation_rows)
            validation = SeekableBatches(self.scoring(scored, tokenizer, config)[1], size, ranks)
        write = sample_writer(model, tokenizer, (validation or batches).examples)
        # A grown corpus's old text would outweigh the new, and keep the starting weights.
        best = Criterion(None if store.is_grown and not store.given_validation else "loss")
        return Training(CrossEntropy(), batches, validation, write_sample=write, criterion=best)

    def scored_windows(
        self, tokens: Tokens, tokenizer: Tokenizer, context: int, limit: int = 0
    ) -> DocumentWindows:
        return DocumentWindows(tokens, tokenizer, context, limit, for_spans=True)

    def scoring(
        self, windows: DocumentWindows, tokenizer: Tokenizer, config: EncoderDecoderConfig
    ) -> tuple[CrossEntropy, CorruptedWindows]:
        examples = CorruptedWindows(windows, self.corruption, tokenizer, config.start_id)
        return CrossEntropy(), examples
