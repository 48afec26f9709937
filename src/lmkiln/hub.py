"""Tells a name on the Hugging Face Hub from a local one, and fetches or uploads a model's files."""

import os
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from lmkiln.errors import UserError

PREFIX = "hf://"  # What follows it is on the Hub, whatever it looks like.

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# An earlier model's, which `transformers` would apply to the one that replaces it.
_MODEL_FILES = re.compile(
    r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|chat_template\.\w+"
    r"|(added_tokens|special_tokens_map|generation_config|tokenizer|vocab|lineage)\.json"
    r"|(modules|config_sentence_transformers|sentence_bert_config|1_Pooling/config)\.json"
    r"|merges\.txt|words\.txt|tokenizer\.model"
)
# The Hub's oldest models, which have no owner in their names.
_WELL_KNOWN = re.compile(
    r"distilgpt2|gpt2(-medium|-large|-xl)?|t5-(small|base|large|3b|11b)"
    r"|(distil)?bert-base-(un)?cased|bert-large-(un)?cased"
    r"|bert-base-(chinese|german-cased|multilingual-(un)?cased)"
    r"|(xlm-)?roberta-(base|large)|distilroberta-base"
)
# Of OWNER/NAME, the owners and the names that are far likelier a path's.
_USUAL_FOLDER = re.compile(
    r"(.*[-_.])?(run|out|output|checkpoint|ckpt)s?([-_.].*|\d+)?"
    r"|((my|old|new|saved|trained|local)[-_]?)?"
    r"(artifact|backup|build|cache|corpus|corpora|data|dataset|demo|desktop|dist|document|download"
    r"|exp|experiment|export|home|log|model|pretrained|previous|private|project|result|save|saved"
    r"|scratch|src|store|sweep|temp|tmp|tokenizer|train|trained|training|vocab|vocabulary|weight"
    r"|work|workspace)s?([-_]?v?\d+)?",
    re.IGNORECASE,
)
_USUAL_ENTRY = re.compile(
    r"model|vocabulary|checkpoints|best|last|latest|final|(run|step|epoch|checkpoint)[-_]?\d*"
    r"|.*\.(bin|csv|gguf|h5|json|jsonl|model|pkl|pt|safetensors|spm|toml|tsv|txt|vocab)"
)


def is_public_name(name: str) -> bool:
    """Whether it reads as a model of the Hub's and not as a path, whatever is on this disk."""
    owner, slash, model = name.partition("/")
    if not slash:
        return bool(_WELL_KNOWN.fullmatch(name))
    is_path = _USUAL_FOLDER.fullmatch(owner) or _USUAL_ENTRY.fullmatch(model)
    return bool(_NAME.fullmatch(name)) and not is_path


def is_hub_name(name: str) -> bool:
    """Nothing else is sent to the Hub. A mistyped path under a folder that exists is local too."""
    if name.startswith(PREFIX):
        return True
    return is_public_name(name) and not os.path.lexists(name.partition("/")[0])


def prefix_advice(name: str) -> str:
    """For the error that `name` is no file or folder."""
    if not _NAME.fullmatch(name):
        return ""
    return f"If it is a model on the Hugging Face Hub, write {PREFIX}{name}."


def cached_folder(name: str) -> Path | None:
    """Where an earlier download left the model's files. It asks the Hub nothing."""
    from huggingface_hub import try_to_load_from_cache  # It is slow to import.

    found = try_to_load_from_cache(name, "config.json") if _NAME.fullmatch(name) else None
    return Path(found).parent if isinstance(found, str) else None


def checked_name(name: str) -> str:
    """Of a repository to upload to."""
    if not _NAME.fullmatch(bare := name.removeprefix(PREFIX)):
        raise UserError(f"--to-hub {name}: expected NAME or OWNER/NAME.")
    return bare


