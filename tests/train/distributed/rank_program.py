"""Trains small modules in each rank that it is started as. Takes a folder and a device type."""

import contextlib
import sys
from pathlib import Path

import torch
from torch import nn

import lmkiln
from lmkiln.compat import mingpt
from lmkiln.train.backend import Backend
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.distributed.replica import is_sharded

torch.manual_seed(0)
ROWS = [torch.randint(1, 11, (2 + n % 7,)) for n in range(17)]


class Network(nn.Module):
    """No size divides by 2 or 3, and one matrix has fewer rows than there are ranks."""

    def __init__(self, room=None):
        super().__init__()
        self.table, self.room = nn.Embedding(11, 7), room
        self.layers = nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 7), nn.Linear(7, 1))

    def forward(self, ids):
        if self.room and len(ids) > self.room:
            raise torch.OutOfMemoryError("out of memory")
        errors = (self.layers(self.table(ids))[..., 0] - ids / 5).square() * (ids > 0)
        return (errors.sum(1) / (ids > 0).sum(1)).mean()


class Overfitting(Network):
    """The better it trains, the worse it validates."""

    def forward(self, ids):
        return super().forward(ids) * (1 if self.training else -1)


class Masked(nn.Module):
    """Its loss is a mean over targets, of which rows have from none to six."""

    def __init__(self, penalty):
        super().__init__()
        self.table, self.penalty = nn.Embedding(11, 11), penalty

    def forward(self, ids):
        scores = self.table(ids[:, :2].repeat(1, 3))
        labels = nn.functional.pad(ids, (0, 8 - ids.size(1)))[:, 2:]
        loss = nn.functional.cross_entropy(scores.mT, labels, ignore_index=0)
        return loss + 0.1 * scores.square().mean() if self.penalty else loss


class Stream:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class StopOnOneRank(lmkiln.Callback):
    def after_step(self, progress):
        progress.stop = progress.step == 3 and progress.rank == Ranks.join().size - 1


def pad(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def main(folder, device):
    ranks = Ranks.join()

    def fit(name, data=ROWS, held=ROWS, build=Network, callbacks=(), shard=False, **options):
        torch.manual_seed(ranks.rank)  # The first rank's weights must win.
        overrides = {
            "train.device": device,
            "train.shard": shard,
            "train.activation_checkpointing": shard,
        }
        config = lmkiln.TrainConfig(
            out=folder / name, epochs=3, batch_size=8, lr=0.02, set=overrides, **options
        )
        model = build()
        lmkiln.Trainer(model, data, held, config, collate=pad, callbacks=callbacks).fit()
        left = {
            key: x.full_tensor() if is_sharded(x) else x for key, x in model.state_dict().items()
        }
        torch.save(left, folder / name / f"left-{ranks.rank}.pt")

    for optimizer in ("adamw", "muon"):
        fit(optimizer, optimizer=optimizer, micro_batch=4 - ranks.size)
        fit(f"{optimizer}-sharded", optimizer=optimizer, micro_batch=2, shard=True)
    fit("stream", Stream(ROWS), Stream(ROWS), shard=True)
    fit("memory", build=lambda: Network(room=1 if ranks.rank == 1 else None))
    fit("stopped", callbacks=[StopOnOneRank()])
    cuts = [0, *range(2, ranks.size + 1), 17]
    own = Stream(ROWS[cuts[ranks.rank] : cuts[ranks.rank + 1]])
    fit("uneven", own, own)
    alike = Stream([*ROWS[:6], ROWS[6 + ranks.rank]])
    fit("alike", alike, None)
    fit("said-own", Stream(ROWS), None, streams="per_rank")
    late = Stream([*[ROWS[0]] * 2000, ROWS[1 + ranks.rank]])
    try:
        config = lmkiln.TrainConfig(steps=2, batch_size=1024, set={"train.device": device})
        lmkiln.Trainer(Network(), iter(late), None, config, collate=pad).fit()
    except lmkiln.UserError as error:
        (folder / f"unknown-{ranks.rank}").write_text(str(error))

    split = None if ranks.size == 1 else 2
    fit("masked", build=lambda: Masked(penalty=False), micro_batch=split)
    fit("masked-sharded", build=lambda: Masked(penalty=False), micro_batch=split, shard=True)
    fit("two-means", build=lambda: Masked(penalty=True), micro_batch=split)
    fit("two-means-sharded", build=lambda: Masked(penalty=True), micro_batch=split, shard=True)

    def wrapped():
        model = Masked(penalty=False)
        if ranks.size == 1:
            return model
        where = Backend.choose(device, ranks=ranks).device
        group = ranks.tensor_group(where)
        return nn.parallel.DistributedDataParallel(model.to(where), process_group=group)

    fit("wrapped", build=wrapped, micro_batch=split)
    fit("overfits", build=Overfitting, shard=True)

    try:
        fit("split", ROWS[ranks.rank :])
    except lmkiln.UserError as error:
        (folder / f"refused-{ranks.rank}").write_text(str(error))

    class Pair(Network):
        def forward(self, x, y):
            return None, super().forward(x)

    torch.manual_seed(0)
    config = mingpt.TrainerConfig(max_epochs=2, batch_size=4, ckpt_path=folder / "mingpt")
    mingpt.Trainer(Pair(), [(row[:2], row[:2]) for row in ROWS], None, config).train()
    fit("fp16", precision="fp16", shard=True)
    if ranks.size > 1:
        with contextlib.suppress(lmkiln.UserError):
            fit("tight", build=lambda: Network(room=1), shard=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
