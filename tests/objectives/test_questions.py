"""`eval` on a benchmark's questions and with a sliding window, against plain transformers."""

import json
import math
import statistics

import numpy as np
import pytest
import torch
from tokenizers import processors
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import lmkiln
from lmkiln.config.generation import Scoring
from lmkiln.evaluation.scores import Answer, match_scores
from lmkiln.models.io.folder import save_model
from lmkiln.objectives.questions.shots import drawn_shots
from lmkiln.readers.questions.records import Question
from lmkiln.tokenizer.build import build_bpe

CONTEXT = 48
CHOICES = [
    {"query": "Who dropped the jug?", "choices": ["The potter", "The baker", "A"], "gold": 1},
    {"query": "Who dropped the pot?", "choices": ["Her sister did", "Her sister"], "gold": 0},
    {"query": "青花 is", "choices": ["blue", "a jug", "red", "the potter's"], "gold": 3},
    {"query": "Name it:\n", "choices": ["jug", "pot"], "gold": 0},
    {"query": "A baker", "choices": ["fired a kiln", "sold a jug", "slept"], "gold": 2},
]
CHATML = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="module")
def models(tmp_path_factory, random_model, prose):
    root, plain = tmp_path_factory.mktemp("models"), build_bpe([prose(50)], 330)
    opened = plain.with_special(["<s>"]).hf_tokenizer()
    marks = [("<s>", len(plain))]
    opened.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=marks)
    made = {
        "gpt2": ("gpt2", plain),
        "bos": ("qwen3", plain.with_hf_tokenizer(opened)),
        "chat": ("qwen3", plain.with_chat_template(CHATML)),
        "t5": ("t5", plain),
    }
    for name, (family, tokenizer) in made.items():
        torch.manual_seed(0)
        context = 4 * CONTEXT if name == "chat" else CONTEXT
        save_model(
            root / name, random_model(len(tokenizer), family=family, context=context), tokenizer
        )
    return {name: root / name for name in made}


def stock(folder):
    kind = AutoModelForSeq2SeqLM if folder.name == "t5" else AutoModelForCausalLM
    return kind.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def likelihood(model, tokenizer, prompt, continuation, context=CONTEXT):
    """The log-probability, and whether it is greedy. Each is computed alone, with all logits."""
    if model.config.is_encoder_decoder:
        ids, new = (
            tokenizer.encode(x.strip(), add_special_tokens=False) for x in (prompt, continuation)
        )
        inputs = torch.tensor([[*ids, tokenizer.eos_token_id][-context:]])
        logits = model(inputs, labels=torch.tensor([new])).logits[0]
    else:
        ids = tokenizer.encode(prompt.rstrip())
        new = tokenizer.encode(f"{prompt} {continuation}")[len(ids) :]
        kept, bos = (ids + new)[-context - 1 : -1], tokenizer.encode("")
        logits = model(torch.tensor([bos + kept[len(bos) :]])).logits[0, -len(new) :]
    return logits.log_softmax(-1)[range(len(new)), new].sum().item(), logits.argmax(
        -1
    ).tolist() == new


def standard_error(values):
    return statistics.stdev(values) / math.sqrt(len(values))


@pytest.mark.parametrize("name", ["gpt2", "bos", "t5"])
@pytest.mark.parametrize("context", [CONTEXT, 14])
def test_each_choice_has_the_likelihood_that_it_has_alone(models, tmp_path, caplog, name, context):
    oracle, samples = stock(models[name]), []
    scores = lmkiln.load(models[name]).evaluate(
        write(tmp_path / "a.jsonl", CHOICES), context=context, log_samples=samples
    )
    right = {"accuracy": [], "accuracy_norm": []}
    for record, sample in zip(CHOICES, samples, strict=True):
        own = [likelihood(*oracle, record["query"], x, context)[0] for x in record["choices"]]
        assert sample["log_likelihoods"] == pytest.approx(own, abs=1e-4)
        by_character = np.divide(own, list(map(len, record["choices"])))
        right["accuracy"].append(int(np.argmax(own) == record["gold"]))
        right["accuracy_norm"].append(int(np.argmax(by_character) == record["gold"]))
    for key, values in right.items():
        assert scores[key] == pytest.approx(statistics.mean(values))
        assert scores[f"{key}_stderr"] == pytest.approx(standard_error(values))
    is_cut = context < CONTEXT
    assert bool(scores["truncated_questions"]) == ("lost their first" in caplog.text) == is_cut


