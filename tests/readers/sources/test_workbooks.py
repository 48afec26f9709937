import datetime
import zipfile

import openpyxl
import pytest
import xlwt

import lmkiln
from lmkiln import UserError

TEXTS = ["The lid came loose.", "Cheap,\nand it works.", "1984"]
TABLE = [["id", "text"], [1, TEXTS[0]], [2, TEXTS[1]], [3, None], [4, 1984]]


@pytest.fixture(params=["xlsx", "xls"])
def workbook(request, tmp_path):
    def save(**sheets):
        if request.param == "xlsx":
            book = openpyxl.Workbook(write_only=True)
            for name, rows in sheets.items():
                sheet = book.create_sheet(name)
                for row in rows:
                    sheet.append(row)
        else:
            book = xlwt.Workbook()
            for name, rows in sheets.items():
                sheet = book.add_sheet(name)
                for y, row in enumerate(rows):
                    for x, value in enumerate(row):
                        sheet.write(y, x, value)
        book.save(path := tmp_path / f"book.{request.param}")
        return path

    return save


@pytest.mark.parametrize("name", ["text", "verdict"])
@pytest.mark.parametrize("margin", [0, 1])
@pytest.mark.parametrize(
    "above",
    [[], [["Kettle reviews"], []], [["Made", datetime.date(2026, 1, 2)], [], ["Order", "Review"]]],
)
def test_a_sheet_reads_as_a_clean_table(workbook, texts, above, margin, name):
    rows = [*above, ["id", name], *TABLE[1:]]
    assert texts(workbook(Sheet1=[[None] * margin + row for row in rows])) == TEXTS


def test_sheets_with_the_main_ones_columns_are_read(workbook, texts, capsys):
    notes = [["Notes"], *[["These reviews were gathered in the autumn, in all shops."]] * 9]
    path = workbook(About=notes, March=TABLE, April=TABLE[:2], Empty=[])
    assert texts(path) == [TEXTS[0], *TEXTS]
    assert "book.xls" in (told := capsys.readouterr().err)
    assert "/About" in told
    assert texts(path, include=("March",)) == texts(path.parent, exclude=("April",)) == TEXTS


def test_a_small_codebook_does_not_beat_the_data(workbook, texts):
    codebook = [["variable", "content"], ["id", "Its number"]]
    assert texts(workbook(Data=[["id", "verdict"], *TABLE[1:]], Codebook=codebook)) == TEXTS


def test_pairs_come_from_a_workbook_and_a_fault_names_its_row(workbook):
    path = workbook(FAQ=[["FAQ"], [], ["Question", "Answer"], ["Why?", "So."], ["How?"]])
    found = lmkiln.inspect(path, recipe="seq2seq")
    assert (found["documents"], found["files"][0]["preview"]) == (1, "Why? → So.")
    with pytest.raises(UserError, match=r"FAQ, row 4: .*--recipe seq2seq"):
        lmkiln.inspect(path)


def test_a_damaged_workbook_is_an_error(workbook, texts):
    path = workbook(Sheet1=TABLE)
    path.write_bytes(path.read_bytes()[:1500])
    with pytest.raises(UserError, match="workbook is damaged"):
        texts(path)


@pytest.mark.parametrize("workbook", ["xlsx"], indirect=True)
def test_a_workbook_that_unpacks_to_too_much_is_refused(workbook, texts, monkeypatch):
    monkeypatch.setattr("lmkiln.readers.sources.unpacking.OFFICE_BYTES", 2**20)
    with zipfile.ZipFile(path := workbook(Sheet1=TABLE), "a", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/more.xml", bytes(2**23))
    with pytest.raises(UserError, match="the limit for a file of its size"):
        texts(path)
