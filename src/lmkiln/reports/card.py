"""A model's card: the README.md of its folder.

It is meant for sharing, so it has counts and hashes, and no file's name or text of the corpus.
"""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import tomli_w

from lmkiln.files import atomic, read_json, write_text
from lmkiln.models.io.folder import CONFIG
from lmkiln.models.io.licence import CARD, Licence
from lmkiln.models.io.lineage import Lineage, Versions
from lmkiln.models.io.sentence_transformers import MODULES
from lmkiln.models.table import config_class
from lmkiln.reports.escaping import for_markdown
from lmkiln.reports.history import History
from lmkiln.tokenizer.fast import TOKENIZER

OWN_TAGS = "tags: [lmkiln]"

_USES = {  # For each kind of backbone, the class that loads it and its pipeline.
    "decoder": ("AutoModelForCausalLM", "text-generation"),
    "encoder-decoder": ("AutoModelForSeq2SeqLM", None),
    "encoder": ("AutoModel", "feature-extraction"),
}
_USES_BY_HEAD = {  # By how the name of the model's class ends.
    "ForMaskedLM": ("AutoModelForMaskedLM", "fill-mask"),
    "ForSequenceClassification": ("AutoModelForSequenceClassification", "text-classification"),
}
# The facts that may be shared. A new one stays private until it is listed here.
_PUBLIC_FACTS = re.compile(
    r"Data|Inputs|Outputs|Source \d+|Validation|Vocabulary|Model|Parameters|Dropout|Step"
    r"|Learnt|Truncated|Labels|Pooling|General|Old data|New data"
    r"|Hardware|Embeddings|Tables"  # "Tables" is 0.1.0's label for "Embeddings".
)
# The facts are written before training, so these parts of them are plans and not results.
_PLANNED_EPOCHS = r", [\d.]+ epochs"
_PLANNED_VALIDATIONS = r"(?<=scored) [\d,]+ time\(s\)"
_LICENCE, _LINEAGE = Licence(), Lineage()


def write_card(
    folder: Path,
    model_type: str,
    history: History,
    licence: Licence = _LICENCE,
    lineage: Lineage = _LINEAGE,
) -> None:
    """The licence's files and the lineage go beside it."""
    family = config_class(model_type)
    head = read_json(folder / CONFIG)["architectures"][0].removeprefix(family.hf_prefix)
    loader, pipeline = _USES_BY_HEAD.get(head, _USES[family.kind])
    library = "transformers" if family.is_stock else "lmkiln"
    if (folder / MODULES).is_file():
        library, pipeline = "sentence-transformers", "sentence-similarity"
    facts = _public_facts(history)
    if lineage.data_hash:
        facts["Data hash"] = lineage.data_hash[:16]
    scores_title = "Validation, on a sample" if history.is_sampled else "Validation"
    lines = [
        *("---", f"library_name: {library}"),
        *([f"pipeline_tag: {pipeline}"] if pipeline else []),
        *licence.front_matter(),
        *(OWN_TAGS, "---", "", f"# A {model_type} model, saved by lmkiln", ""),
        *("## Loading", "", "```python", *_loading(folder, family.is_stock and loader), "```", ""),
        *_table("Data and model", facts | _training(history)),
        *_table(scores_title, _scores(history.best)),
        *_table("Lineage", _lineage(lineage)),
    ]
    if history.settings:
        settings = _public_settings(history.settings).splitlines()
        lines += "## Settings", "", *(f"    {line}".rstrip() for line in settings)
    licence.write_files(folder)
    if lineage != _LINEAGE:
        lineage.save(folder)
    write_text(folder / CARD, "\n".join(lines).rstrip() + "\n")


def _loading(folder: Path, loader: str | bool) -> list[str]:
    """Python that opens the model. `transformers` has no `loader` for a user's own network."""
    place = 'folder = "."  # The one that this card is in.'
    if not loader:
        return ["import lmkiln", "", place, 'model = lmkiln.load(folder, model="FILE.py:NAME")']
    if (folder / MODULES).is_file():
        imports = "import lmkiln", "from sentence_transformers import SentenceTransformer"
        models = "model = SentenceTransformer(folder)", "same_model = lmkiln.load(folder)"
        return [*imports, "", place, *models]
    return [
        *("import lmkiln", "import transformers", "", place),
        f"model = transformers.{loader}.from_pretrained(folder)",
        "tokenizer = transformers.AutoTokenizer.from_pretrained(folder)"
        if (folder / TOKENIZER).exists()
        else "# The list is too long for a tokenizer: line n of words.txt is id n.",
        "same_model = lmkiln.load(folder)",
    ]


