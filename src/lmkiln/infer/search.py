"""Beam search over a batch of inputs at once, for any model that gives hidden states."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lmkiln.infer.sampling import check_finite
from lmkiln.ops.softmax import Projection, likeliest

# Takes the [N] inputs that stay in the batch, in their new order; the [N, beams] beam of its own
# input that each new beam continues; and its [N, beams] new id. Returns [N·beams, W] hidden states.
Advance = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class BeamSearch:
    """One beam is greedy search. Outputs are ranked by their mean log-probability per token.

    An input leaves the batch once `beams` have finished and no open one is as good as the finished
    one of rank `rank_to_beat`; or sooner if none could become the best within its limit.
    `transformers` has a `rank_to_beat` of `beams`.
    """

    lm_head: Projection
    beams: int
    stop_ids: Tensor
    barred: Tensor
    rank_to_beat: int = 1

    def outputs(self, hidden: Tensor, advance: Advance, limits: Tensor) -> list[list[int]]:
        """For each input, the best output without its stop token. [N, W] `hidden` predict their
        first tokens, and [N] `limits` count the stop token too.
        """
        beams = self.beams
        choices = beams + len(self.stop_ids)  # For each beam, so that `beams` of them stay open.
        outputs: list[list[int]] = [[] for _ in hidden]
        inputs = torch.arange(len(hidden), device=hidden.device)  # Those that are still open.
        paths = inputs.new_empty(len(inputs), 1, 0)  # [N, beams, length]
        sums = torch.zeros(len(inputs), 1, device=hidden.device)  # Of the log-probabilities.
        finished = sums.new_full((len(inputs), beams), -torch.inf)  # Their means, best first.
        while True:
            check_finite(hidden)
            length = paths.size(2) + 1
            scores, ids = likeliest(hidden, self.lm_head, choices, self.barred)
            scores = (sums.reshape(-1, 1) + scores).view(len(inputs), -1)
            ids = ids.view(len(inputs), -1)
            stops = torch.isin(ids, self.stop_ids)
            ended = stops | (limits == length)[:, None]

            top = scores.topk(beams).indices  # Only an end among these finishes a beam.
            means = scores.where(ended, -torch.inf).gather(1, top) / length
            best_means, best_ranks = means.max(1)
            for n in (best_means > finished[:, 0]).nonzero().flatten().tolist():
                choice = int(top[n, best_ranks[n]])
                last = [] if stops[n, choice] else [int(ids[n, choice])]
                outputs[inputs[n]] = paths[n, choice // choices].tolist() + last
            finished = torch.cat([finished, means], 1).topk(beams).values

            sums, chosen = scores.masked_fill(ended, -torch.inf).topk(beams)
            could_win = sums[:, 0] / limits > finished[:, 0]
            is_promising = sums[:, 0] / length > finished[:, self.rank_to_beat - 1]
            kept = _compacted(could_win & (is_promising | finished[:, -1].isinf()))
            if not len(kept):
                return outputs
            parents = chosen[kept] // choices
            new_ids = ids.gather(1, chosen)[kept]
            paths = torch.cat([paths[kept[:, None], parents], new_ids[..., None]], 2)
            inputs, sums, finished, limits = (x[kept] for x in (inputs, sums, finished, limits))
            hidden = advance(kept, parents, new_ids)


def _compacted(is_open: Tensor) -> Tensor:
    """The open rows, with the last ones in the gaps, so that few move in the KV cache."""
    count = int(is_open.sum())
    order = torch.arange(count, device=is_open.device)
    order[~is_open[:count]] = count + is_open[count:].nonzero().flatten()
    return order
