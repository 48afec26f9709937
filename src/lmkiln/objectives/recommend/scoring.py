"""Scores a model of items on each user's last event, beside the most popular items."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from lmkiln.data.events.histories import EventLog, Numbers
from lmkiln.data.split.seen import Seen
from lmkiln.data.store.store import Tokens
from lmkiln.errors import UserError
from lmkiln.evaluation import ranking
from lmkiln.evaluation.names import POPULAR, SAMPLED
from lmkiln.evaluation.ranking import Means
from lmkiln.objectives.recommend.recommender import Recommender
from lmkiln.ops.softmax import target_ranks
from lmkiln.terminal import say, warn

# Of the targets. Leaving out so few would hardly move a score, and would keep only a sample.
_NEGLIGIBLE = 0.01


class _Users(NamedTuple):
    """Some of those who have an event before their last."""

    earlier: Numbers  # The ids of those events, end to end.
    lengths: Numbers
    targets: Numbers
    is_tested: Any  # Whether it is known if the target was trained on.
    is_trained: Any


@dataclass(frozen=True)
class EventScorer:
    recommender: Recommender
    log: EventLog
    seen: Seen
    excludes_own: bool
    negatives: int

    def scores(self) -> dict[str, Any]:
        self.log.announce()
        popularity, tested, trained = self._survey()
        skips_trained = _NEGLIGIBLE * tested < trained < tested
        means, users, unknown = Means(), 0, 0
        for part in self._users():
            is_scored = part.is_tested & ~part.is_trained if skips_trained else part.lengths > 0
            histories = self.recommender.known(part.earlier, part.lengths)
            for rows in self.recommender.batches(np.flatnonzero(is_scored)):
                self._add(means, histories, rows, part.targets[rows], popularity)
            users += int(is_scored.sum())
            unknown += int((part.targets[is_scored] == self.recommender.items.unk_id).sum())
        self.recommender.tell_unknown()
        if skips_trained:
            say(f"Only the {users:,} user(s) whose last event was not trained on are scored.")
        elif trained > _NEGLIGIBLE * tested:
            warn("These events were trained on, so the scores flatter the model. Give later ones.")
        fraction = (0.0 if skips_trained else trained / tested) if tested else None
        counts = {"users": users, "unknown_targets": unknown, "trained_fraction": fraction}
        return {"loss": None} | means.result() | counts

    def _users(self) -> Iterator[_Users]:
        for histories in self.log:
            ids, lasts = histories.ids(self.recommender.items), histories.ends - 1
            has_history = histories.lengths > 1
            is_tested, is_trained = self.seen.lookup(histories.fingerprints(ids)[lasts])
            by_user: list[Any] = [histories.lengths - 1, ids[lasts], is_tested, is_trained]
            yield _Users(np.delete(ids, lasts), *(x[has_history] for x in by_user))

    def _survey(self) -> tuple[Numbers, int, int]:
        """Each item's rank by popularity, which counts no target; and how many targets have been
        looked for in the training data, and found.
        """
        counts = np.zeros(self.recommender.loaded.model.config.vocab_size, dtype=np.int64)
        tested = trained = 0
        for part in self._users():
            np.add.at(counts, part.earlier, 1)
            tested += int(part.is_tested.sum())
            trained += int(part.is_trained.sum())
        if not counts.any():
            raise UserError(
                f"{self.log.corpus}: no user has an event before their last. To score new events, "
                "give the earlier ones too."
            )
        counts[self.recommender.barred.cpu().numpy()] = -1
        return ranking.popularity_ranks(counts), tested, trained

    @torch.no_grad()
    def _add(
        self, means: Means, histories: Tokens, rows: Numbers, targets: Numbers, popularity: Numbers
    ) -> None:
        recommender = self.recommender
        own = recommender.own_items(histories, rows)
        wanted = torch.from_numpy(targets).to(own.device)
        weight = recommender.loaded.model.head.output.weight
        found = target_ranks(
            recommender.states(histories, rows), wanted, weight, recommender.barred, own
        )
        losses, above, own_above = (x.cpu().double().numpy() for x in found)
        is_known = targets != recommender.items.unk_id
        means.add({"loss": losses[is_known]})

        owners, own_ids = own.cpu().numpy()

        def count_own(mask: Any) -> Any:
            return np.bincount(owners[mask], minlength=len(rows))

        is_repeat = count_own(own_ids == targets[owners]) > 0
        others = len(popularity) - len(recommender.barred) - 1
        others -= count_own(own_ids != targets[owners])
        popular = popularity[targets], count_own(popularity[own_ids] < popularity[targets[owners]])
        for prefix, (rank, own_rank) in {"": (above, own_above), POPULAR: popular}.items():
            among_all = np.where(is_repeat, np.inf, rank - own_rank) if self.excludes_own else rank
            means.add(ranking.ranked(np.where(is_known, among_all, np.inf)), prefix)
            fraction = np.where(is_known, (rank - own_rank) / np.maximum(1, others), 1.0)
            sampled = ranking.ranked_among_sampled(fraction, self.negatives)
            means.add({name: x * is_known for name, x in sampled.items()}, prefix + SAMPLED)
