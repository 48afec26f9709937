"""A split batch against plain PyTorch on the whole of it."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.data import default_collate

from lmkiln import Callback, TrainConfig, Trainer, UserError
from lmkiln.train.backend import Backend
from lmkiln.train.batches import MicroBatch
from lmkiln.train.distributed.replica import Replica
from lmkiln.train.supervised.task import Rows, SupervisedTask
from lmkiln.train.task import Tally

IDS = torch.randint(1, 9, (7, 6), generator=torch.Generator().manual_seed(0))
KEPT = torch.arange(6) < torch.tensor([6, 0, 1, 2, 0, 0, 5])[:, None]
CLASS_WEIGHTS = torch.tensor([0.01, 0, 0.02, 0.03, 0.001, 0.01, 0.05, 0.02, 0.01])


def labels(ignored=-100):
    return IDS.roll(1, 1).where(KEPT, ignored)


def assert_any_split_is_the_whole_batch(model, examples, whole_loss, loss=None):
    plain = copy.deepcopy(model)
    expected = whole_loss(plain, default_collate(examples))
    expected.backward()
    task, replica = SupervisedTask(loss), Replica(model, Backend.choose("cpu", "fp32"))
    for size in (1, 2, 3, 7):
        chunks = [examples[start : start + size] for start in range(0, len(examples), size)]
        parts = [MicroBatch(Rows(default_collate(rows), len(rows))) for rows in chunks]
        replica.clear_gradients()
        counts = task.count(parts)
        trained = Tally(task.accumulate(replica, parts, counts, 1)).over(replica.ranks, counts)
        for found in (trained, task.evaluate(replica, parts)):
            assert task.metrics(found)["loss"] == pytest.approx(expected.item(), rel=1e-5)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-4)


def gpt2():
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1)
    return transformers.GPT2LMHeadModel(config), {"labels": labels()}


def bert(kind, **targets):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    return getattr(transformers, f"BertFor{kind}")(config), targets


def t5():
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 8, "num_heads": 1, "num_layers": 1}
    config = transformers.T5Config(vocab_size=9, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config), {"labels": labels()}


STOCK = {
    "causal": gpt2,
    "seq2seq": t5,
    "masked": lambda: bert("MaskedLM", labels=labels()),
    "classifier": lambda: bert("SequenceClassification", labels=IDS[:, 0] % 2),
    "two-terms": lambda: bert("PreTraining", labels=labels(), next_sentence_label=IDS[:, 0] % 2),
    "spans": lambda: bert("QuestionAnswering", start_positions=IDS[:, 0], end_positions=IDS[:, 1]),
}


@pytest.mark.parametrize("name", STOCK)
def test_a_transformers_model_is_weighted_by_its_targets(name):
    model, columns = STOCK[name]()
    columns["input_ids"] = IDS
    examples = [{key: column[n] for key, column in columns.items()} for n in range(len(IDS))]
    assert_any_split_is_the_whole_batch(model.eval(), examples, lambda m, batch: m(**batch).loss)


def each(scores, y):
    return F.cross_entropy(scores.mT, y, reduction="none")


def added_in_place(scores, y):
    loss = F.cross_entropy(scores.mT, y)
    loss += 0.1 * scores.square().mean()
    loss /= 2
    return loss


def added_to_a_zero(scores, y):
    loss = torch.zeros(())
    loss += F.cross_entropy(scores.mT, y)
    return loss


def row_by_row(scores, y):
    rows = zip(scores, y.where(y > 0, -100).index_fill(1, torch.tensor(0), 1), strict=True)
    return sum(F.cross_entropy(*row) for row in rows) / len(y)


LOSSES = {
    "function": lambda scores, y: F.cross_entropy(scores.flatten(0, 1), y.flatten()),
    "ignore-minus-1": lambda scores, y: F.cross_entropy(scores.mT, y.clamp(-1), ignore_index=-1),
    "ignore-0": lambda scores, y: nn.CrossEntropyLoss(ignore_index=0)(scores.mT, y.clamp(0)),
    "class-weights": lambda scores, y: nn.CrossEntropyLoss(CLASS_WEIGHTS)(scores.mT, y),
    "smoothed": lambda scores, y: F.cross_entropy(scores.mT, y, label_smoothing=0.1),
    "nll": lambda scores, y: F.nll_loss(scores.log_softmax(-1).mT, y),
    "soft-labels": lambda scores, y: F.cross_entropy(scores[y > 0], torch.eye(9)[y[y > 0]]),
    "sum": lambda scores, y: F.cross_entropy(scores.mT, y, reduction="sum"),
    "own-sum": lambda scores, y: 0.5 * each(scores, y).sum(),
    "masked-mean": lambda scores, y: each(scores, y).sum() / (y > 0).sum(),
    "guarded-mean": lambda scores, y: each(scores, y).sum() / (y > 0).sum().clamp(min=1),
    "by-a-number": lambda scores, y: each(scores, y).sum() / 2 / len(y),
    "masked-after-a-pick": lambda scores, y: (
        (scores[None][0, ..., 0] * (y > 0)).sum() / y.gt(0).sum()
    ),
    "normalised-first": lambda scores, y: (each(scores, y) / torch.ones_like(y).sum()).sum(),
    "selected": lambda scores, y: each(scores, y)[y > 0].mean(),
    "unreduced": each,
    "regression": lambda scores, y: F.mse_loss(scores[..., 0], y / 100),
    "masked-regression": lambda scores, y: F.l1_loss(scores[..., 0][y > 0], y[y > 0] / 9),
    "mean-and-sum": lambda scores, y: F.cross_entropy(scores.mT, y) - 0.1 * scores.tanh().sum(),
    "mean-over-rows-first": lambda scores, y: scores.square().mean(0).sum(),
    "in-place": added_in_place,
    "added-to-a-zero": added_to_a_zero,
    "row-by-row": row_by_row,
}


class OwnLoss(nn.Module):
    def __init__(self, loss, decay=0.0):
        super().__init__()
        self.table, self.loss, self.decay = nn.Embedding(9, 9), loss, decay

    def forward(self, x, y):
        scores = self.table(x)
        loss = self.loss(scores, y)
        if self.decay:
            loss = loss + self.decay * sum(weight.square().sum() for weight in self.parameters())
        return scores, loss


EXAMPLES = list(zip(IDS, labels(), strict=True))


def own_loss(model, batch):
    return model(*batch)[1].mean()


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_weighted_by_its_own_denominator(name):
    loss = LOSSES[name]
    assert_any_split_is_the_whole_batch(OwnLoss(loss), EXAMPLES, own_loss)
    assert_any_split_is_the_whole_batch(
        nn.Embedding(9, 9), EXAMPLES, lambda m, batch: loss(m(batch[0]), batch[1]).mean(), loss
    )


@pytest.mark.parametrize("name", ["function", "sum"])
def test_a_penalty_on_the_weights_counts_once(name):
    assert_any_split_is_the_whole_batch(OwnLoss(LOSSES[name], 0.01), EXAMPLES, own_loss)


@pytest.mark.parametrize("name", ["function", "guarded-mean"])
def test_a_compiled_module_is_weighted_by_its_targets(name):
    torch.compiler.reset()
    model = OwnLoss(LOSSES[name])
    compiled = torch.compile(model, backend="eager", fullgraph=True, dynamic=True)
    assert_any_split_is_the_whole_batch(compiled, EXAMPLES, own_loss)


def test_counting_first_leaves_no_trace_in_running_statistics():
    model = OwnLoss(added_in_place)
    model.table = nn.Sequential(model.table, nn.BatchNorm1d(6))
    Trainer(model, EXAMPLES, None, TrainConfig(steps=3, batch_size=7, micro_batch=4)).fit()
    assert model.table[1].num_batches_tracked == 6


class Notes(Callback):
    def __init__(self, model):
        self.model, self.losses, self.weights = model, [], []

    def after_step(self, progress):
        self.losses.append(progress.metrics["loss"])
        self.weights.append(self.model.table.weight.detach().clone())


def test_steps_without_targets_change_no_weight_and_are_not_failures(capsys):
    model = OwnLoss(LOSSES["function"])
    notes, data = Notes(model), [EXAMPLES[0], *[EXAMPLES[1]] * 6]
    Trainer(model, data, None, TrainConfig(batch_size=1, shuffle=False), callbacks=[notes]).fit()
    assert notes.losses[1:] == [0] * 6
    assert all(torch.equal(weight, notes.weights[0]) for weight in notes.weights)
    assert "NaN" not in capsys.readouterr().err


def test_a_validation_set_without_targets_is_refused():
    with pytest.raises(UserError, match="validation set has no targets"):
        Trainer(OwnLoss(LOSSES["function"]), EXAMPLES, EXAMPLES[4:6]).fit()
