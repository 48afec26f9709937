"""Downloads data into the cache, through fsspec."""

import glob
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from lmkiln.cache import cache_folder, fingerprint, writing
from lmkiln.errors import MissingExtraError, UserError
from lmkiln.files import atomic
from lmkiln.readers.formats.table import suffix_of
from lmkiln.readers.sources.archives import is_container_name
from lmkiln.readers.sources.copies import NO_ROOM, cached_copy
from lmkiln.readers.sources.kinds import PROSE, has_records, is_compressed_name, is_media
from lmkiln.readers.sources.outputs import in_output_folders
from lmkiln.readers.sources.source import Source
from lmkiln.terminal import say, size_text

T = TypeVar("T")

_URL = re.compile(r"(?i)[a-z][a-z0-9+.-]+://")
_WAITS = 0.5, 1.0, 2.0, 4.0  # Seconds before each new attempt.
_SILENCE = 30  # Seconds without a byte, after which an attempt has failed.
# What file systems call a fact that changes with a file's content.
_VERSIONS = "ETag", "etag", "blob_id", "md5Hash", "Content-MD5", "Digest"
_DATES, _WORTH_TRUSTING_A_DATE = ("Last-Modified", "mtime", "modify"), 2**26


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


def public_name(url: str) -> str:
    """Without a password or a signature. Only this is printed, or recorded in a run."""
    name = re.sub(r"(?<=://)[^/]*@", "", url, count=1)
    return unquote(re.split("[?#]", name)[0]) if _is_web(url) else name


def download(url: str, is_wanted: Callable[[str], bool]) -> list[Source]:
    """A file, or those of a folder or a glob whose names `is_wanted` accepts."""
    name = public_name(url)
    system, path = _file_system(url, name)
    if _is_web(url):
        facts = {}
        with suppress(Exception):  # The download itself says what is wrong.
            facts = system.info(url)
        return [_download(system, url, _file_name(name, facts), facts, is_named=True)]
    listed = _retried(name, lambda: _listing(system, path))
    if not listed:
        raise UserError(f"{name}: no such file or folder, or it has no files.")
    protocol = name.partition("://")[0]
    outputs = in_output_folders(listed, is_named=True)
    sources = []
    for found in sorted(listed, key=lambda found: found.split("/")):
        if found == path:
            return [_download(system, path, name, listed[path], is_named=True)]
        own = f"{protocol}://{found}"
        if listed[found]["size"] != 0 and found not in outputs and is_wanted(own):
            if is_media(own):  # It is only counted.
                sources.append(Source(own, Path(os.devnull), span=(0, 0), is_named=False))
            else:
                sources.append(_download(system, found, own, listed[found]))
    return sources


def promises_data(name: str) -> bool:
    """Whether its suffix says that it is no web page."""
    is_text = is_url(name) and suffix_of(name) in (".txt", *PROSE)  # On a disk, it is as meant.
    return is_text or is_container_name(name) or is_compressed_name(name)


def _file_name(name: str, facts: Mapping[str, Any]) -> str:
    """An address such as /download?id=7 gets the name of the file that it redirects to."""
    target = public_name(str(facts.get("url", name))).rpartition("/")[2]
    if not has_records(target) or has_records(name) or promises_data(name):
        return name
    return f"{name.rstrip('/')}/{target}"


def _is_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def _file_system(url: str, name: str) -> tuple[Any, str]:
    import fsspec

    options = {}
    if _is_web(url):
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE, sock_read=_SILENCE)
        options = {"client_kwargs": {"timeout": timeout, "trust_env": True}}
    try:
        protocol = url.partition("://")[0].lower()
        kind = fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        raise MissingExtraError(f"{name}: {error}.") from error
    except ValueError as error:
        raise UserError(f"{name}: no such protocol. Try https://, hf:// or s3://.") from error
    if _is_web(url):  # A query is part of the address, whatever it holds.
        return kind(**options), url
    system, path = _retried(name, lambda: fsspec.url_to_fs(url, skip_instance_cache=True))
    return system, path


def _listing(system: Any, path: str) -> dict[str, Mapping[str, Any]]:
    if glob.escape(path) == path:
        return (
            dict(system.find(path, detail=True))
            if system.isdir(path)
            else {path: system.info(path)}
        )
    found: dict[str, Mapping[str, Any]] = {}
    for match, facts in system.glob(path, detail=True).items():
        found |= system.find(match, detail=True) if facts["type"] == "directory" else {match: facts}
    return found


def _download(
    system: Any, path: str, name: str, facts: Mapping[str, Any], is_named: bool = False
) -> Source:
    """Unless the cache has this version of it."""
    size = facts.get("size")

    def fetch(target: Path) -> None:
        say(f"Downloading {name}{f' ({size_text(size)})' if size else ''}.")
        _retried(name, lambda: system.get_file(path, str(target)))

    keys = [*_VERSIONS, *(_DATES if (size or 0) > _WORTH_TRUSTING_A_DATE else ())]
    if not (version := [str(facts[key]) for key in keys if facts.get(key)]):
        copy, digest = cached_copy(fetch, "downloads")
        return Source(name, copy, digest=digest, is_named=is_named)
    copy = cache_folder(fingerprint([path, size, *version])) / "downloads" / "data"
    if not copy.exists():
        with writing(copy), atomic(copy) as draft:
            fetch(draft)
    return Source(name, copy, is_named=is_named)


def _retried(name: str, attempt: Callable[[], T]) -> T:
    waits = iter(_WAITS)
    while True:
        try:
            return attempt()
        except FileNotFoundError as error:
            login = " If it is private, run: hf auth login" if name.startswith("hf://") else ""
            raise UserError(f"{name}: no such file or folder there.{login}") from error
        except Exception as error:  # Each file system has errors of its own.
            if getattr(error, "errno", None) in NO_ROOM:
                raise
            response = getattr(error, "response", None)
            status = getattr(error, "status", None) or getattr(response, "status_code", None)
            cause = (
                re.sub(r"\w+://\S+", name, str(error).partition("\n")[0]) or type(error).__name__
            )
            cause = f"HTTP status {status}" if status else cause.removesuffix(".")
            is_refusal = status and 400 <= status < 500 and status not in (408, 429)
            if is_refusal or isinstance(error, PermissionError | ValueError):
                raise UserError(
                    f"{name}: cannot be downloaded ({cause}). Check the address and your access."
                ) from error
            if (wait := next(waits, None)) is None:
                raise UserError(
                    f"{name}: cannot be downloaded ({cause}), after {len(_WAITS) + 1} attempts. "
                    "Check the connection, or download it yourself and name the file."
                ) from error
            say(f"{name}: {cause}. Trying again in {wait:g} s.")
            time.sleep(wait)
