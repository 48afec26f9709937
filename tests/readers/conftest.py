import pytest

from lmkiln.config.reading import Reading
from lmkiln.readers.corpus import Corpus


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """Saves `content` under `name`, and returns its documents, as strings or lists of ids."""
    folder = tmp_path_factory.mktemp("read")

    def documents(name, content, **settings):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        found, parts = [], []
        opened = Corpus((), Reading(**settings)).open(folder / name)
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
