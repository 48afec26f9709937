"""Finds damage in a run's `model/`, so that it can be written again from a checkpoint."""

import shutil
from contextlib import suppress

from lmkiln.errors import UserError
from lmkiln.files import read_json, write_json
from lmkiln.models.io.folder import CONFIG, stored_tensors
from lmkiln.models.io.licence import CARD
from lmkiln.models.io.lineage import LINEAGE
from lmkiln.models.io.sentence_transformers import pooling_files
from lmkiln.models.io.weight_files import SHARDS, WEIGHTS
from lmkiln.run.folder import RunFolder
from lmkiln.terminal import warn
from lmkiln.tokenizer.load import saved_tokenizer
from lmkiln.train.checkpoint.checkpoints import Checkpoints, checksum

_EDITABLE = "config.json"  # Users change the files whose names end so. They need only parse.


def record_checksums(run: RunFolder) -> None:
    """For a run that has finished."""
    rewritten = CARD, LINEAGE  # As it ends.
    files = [x for x in run.model.glob("[!.]*") if x.is_file() and x.name not in rewritten]
    write_json(run.model_checksums, {path.name: checksum(path) for path in sorted(files)})


def set_aside_if_damaged(run: RunFolder) -> None:
    if not (run.model.is_dir() and (damage := _damage(run))):
        return
    if not Checkpoints(run.checkpoints).newest_whole():
        raise UserError(
            f"{damage} There is no checkpoint to write the model from again. "
            "Restore that file, or choose another --out."
        )
    aside = run.path / "damaged-model"
    shutil.rmtree(aside, ignore_errors=True)
    run.model.rename(aside)
    warn(f"{damage} The model is written again from its checkpoint. The old one is in {aside}.")


def _damage(run: RunFolder) -> str | None:
    recorded = {}
    if run.summary.exists():  # Until then, the model changes.
        with suppress(UserError):  # An earlier lmkiln recorded none.
            recorded = read_json(run.model_checksums)
    for name, expected in recorded.items():
        path = run.model / name
        if not path.is_file():
            return f"{path}: missing."
        if not name.endswith(_EDITABLE) and checksum(path) != expected:
            return f"{path}: does not match its checksum."
    try:
        pooling = (run.model / name for name in pooling_files(run.model))
        for path in {run.model / CONFIG, *run.model.glob(f"*{_EDITABLE}"), *pooling}:
            read_json(path)
        if not recorded:
            is_sharded = (run.model / SHARDS).exists()
            stored_tensors(run.model / (SHARDS if is_sharded else WEIGHTS))
            saved_tokenizer(run.model)
    except UserError as error:
        return str(error)
    return None
