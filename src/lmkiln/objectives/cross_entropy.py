"""The loss of predicting tokens: the mean of -log p(target) over a step's targets."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lmkiln.data.store.store import TokenStore
from lmkiln.errors import UserError
from lmkiln.models.model import Model
from lmkiln.models.packed import Packed
from lmkiln.ops.loss import IGNORED
from lmkiln.ops.machine.hardware import moved
from lmkiln.train.task import Counts, Outputs, Task


class TokenBatch(NamedTuple):
    inputs: Packed
    targets: Tensor  # [N]: for each token, the one to predict there, or IGNORED.


class CrossEntropy(Task[TokenBatch]):
    def counts(self, batch: TokenBatch) -> Counts:
        targets = int(np.count_nonzero(batch.targets.numpy() != IGNORED))
        source = batch.inputs.source
        return {"targets": targets, "tokens": targets + (len(source.ids) if source else 0)}

    def forward(self, model: nn.Module, batch: TokenBatch, device: torch.device) -> Outputs:
        targets = moved(batch.targets, device)
        return Outputs({"targets": model(batch.inputs.to(device), targets)})


@torch.no_grad()
def sequence_losses(
    model: Model[Any, Any], inputs: Packed, targets: Tensor
) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each sequence, its summed loss and how many targets it has. There is one of `targets`
    for each token that is wanted. The LM head sees none that is ignored.
    """
    wanted = torch.arange(len(targets)) if inputs.wanted is None else inputs.wanted
    is_scored = targets != IGNORED
    wanted, targets = wanted[is_scored], moved(targets[is_scored], model.device)
    log_probs = model(inputs._replace(wanted=wanted).to(model.device), targets, by_token=True)
    owners, count = inputs.host_ends.searchsorted(wanted.numpy(), "right"), len(inputs.host_ends)
    nats = np.bincount(owners, -log_probs.float().cpu().numpy(), count)
    return nats, np.bincount(owners, minlength=count)


def check_targets_known(store: TokenStore) -> None:
    targets, tokenizer = store.splits["train"], store.tokenizer
    if targets.unknown > 0.9 * max(1, len(targets) - targets.documents * (targets.ends is None)):
        raise UserError(
            f"Nearly all that there is to predict is unknown to the tokenizer, whose tokens look "
            f"like {tokenizer.decode([len(tokenizer) // 2])!r}. Check --vocab and --separator."
        )
