"""Not a transformer: a perceptron tells three spirals apart, from an endless stream of points.

python examples/spirals.py --out runs/spirals
torchrun --nproc-per-node 2 examples/spirals.py --out runs/spirals-2
"""

import argparse
import itertools
import math
import random
from collections.abc import Iterator

import torch
from torch import nn

import lmkiln


class Spirals:
    def __iter__(self) -> Iterator[tuple[torch.Tensor, int]]:
        while True:
            arm, radius = random.randrange(3), random.uniform(0.2, 2)
            angle = 3 * radius + 2 * math.pi * arm / 3 + random.gauss(0, 0.2)
            yield torch.tensor([radius * math.cos(angle), radius * math.sin(angle)]), arm


class GoodEnough(lmkiln.Callback):
    def after_step(self, progress: lmkiln.Progress) -> None:
        if progress.validation and progress.validation["loss"] < 0.01:
            progress.stop = True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out")
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    held_out = list(itertools.islice(Spirals(), 1000))
    model = nn.Sequential(
        nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3)
    )
    config = lmkiln.TrainConfig(out=arguments.out, steps=arguments.steps, batch_size=64, lr=0.01)
    loss = nn.functional.cross_entropy
    trainer = lmkiln.Trainer(
        model, Spirals(), held_out, config, loss=loss, callbacks=[GoodEnough()]
    )
    print(f"validation loss: {trainer.fit()['val_loss']:.3f}")


if __name__ == "__main__":
    main()
