"""Data that can be read only once is copied into the cache, under the hash of its content."""

import errno
import uuid
from collections.abc import Callable
from pathlib import Path

from lmkiln.cache import cache_folder, content_hashes, fingerprint, writing
from lmkiln.files import flush

NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def cached_copy(write: Callable[[Path], object], kind: str) -> tuple[Path, str]:
    """Where the file that `write` makes has gone, and its hash. `cache list` shows the `kind`."""
    draft = cache_folder(fingerprint(["incoming"])) / kind / f".{uuid.uuid4().hex}.tmp"
    with writing(draft):
        draft.touch()
    try:
        write(draft)
        flush(draft)
        (digest,) = content_hashes([draft])
        copy = cache_folder(fingerprint([kind, digest])) / kind / "data"
        with writing(copy):
            draft.replace(copy)
    except OSError as error:
        if error.errno not in NO_ROOM:  # It comes from the user's iterator.
            raise
        with writing(draft.with_name("data")):
            raise
    finally:
        draft.unlink(missing_ok=True)
    return copy, digest
