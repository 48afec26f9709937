import random
import statistics

import pytest
import sacrebleu

from lmkiln.evaluation.scores import Answer, bleu, bleu_tokenizer, match_scores, means_of


def test_bleu_is_that_of_the_whole_corpus_with_any_number_of_references():
    draw = random.Random(0)

    def sentence():
        return " ".join(draw.choices("abc", k=draw.randint(0, 9)))

    outputs = [sentence() for _ in range(2100)]
    wanted = [[sentence() for _ in range(draw.randint(1, 3))] for _ in outputs]
    streams = [[texts[n % len(texts)] for texts in wanted] for n in range(3)]  # Repeats are idle.
    answers = [Answer(x, True, set(texts)) for x, texts in zip(outputs, wanted, strict=True)]
    expected = sacrebleu.corpus_bleu(outputs, streams).score
    assert bleu(answers, "13a")["bleu"] == pytest.approx(expected)


def test_the_standard_error_of_bleu_is_its_spread_over_test_sets():
    draw = random.Random(0)

    def answer():
        words, kept = draw.choices("abcdefgh", k=draw.randint(4, 12)), draw.random()
        output = " ".join(word if draw.random() < kept else "x" for word in words)
        return Answer(output, True, {" ".join(words)})

    scores = [bleu([answer() for _ in range(50)], "13a") for _ in range(100)]
    spread = statistics.stdev(score["bleu"] for score in scores)
    estimate = statistics.fmean(score["bleu_stderr"] for score in scores)
    assert estimate == pytest.approx(spread, rel=0.15)


def test_an_exact_match_is_a_finished_output_that_is_any_reference():
    references = {"a b", "b  a"}
    written = [("a b", True), (" b a", True), ("a", True), ("a b", False)]
    scores = means_of([match_scores(Answer(*x, references), is_prose=False) for x in written])
    assert scores == pytest.approx({"exact_match": 0.5, "exact_match_stderr": (0.25 / 3) ** 0.5})


@pytest.mark.parametrize(
    ("reference", "name"),
    [
        ("The 青花 vase was fired.", "13a"),
        ("他用 iPhone 拍了青花瓷。", "zh"),
        ("", "13a"),
        ("川の近くに茶館がある。", "char"),
        ("ร้านน้ำชาริมแม่น้ำ", "char"),
    ],
)
def test_references_are_split_as_their_script_needs(reference, name):
    assert bleu_tokenizer([reference]) == name
