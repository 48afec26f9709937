"""What a model reads round a text, or round two: [CLS] A [SEP] B [SEP], and the like."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from tokenizers import Tokenizer as HfTokenizer
from tokenizers import models, processors

from lmkiln.readers.passages import Ids

# end: T5's EOS. pair: an encoder's marks. joined: for a decoder that classifies, any BOS first and
# an EOS between two texts. None leaves what the tokenizer has.
Framing = Literal["end", "pair", "joined"] | None
Processor = processors.PostProcessor

BERT_MARKS, ROBERTA_MARKS = ("[CLS]", "[SEP]"), ("<s>", "</s>")
MASKS = "[MASK]", "<mask>"


def marks_in(special: Mapping[str, int]) -> tuple[str, str] | None:
    """The tokens that begin and end an encoder's input."""
    return next((x for x in (BERT_MARKS, ROBERTA_MARKS) if special.keys() >= set(x)), None)


def mask_in(special: Mapping[str, int]) -> str | None:
    return next((token for token in MASKS if token in special), None)


def processor_for(
    framing: Framing, own: Processor | None, special: Mapping[str, int], eos: str | None
) -> Processor | None:
    """`own` is the tokenizer's."""
    template = Template.of(own)
    if framing == "pair" and not (template.before and template.after):
        if not (marks := marks_in(special)):
            return own
        first, last = ((token, special[token]) for token in marks)
        if marks == BERT_MARKS:
            return processors.BertProcessing(last, first)
        return processors.RobertaProcessing(last, first, add_prefix_space=False)
    if eos is None or eos not in special:
        return own
    if framing == "end":
        marked = [(eos, special[eos])]
        return processors.TemplateProcessing(["$A", eos], ["$A", eos, "$B", eos], marked)
    if framing == "joined":
        start = [token for token, number in special.items() if template.before[:1] == (number,)]
        marked = [(token, special[token]) for token in {*start, eos}]
        return processors.TemplateProcessing([*start, "$A"], [*start, "$A", eos, "$B"], marked)
    return own


@dataclass(frozen=True)
class Template:
    """The ids that a post-processor adds."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    between: tuple[int, ...] = ()  # Two texts.
    after_two: tuple[int, ...] = ()
    second_type: int = 0  # The token type of a second text, and of what follows it.

    @classmethod
    def of(cls, processor: Processor | None) -> "Template":
        probe = HfTokenizer(models.WordLevel({"a": 0}, "a"))
        probe.post_processor = processor
        one, two = probe.encode("a"), probe.encode("a", "a")
        alone = one.special_tokens_mask.index(0)
        first, second = (n for n, is_mark in enumerate(two.special_tokens_mask) if not is_mark)
        parts = one.ids[:alone], one.ids[alone + 1 :], two.ids[first + 1 : second]
        before, after, between = map(tuple, parts)
        return cls(before, after, between, tuple(two.ids[second + 1 :]), two.type_ids[second])

    def marks(self, texts: int) -> int:
        """How many ids it adds to one text, or to two."""
        return len(self.before + (self.after if texts == 1 else self.between + self.after_two))

    def apply(self, texts: Sequence[Ids], context: int) -> tuple[Ids, int]:
        """The ids of one text or two, truncated to the context; and how many are of the first."""
        room = max(0, context - self.marks(len(texts)))
        if len(texts) == 1:
            ids = _joined(self.before, texts[0][:room], self.after)
            return ids, len(ids)
        first, second = _longest_first(*texts, room=room)
        ids = _joined(self.before, first, self.between, second, self.after_two)
        return ids, len(ids) - len(second) - len(self.after_two)


def _joined(*parts: Sequence[int] | Ids) -> Ids:
    return np.concatenate(parts, dtype=np.uint32, casting="unsafe")


def _longest_first(first: Ids, second: Ids, *, room: int) -> tuple[Ids, Ids]:
    """As `tokenizers` truncates: the shorter keeps up to half, and the longer has the rest."""
    if len(first) > len(second):
        second = second[: room // 2]
        return first[: room - len(second)], second
    first = first[: room // 2]
    return first, second[: room - len(first)]
