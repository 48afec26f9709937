"""The settings of training. A value of None is left to the planner."""

from dataclasses import dataclass
from typing import Literal

from lmkiln.config.ranges import (
    BatchSize,
    Devices,
    Epochs,
    Epsilon,
    Minutes,
    Seed,
    Shots,
    Timeout,
    TokenCount,
    WeightDecay,
)
from lmkiln.config.values import (
    BelowOne,
    Betas,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Word,
    setting,
)

DECAYED_ROWS = 8192  # Of a sparse embedding matrix, in one step.
MUON_ROUND = 2**26  # Values that a rank orthogonalises at a time, unless one matrix has more.
MOST_REPLAYED_WEIGHTS = 10**7  # A larger model's step has little Python, and needs its memory.
TIMEOUT = 480.0  # Seconds. With the time that stopping takes, a hang ends within ten minutes.
LEAST_TRAINING = 0.25  # The fraction of --minutes that goes to training, however slow the start.


@dataclass(frozen=True)
class Budget:
    """One of these is set."""

    minutes: Minutes | None = setting(
        None,
        "The budget, in time for the whole command. By default 10, or the recipe's.",
        "minutes",
    )
    steps: Count | None = setting(
        None, "The budget, in optimizer steps. By default it is in minutes.", "steps"
    )
    epochs: Epochs | None = setting(
        None, "The budget, in passes over the data. By default it is in minutes.", "epochs"
    )
    tokens: TokenCount | None = setting(
        None, "The budget, in training tokens. By default it is in minutes.", "tokens"
    )


