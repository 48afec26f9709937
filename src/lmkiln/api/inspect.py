"""`lmkiln.inspect`: what would be read, file by file."""

import hashlib
import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.api.arguments import reading_of, recipe_name, recipe_of
from lmkiln.config.merging import check_overrides
from lmkiln.config.recipe import READING_FLAGS, with_settings
from lmkiln.data.counts import nothing_read
from lmkiln.data.dataset import TokenizerRequest, tokenizer_files
from lmkiln.data.decimal_ids import with_decimal_ids
from lmkiln.data.encoding import encoded
from lmkiln.data.schemas.conversations import Conversations
from lmkiln.data.schemas.documents import Documents as DocumentSchema
from lmkiln.data.schemas.events import EventTables
from lmkiln.data.schemas.functions import Functions
from lmkiln.data.schemas.pairs import Pairs, row_batches
from lmkiln.data.schemas.texts import LabelledTexts
from lmkiln.data.truncation import LONGEST_CONTEXT, truncated
from lmkiln.errors import UserError
from lmkiln.objectives.detection import detect_objective
from lmkiln.objectives.table import schema_of
from lmkiln.planning.sizing import vocab_size_for_an_epoch
from lmkiln.readers.conversations import ConversationRows, PairRows
from lmkiln.readers.corpus import Corpus, Documents
from lmkiln.readers.detection import DataFile
from lmkiln.readers.events import Events, event_fields
from lmkiln.readers.fields import prompt_parts
from lmkiln.readers.passages import Passage
from lmkiln.readers.records import Faults, notices
from lmkiln.readers.rows import Field, Row, Rows, sample_of
from lmkiln.readers.sources.discovery import find_groups, without_files
from lmkiln.readers.sources.inputs import Data, inputs_of
from lmkiln.readers.sources.parallel_files import paired
from lmkiln.readers.text_field import names_in
from lmkiln.readers.text_rows import Label, TextRows
from lmkiln.terminal import warn
from lmkiln.tokenizer.build import KINDS
from lmkiln.tokenizer.chat import Example, with_chat_template_or_plain
from lmkiln.tokenizer.fields import encode_fields
from lmkiln.tokenizer.load import Listing, load_tokenizer
from lmkiln.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from lmkiln.run.saved_model import SavedModel

_PREVIEW = 120  # Characters.
_MOST_ERRORS = 10
_FLAGS = [*READING_FLAGS, "vocab", "vocab_size", "separator", "from_", "context"]


