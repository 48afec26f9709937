"""Splits functions into training and validation. They are read once, into a file in the cache."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import xxhash

from lmkiln.cache import writing
from lmkiln.data.split.selection import FUNCTIONS, Part, Split, choose_split
from lmkiln.data.split.units import function_units
from lmkiln.errors import UserError
from lmkiln.files import atomic

Forms = list[str]  # The texts of one function in several builds.
Named = tuple[str, Forms]  # Functions of one name stay on one side.


@dataclass(frozen=True)
class Findings:
    split: Split
    duplicates: int
    tokens: dict[str, int]  # How many training functions have each, the most frequent first.


@dataclass(frozen=True)
class FunctionFiles:
    """A function a line, as JSON."""

    folder: Path

    def exist(self) -> bool:
        return self._path("train").exists() and self._path("validation").exists()

    def scan(
        self,
        train: Iterable[Named],
        given: Iterable[Named] | None,
        fraction: float | None,
        deduplicates: bool,
    ) -> Findings:
        duplicates = self._write("train", train, deduplicates)
        duplicates += self._write("validation", given or (), deduplicates)
        held = None if given is None else function_units(self.read("validation"))
        split = choose_split(lambda: function_units(self.read("train")), held, FUNCTIONS, fraction)
        if split.size and split.dropped == split.size:
            raise UserError("--val has every function, so none is left to train on.")
        counts = Counter[str]()
        for part, forms in self.routed(split):
            if part == "train":
                counts.update({token for text in forms for token in text.split()})
        tokens = dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
        return Findings(split, duplicates, tokens)

    def routed(self, split: Split) -> Iterator[tuple[Part, Forms]]:
        own = zip(split.parts(), self.read("train"), strict=False)
        given = zip(itertools.repeat("validation"), self.read("validation"))
        for part, (_, forms) in itertools.chain(own, given):
            if part:
                yield "train" if part == "train" else "validation", forms

    def _path(self, part: Part) -> Path:
        return self.folder / f"{part}.jsonl"

    def _write(self, part: Part, functions: Iterable[Named], deduplicates: bool) -> int:
        """Returns how many were left out, because all their forms came before."""
        path, seen, duplicates = self._path(part), set[int](), 0
        with writing(path), atomic(path) as draft, draft.open("wb") as stream:
            for name, forms in functions:
                hashes = {xxhash.xxh3_64_intdigest(text.encode()) for text in forms}
                if hashes <= seen:
                    duplicates += 1
                    continue
                seen |= hashes if deduplicates else set()
                stream.write(msgspec.json.encode([name, forms]) + b"\n")
        return duplicates

    def read(self, part: Part) -> Iterator[Named]:
        with self._path(part).open("rb") as stream:
            yield from map(msgspec.json.Decoder(Named).decode, stream)