@dataclass(frozen=True)
class TrainSettings:
    batch_size: BatchSize | None = setting(
        None, "Sequences a step, over all ranks. By default it suits the budget.", "batch_size"
    )
    device_batch: BatchSize | None = setting(None, "Sequences a rank, if `batch_size` is unset.")
    micro_batch: BatchSize | None = setting(
        None, "Sequences a forward pass. It does not change the gradient. By default what fits."
    )
    validations: Count | None = setting(
        None, "How many validations the run has. They are evenly spaced, with the last at the end."
    )
    patience: Natural | None = setting(
        None,
        "Stop after this many validations with no new lowest loss; 0 never stops. By default 0, "
        "and 5 for `finetune`.",
    )
    clip: NonNegative = setting(1.0, "The largest gradient norm; 0 turns clipping off.")
    seed: Seed = setting(
        0, "Decides the initial weights, the order of examples and dropout.", "seed"
    )
    incremental: bool = setting(
        True,
        "With `--from RUN`, train on the documents that it has not had, if it has had some.",
        "incremental",
    )
    replay: BelowOne = setting(
        0.25, "In such a run, the fraction of each batch that is of the old documents.", "replay"
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = setting(
        "auto", "`auto` takes `cuda`, else `mps`, else `cpu`.", "device"
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto",
        "Of matmuls. `auto` takes `bf16` where the hardware has it, `fp16` on older GPUs, else "
        "`fp32`.",
        "precision",
    )
    compile: bool | None = setting(
        None, "Use `torch.compile`, in place of the CPU kernels. It needs a C++ compiler."
    )
    devices: Devices | None = setting(
        None, "Processes to start: one on each GPU, or else on the CPU. By default 1.", "devices"
    )
    shard: bool | None = setting(
        None, "Use FSDP2 instead of DDP. By default if the model would not fit otherwise."
    )
    shard_size: Devices | None = setting(
        None,
        "With `shard`, how many ranks hold one copy of the model between them. By default the "
        "fewest machines that it fits on.",
    )
    activation_checkpointing: bool | Fraction | None = setting(
        None,
        "Recompute the blocks, or this fraction of them, in the backward pass, to save memory. By "
        "default as few as lets the run fit.",
    )
    timeout: Timeout = setting(
        TIMEOUT, "Seconds for which one of several ranks may make no progress, before all stop."
    )
    wandb: str | None = setting(
        None, "A Weights & Biases project to log to, given `pip install wandb`. By default none."
    )


@dataclass(frozen=True)
class EvalSettings:
    data: tuple[Word, ...] = setting(
        (),
        "Files to score during the run, as `eval` would. The report draws their scores. By default "
        "none.",
        "eval",
        consume_multiple=1,
    )
    times: Count = setting(
        5, "How often they are scored after the start: evenly spaced, with the last at the end."
    )
    shots: Shots = setting(0, "The solved questions that come before each of their questions.")


@dataclass(frozen=True)
class CheckpointSettings:
    every: Count | None = setting(
        None, "Steps between checkpoints. By default they go by the clock.", "save_every"
    )
    keep: Count = setting(
        2, "How many of the newest to keep, besides the best and the last before the decay."
    )
    keep_periodic: bool = setting(False, "Also keep all those that `every` asks for.")
    every_epoch: bool = setting(False, "Also validate, save and keep one after each epoch.")
    background: bool = setting(True, "Keep training while a checkpoint is written.")
    with_model: bool = setting(False, "Until there is a validation, also write `model/` each time.")


@dataclass(frozen=True)
class OptimizerSettings:
    name: Literal["muon", "adamw", "radam"] = setting(
        "muon", "Muon updates the blocks' matrices, and Adam the rest. `radam` is RectifiedAdam."
    )
    lr: Positive | None = setting(
        None,
        "The peak learning rate of the blocks' matrices; the others scale with it. By default 0.02 "
        "to 0.04 for Muon (0.004 for similarity) and about 0.4 / width for AdamW. For a trained "
        "model, a tenth of that for Muon; for AdamW 0.06 / width, or with LoRA 0.04 / √width.",
        "lr",
    )
    device_lr: Positive | None = setting(
        None, "If `lr` is unset, it is this times the number of ranks."
    )
    embedding_lr: Positive | None = setting(
        None, "The learning rate of an untied embedding matrix."
    )
    head_lr: Positive | None = setting(
        None, "The learning rate of the LM head, gains and biases, and of tied embeddings."
    )
    sparse_embedding_lr: Positive | None = setting(
        None, "Row-wise Adagrad's, for a sparse embedding matrix. It does not scale with `lr`."
    )
    sparse_head_lr: Positive | None = setting(None, "Row-wise Adagrad's, for a sparse LM head.")
    momentum: BelowOne = setting(0.9, "Muon's momentum.")
    betas: Betas | None = setting(None, "Adam's betas.")
    eps: Epsilon = setting(1e-8, "Adam's and Adagrad's epsilon.")
    weight_decay: WeightDecay | None = setting(None, "The weight decay of the blocks' matrices.")
    table_decay: Fraction | None = setting(
        None, "The fraction that a step at the peak takes off the embeddings and the LM head."
    )


@dataclass(frozen=True)
class ScheduleSettings:
    name: Literal["wsd", "cosine", "linear", "constant", "token_cosine", "ramp", "radam"] = setting(
        "wsd", "What the learning rate does after the warm-up. `wsd` is warm-up, stable, decay."
    )
    unit: Literal["run", "steps", "epochs", "tokens"] | None = setting(
        None, "The unit of `warmup`, `length` and `sustain`. By default the schedule's own."
    )
    warmup: NonNegative | None = setting(None, "How long the learning rate rises.")
    length: Positive | None = setting(
        None, "When the floor is reached. By default at the end of the run."
    )
    sustain: NonNegative = setting(0.0, "For `ramp`: how long the peak is held.")
    decay: Fraction = setting(0.7, "For `wsd`: the fraction of the length that decays.")
    factor: Fraction = setting(0.8, "For `ramp`: the decay factor for each further unit.")
    floor: Fraction | None = setting(
        None, "The lowest learning rate, as a fraction of the peak. By default the schedule's own."
    )
    min_lr: NonNegative | None = setting(None, "The lowest learning rate, if `floor` is unset.")

    @property
    def units(self) -> str:
        return self.unit or {"token_cosine": "tokens", "ramp": "epochs"}.get(self.name, "run")

    @property
    def lowest(self) -> float:
        if self.floor is None:
            return 0.1 if self.name in ("token_cosine", "ramp") else 0.0
        return self.floor
