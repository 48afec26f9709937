"""A character GPT on any text file: a `transformers` model under `lmkiln.Trainer`.

    python examples/character_gpt.py book.txt --out runs/characters --steps 2000

`lmkiln train book.txt --vocab char` does the same job sooner. This shows the library's side.
"""

import argparse
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import lmkiln

CONTEXT = 64


def windows(ids: torch.Tensor) -> list[dict[str, torch.Tensor]]:
    return [{"input_ids": row, "labels": row} for row in ids.unfold(0, CONTEXT, CONTEXT)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--out")
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()

    text = arguments.text.read_text(encoding="utf-8")
    characters = sorted(set(text))
    numbers = {character: number for number, character in enumerate(characters)}
    ids = torch.tensor([numbers[character] for character in text])
    cut = int(0.95 * len(ids))

    torch.manual_seed(0)
    sizes = {"n_positions": CONTEXT, "n_embd": 96, "n_layer": 2, "n_head": 3}
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=len(characters), bos_token_id=None, eos_token_id=None, **sizes)
    )
    config = lmkiln.TrainConfig(
        out=arguments.out, steps=arguments.steps, batch_size=16, optimizer="muon"
    )
    summary = lmkiln.Trainer(model, windows(ids[:cut]), windows(ids[cut:]), config).fit()

    prompt = ids[None, :8].to(model.device)
    sample = model.eval().generate(prompt, do_sample=True, max_length=CONTEXT)[0]
    print(f"validation loss: {summary['val_loss']:.3f}")
    print(repr("".join(characters[number] for number in sample)))


if __name__ == "__main__":
    main()
