import itertools

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from lmkiln.config.generation import Sampling
from lmkiln.infer.decoding import continuation
from lmkiln.infer.generation import Generation, Prompt
from lmkiln.infer.reading import Reader
from lmkiln.infer.sampling import candidates
from lmkiln.models.kv_cache import KVCache
from lmkiln.ops.cached_attention import SlotCache
from lmkiln.tokenizer.build import build_characters

TOKENIZER = build_characters(["abcdefghijklmnopq"], None)


def probabilities(logits, seen, sampling):
    ids, values = map(torch.from_numpy, candidates(logits, seen, sampling))
    return torch.zeros(len(logits), dtype=torch.float64).index_copy(0, ids, values)


@given(
    st.integers(0, 1000),
    st.floats(0.1, 3),
    st.integers(1, 40),
    st.floats(0.05, 1),
    st.floats(0.5, 2),
)
def test_probabilities_are_those_of_transformers(seed, temperature, top_k, top_p, penalty):
    logits = 2 * torch.randn(30, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    stock = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
        ]
    )
    expected = stock(torch.tensor([[3, 4, 4, 9]]), logits[None].clone()).softmax(-1)[0]
    got = probabilities(logits, {3, 4, 9}, Sampling(1, temperature, top_k, top_p, penalty))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(
    "sampling",
    [Sampling(temperature=0), Sampling(temperature=1e-320), Sampling(top_p=0), Sampling(top_k=1)],
)
def test_extreme_settings_pick_the_likeliest(sampling):
    logits = torch.tensor([1.0, 3.0, -torch.inf])
    assert probabilities(logits, [], sampling).tolist() == [0, 1, 0]


def with_bias(model, bias):
    model.head.register_forward_hook(lambda layer, inputs, logits: logits + bias)
    return model.eval()


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_each_token_is_read_once_until_the_context_is_full_and_then_it_goes_on(
    random_model, logits, family, monkeypatch
):
    bias = torch.tensor([-1e9] * 3 + [0] * 17)
    model, read = with_bias(random_model(20, family=family), bias), []
    feed = Reader.next_logits
    monkeypatch.setattr(Reader, "next_logits", lambda *x: read.append(len(x[1])) or feed(*x))
    monkeypatch.setattr("lmkiln.ops.cached_attention._LEAST_ROOM", 4)  # It moves between replays.
    ids = [5, 6, 7]
    ids += continuation(model, TOKENIZER, [5, 6, 7], Sampling(24, temperature=0))
    assert read == [3] + [1] * 13 + ([12] + [1] * 4) * 2
    for end in range(3, 27):
        start = 0 if end <= 16 else 5 if end <= 21 else 10
        assert logits(model, torch.tensor([ids[start:end]]))[0, -1].argmax() == ids[end]


def test_padding_unknown_and_spare_rows_are_never_sampled(random_model, device):
    bias = torch.tensor([-1e9, 50, 50] + [0] * 17 + [50] * 10)
    model = with_bias(random_model(30).to(device), bias.to(device))
    new = list(continuation(model, TOKENIZER, [4] * 100, Sampling(50, seed=0)))
    assert len(new) == 50
    assert set(new) <= set(range(3, 20))


def test_the_end_of_a_document_ends_the_text(random_model):
    model = with_bias(random_model(20), torch.tensor([50] + [0] * 19))
    assert list(continuation(model, TOKENIZER, [], Sampling(seed=0))) == []


@given(st.text("abc", max_size=12), st.lists(st.text("abc", min_size=1, max_size=3), max_size=2))
def test_the_text_ends_before_the_first_stop_string_to_be_complete(text, stop):
    ids = TOKENIZER.encode(text)
    generation = Generation(Prompt(3, 0, "abc"), ids, TOKENIZER, len(ids), stop)
    ends = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(stop))]
    read = text[: ends[0]] if ends else text
    kept = min((read.index(x) for x in stop if x in read), default=len(text))
    assert "".join(generation) == "abc" + text[:kept]
    assert generation.finish_reason == ("stop" if ends else "length")
    assert generation.tokens == len(read)


def test_the_cache_grows_with_the_text_and_keeps_what_it_held():
    cache, keys = KVCache(capacity=10**12), torch.randn(2, 700, 3, 4)
    for part in keys.split(100, dim=1):
        held = cache.extend(part, -part)
    torch.testing.assert_close(held, (keys, -keys), atol=0, rtol=0)


@torch.no_grad()
def test_an_interruption_as_the_cache_grows_leaves_no_stale_recording(
    random_model, logits, monkeypatch
):
    monkeypatch.setattr("lmkiln.ops.cached_attention._LEAST_ROOM", 6)
    model = random_model(20).eval()
    reader, zeros, made = Reader(model, 16), SlotCache._zeros, itertools.count()
    for position in range(6):
        reader.next_logits([position + 3], position)
    with monkeypatch.context() as patch:
        patch.setattr(SlotCache, "_zeros", lambda *x: 1 / 0 if next(made) else zeros(*x))
        with pytest.raises(ZeroDivisionError):
            reader.next_logits([3], 6)
    reader.next_logits([9, 8, 7], 0)
    expected = logits(model, torch.tensor([[9, 8, 7, 6]]))[0, -1]
    torch.testing.assert_close(reader.next_logits([6], 3), expected)
