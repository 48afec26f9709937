"""A `Trainer` with the user's own metrics and optimizers."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

import lmkiln
from lmkiln import TrainConfig, Trainer

GENERATOR = torch.Generator().manual_seed(0)
POINTS = torch.randn(90, 2, generator=GENERATOR)
LABELS = (POINTS.sum(1) + torch.randn(90, generator=GENERATOR) > 0).long()
EXAMPLES = list(zip(POINTS, LABELS, strict=True))
TRAIN, VAL = EXAMPLES[:64], EXAMPLES[64:]
PLAIN = {"schedule": "constant", "set": {"schedule.warmup": 0, "train.clip": 0}, "shuffle": False}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 8, bias=False), nn.Tanh(), nn.Linear(8, 2, bias=False))


def accuracy(output, target):
    return output.argmax(-1) == target


def fit(model, config, **options):
    return Trainer(model, TRAIN, VAL, config, loss=F.cross_entropy, **options).fit()


def test_metrics_are_those_of_the_whole_set_however_it_is_split(tmp_path, column):
    metrics = {
        "accuracy": accuracy,
        "as a mean": lambda *given: accuracy(*given).float().mean().item(),
        "recall": lambda output, target: accuracy(output, target)[target == 1],
    }
    model = network()
    first_batch = accuracy(model(POINTS[:16]), LABELS[:16]).float().mean().item()
    config = TrainConfig(
        out=tmp_path, steps=20, batch_size=16, micro_batch=7, lr=0.05, shuffle=False
    )
    summary = fit(model, config, metrics=metrics)
    right = accuracy(model(POINTS[64:]), LABELS[64:]).double()
    assert summary["val_accuracy"] == pytest.approx(right.mean().item())
    assert summary["val_as a mean"] == pytest.approx(right.mean().item())
    assert summary["val_recall"] == pytest.approx(right[LABELS[64:] == 1].mean().item())
    assert column(tmp_path, "accuracy")[0] == pytest.approx(first_batch)
    assert len(column(tmp_path, "val_accuracy")) == 10
    assert 'aria-label="Accuracy"' in (tmp_path / "report.html").read_text()
    with pytest.raises(lmkiln.UserError, match="the metrics"):
        fit(model, config)


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize(("field", "best"), [("maximize", max), ("minimize", min)])
def test_a_metric_chooses_the_best_weights(tmp_path, field, best, saves):
    def wave(output, _):
        return (9 * output[:, 0]).sin()

    model, seen = network(), {}
    config = TrainConfig(out=tmp_path if saves else None, steps=20, lr=0.05, **{field: "wave"})
    seen[0] = wave(model(POINTS[64:]), None).mean().item()

    def note(progress):
        if progress.validation:
            seen[progress.step] = progress.validation["wave"]

    summary = fit(model, config, metrics={"wave": wave}, callbacks=[note])
    assert summary["best_step"] == best(seen, key=seen.get)
    assert wave(model(POINTS[64:]), None).mean().item() == pytest.approx(
        best(seen.values()), abs=1e-6
    )


def optimizers_of(name, model):
    if name == "two":
        return [optim.SGD(model[0].parameters(), 0.1, 0.9), optim.Adam(model[2].parameters())]
    return [getattr(optim, name)(model.parameters(), lr=0.01)]


KINDS = [
    name
    for name in optim.__all__
    if isinstance(getattr(optim, name), type) and name not in ("Optimizer", "SparseAdam")
]


@pytest.mark.parametrize("name", [*KINDS, "two"])
def test_any_optimizer_takes_its_own_steps_and_resumes(tmp_path, name):
    plain = network()
    optimizers = optimizers_of(name, plain)

    def closure():
        plain.zero_grad()
        (loss := F.cross_entropy(plain(POINTS[:64]), LABELS[:64])).backward()
        return loss.item()

    for _ in range(6):
        closure()
        for optimizer in optimizers:
            optimizer.step(*[closure] * (name == "LBFGS"))

    def interrupt(progress):
        if progress.step == 4 and not resumes:
            raise KeyboardInterrupt

    def train():
        model = network()
        config = TrainConfig(out=tmp_path, steps=6, batch_size=64, save_every=3, **PLAIN)
        options = {"optimizer": optimizers_of(name, model), "callbacks": [interrupt]}
        return model, Trainer(model, TRAIN, None, config, loss=F.cross_entropy, **options).fit()

    resumes = False
    with pytest.raises(KeyboardInterrupt):
        train()
    resumes = True
    model, summary = train()
    assert summary["resumed_from"] == 3
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-5, rtol=1e-4)


def test_the_schedule_and_clipping_apply_to_a_sparse_embedding_too():
    model = nn.Embedding(4, 2, sparse=True)
    before, examples = copy.deepcopy(model), [(torch.tensor(1), torch.tensor(0))] * 2
    config = TrainConfig(steps=1, set={"schedule.warmup": 4, "schedule.unit": "steps"})
    optimizer = optim.SparseAdam(model.parameters(), lr=0.4)
    Trainer(model, examples, None, config, loss=F.cross_entropy, optimizer=optimizer).fit()
    moved = (model.weight - before.weight).abs().amax(1).tolist()
    assert moved == pytest.approx([0, 0.1, 0, 0], abs=1e-4)
    assert optimizer.param_groups[0]["lr"] == 0.4


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({}, {"metrics": [accuracy]}, "names and functions"),
        ({}, {"metrics": {"=cmd": accuracy}}, "cannot name a column"),
        ({}, {"metrics": {"a": lambda output: 1}}, "of the output and the target"),
        ({}, {"metrics": {"a": lambda output, target: {"x": 1}}}, "gives a dict"),
        ({"maximize": "acuracy"}, {"metrics": {"accuracy": accuracy}}, 'mean "accuracy"'),
        ({}, {"optimizer": optim.SGD}, "one that is made"),
        ({}, {"optimizer": optim.SGD(nn.Linear(1, 1).parameters())}, "not the model's"),
        ({"optimizer": optim.SGD}, {}, r"Trainer\(optimizer=\)"),
    ],
)
def test_mistakes_are_named(config, options, message):
    with pytest.raises(lmkiln.UserError, match=message):
        fit(network(), TrainConfig(steps=1, **config), **options)
