"""How files are read. Whatever is unset is found from each file."""

from dataclasses import dataclass
from typing import Literal

from lmkiln.settings import Natural

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "tfrecord", "npy", "bin"]


@dataclass(frozen=True)
class Reading:
    format: Format | None = None
    encoding: tuple[str, ...] = ()  # Each is NAME, or PATTERN=NAME for the files that match.
    text_field: str | None = None
    input_field: str | None = None
    output_field: str | None = None
    documents: Literal["file", "lines", "paragraphs"] = "file"  # Of a text file.
    header: bool = True  # Whether a table's first row names its columns.
    padding: Natural | Literal["auto", "none"] = "auto"  # The id that fills rows of ids.
    skip_bad: bool = False
