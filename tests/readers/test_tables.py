"""Tables as people save them give the clean table's documents."""

import pandas as pd
import pytest

from lmkiln import UserError

TEXTS = ["The lid came loose.", "Cheap, and it works.", "It hums at night."]
ROWS = '1,The lid came loose.\n2,"Cheap, and it works."\n3,It hums at night.\n'


@pytest.mark.parametrize("name", ["text", "Text ", "verdict"])
@pytest.mark.parametrize(
    "above",
    [
        "Kettle reviews\n",
        "Kettle reviews, autumn\n\n",
        "Kettle reviews,\n,\n",
        "Kettles; autumn; all shops\n",
        "# made on 2026-10-01\n# by export.py, version 2\n",
        'The "best" kettles\nExported,2026-10-01\n\n',
        "Order,Review\n",
        "Details,\n",
    ],
)
def test_rows_above_the_header_change_nothing(read, above, name):
    assert read("a.csv", f"{above}id,{name}\n{ROWS}") == TEXTS
    semicolons = ROWS.replace(",", ";").replace("p; a", "p, a")
    assert read("b.csv", f"{above.replace(',', ';')}id;{name}\n{semicolons}") == TEXTS


@pytest.mark.parametrize("below", ["number,What did you think?\n", "(no.),\n", "id,text\n"])
def test_a_second_row_of_names_or_units_is_not_a_document(read, below):
    assert read("a.csv", f"id,text\n{below}{ROWS}") == TEXTS


@pytest.mark.parametrize("first", ["n/a", "", "-"])
def test_a_first_row_without_its_number_is_still_data(read, first):
    assert read("a.csv", f"score,text\n{first},Fine\n{ROWS}") == ["Fine", *TEXTS]


def test_a_value_that_is_a_usual_name_does_not_become_the_header(read):
    content = "no,kind,poem\n1,text,A line of the first poem\n2,image,A line of the second one\n"
    assert read("a.csv", content) == ["A line of the first poem", "A line of the second one"]


@pytest.mark.parametrize(
    ("content", "settings", "documents"),
    [
        ("who,type,message\nann,text,Hi Bob\nbob,text,Hi there\n", {}, ["Hi Bob", "Hi there"]),
        (
            "text,price\nAn oak table,Free\nA chair,5\nA desk,20\n",
            {},
            ["An oak table", "A chair", "A desk"],
        ),
        (
            "review,stars\nGood for the money,five\nIt is fine,3\nNot so good,1\n",
            {},
            ["Good for the money", "It is fine", "Not so good"],
        ),
        (
            "1,It is fine,,\n2,Not good,x,y\n",
            {"header": False, "text_field": "1"},
            ["It is fine", "Not good"],
        ),
        (
            '"# Title\n\nText.",1\nMore text.,2\n',
            {"header": False},
            ["# Title\n\nText.", "More text."],
        ),
        (
            "review\nGreat one\n\nGood\nThe box was wet.\n",
            {},
            ["Great one", "Good", "The box was wet."],
        ),
        ("speaker,line\n\nAnn,Hello there\nBob,Hi Ann\n", {}, ["Hello there", "Hi Ann"]),
        (",,comment,\n1,2,It is fine,x\n", {}, ["It is fine"]),
        (
            "v1,v2,,,\nham,Go until the point,,,\nham,Win a prize today,a,b,c\n",
            {},
            ["Go until the point", "Win a prize today"],
        ),
        (
            "Bewertung\nSehr gut, gerne wieder\nKaputt, sehr schade\n",
            {},
            ["Sehr gut, gerne wieder", "Kaputt, sehr schade"],
        ),
        (
            "review\nGood one,would buy\nBad one,would not\n",
            {},
            ["Good one,would buy", "Bad one,would not"],
        ),
        (
            "Start,Done,Q1\nStart Date,Progress,Tell us more.\n{Id:1},{Id:2},{Id:3}\n"
            "2026-01-02,100,It is fine\n2026-01-03,90,Not good\n",
            {"text_field": "Q1"},
            ["It is fine", "Not good"],
        ),
        ("id,paragraphs\n1,\"['One.', 'Two.']\"\n2,['A' 'B']\n", {}, ["One.\nTwo.", "A\nB"]),
    ],
)
def test_no_row_of_data_is_taken_for_a_title_or_a_header(read, content, settings, documents):
    assert read("a.csv", content, **settings) == documents