def test_a_choice_that_is_longer_than_the_context_is_scored_in_parts(models):
    record, samples = {"query": "Who is it?", "choices": ["1 2 3 4 5", "A"], "gold": 0}, []
    lmkiln.load(models["gpt2"]).evaluate([record], context=8, log_samples=samples)
    parts = [("Who is it?", "1 2"), ("Who is it? 1 2", "3 4"), ("Who is it? 1 2 3 4", "5")]
    oracle = stock(models["gpt2"])
    whole = sum(likelihood(*oracle, *part, context=8)[0] for part in parts)
    assert samples[0]["log_likelihoods"][0] == pytest.approx(whole, abs=1e-4)


def test_a_question_and_the_logits_after_it_are_computed_once(models, tmp_path, monkeypatch):
    record = {"query": "Who dropped the blue jug?", "choices": ["1", "2", "3", "4"], "gold": 0}
    model, seen = lmkiln.load(models["gpt2"]), []
    backbone = model._loaded.model.backbone
    backbone.embedding.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    backbone.register_forward_hook(lambda _, __, hidden: seen.append(len(hidden)))
    model.evaluate([record])
    query = AutoTokenizer.from_pretrained(models["gpt2"]).encode(record["query"])
    assert seen == [len(query) + 1, 2]  # Each choice is a space and a digit.


def test_choices_are_scored_alike_without_the_kernels_and_in_small_batches(models, monkeypatch):
    usual, plain = [], []
    lmkiln.load(models["bos"]).evaluate(CHOICES, log_samples=usual)
    monkeypatch.setattr("lmkiln.ops.machine.native.takes", lambda *_: False)
    monkeypatch.setattr("lmkiln.objectives.questions.likelihoods._CPU_TOKENS", 40)
    lmkiln.load(models["bos"]).evaluate(CHOICES, log_samples=plain)
    for one, other in zip(usual, plain, strict=True):
        assert one["log_likelihoods"] == pytest.approx(other["log_likelihoods"], abs=1e-4)


def test_a_continuation_is_right_if_all_its_tokens_are_the_likeliest(trained_once, prose):
    folder = trained_once("qwen3", "bpe").path / "model"
    sentences = [prose(1, seed).split() for seed in range(30)]
    pairs = [(" ".join(x[:n]), " ".join(x[n : n + 1 + n % 2])) for x in sentences for n in (1, 2)]
    oracle = stock(folder)
    log_probs, greedy = zip(*(likelihood(*oracle, *pair) for pair in pairs), strict=True)
    assert 0 < sum(greedy) < len(greedy)
    samples, records = [], [{"context": x, "continuation": y} for x, y in pairs]
    scores = lmkiln.load(folder).evaluate(records, log_samples=samples)
    assert [sample["accuracy"] for sample in samples] == list(greedy)
    perplexity = math.exp(-statistics.mean(log_probs))
    assert scores["perplexity"] == pytest.approx(perplexity, rel=1e-4)
    assert scores["perplexity_stderr"] == pytest.approx(
        perplexity * standard_error(log_probs), 1e-3
    )


def test_shots_come_before_the_question_each_with_its_right_choice(models, tmp_path):
    shots, samples = write(tmp_path / "dev.jsonl", CHOICES[2:4]), []
    model = lmkiln.load(models["gpt2"])
    model.evaluate(CHOICES[:1], shots=2, shots_from=shots, log_samples=samples)
    prompt = "青花 is the potter's\n\nName it:\n jug\n\nWho dropped the jug?"
    own = [likelihood(*stock(models["gpt2"]), prompt, x)[0] for x in CHOICES[0]["choices"]]
    assert samples[0]["log_likelihoods"] == pytest.approx(own, abs=1e-4)
    with pytest.raises(lmkiln.UserError, match="--shots 5: there are only 4 other"):
        model.evaluate(CHOICES, shots=5)


