"""How files are read. Whatever is unset is found from each file."""

from dataclasses import dataclass
from typing import Literal

from lmkiln.settings import Natural

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "tfrecord", "npy", "bin"]


@dataclass(frozen=True)
class Reading:
    format: Format | None = None
    """Unset, it is found from each file."""
    encoding: tuple[str, ...] = ()
    """Each is `NAME`, or `PATTERN=NAME` for the files that match. Otherwise it is found."""
    text_field: str | None = None
    """The field of a record that holds its document. Unset, the one that plainly does."""
    input_field: str | None = None
    """For rows. Unset, `input` or a like name."""
    output_field: str | None = None
    """For rows. Unset, `output` or a like name."""
    documents: Literal["file", "lines", "paragraphs"] = "file"
    """What a document is in a text file."""
    header: bool = True
    """Whether a table's first row names its columns. `--no-header` sets it to false."""
    padding: Natural | Literal["auto", "none"] = "auto"
    """The id that fills the end of rows of ids, and is dropped. `auto` finds it from the rows."""
    skip_bad: bool = False
    """Whether bad records are passed over and counted."""