def copy_card(card: Path, folder: Path, tokenizer: str, licence: Licence, history: History) -> None:
    """Another author's card is copied as it is. One of lmkiln's keeps what its owner has added.

    A model that had only ids may have been given a `tokenizer` since.
    """
    text = card.read_bytes().decode(errors="surrogateescape")
    if OWN_TAGS in text or "saved by lmkiln" in text:
        row = _row("Vocabulary", tokenizer)
        text = re.sub(r"\| Vocabulary \| [\d,]+ tokens \(numbers\) \|", lambda _: row, text)
        if re.search(r"(?m)^\| (Files|Budget) \|", text):
            text = _without_names_and_plans(text, history)
        lacking = {key: x for key, x in licence.metadata.items() if f"\n{key}:" not in text}
        added = replace(licence, metadata=lacking).front_matter()
        text = text.replace(OWN_TAGS, "\n".join([*added, OWN_TAGS]), 1)
    licence.write_files(folder)
    with atomic(folder / CARD) as draft:
        draft.write_bytes(text.encode(errors="surrogateescape"))


def _without_names_and_plans(card: str, history: History) -> str:
    """For a card that lmkiln 0.1.0 wrote."""
    training = "".join(f"{_row(*item)}\n" for item in _training(history).items())
    card = re.sub(r"(?m)^\| Budget \|.*\n", lambda _: training, card)
    card = re.sub(r"(?m)^\| (Files|Begun from) \|.*\n|^    wandb = .*\n", "", card)
    card = re.sub(r"(?m)^    \[budget\]\r?\n(    .*\n)*\r?\n", "", card)
    card = re.sub(f"(?<=of the rows){_PLANNED_EPOCHS}", "", card)
    if "on a fixed sample" in card:
        card = card.replace("## Validation", "## Validation, on a sample")
    return re.sub(_PLANNED_VALIDATIONS, _validations(history), card)


def _public_facts(history: History) -> dict[str, str]:
    facts = {}
    for label, fact in history.facts.items():
        if _PUBLIC_FACTS.fullmatch(label):
            fact = re.sub(_PLANNED_EPOCHS, "", fact)
            facts[label] = re.sub(_PLANNED_VALIDATIONS, _validations(history), fact)
    return facts


def _validations(history: History) -> str:
    return f" {len(history.validations):,} time(s)" if history.points else ""


def _training(history: History) -> dict[str, str]:
    """What was really done. The weights may be from before its end."""
    if not history.points:
        return {}
    ending = {"running": ", so far", "finished": ""}.get(history.status, f"; {history.status}")
    last = history.points[-1]
    rows = {"Training": f"{last['step']:,.0f} steps, {last['tokens']:,.0f} tokens{ending}"}
    best_step = history.best.get("step")
    for point in history.validations:
        if point["step"] == best_step != last["step"]:
            rows["Weights"] = f"from step {point['step']:,.0f}, after {point['tokens']:,.0f} tokens"
    if best_step == 0:
        rows["Weights"] = "those that training began with"
    return rows


def _lineage(lineage: Lineage) -> dict[str, str]:
    def listed(versions: Versions) -> str:
        return ", ".join(f"{name} {' and '.join(own)}" for name, own in versions.items())

    rows = {"Made with": listed(lineage.versions)} if lineage.versions else {}
    for number, parent in enumerate(lineage.parents, start=1):
        parts = [parent.name or "A local model", f"SHA-256 of its weights {parent.weights_sha256}"]
        parts += [f"data hash {parent.data_hash[:16]}"] * bool(parent.data_hash)
        parts += [f"made with {listed(parent.versions)}"] * bool(parent.versions)
        rows[f"Parent {number}" if number == 1 else f"Parent {number}, before that"] = "; ".join(
            parts
        )
    return rows


def _public_settings(settings: str) -> str:
    """The budget is only a plan, and wandb's project is a private name."""
    tables = tomllib.loads(settings)
    tables.pop("budget", None)
    tables.get("train", {}).pop("wandb", None)
    return tomli_w.dumps(tables)


def _scores(scores: Mapping[str, float]) -> dict[str, str]:
    return {name.replace("_", " "): f"{round(x, 4):,.10g}" for name, x in scores.items()}


def _table(title: str, rows: Mapping[str, str]) -> list[str]:
    cells = [_row(name, value) for name, value in rows.items()]
    return [f"## {title}", "", "| | |", "|---|---|", *cells, ""] if cells else []


def _row(name: str, value: str) -> str:
    return f"| {for_markdown(name)} | {for_markdown(value)} |"
