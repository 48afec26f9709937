"""A base model's licence and its name on the Hub, which models trained from it carry on."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from lmkiln import hub
from lmkiln.errors import UserError
from lmkiln.files import atomic

CARD = "README.md"
USUAL_FILES = (  # Those that the Hub is asked for.
    *("LICENSE", "LICENSE.txt", "LICENSE.md"),
    *("NOTICE", "NOTICE.txt", "NOTICE.md", "USE_POLICY.md"),
)

_KEYS = "license", "license_name", "license_link", "base_model"
_FILE = re.compile(r"([\w-]*licen[cs]e|notice|copying|use_policy)[\w.-]*", re.IGNORECASE)
_NOT_PROSE = ".py", ".json", ".jsonl", ".csv"


@dataclass(frozen=True)
class Licence:
    metadata: Mapping[str, str | list[str]] = field(default_factory=dict)  # As in a model card.
    files: Mapping[str, bytes] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.metadata or self.files)

    def values(self, key: str) -> list[str]:
        """A card may give one value for a key, or a list."""
        value = self.metadata.get(key, [])
        return [value] if isinstance(value, str) else value

    def with_base(self, name: str) -> "Licence":
        return replace(self, metadata={**self.metadata, "base_model": name})

    def front_matter(self) -> list[str]:
        """Lines of YAML."""
        if not self.metadata:
            return []
        from huggingface_hub.utils import yaml_dump  # type: ignore[attr-defined]

        return str(yaml_dump(dict(self.metadata), sort_keys=False)).splitlines()

    def write_files(self, folder: Path) -> None:
        for name, content in self.files.items():
            with atomic(folder / name) as draft:
                draft.write_bytes(content)


def is_licence_file(name: str) -> bool:
    return bool(_FILE.fullmatch(name)) and not name.endswith(_NOT_PROSE)


def read_licence(folder: Path) -> Licence:
    """That of a model's folder: from its card's front matter, and its LICENSE and NOTICE files."""
    paths = [path for path in sorted(folder.iterdir()) if is_licence_file(path.name)]
    files = {path.name: path.read_bytes() for path in paths if path.is_file()}
    card = _front_matter(folder / CARD)
    metadata: dict[str, str | list[str]] = {}
    for key in _KEYS:
        given = card.get(key)
        values = [str(value) for value in (given if isinstance(given, list) else [given]) if value]
        if key == "base_model":  # Other tools write a local path here.
            is_own = card.get("tags") == ["lmkiln"]
            values = [name for name in values if is_own or hub.is_public_name(name)]
        if values:
            metadata[key] = values if values[1:] else values[0]
    return Licence(metadata, files)


def _front_matter(card: Path) -> dict[str, object]:
    if not card.is_file() or not re.search(rb"(?m)^\W*(license|base_model)", card.read_bytes()):
        return {}
    from huggingface_hub import metadata_load  # It is slow to import.

    try:
        return metadata_load(card) or {}
    except Exception as error:  # The YAML parser's errors, and those of decoding.
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"{card}: cannot read the licence in its front matter ({cause}). Mend that YAML."
        ) from error
