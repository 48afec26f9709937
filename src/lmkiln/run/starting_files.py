"""Fingerprints of the files that a run begins with: those of --from, --vocab and --model."""

from contextlib import suppress
from pathlib import Path

from lmkiln.cache import content_hashes, fingerprint
from lmkiln.config.recipe import Recipe
from lmkiln.errors import UserError
from lmkiln.readers.sources.paths import expand_glob, names_of
from lmkiln.run.folder import RunFolder
from lmkiln.run.network_code import NetworkCode
from lmkiln.run.saved_model import SavedModel, find_model
from lmkiln.tokenizer.build import KINDS

# In a model's folder, these are no part of the tokenizer.
_OTHER_SUFFIXES = ".safetensors", ".bin", ".h5", ".gguf", ".md"


def starting_fingerprints(
    recipe: Recipe, saved: SavedModel | None, code: NetworkCode | None
) -> dict[str, str]:
    """By the setting that names them. What is on the Hub, or has gone, has none.

    `saved` is the model of --from, if it has been found already.
    """
    files = {"model.start": _weight_files(recipe, saved), "vocab.kind": _tokenizer_files(recipe)}
    found = {key: fingerprint(content_hashes(paths)) for key, paths in files.items() if paths}
    return found | ({"model.code": code.digest} if code else {})


def _weight_files(recipe: Recipe, saved: SavedModel | None) -> list[Path]:
    name = recipe.model.start
    if not (name and Path(name).expanduser().exists()):
        return []
    with suppress(UserError):
        saved = saved or find_model(name, recipe.model.config)
    files = saved.weight_files if saved else []
    return files if all(map(Path.is_file, files)) else []


def _tokenizer_files(recipe: Recipe) -> list[Path]:
    """In the order given, which decides the ids."""
    files: list[Path] = []
    for name in [] if recipe.vocab.kind in KINDS else names_of(recipe.vocab.kind):
        path = Path(name).expanduser()
        matches = [path] if path.exists() else expand_glob(str(path))
        for match in matches:
            files += _in_folder(match) if match.is_dir() else [match]
    return files


def _in_folder(folder: Path) -> list[Path]:
    saved = RunFolder(folder).tokenizer
    paths = (saved if saved.is_dir() else folder).rglob("*")
    return sorted(
        path
        for path in paths
        if path.is_file()
        and path.suffix not in _OTHER_SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
