"""A word list that `transformers` has saved again. It keeps tokenizer.json and drops words.txt."""

from pathlib import Path

from lmkiln.files import read_json
from lmkiln.tokenizer.fast import TOKENIZER, TOKENIZER_CONFIG, read_hf_tokenizer, roles_in
from lmkiln.tokenizer.word_index import joined
from lmkiln.tokenizer.words import WORDS, WordList


def resaved_word_list(folder: Path) -> WordList | None:
    """None unless the folder holds one."""
    has_files = (folder / TOKENIZER).is_file() and (folder / TOKENIZER_CONFIG).is_file()
    if not has_files or (folder / WORDS).exists():
        return None
    match read_json(folder / TOKENIZER_CONFIG).get("lmkiln"):
        case {"kind": "words", "special": dict(special), "roles": roles, "separator": separator}:
            ids = read_hf_tokenizer(folder / TOKENIZER).get_vocab()
            # A blank line keeps its id, and is never used.
            words = {n: "" if word == f"<unused {n}>" else word for word, n in ids.items()}
            words |= {number: token for token, number in special.items()}
            text = joined([words.get(number, "") for number in range(len(words))])
            return WordList(text, special, roles_in(roles), separator)
    return None
