"""`--model FILE.py:NAME`: runs the file that the user has named, and tells when it has changed."""

import importlib.util
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from torch import nn

from lmkiln.cache import content_hashes, fingerprint
from lmkiln.config.recipe import Recipe, dotted, with_settings
from lmkiln.errors import UserError, suggest
from lmkiln.models.family import ModelConfig
from lmkiln.models.network.model import NetworkConfig, described
from lmkiln.models.network.tracing import Factory, blaming_user
from lmkiln.terminal import warn
from lmkiln.train.supervised.loss_fingerprint import loss_fingerprint
from lmkiln.train.supervised.signatures import mismatch

# The settings of a model that are not the network's own to decide.
_HONOURED = "model.code", "model.start", "model.context", "model.isolate_documents"


@dataclass(frozen=True)
class NetworkCode:
    name: str  # Without its folder, since a model's files may be published.
    digest: str  # Its kind, a space and a hash.
    factory: Factory
    path: Path | None = None

    def check_trained(self, config: ModelConfig) -> None:
        """For a saved model that it is to open."""
        if not isinstance(config, NetworkConfig):
            raise UserError(f"--model: this is a {config.model_type}. Leave that flag out.")
        is_comparable = self.digest.split()[0] == config.code_hash.partition(" ")[0]
        if is_comparable and self.digest != config.code_hash:
            warn(
                f"{self.name} has changed since the model was trained, so it may compute something "
                "else. The run's folder has the file as it was then, as network.py."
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
    with blaming_user():
        digest = _digest(path)
        spec = importlib.util.spec_from_file_location(f"lmkiln_network_{digest[-16:]}", path)
        assert spec
        # Dataclasses and the compiler look a module up by its name.
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        with _importing_beside(path):  # Python's cached bytecode could miss a quick edit.
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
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

    return NetworkCode(f"{path.name}:{name}", f"{digest} {name}", factory, path)


def _from_object(factory: Factory) -> NetworkCode:
    """A script or a notebook has more in it than the network, so only the code counts."""
    name = getattr(factory, "__name__", type(factory).__name__)
    if callable(factory) and not isinstance(factory, nn.Module):
        _check_signature(factory, name)
    module = sys.modules.get(getattr(factory, "__module__", ""))
    file = getattr(module, "__file__", None) or ""
    is_imported = module and module.__name__ != "__main__" and file.endswith(".py")
    if is_imported and getattr(module, name, None) is factory:
        path = Path(file)
        return NetworkCode(f"{path.name}:{name}", f"{_digest(path)} {name}", factory, path)
    return NetworkCode(name, f"code {loss_fingerprint(factory, nn.Module())}", factory)


def _check_signature(factory: Any, name: str) -> None:
    if reason := mismatch(factory, 1, 1):
        raise UserError(f"--model {name}: it must take (vocab_size, context), but: {reason}.")


def _digest(path: Path) -> str:
    """Of the file, and of those in its folder that it imports."""
    finder = ModuleFinder([str(path.absolute().parent)])
    finder.run_script(str(path))
    files = (vars(module)["__file__"] for module in finder.modules.values())
    return f"file {fingerprint(sorted(content_hashes([Path(x) for x in files if x])))}"


@contextmanager
def _importing_beside(path: Path) -> Iterator[None]:
    """As where the file is run as a script."""
    sys.path.insert(0, folder := str(path.absolute().parent))
    try:
        yield
    finally:
        sys.path.remove(folder)
