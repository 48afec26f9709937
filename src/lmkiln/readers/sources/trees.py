"""Tells a source tree from a dataset, which may come with scripts."""

import itertools
import re
from collections.abc import Callable, Sequence

from lmkiln.readers.compression import peek
from lmkiln.readers.formats.table import FORMATS, named_format, suffix_of
from lmkiln.readers.sources import kinds
from lmkiln.readers.sources.archives import is_container_name
from lmkiln.readers.sources.source import Source

_FIXTURES = re.compile(r"(?i)(.*/)?(_*tests?_*|spec|fixtures?|test_?data|examples?|samples?)/")
_OWN_PAGES = re.compile(r"(?i)(.*/)?(docs?|templates?|views)/")
_TRAINING = re.compile(r"(?i)(?<![a-z])train(ing)?([-_.]?\d[^/]*)?[./]")
_MOSTLY = 20  # Times as many, or as large.
_LITTLE_DATA = 2**14  # Bytes.


def is_tree(root: str, files: Sequence[Source], is_readable: Callable[[Source], bool]) -> bool:
    names = kinds.code_among({file.name for file in files})
    code = [file for file in files if file.name in names]
    if not code:
        return False
    code_size = sum(file.size for file in code)
    others = [x for x in files if not (x.name in names or kinds.is_about(x.base_name))]
    is_project = any(kinds.is_project_file(file.base_name) for file in files)
    if not is_project and _outweigh(others, code_size, is_readable):
        return False
    inner = {file: file.name.removeprefix(root) for file in others}
    others = [file for file in others if not _FIXTURES.match(inner[file])]
    data = [file for file in others if _is_named_as_data(file.name)]
    pages = [x for x in others if kinds.document_format(x.name) and not _OWN_PAGES.match(inner[x])]
    if len(code) >= _MOSTLY * len(data):
        return is_project or len(code) > len(pages)
    has_training_split = any(_TRAINING.search(inner[file]) for file in data)
    if has_training_split or sum(file.size for file in data) > max(_LITTLE_DATA, 5 * code_size):
        return False
    return is_project or len(code) > len(data) + len(pages)


def _outweigh(
    others: Sequence[Source], code_size: int, is_readable: Callable[[Source], bool]
) -> bool:
    """Whatever their names and folders. The size of a PDF or a page says little of its text."""
    others = [
        x for x in others if not (kinds.document_format(x.name) or kinds.is_binary_name(x.name))
    ]
    for counts, limit in [
        (is_readable, max(_LITTLE_DATA, _MOSTLY * code_size)),
        (_is_lost_in_a_tree, code_size),
    ]:
        if sum(file.size for file in others) > limit:  # Otherwise no file need be opened.
            sizes = (file.size for file in others if counts(file))
            if any(total > limit for total in itertools.accumulate(sizes)):
                return True
    return False


def _is_lost_in_a_tree(file: Source) -> bool:
    """Whether it is data that cannot be read as plain text."""
    is_binary = FORMATS[named_format(file.name) or "text"].reader is not None
    return is_binary or is_container_name(file.name) or peek(file)[0] is not None


def _is_named_as_data(name: str) -> bool:
    is_packed = is_container_name(name) or kinds.is_compressed_name(name)
    return is_packed or kinds.has_records(name) or suffix_of(name) == ".txt"
