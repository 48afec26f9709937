"""Marks between the documents of a text file."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

END = "<|endoftext|>"
TEXTS = ["The lid came loose.\n\nIt fell.", 'She said, "Cheap."', "It hums"]


@pytest.mark.parametrize("between", [f"\n{END}\n", f"\n\n{END}\n\n", f"{END}\n", f"\n{END}", END])
@given(block=st.integers(1, 60))
def test_an_end_of_text_token_ends_a_document_wherever_blocks_end(read, between, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lmkiln.readers.formats.text._BLOCK", block)
        patch.setattr("lmkiln.readers.formats.text._LONGEST_WHOLE_LINE", block)
        assert read("a.txt", between.join(TEXTS) + "\n") == TEXTS
        assert read("a.txt", between.join(["", *TEXTS, ""])) == TEXTS


@pytest.mark.parametrize("text", [f"The token {END} ends one.\n", f'eos = "{END}"\n', f"`{END}`\n"])
def test_a_text_may_speak_of_the_token(read, text):
    assert read("a.txt", text) == [text]


def test_a_named_format_is_read_literally(read):
    assert read("a.txt", f"a\n{END}\nb\n", format="text") == [f"a\n{END}\nb\n"]


def test_the_pages_of_wikiextractor_are_documents_without_their_tags(read):
    pages = "".join(f'<doc id="1" url="u" title="A > B">\n{text}\n\n</doc>\n' for text in TEXTS)
    assert read("wiki_00", pages) == TEXTS
    assert read("wiki_00", pages, documents="lines") == "\n".join(TEXTS).replace(
        "\n\n", "\n"
    ).split("\n")
