"""Tokenizers of instructions, laid out as UniASM's."""

from collections.abc import Iterable

from lmkiln.errors import UserError
from lmkiln.tokenizer.tokenizer import Tokenizer
from lmkiln.tokenizer.word_files import as_listed
from lmkiln.tokenizer.word_index import joined
from lmkiln.tokenizer.words import WordList

RESERVED = "[UNK] [CLS] [SEP] [MASK] [PAD] <pad> <unk> <eos> <sos> <mask>".split()  # noqa: SIM905

_ROLES = {"unk_token": "[UNK]", "bos_token": "[CLS]", "eos_token": "[SEP]", "pad_token": "[PAD]"}


def instruction_list(tokens: Iterable[str]) -> WordList:
    special = {token: number for number, token in enumerate(RESERVED[:5])}
    return as_listed(joined(dict.fromkeys([*RESERVED, *tokens])), special, _ROLES, None)


def checked(tokenizer: Tokenizer) -> WordList:
    if tokenizer.kind == "numbers":
        raise UserError(
            "The model has no tokenizer, so it reads records of ids alone. Give it its list of "
            "tokens: lmkiln export MODEL --vocab vocab.txt --out FOLDER."
        )
    if not (isinstance(tokenizer, WordList) and {"[CLS]", "[SEP]"} <= tokenizer.special.keys()):
        raise UserError(
            "The tokenizer is not one of instructions. Expected a token a line, with [UNK], "
            "[CLS] and [SEP] among them."
        )
    return tokenizer


def has_token(tokenizer: Tokenizer, token: str) -> bool:
    return isinstance(tokenizer, WordList) and not tokenizer.unknown_parts(token)


def marks_of(tokenizer: Tokenizer) -> tuple[int, int]:
    """The ids of [CLS] and [SEP]. Ids that came without a tokenizer have UniASM's."""
    if tokenizer.kind == "numbers":
        return RESERVED.index("[CLS]"), RESERVED.index("[SEP]")
    return tokenizer.special["[CLS]"], tokenizer.special["[SEP]"]
