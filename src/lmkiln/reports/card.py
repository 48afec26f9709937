"""A model's card: the README.md of its folder."""

import re
from collections.abc import Mapping
from pathlib import Path

from lmkiln.files import atomic, write_text
from lmkiln.reports.history import History
from lmkiln.terminal import printable
from lmkiln.vocab.tokenized import TOKENIZER

CARD = "README.md"

_ONLY_IDS = re.compile(rb"\| Vocabulary \| [\d,]+ tokens \(numbers\) \|")
_DECODER = "AutoModelForCausalLM", "text-generation"
_USES = {"t5": ("AutoModelForSeq2SeqLM", None), "bert": ("AutoModel", "feature-extraction")}


def write_card(folder: Path, model_type: str, history: History) -> None:
    loader, pipeline = _USES.get(model_type, _DECODER)
    has_tokenizer = (folder / TOKENIZER).exists()
    lines = [
        *("---", "library_name: transformers", *[f"pipeline_tag: {pipeline}"] * bool(pipeline)),
        *("tags: [lmkiln]", "---", "", f"# A {model_type} model, saved by lmkiln", ""),
        *("## Loading", "", "```python", "import lmkiln", "import transformers", ""),
        'folder = "."  # The one that this card is in.',
        f"model = transformers.{loader}.from_pretrained(folder)",
        "tokenizer = transformers.AutoTokenizer.from_pretrained(folder)"
        if has_tokenizer
        else "# The list is too long for a tokenizer: line n of words.txt is id n.",
        *("same_model = lmkiln.load(folder)", "```", ""),
        *_table("Data and model", history.facts),
        *_table("Validation", _scores(history.best)),
    ]
    if history.settings:
        lines += "## Settings", "", *(f"    {x}".rstrip() for x in history.settings.splitlines())
    write_text(folder / CARD, "\n".join(lines).rstrip() + "\n")


def copy_card(card: Path, folder: Path, vocabulary: str) -> None:
    """A model that had only ids may have been given a `vocabulary` since."""
    row = f"| Vocabulary | {_text(vocabulary)} |".encode()
    with atomic(folder / CARD) as draft:
        draft.write_bytes(_ONLY_IDS.sub(lambda _: row, card.read_bytes()))


def _scores(scores: Mapping[str, float]) -> dict[str, str]:
    return {name.replace("_", " "): f"{round(x, 4):,.10g}" for name, x in scores.items()}


def _table(title: str, rows: Mapping[str, str]) -> list[str]:
    cells = [f"| {_text(name)} | {_text(value)} |" for name, value in rows.items()]
    return [f"## {title}", "", "| | |", "|---|---|", *cells, ""] if cells else []


def _text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", printable(text).replace("\n", " "))