def test_shots_follow_from_the_seed_and_are_never_the_question_or_its_copy():
    questions = [Question(f"line {n}", f"q{n % 6}", ("a",)) for n in range(9)]

    def draw(seed):
        return list(drawn_shots(questions, questions, Scoring(shots=4, seed=seed)))

    assert draw(0) == draw(0) != draw(1)
    for question, shots in zip(questions, draw(0), strict=True):
        assert len({shot.place for shot in shots}) == 4
        assert question.query not in [shot.query for shot in shots]


@pytest.mark.parametrize(("name", "stride"), [("gpt2", 1), ("gpt2", 5), ("bos", 7), ("bos", 12)])
@torch.no_grad()
def test_a_sliding_window_scores_each_token_once(models, prose, monkeypatch, name, stride):
    monkeypatch.setattr("lmkiln.objectives.text.documents._BLOCK_IDS", 5)
    texts, (model, tokenizer) = [prose(8), "A", prose(1, 1), prose(4, 2)], stock(models[name])
    end, windows = tokenizer.eos_token_id, []
    for text in texts:
        ids = torch.tensor([*([] if tokenizer.encode("") else [end]), *tokenizer.encode(text), end])
        start = scored = 0
        while scored < len(ids) - 1:
            stop = min(start + 12, len(ids) - 1)
            logits = model(ids[None, start:stop]).logits[0, scored - start :]
            nats = torch.nn.functional.cross_entropy(
                logits, ids[scored + 1 : stop + 1], reduction="sum"
            )
            windows.append((nats.item(), stop - scored))
            start, scored = start + stride, stop
    nats, tokens = np.array(windows).T
    loss = nats.sum() / tokens.sum()
    records = [{"text": text} for text in texts]
    scores = lmkiln.load(models[name]).evaluate(records, context=12, stride=stride)
    assert scores["tokens"] == tokens.sum()
    assert scores["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    error = standard_error(nats - loss * tokens) / tokens.mean()
    assert scores["loss_stderr"] == pytest.approx(error, rel=1e-3)


def test_the_error_of_a_loss_on_replies_is_that_of_their_own_losses(models):
    pairs = [{"prompt": f"Who is {n}?", "completion": word} for n, word in enumerate("1234")]
    for name in ("chat", "t5"):
        model = lmkiln.load(models[name])
        alone = [model.evaluate([pair]) for pair in pairs]
        assert alone[0]["loss_stderr"] is None
        losses = [scores["loss"] for scores in alone]  # All have as many tokens.
        assert model.evaluate(pairs)["loss_stderr"] == pytest.approx(standard_error(losses), 1e-3)


@pytest.mark.parametrize(
    ("output", "references", "expected"),
    [
        ("New  York", {"NYC", "New York"}, (1, 1, 1)),
        ("the Eiffel tower.", {"Eiffel Tower"}, (0, 1, 1)),
        ("It is in Paris", {"Paris France", "Rome"}, (0, 0, 2 / 6)),
        ("在北京。", {"北京"}, (0, 0, 4 / 5)),
        ("...", {"A"}, (0, 0, 0)),
    ],
)
def test_exact_match_and_f1_take_the_best_accepted_answer(output, references, expected):
    assert tuple(match_scores(Answer(output, True, references)).values()) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["gpt2", "chat", "t5"])
