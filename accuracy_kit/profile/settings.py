"""The keys of a profile, with their types, ranges and defaults."""

import math
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic_core import PydanticCustomError

from accuracy_kit.errors import ProfileError
from accuracy_kit.records import limits, token_steps
from accuracy_kit.records.kinds import KINDS

if TYPE_CHECKING:
    Kind = str
else:
    Kind = Literal[KINDS]

Count = Annotated[int, Field(ge=1, le=2**20)]
Steps = Annotated[int, Field(ge=1, le=limits.STEPS)]
NonNegative = Annotated[float, Field(ge=0, le=3e38)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Sharding = Literal["none", "zero1", "zero2", "zero3", "hsdp", "hfsdp"]
Gap = Literal["names", "framework", "copy"]
"""What can go unseen, beside the kinds of row."""


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Model(Table):
    layers: Count = 2
    hidden: Count = 48
    heads: Count = 4
    experts: Count = 8
    top_k: Annotated[int, Field(ge=1, le=32)] = 2
    expert_hidden: Count = 40
    tie_embeddings: bool = False
    dtype: Literal["bfloat16", "float32"] = "bfloat16"


class Data(Table):
    path: str | None = None
    sequence_length: Annotated[int, Field(ge=2, le=2**20)] = 32
    global_batch: Count = 12
    micro_batch: Count = 1


class Optimizer(Table):
    name: Literal["native_unfused_adamw"] = "native_unfused_adamw"
    lr: NonNegative = 0.01
    warmup_steps: Annotated[int, Field(ge=0)] = 2
    beta1: Fraction = 0.9
    beta2: Fraction = 0.95
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.1
    clip_grad: NonNegative = 1.0


class Parallel(Table):
    ranks: Annotated[int, Field(ge=1, le=limits.RANKS)] = 1
    tp: Count = 1
    gtp: Count = 1
    ep: Count = 1
    etp: Count = 1
    egtp: Count = 1
    nodes: Count = 1
    sharding: Sharding = "none"
    replicas: Count = 1
    threads: Annotated[int, Field(ge=1, le=1024)] = 1

    @property
    def dp(self) -> int:
        return self.ranks // (self.tp * self.gtp)

    @property
    def edp(self) -> int:
        return self.ranks // (self.etp * self.ep * self.egtp)


class Combine(Table):
    expand: bool = True
    multiple_reduction: bool = False


class Components(Table):
    norm: str = "exact"
    refresh: str = "default"
    combine: str = "default"


class Record(Table):
    every: Steps = 1
    include: list[str] = ["*"]
    exclude: list[str] = []
    per_rank: list[str] = []
    activations: list[str] = []
    sketches: bool = True
    token_steps: Literal["all"] | list[int] = "all"

    @field_validator("token_steps", mode="before")
    @classmethod
    def _check_token_steps(cls, given: object) -> object:
        """pydantic would complain once for each half of the type."""
        if not token_steps.is_choice(given):
            raise PydanticCustomError("token_steps", token_steps.EXPECTED)
        return given


class ReferenceRecord(Record):
    sketches: bool = False


class Common(Table):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    timeout: Annotated[float, Field(gt=0, le=10**6)] = 300
    requires: list[str] = []
    allow_findings: list[str] = []
    allow_unseen: list[Kind | Gap] = []
    require_kinds: list[Kind] = []
    record: Record = Record()


class Resume(Table):
    """Commands for `verify --resume`, in which {command}, {checkpoint} and {step} are filled in."""

    save: list[str] = []
    load: list[str] = []


class CommandComponents(Table):
    norm: Literal["native", "exact"] = "native"


class CommandProfile(Common):
    """The user's own training."""

    command: Annotated[list[str], Field(min_length=1)]
    steps: Steps | None = None
    accuracy_mode: bool = False
    numerics: Literal["portable", "tensor-core", "native"] = "native"
    deterministic: bool = True
    dropout: bool = True
    rollout_lag: Annotated[int, Field(ge=0, le=1024)] = 0
    checkpoint: str | None = None
    first_step: Annotated[int, Field(ge=0, le=limits.STEPS)] = 0
    resume: Resume = Resume()
    components: CommandComponents = CommandComponents()


class Profile(Common):
    """The reference training."""

    steps: Steps = 10
    accuracy_mode: bool = True
    numerics: Literal["portable", "native"] = "portable"
    kernels: Literal["auto", "reference", "numba", "triton"] = "auto"
    resume: str | None = None
    record: ReferenceRecord = ReferenceRecord()
    model: Model = Model()
    data: Data = Data()
    optimizer: Optimizer = Optimizer()
    parallel: Parallel = Parallel()
    combine: Combine = Combine()
    components: Components = Components()

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        model, grid = self.model, self.parallel
        if model.top_k > model.experts:
            raise ProfileError(
                f"model.top_k = {model.top_k} is more than model.experts = {model.experts}. "
                "Lower the first or raise the second."
            )
        if grid.replicas > 1 and grid.sharding not in ("hsdp", "hfsdp"):
            raise ProfileError(
                f"parallel.replicas = {grid.replicas} needs an outer axis, and sharding = {grid.sharding!r} "
                "has none. Set parallel.sharding to hsdp or hfsdp, or parallel.replicas to 1."
            )
        _divides("parallel.ranks", grid.ranks, tp=grid.tp, gtp=grid.gtp)
        _divides("parallel.ranks", grid.ranks, etp=grid.etp, ep=grid.ep, egtp=grid.egtp)
        _divides(f"dp = ranks / (tp x gtp) = {grid.ranks} / ({grid.tp} x {grid.gtp})", grid.dp, replicas=grid.replicas)
        _divides("parallel.ep", grid.ep, nodes=grid.nodes)
        _divides("model.hidden", model.hidden, heads=model.heads)
        _divides("model.heads", model.heads, tp=grid.tp)
        _divides("model.experts", model.experts, ep=grid.ep)
        _divides("model.expert_hidden", model.expert_hidden, etp=grid.etp)
        return self


def _divides(label: str, total: int, **factors: int) -> None:
    product = math.prod(factors.values())
    if total % product:
        names, values = " x ".join(factors), " x ".join(map(str, factors.values()))
        arithmetic = f"{values} = {product}" if len(factors) > 1 else values
        divisors = ", ".join(str(divisor) for divisor in range(1, total + 1) if total % divisor == 0)
        raise ProfileError(
            f"impossible layout: {label} = {total} does not divide by {names} = {arithmetic}. "
            f"Make it a multiple of {product}, or make {names} one of {divisors}."
        )