def upload(path: Path, name: str, is_public: bool) -> str:
    """In one commit, which also removes what is left of an earlier model. Returns the URL."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors

    api = HfApi()
    try:
        try:
            url, old = api.create_repo(name, private=not is_public), []
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in (403, 409):  # One that exists may give either.
                raise
            url = api.create_repo(name, private=True, exist_ok=True)
            info = api.model_info(url.repo_id)
            if bool(info.private) == is_public:
                is_now, advice = ("private", "Leave out") if is_public else ("public", "Pass")
                raise UserError(
                    f"{url.repo_id} is on the Hub already, and {is_now}, so nothing was uploaded. "
                    f"{advice} --public, change that on its page, or choose another name."
                ) from None
            old = [file.rfilename for file in info.siblings or ()]
        is_folder = path.is_dir()
        inner = sorted(filter(Path.is_file, path.rglob("*")))
        names = (
            {x.relative_to(path).as_posix(): x for x in inner} if is_folder else {path.name: path}
        )
        stale = [x for x in old if is_folder and _MODEL_FILES.fullmatch(x) and x not in names]
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(*item) for item in names.items()),
            *map(CommitOperationDelete, stale),
        ]
        api.create_commit(url.repo_id, operations, commit_message="Upload with lmkiln")
    except UserError:
        raise
    except Exception as error:  # The HTTP client's own errors too.
        is_refused = getattr(getattr(error, "response", None), "status_code", 0) in (401, 403)
        advice = (
            "Run hf auth login, with a token that may write"
            if is_refused
            else "Try again, without --out"
        )
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"{name}: the upload failed ({cause}). {advice}.") from error
    return str(url)


class Repository:
    """A model on the Hub. `advice` ends the error that there is no such model."""

    def __init__(
        self,
        name: str,
        announce: Callable[[str], None],
        advice: str = "",
        revision: str | None = None,
    ) -> None:
        self.name = name.removeprefix(PREFIX)
        self._revision = revision
        self._is_pinned = False  # Whether the revision is known to be a commit.
        self._advice = advice
        if not _NAME.fullmatch(self.name):
            raise UserError(f"{name}: expected {PREFIX}OWNER/NAME.")
        announce(f"Downloading {self.name} from the Hugging Face Hub, unless it is cached.")

    def fetch(self, files: Iterable[str]) -> Path:
        """The folder, in the Hub's cache, with those of `files` that the model has.

        All come from the commit of the first, so the cache answers for any that it has seen.
        """
        from huggingface_hub import (
            _CACHED_NO_EXIST,
            errors,
            hf_hub_download,
            try_to_load_from_cache,
        )

        folder = None
        for file in files:
            if self._is_pinned:
                cached = try_to_load_from_cache(self.name, file, revision=self._revision)
                if cached is _CACHED_NO_EXIST:
                    continue
            try:
                token = None if self._needs_token else False  # None is the user's, if there is one.
                found = hf_hub_download(self.name, file, revision=self._revision, token=token)
                folder = Path(found).parent
                self._revision = Path(found).parents[file.count("/")].name
                self._is_pinned = True
            except errors.LocalEntryNotFoundError as error:
                if folder is None:  # Offline, the cache serves what it has.
                    raise self._not_found("cannot be reached, or lacks it") from error
            except errors.EntryNotFoundError:
                continue
            except errors.GatedRepoError as error:
                raise UserError(
                    f"{self.name}: this model is gated. "
                    "Ask for access on its page, and run: hf auth login"
                ) from error
            except (errors.HfHubHTTPError, errors.HFValidationError) as error:
                raise self._not_found("does not serve it") from error
        if folder is None:
            raise self._not_found("has none of its files")
        return folder

    @cached_property
    def _needs_token(self) -> bool:
        """Whether the Hub refuses a request without it: the model is private or gated."""
        from huggingface_hub import errors, get_hf_file_metadata, get_token, hf_hub_url

        if get_token() is None:
            return False
        try:
            get_hf_file_metadata(hf_hub_url(self.name, "config.json"), token=False)
        except errors.HfHubHTTPError as error:
            is_hidden = isinstance(error, errors.RepositoryNotFoundError)
            return is_hidden or error.response.status_code in (401, 403, 429)
        except Exception:  # No connection, by the HTTP client's own errors. The download says so.
            return False
        return False

    def _not_found(self, cause: str) -> UserError:
        message = f"{self.name}: no such file or folder, and the Hugging Face Hub {cause}."
        return UserError(f"{message} {self._advice}".strip())
