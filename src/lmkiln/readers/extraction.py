"""Extracts a document's text once, into the cache: a corpus is read several times."""

from importlib.util import find_spec

from lmkiln.cache import cache_folder, fingerprint, writing
from lmkiln.errors import MissingExtraError
from lmkiln.files import atomic
from lmkiln.readers.compression import open_bytes
from lmkiln.readers.formats.table import FORMATS
from lmkiln.readers.sources.source import Source, fingerprints
from lmkiln.readers.sources.unpacking import check_office_file

EXTRA = "pip install inscriptis python-docx pypdfium2"


class ExtractionError(Exception):
    """Its message is the reason why the file cannot be read."""


def can_extract(format: str) -> bool:
    return find_spec(str(FORMATS[format].package)) is not None


def extracted(source: Source, format: str, compression: str | None, encoding: str | None) -> Source:
    """The text, as UTF-8."""
    if not can_extract(format):
        raise MissingExtraError(
            f"{source}: reading {format.upper()} needs lmkiln's documents extra: {EXTRA}"
        )
    path = cache_folder(fingerprint([*fingerprints([source]), format, encoding])) / "text.txt"
    if path.exists():
        return Source(source.name, path)
    extract = FORMATS[format].load_extractor()
    with open_bytes(source, compression) as stream, writing(path), atomic(path) as draft:
        try:
            if format in ("docx", "epub"):
                check_office_file(source, stream)
            with draft.open("w", encoding="utf-8", errors="replace") as text:
                text.writelines(extract(stream, encoding))
        except Exception as error:  # The libraries' errors have no common base.
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            cause = str(error).strip().removesuffix(".")[:200] or type(error).__name__
            raise ExtractionError(f"cannot be read as {format.upper()} ({cause}).") from error
    return Source(source.name, path)
