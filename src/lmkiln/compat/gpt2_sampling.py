"""Samples as the Chinese GPT-2's script does: from a sliding window, and to the full length."""

import re
from collections.abc import Iterator, Sequence

import torch

from lmkiln.config.generation import Sampling
from lmkiln.errors import UserError
from lmkiln.infer.decoding import opening
from lmkiln.infer.reading import DecoderLM, Reader
from lmkiln.infer.sampling import Sampler
from lmkiln.ops.machine.hardware import choose_device
from lmkiln.tokenizer.tokenizer import Tokenizer


def script_device(name: str) -> torch.device:
    """The script's numbers are those of GPUs, of which the first is used."""
    if name in ("", "-1", "cpu"):
        return torch.device("cpu")
    if name in ("auto", "cuda", "mps"):
        return choose_device(name)
    if not (match := re.fullmatch(r"(cuda:)?(\d+)(,\d+)*", name)):
        raise UserError(f"--device {name}: expected a GPU's number, cpu, cuda, cuda:N or mps.")
    number = int(match[2])
    gpus = torch.cuda.device_count()
    if number < gpus:
        return torch.device("cuda", number)
    if number == 0 and not match[1]:
        return choose_device()
    raise UserError(f"--device {name}: PyTorch finds {gpus} GPU(s) here. Pass --device 0 or cpu.")


@torch.no_grad()
def sliding_continuation(
    model: DecoderLM,
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    sampling: Sampling,
    window: int,
) -> Iterator[int]:
    """Each new id follows from just the `window` before it, and none is the EOS."""
    ids = opening(prompt, tokenizer)
    barred = sorted({*tokenizer.unsampled_ids, *tokenizer.special.values()})
    sampler = Sampler(sampling, prompt, barred)
    reader = Reader(model, window)
    unread, start = ids[-window:], 0
    for _ in range(sampling.max_tokens):
        if start == window:
            unread, start = ids[-window:], 0
        logits = reader.next_logits(unread, start)
        token = sampler.pick(logits[: len(tokenizer)])
        yield token
        ids.append(token)
        unread, start = [token], start + len(unread)
