from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmkiln.data.store.store import Tokens
from lmkiln.objectives.text.documents import DocumentWindows
from lmkiln.ops.loss import IGNORED
from lmkiln.tokenizer.build import build_bpe, build_characters, build_words

EOS, BOS = 0, 1


def scored(windows):
    """The ids of each window: its first input, then its targets."""
    found = []
    for start in range(0, len(windows), 3):
        batch = windows.batch(range(start, min(start + 3, len(windows))))
        for row, (ids, targets) in enumerate(zip(batch.ids, batch.targets, strict=True)):
            length = int((targets != IGNORED).sum())
            cuts = [] if batch.begins is None else np.flatnonzero(batch.begins[row])[1:]
            for own in np.split(np.arange(length), cuts):
                assert ids[own][1:].equal(targets[own][:-1])
                found.append([int(ids[own[0]]), *targets[own].tolist()])
    return found


@pytest.mark.parametrize("layout", ["packed", "with a BOS", "not packed"])
@pytest.mark.parametrize("for_spans", [False, True])
@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=20),
    st.integers(1, 12),
    st.integers(1, 60),
    st.booleans(),
)
def test_each_document_is_cut_into_windows_of_its_own(
    layout, for_spans, lengths, context, block, is_cut
):
    tokenizer = build_characters(["a"], None)
    tokenizer.bos_id = BOS if layout == "with a BOS" else None
    texts = np.split(2 + np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    documents = [[tokenizer.first_id, *text.tolist(), EOS] for text in texts]
    if is_cut:
        documents[-1].pop()
    ids = [x for n, ids in enumerate(documents) for x in ids[bool(n and layout == "packed") :]]
    ends = np.cumsum(list(map(len, documents))) if layout == "not packed" else None
    if for_spans:
        documents = [[tokenizer.first_id, *text.tolist()] for text in texts]
    expected = [x[n : n + context + 1] for x in documents for n in range(0, len(x) - 1, context)]
    with patch("lmkiln.objectives.text.documents._BLOCK_IDS", block):
        windows = DocumentWindows(
            Tokens(np.array(ids), len(texts), 0, 0, ends), tokenizer, context, for_spans=for_spans
        )
        assert sorted(scored(windows)) == sorted(expected)
    assert windows.targets == sum(len(ids) - 1 for ids in documents)


@pytest.mark.parametrize(
    ("bos", "ids", "expected"),
    [
        (None, [EOS, 5, 6, EOS, 7, 8], [[EOS, 5, 6, EOS], [EOS, 7, 8]]),
        (BOS, [BOS, 5, 6, BOS, 7, EOS, 8], [[BOS, 5, 6], [BOS, 7, EOS], [EOS, 8]]),
    ],
)
def test_a_piece_of_a_document_is_scored_without_an_ending(bos, ids, expected):
    tokenizer = build_characters(["a"], None)
    tokenizer.bos_id = bos
    windows = DocumentWindows(Tokens(np.array(ids), 2, 0, 0), tokenizer, 8)
    assert sorted(scored(windows)) == sorted(expected)


def stored(texts, tokenizer):
    ids = [EOS, *(x for text in texts for x in [*tokenizer.encode(text), EOS])]
    return Tokens(np.array(ids), len(texts), len("".join(texts).encode()), 0)


def test_short_documents_share_rows():
    tokenizer = build_characters(["a"], None)
    tokens = stored(["a" * (1 + n % 20) for n in range(4000)], tokenizer)
    assert len(DocumentWindows(tokens, tokenizer, 256)) < 1.1 * len(tokens) / 256


def test_a_limit_spreads_the_rows_over_the_text():
    tokens = Tokens(np.arange(101), 1, 0, 0)
    windows = DocumentWindows(tokens, build_characters(["a"], None), 10, limit=5)
    assert [ids[0] for ids in scored(windows)] == [10, 30, 50, 70, 90]


def test_a_sample_is_measured_by_its_own_bytes():
    texts = ["the potter fired the bowl", "青花瓷", "the 青 jug", "é"]
    tokenizer = build_bpe(["the potter fired the bowl " * 9], 280)
    windows = DocumentWindows(stored(texts, tokenizer), tokenizer, 14, limit=2)
    sample = scored(windows)
    assert 0 < len(sample) < len(texts)
    size = sum(len(text.encode()) for text in texts if [0, *tokenizer.encode(text), 0] in sample)
    assert windows.bytes_a_target() == pytest.approx(size / sum(len(ids) - 1 for ids in sample))


def test_bytes_that_the_tokenizer_drops_count_in_a_sample_too():
    tokenizer = build_words([["a", "b"]], None, None)
    windows = DocumentWindows(stored(["a     b"] * 9, tokenizer), tokenizer, 3, limit=2)
    assert windows.bytes_a_target() == pytest.approx(7 / 3)