def inspect(
    data: Data,
    *,
    recipe: str | os.PathLike[str] | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """Reads all of `data`, and returns what `lmkiln inspect --json` prints."""
    check_overrides(flags.get("set") or {}, ("data.", "vocab."), "inspect")
    inputs = inputs_of(data)
    base = _model_of(flags.get("from_"))
    if base and not recipe:
        recipe = detect_objective(
            inputs, reading_of(flags, _FLAGS), base.config.kind, base.objectives[0]
        )
    recipe = recipe_name(recipe, inputs, flags, _FLAGS)
    given = with_settings(recipe_of(recipe, flags, _FLAGS), {"data.held_out": 0.0})
    schema = schema_of(given.task.name)
    if isinstance(schema, Functions):
        raise UserError("For binaries, lmkiln asm extract shows what would be read.")
    if not isinstance(schema, DocumentSchema | Pairs | EventTables):
        raise UserError(
            f"inspect reads documents, pairs and events, not the data of {given.task.name}."
        )
    vocab = flags.get("vocab")
    reading = given.data.reading
    tokenizer = base.tokenizer if base else None
    if vocab and (isinstance(schema, Pairs) or given.vocab.kind in KINDS):
        request = TokenizerRequest(given.vocab, vocab_size_for_an_epoch, inherited=tokenizer)
        tokenizer = schema.open(inputs, None, given).tokenizer(request)
    elif vocab:
        tokenizer = load_tokenizer(given.vocab.kind, Listing(flags.get("separator")))
    has_text = isinstance(schema, DocumentSchema)
    groups = find_groups(inputs, reading, "documents" if has_text else "records")
    groups = without_files(groups, tokenizer_files(given.vocab))
    groups = paired(groups, reading) if isinstance(schema, Pairs) else groups
    files = [file for group in groups for file in group]
    if has_text:
        files = with_decimal_ids(files, reading, lambda: tokenizer)
    chat = None
    if tokenizer and isinstance(schema, Conversations):
        context = given.model.context or _longest_context(base)
        chat = _Chat(schema, with_chat_template_or_plain(tokenizer), context)
    whole = _CorpusCounts(tokenizer, chat)
    reports = []
    errors = []
    for source in files:
        corpus = Corpus((source,), reading)
        try:
            if isinstance(schema, LabelledTexts):
                reports.append(whole.add_texts(schema.rows(corpus)))
            elif isinstance(schema, Pairs):
                reports.append(whole.add_rows(schema.rows(corpus)))
            elif has_text:
                reports.append(whole.add(corpus.open(source)))
            else:
                reports.append(whole.add_events(Events(corpus)))
        except UserError as error:  # All are told at once, to be mended at once.
            errors.append(str(error))
            if len(errors) == _MOST_ERRORS:
                break
    if errors:
        raise UserError("\n".join(dict.fromkeys(errors)))
    if not whole.counts["documents"]:
        raise nothing_read(Corpus(tuple(files)), whole.faults)
    for notice in notices(whole.faults):
        warn(notice)
    return whole.report(whole.counts, whole.lengths) | {
        "sha256": whole.digest.hexdigest(),
        "files": reports,
        **({"examples": chat.examples} if chat else {}),
    }


def _model_of(name: str | os.PathLike[str] | None) -> "SavedModel | None":
    if name is None:
        return None
    from lmkiln.run.saved_model import find_model  # Imports torch.

    return find_model(name, needs_weights=False)


def _longest_context(base: "SavedModel | None") -> int:
    """What training would allow, without --context."""
    if base is None:
        return LONGEST_CONTEXT
    from lmkiln.models.table import allowed_context  # Imports torch.

    return allowed_context(max(base.config.context, LONGEST_CONTEXT), base.continued_config(None))


@dataclass
class _Chat:
    """Counts the tokens of conversations, and keeps the first as the model would see it."""

    schema: Conversations
    tokenizer: Tokenizer
    context: int
    examples: list[dict[str, Any]] = field(default_factory=list)

    def add(self, rows: Sequence[Row], counts: Counter[str], lengths: Counter[int]) -> None:
        for sides in self.schema.encode(self.tokenizer, rows):
            kept = truncated(sides, self.context)
            lengths[sum(len(side.ids) for side in sides)] += 1
            counts["truncated"] += kept is not sides
            counts["learnt_tokens"] += sum(int(side.learnt.sum()) for side in kept)
            counts["unknown"] += sum(int((x.ids == self.tokenizer.unk_id).sum()) for x in sides)
            if not self.examples:
                names = ["chosen reply", "rejected reply"] if kept[1:] else ["example"]
                self.examples += map(self._shown, names, kept)

    def _shown(self, name: str, example: Example) -> dict[str, Any]:
        ids, parts, start = example.ids.tolist(), [], 0
        for is_learnt, run in itertools.groupby(example.learnt.tolist()):
            end = start + len(list(run))
            text = "".join(self.tokenizer.decode_stream(ids[start:end], after=ids[:start]))
            parts.append({"text": text, "learnt": is_learnt})
            start = end
        return {"name": name, "ids": ids, "learnt": example.learnt.tolist(), "parts": parts}


class _CorpusCounts:
    def __init__(self, tokenizer: Tokenizer | None, chat: _Chat | None) -> None:
        self._tokenizer = tokenizer
        self._chat = chat
        self.digest = hashlib.sha256()
        self.counts = Counter[str]()
        self.lengths = Counter[int]()  # How many documents have each length in tokens.
        self.faults = list[Faults]()

    def add(self, documents: Documents) -> dict[str, Any]:
        counts, lengths, previews = Counter[str](), Counter[int](), list[str]()

        def counted() -> Iterator[tuple[None, Passage]]:
            for passage in documents:
                is_text = isinstance(passage.content, str)
                counts["characters" if is_text else "ids"] += len(passage.content)
                counts["documents"] += passage.ends_document
                self.digest.update(passage.to_bytes())
                if not previews:
                    previews.append(self._preview(passage))
                yield None, passage

        if tokenizer := self._tokenizer:
            length = 0
            for piece, ids in encoded(counted(), tokenizer):
                length += len(ids)
                is_unknown = (ids == tokenizer.unk_id) | (ids >= len(tokenizer))
                counts["unknown"] += int(is_unknown.sum())
                if piece.ends_document:
                    lengths[length] += 1
                    length = 0
        else:
            for _ in counted():
                pass
        shown = {
            "text_field": documents.text_field and documents.text_field.name,
            "preview": "".join(previews),
        }
        return self._end_file(documents.file, [documents.faults], counts, lengths) | shown

    def add_rows(self, rows: Rows) -> dict[str, Any]:
        """Of one file. A record counts as a document: its input, a tab and its output."""
        counts, lengths, preview = Counter[str](), Counter[int](), ""
        for batch in row_batches(("", row) for row in rows):
            texts = [f"{_spelt(row.input)}\t{_spelt(row.output)}" for _, row in batch]
            counts.update(documents=len(texts), characters=sum(map(len, texts)))
            self.digest.update("".join(texts).encode())
            preview = preview or texts[0][-_PREVIEW:].replace("\t", " → ")
            if self._chat:
                self._chat.add([row for _, row in batch], counts, lengths)
            elif tokenizer := self._tokenizer:
                ids, ends = encode_fields(tokenizer, [x for _, row in batch for x in row[:2]])
                counts["unknown"] += int((ids == tokenizer.unk_id).sum())
                lengths.update((np.diff(ends[1::2], prepend=0) - 2).tolist())  # Without the EOS.
        file = rows.corpus.examine(rows.corpus.files[0])
        input_field, output_field = _field_names(rows, file)
        shown = {"input_field": input_field, "output_field": output_field, "preview": preview}
        return self._end_file(file, rows.faults, counts, lengths) | shown

    def add_texts(self, rows: TextRows) -> dict[str, Any]:
        """Of one file. A record counts as a document: its texts, and any label or score."""
        counts, lengths, preview = Counter[str](), Counter[int](), ""
        for batch in row_batches(("", row) for row in replace(rows, parse=_as_written)):
            texts = [str(text) for _, row in batch for text in row.input]
            lines = ["\t".join(map(str, [*row.input, *row.output])) for _, row in batch]
            counts.update(documents=len(batch), characters=sum(map(len, texts)))
            self.digest.update("\n".join(lines).encode())
            preview = preview or lines[0][-_PREVIEW:].replace("\t", " → ")
            if tokenizer := self._tokenizer:
                ids, ends = encode_fields(tokenizer, texts)
                counts["unknown"] += int((ids == tokenizer.unk_id).sum())
                lengths.update(
                    (np.diff(ends, prepend=0) - 1).reshape(len(batch), -1).sum(1).tolist()
                )
        file = rows.file_of(rows.corpus.examine(rows.corpus.files[0]))
        text_field, label_field = (",".join(names) or None for names in rows.columns(file))
        shown = {"text_field": text_field, "label_field": label_field, "preview": preview}
        return self._end_file(file, rows.faults, counts, lengths) | shown

    def add_events(self, events: Events) -> dict[str, Any]:
        """Of one file. An event counts as a document."""
        counts, preview = Counter[str](), ""
        for user, item, time in events:
            counts["documents"] += 1
            self.digest.update(f"{user}\t{item}\t{time}\n".encode())
            preview = preview or f"{user} → {item}"[:_PREVIEW]
        file = events.corpus.examine(events.corpus.files[0])
        user, item, times = event_fields(file, events.corpus.reading)
        shown = {"user_field": user, "item_field": item, "time_field": " + ".join(times) or None}
        report = self._end_file(file, events.faults, counts, Counter())
        return report | shown | {"preview": preview}

    def _end_file(
        self, file: DataFile, faults: list[Faults], counts: Counter[str], lengths: Counter[int]
    ) -> dict[str, Any]:
        counts.update(skipped=sum(x.skipped for x in faults), empty=sum(x.empty for x in faults))
        self.counts += counts
        self.lengths += lengths
        self.faults += faults
        facts = {name: getattr(file, name) for name in ("format", "compression", "encoding")}
        return {"path": file.source.name, **facts, **self.report(counts, lengths)}

    def _preview(self, passage: Passage) -> str:
        start, tokenizer = passage.content[:_PREVIEW], self._tokenizer
        if isinstance(start, str):
            return start
        if tokenizer and start.max() < len(tokenizer):
            return tokenizer.decode(start.tolist())[:_PREVIEW]
        return " ".join(map(str, start[:20]))

    def report(self, counts: Counter[str], lengths: Counter[int]) -> dict[str, Any]:
        report: dict[str, Any] = {
            name: counts[name] for name in ("documents", "characters", "ids", "skipped", "empty")
        }
        if self._tokenizer:
            tokens = sum(length * count for length, count in lengths.items())
            fractions = {"min": 0.0, "median": 0.5, "p95": 0.95, "max": 1.0}
            report |= {
                "tokens": tokens,
                "unknown_rate": counts["unknown"] / max(1, tokens),
                "lengths": {
                    name: _quantile(lengths, fraction) for name, fraction in fractions.items()
                },
            }
        if self._chat:
            report |= {name: counts[name] for name in ("learnt_tokens", "truncated")}
        return report


def _field_names(rows: Rows, file: DataFile) -> tuple[str | None, str | None]:
    """Of the input and the output."""
    if file.source.outputs:
        return file.source.base_name, file.source.outputs.base_name
    is_plain = isinstance(rows, PairRows) and not rows.has_messages(file)
    if is_plain or not isinstance(rows, ConversationRows):
        input_field, output_field, *_ = rows.names(file).values()
        return input_field, output_field
    layout = rows.layout(file)
    if layout.is_prompt_named or not layout.prompt:
        return layout.whole or layout.prompt or "", layout.reply
    parts = prompt_parts(layout.prompt, layout.reply, tuple(names_in(sample_of(file))))
    return " + ".join(parts), layout.reply


def _as_written(label: Label) -> Sequence[str] | None:
    return label if isinstance(label, tuple) else [label] if label else None


def _spelt(field: Field) -> str:
    return field if isinstance(field, str) else " ".join(map(str, field))


def _quantile(lengths: Counter[int], fraction: float) -> int:
    left = math.ceil(fraction * lengths.total())
    for length in sorted(lengths):
        left -= lengths[length]
        if left <= 0:
            return length
    return 0
