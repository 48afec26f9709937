"""`--model FILE.py:NAME`: runs the file that the user has named, and tells when it has changed."""

import ast
import importlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn
from xxhash import xxh3_128_hexdigest

from lmkiln.cache import fingerprint
from lmkiln.config.recipe import Recipe, dotted, with_settings
from lmkiln.errors import UserError, suggest
from lmkiln.models.family import ModelConfig
from lmkiln.models.network.model import NetworkConfig, described
from lmkiln.models.network.tracing import Factory, running_users_code
from lmkiln.terminal import warn
from lmkiln.train.supervised.loss_fingerprint import factory_fingerprint
from lmkiln.train.supervised.signatures import mismatch

# The settings of a model that are not the network's own to decide.
_HONOURED = "model.code", "model.start", "model.context", "model.isolate_documents"
_NEVER_OWN = {"lmkiln", "torch", "numpy", *sys.stdlib_module_names}


@dataclass(frozen=True)
class NetworkCode:
    name: str  # Without its folder, since a model's files may be published.
    digest: str  # Its kind, a space and a hash.
    factory: Factory
    files: Mapping[Path, bytes] = field(default_factory=dict)  # By their paths from its folder.

    def save_copy(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    def check_trained(self, config: ModelConfig) -> None:
        """For a saved model that it is to open."""
        if not isinstance(config, NetworkConfig):
            raise UserError(f"--model: this is a {config.model_type}. Leave that flag out.")
        is_comparable = self.digest.split()[0] == config.code_hash.partition(" ")[0]
        if is_comparable and self.digest != config.code_hash:
            warn(
                f"{self.name} has changed since the model was trained, so it may compute something "
                "else. The run's folder has its files as they were then, in network/."
            )


def network_code(given: str | Factory | None) -> NetworkCode | None:
    if given is None:
        return None
    code = _from_file(given) if isinstance(given, str) else _from_object(given)
    if isinstance(code.factory, nn.Module) or not callable(code.factory):
        raise UserError(
            f"--model {code.name}: that is a {type(code.factory).__name__}. Give a function or a "
            "class that makes the network from (vocab_size, context)."
        )
    return code


def with_network(recipe: Recipe, code: NetworkCode, base: ModelConfig | None) -> Recipe:
    """With the network as its model's config. That of a `base` is there already."""
    settings = dotted(recipe)
    keys = [key for key in settings if key.startswith("model.") and key not in _HONOURED]
    given = [key for key in keys if settings[key] is not None]
    given += [
        key for key in ("lora.rank", "tables.sparse") if settings[key] not in (None, 0, "auto")
    ]
    if unusable := [key for key in given if not (base and key == "model.config")]:
        raise UserError(f"{unusable[0]}: does not apply to the network of --model. Leave it out.")
    if base:
        code.check_trained(base)
    found = described(code.factory, vars(base)["positions"] if base else recipe.model.context)
    config = (recipe.model.config or found) | {
        "network_name": code.name,
        "network_hash": code.digest,
    }
    return with_settings(recipe, {"model.config": config, "lora.rank": 0, "tables.sparse": False})


def _from_file(given: str) -> NetworkCode:
    file, _, name = given.rpartition(":")
    path = Path(file).expanduser()
    if path.suffix != ".py" or not name.isidentifier():
        raise UserError(
            f"--model {given}: expected FILE.py:NAME, as in mine.py:build. "
            "A trained model to start from is given by --from."
        )
    if not path.is_file():
        raise UserError(f"--model {given}: there is no file {path}.")
    with running_users_code():
        files = _source_files(path)
        digest = _digest(files, name)
        for beside in list(files)[1:]:  # Another network's, or older code, may have those names.
            parts = beside.with_suffix("").parts
            for length in range(1, len(parts) + 1):
                sys.modules.pop(".".join(parts[:length]), None)
        # Dataclasses and the compiler look a module up by its name.
        module = ModuleType(f"lmkiln_network_{fingerprint([digest])[:16]}")
        module.__file__, sys.modules[module.__name__] = str(path), module
        with _importing_beside(path):
            exec(compile(files[Path(path.name)], path, "exec"), vars(module))
    if not hasattr(module, name):
        own = [x for x, item in vars(module).items() if inspect.getmodule(item) is module]
        raise UserError(f"--model {given}: {path} has no {name}. {suggest(name, own or ['build'])}")
    make = getattr(module, name)
    if isinstance(make, nn.Module) or not callable(make):
        return NetworkCode(f"{path.name}:{name}", digest, make)
    _check_signature(make, given)

    def factory(vocab_size: int, context: int) -> Any:
        with _importing_beside(path):
            return make(vocab_size, context)

    return NetworkCode(f"{path.name}:{name}", digest, factory, files)


def _from_object(factory: Factory) -> NetworkCode:
    """A script or a notebook has more in it than the network, so only the code counts."""
    name = getattr(factory, "__name__", type(factory).__name__)
    if callable(factory) and not isinstance(factory, nn.Module):
        _check_signature(factory, name)
    module = sys.modules.get(getattr(factory, "__module__", ""))
    file = getattr(module, "__file__", None) or ""
    is_imported = module and module.__name__ != "__main__" and file.endswith(".py")
    if is_imported and getattr(module, name, None) is factory:
        files = _source_files(Path(file))
        return NetworkCode(f"{Path(file).name}:{name}", _digest(files, name), factory, files)
    return NetworkCode(name, f"code {factory_fingerprint(factory)}", factory)


def _check_signature(factory: Any, name: str) -> None:
    if reason := mismatch(factory, 1, 1):
        raise UserError(f"--model {name}: it must take (vocab_size, context), but: {reason}.")


def _source_files(entry: Path) -> dict[Path, bytes]:
    """The file, and those in or below its folder that it imports."""
    files: dict[Path, bytes] = {}
    waiting = [Path(entry.name)]
    for name in waiting:
        if name in files or not (path := entry.parent / name).is_file():
            continue
        files[name] = path.read_bytes()
        for module in _imported(ast.parse(files[name], path), name.parent):
            packages = (folder / "__init__.py" for folder in (module, *module.parents[:-1]))
            waiting += module.with_suffix(".py"), *packages
    return files


def _imported(tree: ast.AST, package: Path) -> Iterator[Path]:
    """What may be modules, as paths without a suffix."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            start = package.parts[: max(0, len(package.parts) + 1 - level)] if level else ()
            paths = (Path(*start, *f"{module}.{x.name}".split(".")) for x in node.names)
            for path in (x for full in paths for x in (full, *full.parents[:-1])):
                if path.parts[0] not in _NEVER_OWN:
                    yield path


def _digest(files: Mapping[Path, bytes], name: str) -> str:
    return f"file {fingerprint([name, *map(xxh3_128_hexdigest, files.values())])}"


@contextmanager
def _importing_beside(path: Path) -> Iterator[None]:
    """As where the file is run as a script. Cached bytecode could miss a quick edit."""
    sys.path.insert(0, folder := str(path.absolute().parent))
    importlib.invalidate_caches()
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before
        sys.path.remove(folder)
