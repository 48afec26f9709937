"""A function, as a model and a search need it."""

from typing import Any, NamedTuple

FEWEST_INSTRUCTIONS = 10  # UniASM's limit. Shorter functions are too alike to tell apart.
ANONYMOUS = "fcn."  # With its address, the name of a function that has no symbol, as in radare2.


class Function(NamedTuple):
    file: str  # A member of an archive is ARCHIVE(MEMBER).
    name: str
    address: int  # In an object file, from the start of its section.
    text: str  # Its tokens, with a space between each two.
    unit: str = ""  # The source file, where the function is local to it.
    features: str = ""  # Tokens that are the same on every architecture, spaced likewise.

    @property
    def tokens(self) -> list[str]:
        return self.text.split()

    def form(self, as_features: bool) -> str:
        """What a model reads."""
        return self.features if as_features else self.text

    def place(self) -> dict[str, Any]:
        return {"file": self.file, "name": self.name, "address": self.address}
