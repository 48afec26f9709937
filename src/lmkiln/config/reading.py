"""How files are read. Whatever is unset is detected from each file."""

from dataclasses import dataclass
from typing import Literal

from lmkiln.config.values import Natural, Word, setting

LabelKind = Literal["one", "several", "number"]


@dataclass(frozen=True)
class Reading:
    format: Word | None = setting(None, "The files' format. By default it is detected.", "format")
    encoding: tuple[str, ...] = setting(
        (),
        "`NAME`, or `PATTERN=NAME` for the files that match. By default it is detected.",
        "encoding",
    )
    text_field: str | None = setting(
        None,
        "The field of a record that holds its text; for an encoder's two, `A,B`. By default it is "
        "detected.",
        "text_field",
    )
    label_field: str | None = setting(
        None,
        "For labelled texts and scored pairs: the label's field, or `A,B,C` if each label has its "
        "own. By default `label` or a similar name.",
        "label_field",
    )
    label_kind: LabelKind | None = setting(
        None, "What a row's label is. By default the labels show it.", "label_kind"
    )
    input_field: str | None = setting(
        None, "For pairs: the input's field. By default `input` or a similar name.", "input_field"
    )
    output_field: str | None = setting(
        None,
        "For pairs: the output's field. By default `output` or a similar name.",
        "output_field",
    )
    user_field: str | None = setting(
        None, "For events: the user's field. By default `user` or a similar name.", "user_field"
    )
    item_field: str | None = setting(
        None, "For events: the item's field. By default `item` or a similar name.", "item_field"
    )
    time_field: str | None = setting(
        None, "For events: the time's field. By default `time` or a similar name.", "time_field"
    )
    date_order: Literal["dmy", "mdy", "ymd"] | None = setting(
        None, "For events: how to read 01/02/03. By default the dates show it.", "date_order"
    )
    records_key: str | None = setting(
        None,
        "The key of a JSON object that its records are under. By default it is detected.",
        "records_key",
    )
    include: tuple[str, ...] = setting(
        (),
        "Of a folder, an archive or a workbook, read only what matches this glob. By default all.",
        "include",
    )
    exclude: tuple[str, ...] = setting(
        (),
        "Of a folder, an archive or a workbook, leave out what matches this glob. By default none.",
        "exclude",
    )
    documents: Literal["file", "lines", "paragraphs"] = setting(
        "file", "What one document is in a text file.", "documents"
    )
    header: bool = setting(
        True,
        "Whether a table's first row names its columns. Otherwise they are 0, 1 and so on.",
        "header",
    )
    padding: Natural | Literal["auto", "none"] = setting(
        "auto", "The id that pads sequences of token ids, and is dropped. `auto` detects it."
    )
    skip_bad: bool = setting(False, "Skip and count bad records, instead of stopping.", "skip_bad")
