"""Tells which files of a folder its owner would not publish."""

import os
import re
import stat
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property
from pathlib import Path

from lmkiln.readers.sources.source import Source

_CREDENTIAL_NAME = re.compile(
    r"""(?isx) id_(rsa|dsa|ecdsa|ed25519)([-_.].*)? | ssh_host_.*_key
    | .*\.(env|pem|key|p8|p12|pfx|ppk|jks|keystore|keytab|kdbx|ovpn|tfvars|tfstate(\.backup)?)
    | .*\.env\.(local|dev|development|prod|production|staging|bak|backup|old)
    | credentials | htpasswd | _?netrc | pgpass(\.conf)? | kubeconfig
    | (.*[-_.])? (credentials?|secrets?|service[-_]?account) ([-_.].*)? \.(ya?ml|toml|ini|cfg|conf)
    | (credentials?|secrets?|client_secret.*|service[-_]?account.*|kaggle|token)\.json
    | (api[-_]?keys?|access[-_]?keys?|passwords?|credentials)\.(txt|csv|json)
    """
)
# The first line of a key and some of its body: code that only names the format has no body.
_PRIVATE_KEY = re.compile(
    rb"(?s)-----BEGIN [A-Z0-9 ]*PRIVATE KEY( BLOCK)?-----.{0,200}?[A-Za-z0-9+/]{40}"
    rb"|\A\s*-----BEGIN [A-Z0-9 ]*PRIVATE KEY|\APuTTY-User-Key-File-|AGE-SECRET-KEY-1[0-9A-Z]{58}"
)
_LARGEST_KEY_FILE = 2**15  # Bytes. A larger file with a key in it is a dataset that quotes one.


class Private(Enum):
    """Why a file is passed over, as a message says it."""

    IGNORED = "that git ignores"
    CREDENTIAL = "of keys or credentials"
    LINK = "that link out of the folder"


class Privacy:
    """The rules for what lies under one folder that the user has named.

    They run for every file, where pathlib would take most of the time. A `place` is an absolute
    path whose folder is resolved.
    """

    def __init__(self, root: Path, obeys_git: bool) -> None:
        self._root, self._obeys_git = root.resolve(), obeys_git
        self._prefix = os.path.join(self._root, "")
        self._real = cache(os.path.realpath)
        self._rules: dict[str, _GitRules] = {}

    def reason(self, path: Path) -> Private | None:
        """For a file or a folder. A link is as private as what it leads to."""
        folder = self._real(path.parent)
        own = os.path.join(folder, path.name)
        places = [own, os.path.realpath(own)] if os.path.islink(own) else [own]
        if any(map(_is_credential_at, places)):
            return Private.CREDENTIAL
        if not all(map(self._holds, places)):
            return Private.LINK
        if places[1:] and f"{os.sep}." in os.sep + places[1].removeprefix(self._prefix):
            return Private.LINK
        return Private.IGNORED if any(map(self._ignores, places)) else None

    def ignores(self, path: Path) -> bool:
        """Whether git does."""
        return self._ignores(os.path.join(self._real(path.parent), path.name))

    def _holds(self, place: str) -> bool:
        return (place + os.sep).startswith(self._prefix)

    def _ignores(self, place: str) -> bool:
        folder = os.path.dirname(place)
        return self._obeys_git and self._holds(folder) and self._rules_in(folder).ignores(place)

    def _rules_in(self, place: str) -> "_GitRules":
        if place not in self._rules:
            folder = Path(place)
            if (folder / ".git").exists():
                self._rules[place] = _GitRules(folder)
            elif folder != self._root:
                self._rules[place] = self._rules_in(str(folder.parent))
            else:  # A folder that its repository ignores has been named, and so is read.
                tops = (_GitRules(top) for top in folder.parents if (top / ".git").exists())
                outer = next(tops, None)
                is_ruled = outer is not None and not outer.matches(place)
                self._rules[place] = outer if outer and is_ruled else _GitRules(folder)
        return self._rules[place]


class _GitRules:
    """Those of a repository, or the .gitignore files of a folder that is in none."""

    def __init__(self, top: Path) -> None:
        from dulwich.ignore import IgnoreFilterManager  # It is slow to import.

        self._top, self._repository = top, None
        self._prefix = os.path.join(top, "")
        self._manager = IgnoreFilterManager(str(top), [], ignorecase=False)
        if (top / ".git").exists():
            from dulwich.repo import Repo

            # The .gitignore files of a damaged repository still count. dulwich's errors have no
            # common base.
            with suppress(Exception), Repo(top) as repository:
                self._manager = IgnoreFilterManager.from_repo(repository)
                self._repository = repository

    def matches(self, place: str) -> bool:
        name = place.removeprefix(self._prefix).replace(os.sep, "/")
        if os.path.isdir(place) and not os.path.islink(place):
            return self._manager.may_prune_directory(name + "/")
        return bool(self._manager.is_ignored(name))

    def ignores(self, place: str) -> bool:
        return self.matches(place) and Path(place).relative_to(self._top) not in self._tracked

    @cached_property
    def _tracked(self) -> set[Path]:
        """With their folders. git ignores nothing that it tracks."""
        with suppress(Exception):
            if self._repository:
                files = [Path(os.fsdecode(name)) for name in self._repository.open_index()]
                return {place for file in files for place in (file, *file.parents)}
        return set()


def is_credential(file: Source) -> bool:
    if _CREDENTIAL_NAME.fullmatch(file.base_name):
        return True
    with suppress(OSError):  # The reader reports a file that cannot be read.
        if file.size <= _LARGEST_KEY_FILE:
            with file.open() as stream:
                return _has_key(stream.read())
    return False


def _is_credential_at(place: str) -> bool:
    with suppress(OSError):
        facts = os.stat(place)
        if not stat.S_ISREG(facts.st_mode):
            return False
        if _CREDENTIAL_NAME.fullmatch(os.path.basename(place)):
            return True
        if facts.st_size <= _LARGEST_KEY_FILE:
            with open(place, "rb", buffering=0) as stream:
                return _has_key(stream.read(facts.st_size))
    return False


def _has_key(content: bytes) -> bool:
    """The pattern is slow, and most files lack the word."""
    return (b"KEY" in content or b"-Key-" in content) and bool(_PRIVATE_KEY.search(content))
