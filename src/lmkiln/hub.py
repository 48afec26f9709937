"""Fetches the files of a model that is given by its name on the Hugging Face Hub."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from lmkiln.errors import UserError

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FILE_SUFFIXES = ".json", ".txt", ".model", ".vocab", ".pkl", ".h5", ".safetensors", ".toml"


def is_hub_name(name: str) -> bool:
    """A mistyped path under a folder that exists is not sent anywhere."""
    is_local = os.path.lexists(name.partition("/")[0]) or name.endswith(_FILE_SUFFIXES)
    return bool(_NAME.fullmatch(name)) and not is_local


def fetch(name: str, files: Iterable[str], advice: str = "") -> Path:
    """The folder, in the Hub's cache, with those of `files` that the model has."""
    from huggingface_hub import errors, hf_hub_download  # It is slow to import.

    folder = None
    for file in files:
        try:
            folder = Path(hf_hub_download(name, file)).parent
        except errors.LocalEntryNotFoundError as error:
            if folder is None:  # Offline, the cache serves what it has.
                raise _not_found(name, "cannot be reached, or lacks it", advice) from error
        except errors.EntryNotFoundError:
            continue
        except errors.GatedRepoError as error:
            raise UserError(
                f"{name}: this model is gated. Ask for access on its page, and run: hf auth login"
            ) from error
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise _not_found(name, "does not serve it", advice) from error
    if folder is None:
        raise _not_found(name, "has none of its files", advice)
    return folder


def _not_found(name: str, cause: str, advice: str) -> UserError:
    return UserError(
        f"{name}: no such file or folder, and the Hugging Face Hub {cause}. {advice}".strip()
    )
