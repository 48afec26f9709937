"""Trains small modules in each rank that it is started as. Takes a folder and a device type."""

import contextlib
import sys
from pathlib import Path

import torch
from torch import nn

import lmkiln
from lmkiln.compat import mingpt
from lmkiln.train.ranks import Ranks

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

    def fit(name, data=ROWS, held=ROWS, room=None, callbacks=(), shard=False, **options):
        torch.manual_seed(ranks.rank)  # The first rank's weights must win.
        overrides = {
            "train.device": device,
            "train.shard": shard,
            "train.activation_checkpointing": shard,
        }
        config = lmkiln.TrainConfig(
            out=folder / name, epochs=3, batch_size=8, lr=0.02, set=overrides, **options
        )
        lmkiln.Trainer(Network(room), data, held, config, collate=pad, callbacks=callbacks).fit()

    for optimizer in ("adamw", "muon"):
        fit(optimizer, optimizer=optimizer, micro_batch=4 - ranks.size)
        fit(f"{optimizer}-sharded", optimizer=optimizer, micro_batch=2, shard=True)
    fit("stream", Stream(ROWS), Stream(ROWS), shard=True)
    fit("memory", room=1 if ranks.rank == 1 else None)
    fit("stopped", callbacks=[StopOnOneRank()])
    cuts = [0, *range(2, ranks.size + 1), 17]
    own = Stream(ROWS[cuts[ranks.rank] : cuts[ranks.rank + 1]])
    fit("uneven", own, own)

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
            fit("tight", room=1, shard=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
