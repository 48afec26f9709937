"""Adds a file format, a family and an objective to lmkiln, then runs its command line.

The objective classifies texts, with a schema, a head and a setting of its own.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmkiln.cli.app import main
from lmkiln.config.recipe import TaskSettings
from lmkiln.config.values import BelowOne, Count, Positive, setting
from lmkiln.data.schemas.pairs import Pairs
from lmkiln.data.store.store import Tokens
from lmkiln.models.family import Backbone, Lengths, ModelConfig
from lmkiln.models.heads import Head
from lmkiln.models.packed import Packed
from lmkiln.models.table import FAMILIES, ModelFamily
from lmkiln.objectives.objective import Objective, Training
from lmkiln.objectives.table import OBJECTIVES, Entry
from lmkiln.ops.order import shuffled
from lmkiln.planning.dataset_size import DatasetSize
from lmkiln.readers.formats.table import FORMATS, Format
from lmkiln.tokenizer.fields import encode_fields
from lmkiln.train.batches import SeekableBatches
from lmkiln.train.task import Outputs, Task

LABELS = ["no", "yes"]


def read_fasttext(stream, faults, fields):
    """Each line is as `__label__yes Some text`."""
    for number, line in enumerate(stream, start=1):
        label, _, text = line.decode().strip().partition(" ")
        yield number, {"text": text, "label": label.removeprefix("__label__")}


@dataclass(frozen=True, kw_only=True)
class BagConfig(ModelConfig):
    model_type: ClassVar[str] = "bag"
    kind: ClassVar[str] = "encoder"
    hf_prefix: ClassVar[str] = "Bag"
    hf_suffix: ClassVar[str] = "Model"
    hf_names: ClassVar[Mapping[str, str]] = ModelConfig.hf_names | {
        name: name for name in ("positions", "layers", "width", "heads", "norm_eps", "dropout")
    }
    hf_constants: ClassVar[Mapping[str, object]] = {}
    dropouts: ClassVar[tuple[str, ...]] = ("dropout",)

    positions: Count
    feed_forward: Count | None = None
    tied: bool = False
    norm_eps: Positive = 1e-5
    dropout: BelowOne = 0.0

    @property
    def hidden_weights(self):
        return self.width**2

    def block_flops(self, row):
        return 6 * self.hidden_weights * sum(row)

    def activations(self, row, keeps_scores):
        return 3 * self.width * sum(row)


class Bag(Backbone):
    """Each token's state is a layer over the mean embedding of its sequence."""

    def __init__(self, config):
        super().__init__(config)
        self.layer, self.dropout = nn.Linear(config.width, config.width), nn.Dropout(config.dropout)

    def forward(self, batch):
        owners = torch.arange(len(batch.ends)).repeat_interleave(batch.lengths)
        embedded = self.embedding(batch.ids)
        sums = embedded.new_zeros(len(batch.ends), self.config.width).index_add(0, owners, embedded)
        hidden = self.dropout(self.layer(sums / batch.lengths[:, None]).tanh())[owners]
        return hidden if batch.wanted is None else hidden[batch.wanted]

    def set_dropout(self, probability):
        self.dropout.p = probability

    def initialise(self):
        nn.init.normal_(self.embedding.weight)

    def hf_views(self, state):
        return {f"bag.{name}": x for name, x in state.items() if not name.startswith("head.")}


class Verdicts(Pairs):
    name = "verdicts"
    usual_names = (("text", "label"),)

    def write(self, store, split, rows):
        store.column(split).append(*encode_fields(store.tokenizer, [row.input for row in rows]))
        labels = np.array([LABELS.index(row.output) for row in rows])
        store.column(split, "label", "scalar", "<u1").append(labels)


@dataclass(frozen=True)
class ClassifySettings(TaskSettings):
    smoothing: BelowOne = setting(0.0, "Label smoothing.")


class Classifier(Head):
    hf_suffix = "ForSequenceClassification"

    def __init__(self, config):
        super().__init__(config)
        self.output = nn.Linear(config.width, len(LABELS))

    def forward(self, hidden):
        return self.output(hidden).float()


class LabelledBatch(NamedTuple):
    inputs: Packed
    labels: Tensor


def by_last_token(sequences):
    packed = Packed.of_sequences(sequences)
    return packed._replace(wanted=packed.ends - 1)


@dataclass
class LabelledExamples(DatasetSize):
    texts: Tokens
    seed: int = 0

    def __len__(self):
        return self.texts.documents

    def batch(self, positions):
        _, examples = shuffled(positions, len(self), self.seed)
        labels = torch.from_numpy(self.texts.scalars["label"][examples]).long()
        return LabelledBatch(by_last_token(self.texts.sequences(examples)), labels)

    def tokens(self, context=None):
        return len(self.texts.ids)

    def sequences(self, context):
        return len(self)

    def lengths(self, context):
        return Lengths(0, self.tokens() / len(self))


@dataclass
class ClassifyTask(Task):
    metric_names = ("loss", "accuracy")

    smoothing: float

    def counts(self, batch):
        examples = len(batch.labels)
        return {"labels": examples, "accuracy": examples, "tokens": len(batch.inputs.ids)}

    def forward(self, model, batch, device):
        logits, labels = model(batch.inputs.to(device)), batch.labels.to(device)
        loss = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=self.smoothing)
        return Outputs({"labels": loss}, {"accuracy": (logits.argmax(1) == labels).sum()})


class Classify(Objective):
    head = Classifier

    def size(self, store, split):
        return LabelledExamples(store.splits[split])

    def training(self, plan, model, store, ranks):
        batches = {
            name: SeekableBatches(
                LabelledExamples(x, plan.train.seed), plan.train.batch_size, ranks
            )
            for name, x in store.splits.items()
        }
        task = ClassifyTask(self.settings.smoothing)
        return Training(task, batches["train"], batches.get("validation"))

    @torch.no_grad()
    def predict(self, loaded, rows, search):
        for row in rows:
            ids, _ = encode_fields(loaded.tokenizer, [row.input])
            yield {"output": LABELS[loaded.model(by_last_token([ids])).argmax()]}


if __name__ == "__main__":
    FORMATS["fasttext"] = Format((".ft",), "__main__:read_fasttext")
    FAMILIES["bag"] = ModelFamily(BagConfig, Bag)
    OBJECTIVES["verdict"] = Entry(
        summary="A label for each text.",
        objective="__main__:Classify",
        schema="__main__:Verdicts",
        settings="__main__:ClassifySettings",
        backbones=["encoder", "decoder"],
        family="bag",
    )
    main()
