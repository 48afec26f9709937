"""The settings of training. A value of None is chosen by the pipeline."""

from dataclasses import dataclass
from typing import Literal

from lmkiln.settings import BelowOne, Betas, Count, Natural, NonNegative, Positive, Share

DECAYED_ROWS = 8192  # Of a sparse table, in one step.


@dataclass(frozen=True)
class Budget:
    """One of these is set."""

    steps: Count | None = None
    """Optimizer steps. Give only one of these four."""
    epochs: Positive | None = None
    """Passes over the data."""
    tokens: Count | None = None
    """Tokens trained on."""
    minutes: Positive | None = None
    """For the whole command."""


@dataclass(frozen=True)
class TrainSettings:
    batch_size: Count | None = None
    """Rows a step, over all ranks."""
    device_batch: Count | None = None
    """The same for each rank, where `batch_size` is unset."""
    micro_batch: Count | None = None
    """Rows a pass. It does not change the gradient. Unset, what fits."""
    validations: Count | None = None
    """How many in the run. They are spread evenly, and the last is at the end."""
    patience: Count | None = None
    """Validations without a new lowest loss that finish the run. Unset, none do."""
    clip: NonNegative = 1.0
    """The largest gradient norm; 0 does not clip."""
    seed: Natural = 0
    """Decides the first weights, the order of examples and dropout."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto` is `cuda`, else `mps`, else `cpu`."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of matmuls. `auto` is `bf16` where the hardware has it, `fp16` on older GPUs, else `fp32`."""
    compile: bool | None = None
    """By `torch.compile`, in place of the CPU's kernels. It needs a C++ compiler."""
    devices: Count | None = None
    """Local processes to start. Unset, one."""
    shard: bool = False
    """FSDP2, instead of DDP."""
    activation_checkpointing: bool = False
    """Whether each block is computed again in the backward pass, to save memory."""
    wandb: str | None = None
    """A Weights & Biases project to log to, given `pip install wandb`. Unset, none."""

    def shards_over(self, ranks: int) -> bool:
        return self.shard and ranks > 1


@dataclass(frozen=True)
class CheckpointSettings:
    every: Count | None = None
    """Steps. Unset, by the clock."""
    keep: Count = 2
    """How many of the newest. The best, and the last before the decay, are kept besides."""
    every_epoch: bool = False
    """Also validates, saves and keeps one at the end of each epoch."""
    background: bool = True
    """Whether training goes on while one is written."""
    with_model: bool = False
    """Until there is a validation, each save also renews `model/`."""


@dataclass(frozen=True)
class OptimizerSettings:
    name: Literal["muon", "adamw", "radam"] = "muon"
    """Muon is for the blocks' matrices, with Adam for the rest. `radam` is RectifiedAdam."""
    lr: Positive | None = None
    """Of the blocks' matrices. `embedding_lr` and `head_lr` move with it."""
    device_lr: Positive | None = None
    """Times the number of ranks, where `lr` is unset."""
    embedding_lr: Positive | None = None
    """Of an untied embedding."""
    head_lr: Positive | None = None
    """Of the output layer, gains and biases, and of the embeddings of a tied model."""
    sparse_embedding_lr: Positive | None = None
    """Row-wise Adagrad's. `lr` does not move it."""
    sparse_head_lr: Positive | None = None
    """The same for the output layer."""
    momentum: BelowOne = 0.9
    """Muon's."""
    betas: Betas | None = None
    """Adam's."""
    eps: Positive = 1e-8
    """Adam's and Adagrad's."""
    weight_decay: NonNegative | None = None
    """Of the blocks' matrices."""
    table_decay: Share | None = None
    """The share that a step at the peak rate takes off the embeddings and the output layer."""


@dataclass(frozen=True)
class ScheduleSettings:
    name: Literal["wsd", "cosine", "linear", "constant", "token_cosine", "ramp", "radam"] = "wsd"
    """What the rate does after the warm-up."""
    unit: Literal["run", "steps", "epochs", "tokens"] | None = None
    """Of the next three. Unset, that of the schedule."""
    warmup: NonNegative | None = None
    """How long the rate rises."""
    length: Positive | None = None
    """Where the floor is reached. Unset, at the end of the run."""
    sustain: NonNegative = 0.0
    """For `ramp`: how long the peak is held."""
    decay: Share = 0.7
    """For `wsd`: the share of the length that decays."""
    factor: Share = 0.8
    """For `ramp`: what is left of the height after each further unit."""
    floor: Share | None = None
    """The lowest rate, over the peak. Unset, that of the schedule."""
    min_lr: NonNegative | None = None
    """The same as a rate, where `floor` is unset."""

    @property
    def units(self) -> str:
        return self.unit or {"token_cosine": "tokens", "ramp": "epochs"}.get(self.name, "run")

    @property
    def lowest(self) -> float:
        if self.floor is None:
            return 0.1 if self.name in ("token_cosine", "ramp") else 0.0
        return self.floor
