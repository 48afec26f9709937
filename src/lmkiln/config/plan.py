"""A plan: a run's settings with every automatic choice made, and the hardware that it is for."""

from dataclasses import dataclass, field, fields
from typing import Any

from lmkiln.config.recipe import (
    SECTIONS,
    DataSettings,
    EmbeddingSettings,
    GeneralSettings,
    LoRASettings,
    ModelSettings,
    Recipe,
    TaskSettings,
    TokenizerSettings,
    with_settings,
)
from lmkiln.config.training import (
    Budget,
    CheckpointSettings,
    EvalSettings,
    OptimizerSettings,
    ScheduleSettings,
    TrainSettings,
)
from lmkiln.config.values import Fraction

PROGRAM_BYTES = 300 * 2**20  # Of Python and PyTorch's CPU build, in each rank.


@dataclass(frozen=True)
class ProcessLimit:
    """On the memory that one process may allocate, whether or not it touches it."""

    name: str  # The command that sets it.
    size: int
    used: int  # Already.

    @property
    def free(self) -> int:
        return max(0, self.size - self.used)


@dataclass(frozen=True, kw_only=True)
class Hardware:
    device: str  # cpu, cuda or mps.
    precision: str  # Of the matmuls.
    ranks: int = 1
    ranks_a_host: int = 0  # 0 is all.
    threads: int = 2  # Of each rank, on a CPU.
    has_kernels: bool = False  # Whether lmkiln's CPU kernels are in use.
    memory_bytes: int | None = None  # Of one device.
    host_memory_bytes: int | None = None  # Beside CUDA's devices.
    process_limit: ProcessLimit | None = None  # Of each rank, on a CPU.
    nominal_flops: float  # FLOP/s of one GPU or of two cores, estimated without a timer.
    measured_flops: float = 0.0  # FLOP/s of one rank. Only a budget in minutes uses it.
    compiler_obstacle: str | None = None  # Why torch.compile cannot run, if it cannot.
    # Bytes a second from a GPU, to another of its machine and to other machines.
    link_bytes: float = 16e9
    network_bytes: float = 1.5e9

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def host_ranks(self) -> int:
        return min(self.ranks, self.ranks_a_host or self.ranks)

    @property
    def activation_size(self) -> int:
        """In bytes."""
        return 4 if self.precision == "fp32" else 2

    @property
    def nominal_devices(self) -> float:
        """How many of the devices that `nominal_flops` is for."""
        return self.ranks * (self.threads / 2 if self.is_cpu else 1)


@dataclass(frozen=True, kw_only=True)
class TrainPlan(TrainSettings):
    batch_size: int = field()
    micro_batch: int = field()
    validations: int = 0
    compile: bool = False
    shard: bool = False
    activation_checkpointing: bool | Fraction = False

    def shards(self, ranks: int) -> int:
        """Into how many parts each weight is cut, on so many ranks."""
        return min(self.shard_size or ranks, ranks) if self.shard else 1


@dataclass(frozen=True, kw_only=True)
class OptimizerPlan(OptimizerSettings):
    lr: float = field()
    embedding_lr: float = field()
    head_lr: float = field()
    betas: tuple[float, float] = field()
    weight_decay: float = field()
    sparse_embedding_lr: float = 0.0
    sparse_head_lr: float = 0.0
    table_decay: float = 0.0


@dataclass(frozen=True, kw_only=True)
class ModelPlan(ModelSettings):
    config: dict[str, Any] = field(default_factory=dict)  # Empty for a user's own module.
    adaptive_dropout: bool = False


@dataclass(frozen=True, kw_only=True)
class LoRAPlan(LoRASettings):
    rank: int = 0

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True, kw_only=True)
class EmbeddingPlan(EmbeddingSettings):
    sparse: bool = False
    samples: int = 0


# A plan's 0 or {} for these means that there is none, which a recipe says by leaving them unset.
_UNSET_IF_EMPTY = (
    "train.validations",
    "optimizer.sparse_embedding_lr",
    "optimizer.sparse_head_lr",
    "model.config",
    "tables.samples",
)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What is decided once, when a run begins."""

    budget: Budget
    task: TaskSettings
    data: DataSettings
    general: GeneralSettings
    vocab: TokenizerSettings
    model: ModelPlan
    lora: LoRAPlan
    tables: EmbeddingPlan
    train: TrainPlan
    optimizer: OptimizerPlan
    schedule: ScheduleSettings
    checkpoint: CheckpointSettings
    eval: EvalSettings
    steps: int  # An estimate, where the budget is in minutes.
    seconds: float = 0.0  # The whole time, where the budget is in minutes.
    most_steps: int = 0  # Where the budget is in minutes: the run ends after so many. 0 is never.
    validation_rows: int = 0  # The most sequences that a validation scores; 0 is all.
    epoch_steps: int = 0  # Where they had to be counted.
    validation_steps: float = 0.0  # What ending the run should cost, in steps.

    @classmethod
    def of(cls, chosen: Recipe, **numbers: Any) -> "Plan":
        """From a recipe in which every automatic setting has been filled in."""
        kinds = {section.name: section.type for section in fields(cls)}
        kinds["task"] = type(chosen.task)
        sections = {name: _converted(getattr(chosen, name), kinds[name]) for name in SECTIONS}
        return cls(**sections, **numbers)

    def as_recipe(self) -> Recipe:
        """A recipe that gives this plan again."""
        kinds = SECTIONS | {"task": type(self.task)}
        recipe = Recipe(**{name: _converted(getattr(self, name), kinds[name]) for name in SECTIONS})
        unset = {}
        for key in _UNSET_IF_EMPTY:
            section, _, name = key.partition(".")
            unset[key] = getattr(getattr(self, section), name) or None
        return with_settings(recipe, unset)

    @property
    def numbers(self) -> dict[str, Any]:
        """The fields that are not settings, such as `steps`."""
        return {name: value for name, value in vars(self).items() if name not in SECTIONS}

    def with_settings(self, changes: dict[str, Any]) -> "Plan":
        return Plan.of(with_settings(self.as_recipe(), changes), **self.numbers)

    @property
    def ends_early(self) -> bool:
        """Whether its limit of epochs should come before its deadline."""
        return 0 < self.most_steps <= self.steps

    @property
    def horizon(self) -> str:
        return f"{self.seconds} seconds" if self.seconds else f"{self.steps} steps"


def _converted(section: object, kind: Any) -> Any:
    return kind(**{name: value for name, value in vars(section).items() if value is not None})
