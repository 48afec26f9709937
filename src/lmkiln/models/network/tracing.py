"""Builds a user's network, and runs it once to find its LM head and its faults."""

import math
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmkiln.errors import UserError, is_out_of_memory
from lmkiln.nn import Linear, LMHead
from lmkiln.ops.loss import OutputLayer
from lmkiln.ops.machine.replay import Recording, can_record
from lmkiln.terminal import warn

Factory = Callable[[int, int], nn.Module]  # Of the vocabulary size and the context length.

_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[2])


@contextmanager
def running_users_code() -> Iterator[None]:
    """An error becomes a `UserError` that names its line. What it prints is no command's result."""
    try:
        with redirect_stdout(sys.stderr):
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
    with (
        running_users_code(),
        torch.device("cpu"),
    ):  # Its code may read values, so it is never on meta.
        network = factory(vocab_size, context)
    if not isinstance(network, nn.Module):
        raise UserError(f"--model gives a {type(network).__name__}. Return a torch.nn.Module.")
    if not any(weight.requires_grad for weight in network.parameters()):
        raise UserError("--model gives a module with no trainable parameters.")
    if torch.cuda.is_available():
        with suppress(UserError), torch.no_grad(), torch.device("cpu"):
            _checked_logits(network.eval(), _some_ids(network, vocab_size, context), vocab_size)
            return network
        network.cuda()  # It may have kernels that run nowhere else.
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
    ids = _some_ids(network, vocab_size, context)
    short = ids[:, : min(context, 8) - 1 or 1]
    with torch.random.fork_rng(devices=[]), ids.device, _keeping_buffers(network):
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
def check(network: nn.Module, vocab_size: int, context: int) -> None:
    """For the usual mistakes. The network is then to be thrown away."""
    ids = _some_ids(network, vocab_size, context)

    def logits(given: Tensor) -> Tensor:
        torch.default_generator.manual_seed(0)
        return _checked_logits(network.eval(), given, vocab_size)

    def differ(first: Tensor, second: Tensor) -> bool:
        return bool((first - second).abs().max() > 1e-4 * first.abs().max())

    with torch.random.fork_rng(devices=[]):
        loss = float(F.cross_entropy(logits(ids)[:, :-1].transpose(1, 2), ids[:, 1:]))
        for weight in network.parameters():
            if weight.is_floating_point() and not weight.any():  # It would hide what is read.
                weight.normal_(std=0.1)
        usual, others = logits(ids), (ids + 1) % vocab_size
        if differ(usual[1], logits(torch.stack([others[0], ids[1]]))[1]):
            raise UserError(
                "--model: the logits of one sequence change with the others in its batch. The ids "
                "are (batch, time), so PyTorch's own layers need batch_first=True."
            )
        for cut in {1, context // 2 | 1, context - 1} - {0, context}:  # Odd ones cut any block.
            if differ(
                usual[:, :cut], logits(torch.cat([ids[:, :cut], others[:, cut:]], 1))[:, :cut]
            ):
                raise UserError(
                    "--model: the logits at a position change with later tokens, so the network "
                    "would read what it is to predict. Make it causal, as with a mask on attention."
                )
        if getattr(network, "static_graph", False) and ids.is_cpu and can_record():
            _check_static(network, ids)
    if loss > 2 * math.log(vocab_size):
        warn(
            f"The network starts at a loss of {loss:.0f}, where a uniform guess has "
            f"{math.log(vocab_size):.1f}, so it will learn slowly. Start its last layer smaller; "
            "if that is tied, draw the embedding with a standard deviation of 0.02."
        )


def _check_static(network: nn.Module, ids: Tensor) -> None:
    try:
        with running_users_code():
            Recording(lambda: network.train()(ids))
    except UserError as error:
        raise UserError(f"{error} Remove static_graph from the network.") from error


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
    ids = _some_ids(network, 1, context if found.needs_full_context else 1)
    network.set_submodule(found.head_name, nn.Identity())
    with suppress(Exception), running_users_code(), torch.random.fork_rng(devices=[]), ids.device:
        if logits_of(network.eval()(ids)).shape == (*ids.shape, head.in_features):
            layer = OutputLayer(head.in_features, head.out_features)
            layer.weight, layer.bias = head.weight, head.bias
            return layer
    network.set_submodule(found.head_name, head)  # Its code has some other use for the layer.
    return None


def _some_ids(network: nn.Module, vocab_size: int, length: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocab_size, (2, length), generator=generator, device="cpu")
    return ids.to(next(network.parameters()).device)


def _checked_logits(network: nn.Module, ids: Tensor, vocab_size: int) -> Tensor:
    """They may have spare columns, as where a vocabulary is rounded up."""
    with running_users_code():
        logits = logits_of(network(ids))
    is_tensor = isinstance(logits, Tensor)
    if is_tensor and logits.shape[:-1] == ids.shape and logits.size(-1) >= vocab_size:
        return logits
    is_last_alone = is_tensor and logits.shape[:-1] in ((len(ids), 1), (len(ids),))
    found = f"a tensor of shape {tuple(logits.shape)}" if is_tensor else type(logits).__name__
    raise UserError(
        f"--model: for ids of shape {tuple(ids.shape)} and a vocabulary of {vocab_size}, the "
        f"network returns {found}. It must return logits of shape {(*ids.shape, vocab_size)}."
        + " Apply its head to every position, not just the last."
        * is_last_alone
    )


def _last_layer(network: nn.Module, ids: Tensor, vocab_size: int) -> tuple[str | None, bool]:
    calls: list[tuple[str, Tensor, int]] = []

    def record(layer: nn.Linear, _: Any, output: Tensor) -> None:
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
