"""The settings of training. A value of None is chosen by the pipeline's sizing rule."""

from dataclasses import dataclass
from typing import Literal

from lmkiln.settings import Betas, Count, Natural, NonNegative, Positive, Share


@dataclass(frozen=True)
class Budget:
    """One of these is set."""

    steps: Count | None = None
    epochs: Positive | None = None
    tokens: Count | None = None
    minutes: Positive | None = None


@dataclass(frozen=True)
class TrainSettings:
    batch_size: Count | None = None  # Rows a step.
    micro_batch: Count | None = None  # Rows a forward pass.
    validations: Count | None = None  # Spread evenly; the last is at the end.
    clip: NonNegative = 1.0  # The largest gradient norm; 0 does not clip.
    seed: Natural = 0
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    compile: bool | None = None


@dataclass(frozen=True)
class OptimizerSettings:
    name: Literal["muon", "adamw"] = "muon"
    lr: Positive | None = None  # Of the hidden matrices.
    embedding_lr: Positive | None = None
    head_lr: Positive | None = None  # Also of gains, biases, and embeddings where the head is tied.
    momentum: Share = 0.9  # Muon's.
    betas: Betas | None = None
    eps: Positive = 1e-8
    weight_decay: NonNegative | None = None  # Of the hidden matrices.


@dataclass(frozen=True)
class ScheduleSettings:
    name: Literal["wsd", "cosine"] = "wsd"
    warmup: Share | None = None  # Of the run.
    decay: Share = 0.7  # Of the run; for wsd.
    floor: Share = 0.0  # The last rate, over the peak.
