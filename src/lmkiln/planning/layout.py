"""How a run is laid out over its devices: what is sharded, and what is recomputed."""

from collections.abc import Iterator
from typing import NamedTuple

from lmkiln.config.plan import Hardware
from lmkiln.config.training import TrainSettings
from lmkiln.errors import UserError

_RECOMPUTED = 0.0, 0.25, 0.5, 0.75, 1.0


class Layout(NamedTuple):
    shards: int = 1  # Ranks that hold one copy of the model. 1 is DDP.
    recomputed: float = 0.0  # The fraction of the blocks under activation checkpointing.

    def settings(self, ranks: int) -> dict[str, object]:
        is_whole = self.recomputed in (0, 1)
        return {
            "train.shard": self.shards > 1,
            "train.shard_size": self.shards if 1 < self.shards < ranks else None,
            "train.activation_checkpointing": bool(self.recomputed)
            if is_whole
            else self.recomputed,
        }


def layouts(train: TrainSettings, hardware: Hardware, has_lora: bool) -> Iterator[Layout]:
    """Those that the settings allow, from the quickest to the one that takes least memory.

    Communication overlaps with computing, so sharding comes before recomputing.
    """
    given = train.activation_checkpointing
    for recomputed in _RECOMPUTED if given is None else [float(given)]:
        for shards in _shard_counts(train, hardware, has_lora):
            yield Layout(shards, recomputed)


def _shard_counts(train: TrainSettings, hardware: Hardware, has_lora: bool) -> list[int]:
    ranks, host = hardware.ranks, hardware.host_ranks
    if train.shard is False or (has_lora and not (train.shard or train.shard_size)):
        return [1]  # An adapter's state is small, and its frozen weights are never sharded.
    if train.shard_size:
        return [min(train.shard_size, ranks)]
    by_hosts = [count for count in range(host, ranks, host) if ranks % count == 0]
    return [*([] if train.shard else [1]), *by_hosts, ranks]


def check_shard_size(train: TrainSettings, ranks: int) -> None:
    if train.shard_size and ranks > train.shard_size and ranks % train.shard_size:
        raise UserError(
            f"train.shard_size: {ranks} ranks do not divide into groups of {train.shard_size}. "
            "Give a number that divides them, or leave it unset."
        )
