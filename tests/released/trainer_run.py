"""A script with `lmkiln.Trainer`, which sets no seed. Given a folder, it stops there at step 4."""

import signal
import sys

import torch
from torch import nn

import lmkiln

POINTS = (torch.arange(80.0) * 7 % 11).reshape(20, 4) / 8
EXAMPLES = [(x, x.sum(0, keepdim=True)) for x in POINTS]


class Stop(lmkiln.Callback):
    def __init__(self, step):
        self.step = step

    def after_step(self, progress):
        if progress.step == self.step:
            signal.raise_signal(signal.SIGINT)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def fit(out, model, stop_at=None):
    config = lmkiln.TrainConfig(out=out, epochs=3, batch_size=5, set={"train.device": "cpu"})
    options = {"loss": nn.MSELoss(), "callbacks": [Stop(stop_at)]}
    return lmkiln.Trainer(model, EXAMPLES[:15], EXAMPLES[15:], config, **options).fit()


if __name__ == "__main__":
    fit(sys.argv[1], network(), stop_at=4)
