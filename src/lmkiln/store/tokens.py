"""The token store: a folder with a vocabulary and flat, memory-mapped arrays of ids.

Each part is a boundary token, then every document followed by a boundary token.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmkiln.errors import UserError
from lmkiln.files import read_json, write_json
from lmkiln.readers.passages import Passage, passages
from lmkiln.vocab.vocabulary import Vocabulary

FORMAT = 1

# The tokenizer spreads a batch's pieces over the cores, and needs about 100 bytes a character.
_PIECE_CHARACTERS = 2**14
_BATCH_CHARACTERS = 2**19


@dataclass(frozen=True)
class Tokens:
    ids: NDArray[np.unsignedinteger[Any]]
    documents: int
    bytes: int  # Of the text as UTF-8.
    unknown: int  # Ids that are the unknown token.

    def __len__(self) -> int:
        """How many tokens there are to predict: all but the opening boundary."""
        return len(self.ids) - 1


@dataclass(frozen=True)
class TokenStore:
    folder: Path
    vocabulary: Vocabulary
    parts: Mapping[str, Tokens]


def write_store(
    folder: Path, vocabulary: Vocabulary, parts: Mapping[str, Iterable[Passage]]
) -> None:
    vocabulary.save(folder)
    dtype = "<u1" if len(vocabulary) <= 2**8 else "<u2" if len(vocabulary) <= 2**16 else "<u4"
    counts = {
        name: _write_part(folder / f"{name}.bin", text, vocabulary, dtype)
        for name, text in parts.items()
    }
    write_json(folder / "store.json", {"format": FORMAT, "dtype": dtype, "parts": counts})


def open_store(folder: Path) -> TokenStore:
    index = read_json(folder / "store.json")
    if index.get("format") != FORMAT:
        raise UserError(f"{folder}: this store is of another format. Upgrade lmkiln.")
    parts = {}
    for name, counts in index["parts"].items():
        path, length = folder / f"{name}.bin", counts.pop("ids")
        if not path.is_file() or path.stat().st_size != length * np.dtype(index["dtype"]).itemsize:
            raise UserError(f"{path}: missing, or not of the size that was written.")
        parts[name] = Tokens(np.asarray(np.memmap(path, index["dtype"], mode="r")), **counts)
    return TokenStore(folder, Vocabulary.load(folder), parts)


def pieces(text: Iterable[Passage]) -> Iterator[Passage]:
    """Cuts passages to a size that suits the tokenizer."""
    for passage in text:
        if len(passage.text) <= _PIECE_CHARACTERS:
            yield passage
            continue
        for piece in passages([passage.text], _PIECE_CHARACTERS):
            yield Passage(piece.text, piece.ends_document and passage.ends_document)


def _write_part(
    path: Path, text: Iterable[Passage], vocabulary: Vocabulary, dtype: str
) -> dict[str, int]:
    counts = {"ids": 1, "documents": 0, "bytes": 0, "unknown": 0}
    boundary = np.array([vocabulary.boundary_id], dtype=np.uint32)
    with path.open("wb") as stream:
        stream.write(boundary.astype(dtype).tobytes())
        for batch in _batches(pieces(text)):
            arrays = []
            encoded = vocabulary.encode_batch([piece.text for piece in batch])
            for piece, piece_ids in zip(batch, encoded, strict=True):
                arrays += [piece_ids, boundary] if piece.ends_document else [piece_ids]
                counts["documents"] += piece.ends_document
                counts["bytes"] += len(piece.text.encode())
            ids = np.concatenate(arrays)
            counts["ids"] += len(ids)
            if vocabulary.unknown_id is not None:
                counts["unknown"] += int((ids == vocabulary.unknown_id).sum())
            stream.write(ids.astype(dtype).tobytes())
    return counts


def _batches(text: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, characters = [], 0
    for piece in text:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