def test_answers_are_greedy_outputs_after_their_shots(models, tmp_path, name):
    model, tokenizer = stock(models[name])
    prompt = tokenizer.encode("Who? Me\n\nThe jug") + [tokenizer.eos_token_id] * (name == "t5")
    if name == "chat":
        said = zip(["user", "assistant", "user"], ["Who?", "Me", "The jug"], strict=True)
        turns = [{"role": role, "content": text} for role, text in said]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=5, do_sample=False)[0]
    written = tokenizer.decode(ids[1 if name == "t5" else len(prompt) :])
    shots, samples = write(tmp_path / "dev.jsonl", [{"question": "Who?", "answers": ["Me"]}]), []
    scores = lmkiln.load(models[name]).evaluate(
        [{"question": "The jug", "answers": ["no", written]}],
        shots=1,
        shots_from=shots,
        max_tokens=5,
        log_samples=samples,
    )
    assert samples[0]["output"].strip() == written.strip() != ""
    assert (scores["f1"], scores["exact_match"], scores["unfinished_outputs"]) == (1, 0, 1)


def test_a_base_models_answer_is_its_first_line_and_long_replies_are_not_generated(
    models, monkeypatch
):
    tokenizer = AutoTokenizer.from_pretrained(models["gpt2"])
    ids = tokenizer.encode("\n Paris\nAnd Italy's?")
    monkeypatch.setattr(
        "lmkiln.objectives.replies.completions", lambda *x: [(ids, False)] * len(x[2])
    )
    pairs = [("France's?", "Lutetia"), ("Spain's?", "Madrid"), ("France's?", "Paris")]
    model = lmkiln.load(models["gpt2"])
    scores = model.evaluate([{"question": x, "answer": y} for x, y in pairs])
    assert (scores["exact_match"], scores["questions"], scores["rows"]) == (0.5, 2, 3)
    long = [{"question": "Why?", "answer": "Because the potter dropped the blue jug."}]
    assert "f1" not in model.evaluate(long)
    assert model.evaluate(long, exact_match="on")["f1"] == 0


def test_models_side_by_side_have_their_own_scores_and_paired_differences(
    models, tmp_path, command
):
    data, log = write(tmp_path / "a.jsonl", CHOICES), tmp_path / "samples.jsonl"
    words = "eval", models["gpt2"], data, "--against", models["t5"]
    lines = command(*words, "--json", "--log-samples", log).stdout.splitlines()
    first, second = map(json.loads, lines)
    assert first == {"model": str(models["gpt2"])} | lmkiln.load(models["gpt2"]).evaluate(data)
    right = [json.loads(line)["accuracy"] for line in log.read_text().splitlines()]
    differences = np.subtract(right[5:], right[:5])
    assert second["accuracy_difference"] == pytest.approx(second["accuracy"] - first["accuracy"])
    assert second["accuracy_difference_stderr"] == pytest.approx(standard_error(differences))
    assert differences.any()
    header, accuracy, difference, *_ = map(str.split, command(*words).stdout.splitlines())
    assert header == [str(models["gpt2"]), str(models["t5"])]
    assert accuracy[1::3] == [f"{x['accuracy']:.4f}" for x in (first, second)]
    assert difference[:2] == ["difference", f"{second['accuracy_difference']:+.4f}"]


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (CHOICES, {"stride": 4}, "--stride is for a decoder's loss on text"),
        (CHOICES, {"shots_from": "dev.jsonl"}, "--shots-from needs --shots"),
        ([{"text": "A jug"}], {"shots": 1}, "--shots is for questions and pairs"),
        ([{"text": "A jug"}], {"stride": 49}, "--stride 49: windows of 48 tokens"),
    ],
)
def test_flags_that_cannot_apply_are_refused(models, data, flags, message):
    with pytest.raises(lmkiln.UserError, match=message):
        lmkiln.load(models["gpt2"]).evaluate(data, **flags)


def test_an_encoder_is_refused_questions(random_model, prose, tmp_path):
    tokenizer = build_bpe([prose(5)], 260)
    save_model(tmp_path / "bert", random_model(len(tokenizer), family="bert"), tokenizer)
    with pytest.raises(lmkiln.UserError, match="An encoder predicts none"):
        lmkiln.load(tmp_path / "bert").evaluate(CHOICES)
