"""What `eval` asks of an objective."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lmkiln.config.generation import Scoring, Search
from lmkiln.config.reading import Reading
from lmkiln.config.recipe import Recipe
from lmkiln.data.split.seen import Seen
from lmkiln.errors import UserError
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.rows import Rows
from lmkiln.readers.sources.discovery import find_groups, without_files
from lmkiln.readers.sources.folders import Wanted
from lmkiln.readers.sources.inputs import Inputs, inputs_of, name_of
from lmkiln.readers.sources.named_splits import files_to_score
from lmkiln.readers.sources.parallel_files import Fields, paired
from lmkiln.readers.sources.source import Source


@dataclass(frozen=True)
class Trained:
    """What is known of a model's training."""

    objectives: Sequence[str]  # Those that it could be used for, its own first.
    seen: Seen = field(default_factory=Seen)
    vocab_files: Collection[Path] = ()  # They may lie in the data's folder.
    reading: Reading = field(default_factory=Reading)


@dataclass(frozen=True)
class EvalRequest:
    """The arguments of `lmkiln eval`."""

    data: Inputs
    recipe: Recipe
    scoring: Scoring
    search: Search
    seen: Seen  # What the model was trained on, as far as is known.
    vocab_files: Collection[Path] = ()  # They may lie in the data's folder.
    trained_fields: Fields = None, None  # They tell the direction of parallel files in a folder.
    trained_reading: Reading = field(default_factory=Reading)
    # An objective may add a record for each example, with its own value of any of the scores.
    samples: list[dict[str, Any]] = field(default_factory=list)

    @property
    def context(self) -> int | None:
        return self.scoring.context

    @property
    def pool_size(self) -> int | None:
        return self.scoring.pool_size

    def of_shots(self) -> "EvalRequest | None":
        """For the data of --shots-from."""
        name = self.scoring.shots_from
        return replace(self, data=inputs_of(name)) if name else None

    def corpus(self, wanted: Wanted) -> Corpus:
        files = [file for own in self.sources(wanted).values() for file in own]
        for _ in Rows(Corpus(tuple(x for x in files if x.outputs), self.recipe.data.reading)):
            pass  # Parallel files of unequal lengths are refused before any scoring.
        return Corpus(tuple(files), self.recipe.data.reading)

    def sources(self, wanted: Wanted) -> dict[str, list[Source]]:
        """The files to score, by the name of the input that they are of."""
        groups = without_files(
            find_groups(self.data, self.recipe.data.reading, wanted), self.vocab_files
        )
        if wanted == "records":
            groups = paired(groups, self.recipe.data.reading, self.trained_fields)
        files = [file for group in groups for file in group]
        scored = set(files_to_score(files) if self.recipe.data.named_splits else files)
        found: dict[str, list[Source]] = {}
        for given, group in zip(self.data, groups, strict=True):
            found.setdefault(name_of(given), []).extend(file for file in group if file in scored)
        return {name: own for name, own in found.items() if own}

    def check_context(self, positions: int) -> None:
        if self.context and self.context > positions:
            raise UserError(
                f"--context {self.context}: the model has {positions:,} positions. "
                "Give that many or fewer."
            )

    def refuse_search(self) -> None:
        if self.search != Search():
            raise UserError(
                "--beams, --max-tokens and --exclude-input are for seq2seq models, and for answers "
                "that are generated."
            )

    def refuse_pool_size(self) -> None:
        if self.pool_size is not None:
            raise UserError("--pool-size is for a model of functions or of events. Leave it out.")
