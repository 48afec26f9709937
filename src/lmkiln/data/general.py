"""`--general`: other text beside a run's data, tokenized alike into a store of its own."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from lmkiln.config.recipe import DataSettings, Recipe
from lmkiln.data.dataset import Dataset, RawDataset, TokenizerRequest
from lmkiln.data.schemas.documents import Documents
from lmkiln.data.store.store import TokenStore
from lmkiln.errors import UserError
from lmkiln.tokenizer.tokenizer import Tokenizer

PREFIX = "--general "  # Of its files' names, among those of a run.
_READING_ADVICE = re.compile(r"(?<=\.) (?:To learn|Pass --text-field) .*", re.DOTALL)


@dataclass(frozen=True)
class WithGeneralText(Dataset):
    main: Dataset
    general: RawDataset

    @classmethod
    def open(cls, main: Dataset, recipe: Recipe) -> "WithGeneralText":
        """The flags for reading describe the run's own data, so the text's format is detected."""
        plain = replace(recipe, data=DataSettings(skip_bad=recipe.data.skip_bad))
        return cls(main, Documents().open(list(map(Path, recipe.general.data)), None, plain))

    @property
    def reads_files(self) -> bool:
        return self.main.reads_files

    @property
    def skipped(self) -> int:
        return self.main.skipped + self.general.skipped

    @property
    def identity(self) -> Mapping[str, str]:
        general = {PREFIX + name: f"{x} general" for name, x in self.general.identity.items()}
        return {**self.main.identity, **general}

    @property
    def paths(self) -> list[Path]:
        return [*self.main.paths, *self.general.paths]

    def tokenizer(self, request: TokenizerRequest) -> Tokenizer:
        return self.main.tokenizer(request)

    def keep_ledger(self, store: TokenStore, own: Path, of_base: Path) -> None:
        self.main.keep_ledger(store, own, of_base)

    def store(self, tokenizer: Tokenizer) -> TokenStore:
        try:
            general = self.general.store(tokenizer)
        except UserError as error:
            cause = _READING_ADVICE.sub("", str(error))  # Those flags do not apply to this text.
            raise UserError(
                f"--general takes text, as .txt or in a text field. {cause} To mix in "
                "conversations or pairs, give them as more data, with --weights."
            ) from error
        if not all(general.splits.values()):
            raise UserError("--general: too little text to hold some of it out. Give more.")
        return replace(self.main.store(tokenizer), general=general)
