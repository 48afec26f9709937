"""Builds a user's network, and runs it once to find its LM head and its faults."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import lmkiln
from lmkiln.errors import UserError, is_out_of_memory
from lmkiln.nn import Linear, LMHead
from lmkiln.ops.loss import OutputLayer

Factory = Callable[[int, int], nn.Module]  # Of the vocabulary size and the context length.

_LIBRARIES = tuple(str(Path(package.__file__ or "").parent) for package in (torch, lmkiln))


@contextmanager
def blaming_user() -> Iterator[None]:
    """An error in the user's code becomes a `UserError` that names its line."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        own = [x for x in frames if not x.filename.startswith((*_LIBRARIES, "<frozen"))]
        own = [x for x in own if Path(x.filename).name != "contextlib.py"]
        place = f"{own[-1].filename}, line {own[-1].lineno}" if own else "--model"
        raise UserError(f"{place}: {type(error).__name__}: {error}") from error


def built(factory: Factory, vocab_size: int, context: int) -> nn.Module:
    with blaming_user(), torch.device("cpu"):  # Its code may read values, so it is never on meta.
        network = factory(vocab_size, context)
    if not isinstance(network, nn.Module):
        raise UserError(f"--model gives a {type(network).__name__}. Return a torch.nn.Module.")
    if not any(weight.requires_grad for weight in network.parameters()):
        raise UserError("--model gives a module with no trainable parameters.")
    return network


def logits_of(output: Any) -> Any:
    """minGPT returns a tuple, and `transformers` an object."""
    output = getattr(output, "logits", output)
    return output[0] if isinstance(output, tuple | list) and output else output


@dataclass(frozen=True)
class Trace:
    embedding: nn.Embedding | None
    head_name: str | None  # Of the last linear layer, if it is as wide as the logits.
    ends_in_head: bool  # Whether that layer's output is returned as it is.
    needs_full_context: bool  # Whether it fails on a shorter sequence.


@torch.no_grad()
def trace(network: nn.Module, vocab_size: int, context: int) -> Trace:
    """It leaves the network's state and the random generator as they were."""
    ids = _some_ids(vocab_size, context)
    short = ids[:, : min(context, 8) - 1 or 1]
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), _keeping_buffers(network):
        needs_full_context = True
        with suppress(UserError):
            _checked_logits(network.eval(), short, vocab_size)
            needs_full_context = False
        ids = ids if needs_full_context else short
        (_, in_use), (head_name, in_training) = (
            _last_layer(network.train(is_training), ids, vocab_size)
            for is_training in (False, True)
        )
    embeddings = (x for x in network.modules() if isinstance(x, nn.Embedding))
    embedding = next((x for x in embeddings if x.num_embeddings >= vocab_size), None)
    return Trace(embedding, head_name, in_use and in_training, needs_full_context)


@torch.no_grad()
def check_causal(network: nn.Module, vocab_size: int, context: int) -> None:
    """For a network that is then thrown away: its weights of zero would hide what it reads."""
    ids, cut = _some_ids(vocab_size, context), context // 2
    other = torch.cat([ids[:, :cut], (ids[:, cut:] + 1) % vocab_size], 1)
    found = []
    with torch.random.fork_rng(devices=[]):
        for weight in network.parameters():
            if weight.is_floating_point() and not weight.any():
                weight.normal_(std=0.1)
        for given in (ids, other):
            torch.manual_seed(0)
            found.append(_checked_logits(network.eval(), given, vocab_size)[:, :cut])
    if cut and (found[0] - found[1]).abs().max() > 1e-4 * found[0].abs().max():
        raise UserError(
            "--model: the logits at a position change with later tokens, so the network would "
            "read what it is to predict. Make it causal, as with a mask on its attention."
        )


@torch.no_grad()
def without_head(network: nn.Module, found: Trace, context: int) -> OutputLayer | None:
    """Takes a plain LM head out, so that the network gives hidden states and the loss can be
    computed in chunks. The layer that it returns has the same parameters.
    """
    if not (found.head_name and found.ends_in_head):
        return None
    head = network.get_submodule(found.head_name)
    is_plain = type(head) in (nn.Linear, Linear, LMHead)
    if not is_plain or head._forward_hooks or head._forward_pre_hooks:
        return None
    assert isinstance(head, nn.Linear)
    ids = torch.zeros(2, context if found.needs_full_context else 1, dtype=torch.long, device="cpu")
    network.set_submodule(found.head_name, nn.Identity())
    with suppress(Exception), torch.random.fork_rng(devices=[]), torch.device("cpu"):
        if logits_of(network.eval()(ids)).shape == (*ids.shape, head.in_features):
            layer = OutputLayer(head.in_features, head.out_features)
            layer.weight, layer.bias = head.weight, head.bias
            return layer
    network.set_submodule(found.head_name, head)  # Its code has some other use for the layer.
    return None


def _some_ids(vocab_size: int, context: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocab_size, (2, context), generator=generator, device="cpu")


def _checked_logits(network: nn.Module, ids: Tensor, vocab_size: int) -> Tensor:
    """They may have spare columns, as where a vocabulary is rounded up."""
    with blaming_user():
        logits = logits_of(network(ids))
    is_tensor = isinstance(logits, Tensor)
    if is_tensor and logits.shape[:-1] == ids.shape and logits.size(-1) >= vocab_size:
        return logits
    found = f"a tensor of shape {tuple(logits.shape)}" if is_tensor else type(logits).__name__
    raise UserError(
        f"--model: for ids of shape {tuple(ids.shape)} and a vocabulary of {vocab_size}, the "
        f"network returns {found}. It must return logits of shape {(*ids.shape, vocab_size)}."
    )


def _last_layer(network: nn.Module, ids: Tensor, vocab_size: int) -> tuple[str | None, bool]:
    calls: list[tuple[str, Tensor, int]] = []

    def record(layer: nn.Module, _: Any, output: Tensor) -> None:
        calls.append((names[layer], output, output._version))

    names = {x: name for name, x in network.named_modules() if isinstance(x, nn.Linear)}
    with ExitStack() as stack:
        for layer in names:
            stack.enter_context(layer.register_forward_hook(record))
        logits = _checked_logits(network, ids, vocab_size)
    if not calls or calls[-1][1].size(-1) != logits.size(-1):
        return None, False
    name, output, version = calls[-1]
    is_called_once = [call[0] for call in calls].count(name) == 1
    return name, is_called_once and output is logits and version == logits._version


@contextmanager
def _keeping_buffers(network: nn.Module) -> Iterator[None]:
    """Such as BatchNorm's statistics."""
    saved = [(x, x.clone()) for x in network.buffers() if not nn.parameter.is_lazy(x)]
    yield
    for buffer, old in saved:
        buffer.copy_(old)
