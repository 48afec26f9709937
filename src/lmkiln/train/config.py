"""The settings of training. A value of None is chosen by the pipeline."""

from dataclasses import dataclass
from typing import Literal

from lmkiln.settings import BelowOne, Betas, Count, Natural, NonNegative, Positive, Share

DECAYED_ROWS = 8192  # Of a sparse table, in one step.


@dataclass(frozen=True)
class Budget:
    """One of these is set."""

    steps: Count | None = None
    epochs: Positive | None = None
    tokens: Count | None = None
    minutes: Positive | None = None


@dataclass(frozen=True)
class TrainSettings:
    batch_size: Count | None = None  # Rows a step, over all ranks.
    device_batch: Count | None = None  # The same for each rank, where `batch_size` is unset.
    micro_batch: Count | None = None  # Rows a forward pass.
    validations: Count | None = None  # Spread evenly; the last is at the end.
    patience: Count | None = None  # Validations without a new lowest loss that finish the run.
    clip: NonNegative = 1.0  # The largest gradient norm; 0 does not clip.
    seed: Natural = 0
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: bool | None = None
    devices: Count | None = None  # Local processes to start.
    shard: bool = False  # FSDP2, instead of DDP.
    activation_checkpointing: bool = False
    wandb: str | None = None  # A Weights & Biases project to log to.

    def shards_over(self, ranks: int) -> bool:
        return self.shard and ranks > 1


@dataclass(frozen=True)
class CheckpointSettings:
    every: Count | None = None  # Steps. Unset, by the clock.
    keep: Count = 2  # The newest; the best, and the last before the decay, are kept besides.
    every_epoch: bool = False  # Also validates, saves and keeps one at the end of each epoch.
    background: bool = True
    with_model: bool = False  # Until there is a validation, each save also renews model/.


@dataclass(frozen=True)
class OptimizerSettings:
    name: Literal["muon", "adamw", "radam"] = "muon"
    lr: Positive | None = None  # Of the hidden matrices.
    device_lr: Positive | None = None  # Times the number of ranks, where `lr` is unset.
    embedding_lr: Positive | None = None
    head_lr: Positive | None = None  # Also of gains, biases, and embeddings where the head is tied.
    sparse_embedding_lr: Positive | None = None  # These two are row-wise Adagrad's.
    sparse_head_lr: Positive | None = None
    sparse_weight_decay: Share | None = None  # The share that a step at the peak rate takes off.
    momentum: BelowOne = 0.9  # Muon's.
    betas: Betas | None = None
    eps: Positive = 1e-8
    weight_decay: NonNegative | None = None  # Of the hidden matrices.


@dataclass(frozen=True)
class ScheduleSettings:
    name: Literal["wsd", "cosine", "linear", "constant", "token_cosine", "ramp", "radam"] = "wsd"
    unit: Literal["run", "steps", "epochs", "tokens"] | None = None  # Of the next three.
    warmup: NonNegative | None = None
    length: Positive | None = None  # Where the floor is reached. Unset, at the end of the run.
    sustain: NonNegative = 0.0  # For ramp: how long the peak is held.
    decay: Share = 0.7  # For wsd: the share of the length that decays.
    factor: Share = 0.8  # For ramp: what is left of the height after each further unit.
    floor: Share | None = None  # The lowest rate, over the peak.
    min_lr: NonNegative | None = None  # The same as a rate, where `floor` is unset.

    @property
    def units(self) -> str:
        return self.unit or {"token_cosine": "tokens", "ramp": "epochs"}.get(self.name, "run")

    @property
    def lowest(self) -> float:
        if self.floor is None:
            return 0.1 if self.name in ("token_cosine", "ramp") else 0.0
        return self.floor
