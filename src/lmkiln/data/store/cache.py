"""Finishes a token store, and keeps one in the cache."""

import shutil
from collections.abc import Callable
from pathlib import Path

from lmkiln.cache import layout_folder, writing
from lmkiln.cache.pruning import trim
from lmkiln.data.split.seen import Seen
from lmkiln.data.store.index import StoreIndex
from lmkiln.data.store.store import TokenStore, open_store
from lmkiln.errors import UserError
from lmkiln.readers.sources.outputs import OUTPUT_MARKER
from lmkiln.readers.sources.paths import STORE_INDEX
from lmkiln.terminal import warn
from lmkiln.tokenizer.tokenizer import Tokenizer


def cached_store(folder: Path, tokenizer: Tokenizer, make: Callable[[], None]) -> TokenStore:
    def damaged(path: Path) -> UserError:
        (folder / STORE_INDEX).unlink(missing_ok=True)  # So that the next launch makes it again.
        return UserError(f"{path}: the cached tokens are damaged. Run it again to remake them.")

    if folder.exists():
        try:
            return open_store(folder, tokenizer, damaged)
        except UserError as error:
            warn(f"The cached tokens are damaged and will be made again. {error}")
            shutil.rmtree(folder)
    with writing(folder):
        make()
    trim(layout_folder())  # The run may now last for days.
    return open_store(folder, tokenizer, damaged)


def finish_store(draft: Path, tokenizer: Tokenizer, index: StoreIndex, seen: Seen) -> None:
    """Writes the rest of a store, once its columns have been written."""
    tokenizer.save(draft)
    seen.save(draft)
    (draft / OUTPUT_MARKER).touch()
    index.save(draft)
