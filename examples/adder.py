"""A small transformer learns two-digit addition, through minGPT's interface.

    python examples/adder.py

A sum is seven digits, with the answer backwards so that carries come in order: 85 + 57 is 8557241.
"""

import argparse

import torch
from torch import nn
from torch.nn import functional as F

from lmkiln.compat.mingpt import Trainer, TrainerConfig


class Adder(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.digits = nn.Embedding(10, width)
        self.places = nn.Parameter(torch.randn(6, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = self.digits(x) + self.places
        mask = nn.Transformer.generate_square_subsequent_mask(6, x.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits = self.head(hidden)
        return logits, F.cross_entropy(logits.mT, y)


def example(a: int, b: int) -> tuple[torch.Tensor, torch.Tensor]:
    digits = [int(digit) for digit in f"{a:02}{b:02}" + f"{a + b:03}"[::-1]]
    return torch.tensor(digits[:-1]), torch.tensor([-100] * 3 + digits[4:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=12)
    epochs = parser.parse_args().epochs

    torch.manual_seed(0)
    sums = [example(*divmod(number, 100)) for number in torch.randperm(10_000).tolist()]
    seen, unseen = sums[:9000], sums[9000:]
    model = Adder()
    config = TrainerConfig(
        max_epochs=epochs,
        batch_size=96,
        learning_rate=3e-3,
        lr_decay=True,
        warmup_tokens=10_000,
        final_tokens=3 * len(seen) * epochs,
    )
    trainer = Trainer(model, seen, unseen, config)
    trainer.train()

    # Each digit is right given the right ones before it exactly when greedy decoding is right.
    x, y = (torch.stack(part).to(trainer.device) for part in zip(*unseen, strict=True))
    right = (model.eval()(x, y)[0].argmax(-1) == y)[:, 3:].all(-1)
    print(f"unseen sums right: {right.float().mean():.3f}")


if __name__ == "__main__":
    main()
