"""From two binaries to a record for each pair of functions, and for each one without a partner."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkiln.asm.diff.bodies import Body, Variable, read_bodies
from lmkiln.asm.diff.pairing import Pair, Pairing
from lmkiln.asm.diff.similarity import Embed, Similarity, hashed_tf_idf
from lmkiln.asm.diff.symbol_files import write_symbol_files
from lmkiln.asm.extraction import Extractor
from lmkiln.readers.sources.inputs import Data, Inputs, inputs_of
from lmkiln.terminal import say, warn

STATUSES = "changed", "added", "removed", "unchanged"

_Use = tuple[Variable, Variable]  # What two functions have in the same place.


@dataclass(frozen=True)
class Differ:
    extractor: Extractor
    embed: Embed | None = None  # By default TF-IDF.
    thresholds: Sequence[float] = ()  # By pool size. By default from the old binary's functions.

    def changes(self, old: Data, new: Data, symbol_files: dict[str, Path]) -> list[dict[str, Any]]:
        """In the order of the new binary, and then the removed functions.

        `symbol_files` says where to write the recovered names, by the program that will read them.
        """
        inputs = inputs_of(old), inputs_of(new)
        olds, news = (read_bodies(x, self.extractor.skip_bad) for x in inputs)
        fewest = self.extractor.min_instructions
        unrelated = [x.function for x in olds if x.instructions >= fewest]
        embed = self.embed or hashed_tf_idf([*olds, *news])
        pairs = Pairing(olds, news, fewest).pairs(Similarity(embed, self.thresholds, unrelated))
        records = list(_records(olds, news, pairs))
        counts = Counter(record["status"] for record in records)
        say(f"Functions: {', '.join(f'{counts[status]:,} {status}' for status in STATUSES)}.")
        if symbol_files:
            self._write_names(inputs, olds, news, pairs, symbol_files)
        return records

    def _write_names(
        self,
        inputs: Sequence[Inputs],
        olds: Sequence[Body],
        news: Sequence[Body],
        pairs: Sequence[Pair],
        paths: dict[str, Path],
    ) -> None:
        """For the binary that gains more of them."""
        partners = [(olds[x.old], news[x.new]) for x in pairs]
        for_old = {x.function: y.function.name for x, y in partners if y.is_named > x.is_named}
        for_new = {y.function: x.function.name for x, y in partners if x.is_named > y.is_named}
        if len(for_old) > len(for_new):
            write_symbol_files(self.extractor.files(inputs[0]), olds, for_old, paths)
        elif for_new:
            write_symbol_files(self.extractor.files(inputs[1]), news, for_new, paths)
        else:
            warn("No function without a name was paired with one that has one, so none is written.")


def _records(
    olds: Sequence[Body], news: Sequence[Body], pairs: Sequence[Pair]
) -> Iterator[dict[str, Any]]:
    by_new = {pair.new: pair for pair in pairs}
    partners = {pair.old: pair.new for pair in pairs}
    same_code = {x.new for x in pairs if olds[x.old].code == news[x.new].code}
    uses = {
        n: set(zip(olds[by_new[n].old].variables, news[n].variables, strict=True))
        for n in same_code
    }
    swapped = _swapped_variables(uses.values())
    for number, new in enumerate(news):
        if (pair := by_new.get(number)) is None:
            yield _record("added", None, new)
            continue
        old = olds[pair.old]
        is_same = (
            number in same_code
            and tuple(map(partners.get, old.callees)) == new.callees
            and swapped.isdisjoint(uses[number])
        )
        yield _record("unchanged" if is_same else "changed", old, new, pair)
    for number, old in enumerate(olds):
        if number not in partners:
            yield _record("removed", old, None)


def _swapped_variables(uses: Iterable[set[_Use]]) -> set[_Use]:
    """A variable has no name in a stripped binary. Its partner is the one that most functions use
    in its place, so any other is a change. An address that is only taken may be the end of the
    variable before, so there both sides must have a better partner.
    """
    votes = Counter(use for own in uses for use in own)
    best_of_old, best_of_new = Counter[Variable](), Counter[Variable]()
    for (old, new), count in votes.items():
        best_of_old[old] = max(best_of_old[old], count)
        best_of_new[new] = max(best_of_new[new], count)
    return {
        (old, new)
        for (old, new), count in votes.items()
        if count < (max if old.is_accessed else min)(best_of_old[old], best_of_new[new])
    }


def _record(
    status: str, old: Body | None, new: Body | None, pair: Pair | None = None
) -> dict[str, Any]:
    return {
        "status": status,
        "old": old and old.function.place(),
        "new": new and new.function.place(),
        "paired_by": pair and pair.paired_by,
        "score": pair and pair.score,
    }
