import pytest

from lmkiln.config.reading import Reading
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.sources.discovery import find_sources
from lmkiln.readers.sources.source import Source


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """Saves `content` under `name`, and returns its documents, as strings or lists of ids."""
    folder = tmp_path_factory.mktemp("read")

    def documents(name, content, **settings):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        found, parts = [], []
        opened = Corpus((), Reading(**settings)).open(Source.of(folder / name))
        for part, ends_document in opened:
            parts.append(part if isinstance(part, str) else part.tolist())
            if ends_document:
                found.append(
                    "".join(parts) if isinstance(part, str) else [n for p in parts for n in p]
                )
                parts = []
        assert not parts
        documents.skipped = opened.faults.skipped
        return found

    return documents


@pytest.fixture
def texts():
    """The documents of any DATA."""

    def read(data, **settings):
        reading = Reading(**settings)
        return list(Corpus(tuple(find_sources(data, reading)), reading).texts())

    return read


@pytest.fixture
def lay_out(tmp_path):
    """Writes files, given by their names, into a new folder."""

    def write(files, folder="data"):
        for name, content in files.items():
            path = tmp_path / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / folder

    return write
