"""A vocabulary: text to ids and back, stored as the files that `transformers` reads."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from lmkiln.errors import UserError
from lmkiln.files import write_json, write_text

BOUNDARY = "<|endoftext|>"  # Stands between documents.
PADDING = "<|pad|>"  # For the batches of other tools. It is never a target.
UNKNOWN = "<|unk|>"  # Only in character vocabularies; bytes can spell anything.

_CODE_POINTS = 0x110000


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.encode_special_tokens = True  # "<|endoftext|>" in a user's text stays text.
        tokenizer.no_truncation()  # transformers saves these with the tokenizer.
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        special = {token.content: n for n, token in tokenizer.get_added_tokens_decoder().items()}
        self.boundary_id: int = special[BOUNDARY]
        self.padding_id: int = special[PADDING]
        self.unknown_id: int | None = special.get(UNKNOWN)

    def __reduce__(self) -> tuple[object, ...]:
        return Vocabulary, (self._tokenizer,)  # A copied tokenizer loses what __init__ sets.

    def __len__(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    @property
    def unsampled_ids(self) -> list[int]:
        """Ids that stand for no text, so that generation must not pick them."""
        return [token for token in (self.padding_id, self.unknown_id) if token is not None]

    def encode(self, text: str) -> list[int]:
        return [int(token) for token in self.encode_batch([text])[0]]

    def encode_batch(self, texts: Sequence[str]) -> list[NDArray[np.uint32]]:
        if self._character_ids is not None:
            return [self._character_ids[code_points(text)] for text in texts]
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, dtype=np.uint32) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def decode_stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Yields text as soon as it is whole; a character may span several tokens."""
        stream, waiting = DecodeStream(skip_special_tokens=False), []
        for token in ids:
            waiting.append(token)
            if text := stream.step(self._tokenizer, token):
                waiting.clear()
                yield text
        if waiting:
            yield self.decode(waiting)

    def unknown_characters(self, text: str) -> list[str]:
        return [char for char in dict.fromkeys(text) if self.unknown_id in self.encode(char)]

    @cached_property
    def _character_ids(self) -> NDArray[np.uint32] | None:
        """Ids by code point, where each token is one character: far quicker than the tokenizer."""
        ids = self._tokenizer.get_vocab()
        tokens = ids.keys() - {BOUNDARY, PADDING, UNKNOWN}
        rewrites = self._tokenizer.normalizer or self._tokenizer.pre_tokenizer
        if self.unknown_id is None or rewrites or any(len(token) != 1 for token in tokens):
            return None
        table = np.full(_CODE_POINTS, self.unknown_id, dtype=np.uint32)
        table[[ord(token) for token in tokens]] = [ids[token] for token in tokens]
        return table

    def to_json(self) -> str:
        return str(self._tokenizer.to_str())

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        write_text(folder / "tokenizer.json", self.to_json())
        config = {
            # Without this, transformers picks a class by model type, which gives other ids.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            "bos_token": BOUNDARY,
            "eos_token": BOUNDARY,
            "pad_token": PADDING,
        }
        if self.unknown_id is not None:
            config["unk_token"] = UNKNOWN
        write_json(folder / "tokenizer_config.json", config)

    @classmethod
    def load(cls, folder: Path) -> "Vocabulary":
        path = folder / "tokenizer.json"
        try:
            tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8"))
        except Exception as error:  # tokenizers raises nothing narrower.
            raise UserError(f"{path}: cannot read the vocabulary ({error}).") from error
        try:
            return cls(tokenizer)
        except KeyError as error:
            raise UserError(f"{path}: lmkiln needs the special token {error} in it.") from error


def code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