@pytest.mark.parametrize("sheet", [False, True])
@pytest.mark.parametrize(
    "answers",
    [
        ["Turn it off and on.", "42", "[1, 2]"],
        ["Turn it off and on.", "Call us.", "42", "[1, 2]"],
        ["Restart", "42", "43"],
        ["Restart", "Wait", "1", "2", "3"],
        ["Turn it off and on.", "1", "2", "3"],
        ["[urgent] call", "42", "7"],
        ["(see above)", "42", "7"],
    ],
)
def test_words_over_a_few_numbers_are_a_row_of_data(tmp_path, texts, answers, sheet):
    tickets = [f"What is wrong with kettle {n}?" for n in range(len(answers))]
    table = pd.DataFrame({"ticket": tickets, "answer": answers})
    path = tmp_path / ("a.xlsx" if sheet else "a.csv")
    (table.to_excel if sheet else table.to_csv)(path, index=False)
    assert texts(path, text_field="ticket") == tickets


@pytest.mark.parametrize("name", ["id,story", "Nr,Meinung", "shop,review"])
def test_a_table_without_a_suffix_is_known_by_its_even_rows(read, name):
    assert read("download", f"{name}\n{ROWS}") == TEXTS
    assert read("a.txt", f"{name}\n{ROWS}") == [f"{name}\n{ROWS}"]


@pytest.mark.parametrize(
    "text", ["Hello,world\n" + "It is late,said the cook\n" * 5, "x,y\n1,2\n" * 5]
)
def test_text_with_even_commas_is_no_table(read, text):
    assert read("download", text) == [text]


def test_a_header_may_be_a_comment_and_joined_files_repeat_it(read):
    assert read("a.csv", f"# id,text\n{ROWS}") == TEXTS
    assert read("a.csv", f"id,text\n{ROWS}" * 2 + "# 6 rows\n") == TEXTS * 2
    assert read("a.csv", "text,id\n# Not a comment,1\n") == ["# Not a comment"]


@pytest.mark.parametrize("before", [0, 3000])
@pytest.mark.parametrize(
    "texts",
    [['"Loud, she said', "Good.", 'It is 9"', "Bad."], ['"Hot," I said.', "Good.", '"Never']],
)
def test_a_stray_quote_in_a_tsv_joins_no_rows(read, texts, before):
    texts = ["Plain."] * before + texts
    content = "id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))
    assert read("a.tsv", content) == texts


def test_a_quoted_cell_of_a_tsv_may_have_several_lines(read):
    assert read("a.tsv", 'id\ttext\n1\t"if x:\n\treturn"\n2\t"a\nb"\n') == [
        "if x:\n\treturn",
        "a\nb",
    ]


@pytest.mark.parametrize(
    "header",
    [
        "text\n",
        "Customer comments\n",
        "verdict\n",
        "Autumn\n\ntext\n",
        "Autumn report\n\nreview\n",
        "",
    ],
)
@pytest.mark.parametrize(
    "lines",
    [
        TEXTS,
        ["Hot, and quick to boil.", "Loud, but cheap enough.", "Small, as the picture shows."],
        ['"Go," he said; we went.', "It hums at night."],
    ],
)
def test_one_column_gives_whole_lines_with_or_without_a_header(read, header, lines):
    content = header + "\n".join(lines)
    assert read("a.csv", content) == lines
    if not header:
        assert read("a.csv", content, header=False) == lines


def test_an_empty_row_in_quotes_sets_off_a_title_too(read):
    assert read("a.csv", 'Autumn report\n""\nreview\n"Cheap, and it works."\n') == [TEXTS[1]]


@pytest.mark.parametrize("lines", [["good value", "too loud", "fine"], ["emma", "olivia"]])
def test_a_short_first_line_is_ambiguous(read, lines):
    with pytest.raises(UserError, match=r"ambiguous.*--no-header"):
        read("a.csv", "\n".join(lines))
    assert read("a.csv", "\n".join(lines), header=False) == lines
    assert read("a.csv", "\n".join(lines), text_field=lines[0]) == lines[1:]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text\n", "a header, and no rows"),
        ("a.csv", "id,text\n1,\n2, \n", '"text" is null, missing or blank in all 2'),
        ("a.jsonl", '{"text": null}\n', "null, missing or blank"),
        ("a.json", "[]", "empty of records"),
        ("a.txt", " \n\n", "white space"),
        ("a.csv", "<!DOCTYPE html>\n<html><body>Sign in</body></html>", "a web page, not CSV"),
        *(
            (name, "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n", "Git LFS")
            for name in ("a.csv", "a.txt", "a.parquet", "a.bin", "a.jsonl.gz", "a.pdf")
        ),
    ],
)
def test_a_file_without_documents_is_an_error_that_says_why(read, name, content, message):
    with pytest.raises(UserError, match=f"{name}: .*{message}"):
        read(name, content)
