"""The columns and metadata of a record."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.records import migrate, secrets
from accuracy_kit.records.kinds import KINDS, codes_of

FORMAT_VERSION = 3

PRINTED = "decimal"
"""The dtype of a value that was read from text, and so has no last place to count distances in."""
PLAIN = "python "
"""How the dtype starts for a checkpoint's entry that is no tensor."""

AMP_SKIPPED = "amp.skipped"
"""An `optimizer` row under a gradient scaler. Its value is above 0 if the step was skipped."""

FUSED_HEAD = "fused_head"
"""The name of the tokens' losses where a model returns them and never calls cross_entropy."""
AMP_SCALE = "amp.scale"
"""An `optimizer` row under a gradient scaler: what the step's losses were multiplied by for the backward pass."""

COMPILED_OUTPUT = "compiled.output"
"""It begins the names of the `evaluation` rows that a compiled function gives."""

PORTABLE_NUMERICS = ("portable", "tensor-core")
"""Those whose bits are the same on every machine. Each is its environment's key."""

LOGGED_RATE = "logged"
"""An `lr` row for the rate that a framework's log shows, which may be the next step's."""

SCHEMA = pa.schema(
    [
        pa.field("step", pa.int32(), nullable=False),
        pa.field("kind", pa.string(), nullable=False),
        pa.field("name", pa.string(), nullable=False),
        pa.field("rank", pa.int32()),
        pa.field("digest", pa.string(), nullable=False),
        pa.field("value", pa.float64()),
        pa.field("values", pa.list_(pa.field("element", pa.float32()))),
        pa.field("dtype", pa.string()),
        pa.field("shape", pa.list_(pa.field("element", pa.int64()))),
        pa.field("norm", pa.float64()),
        pa.field("max_abs", pa.float64()),
        pa.field("non_finite", pa.int64()),
        pa.field("counted", pa.int64()),
        pa.field("replica", pa.bool_(), nullable=False),
        pa.field("sketch", pa.list_(pa.field("element", pa.float32()))),
        pa.field("pooled", pa.int64()),
        pa.field("floor", pa.float32()),
    ]
)
SCHEMAS = {1: pa.schema(list(SCHEMA)[: SCHEMA.get_field_index("sketch")]), 2: SCHEMA, FORMAT_VERSION: SCHEMA}
SKETCH = 32
"""How many sums a sketch has."""

Holds = Literal["run", "checkpoint", "curves", "token_losses"]
_Fields = TypeVar("_Fields")
Scan = Callable[[Collection[str]], Iterable[pa.Table]]
"""Goes through all rows of a record in tables of bounded size, which have at least the columns that are named."""


@dataclass(frozen=True)
class Metadata:
    name: str
    """The profile's name, under which baselines are kept."""
    source: str = "run"
    finished: bool = False
    failure: str | None = None
    first_step: int = 0
    """The step of the initial state: 0, or the step that a checkpoint was resumed from."""
    steps: int = 0
    """The last step that every rank finished."""
    ranks: int = 1
    injected: str | None = None
    profile: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    capabilities: dict[str, Any] = field(default_factory=dict)
    ties: list[list[str]] = field(default_factory=list)
    """Groups of names that should be one weight."""
    adapter: str | None = None
    """The adapter that recorded it. Format 1 had none."""
    made_in_format: int = FORMAT_VERSION
    """That of the release that made its rows, whichever wrote the file."""
    later_kinds: list[str] = field(default_factory=list)
    """The kinds of row that this release could not yet record."""
    known_kinds: list[str] = field(default_factory=lambda: list(KINDS))
    """Those of the release that wrote the file, from which a later one tells its own `later_kinds`."""
    unread: list[str] = field(default_factory=list)
    """What this release did not yet read of a checkpoint or a log, as values of `migrate.Unread`."""
    was_stopped: bool = False
    """Whether `steps` ended the script before it was done."""
    unseen: list[dict[str, str]] = field(default_factory=list)
    """What the recorder noticed and could not record, each with a `kind` and a `reason`."""
    nondeterministic: list[str] = field(default_factory=list)
    """The operators that ran although they have no deterministic implementation."""
    seeded_by_kit: list[str] | None = None
    """The generators that were drawn from, and had no seed but ours. None if the release seeded all with `seed`."""
    observations: list[dict[str, Any]] = field(default_factory=list)
    """What the checks found beyond the rows. Each has a `step`, and a finding's `code` or for a note None.

    A check's has its `check`, `sign` and `facts`. An adapter's, and any of an earlier release, has a `message`.
    """
    checked: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By check, what it had to look at, since silence alone proves nothing: what it `tried` or else None, its
    `sensitivity`, and in `unjudged` why it left anything out. Only some checks say so."""
    masks: list[str] = field(default_factory=list)
    """The frozen weights that hold infinities from the start, and no NaN."""
    spares: list[str] = field(default_factory=list)
    """The weights that some ranks train, and of which another holds a copy that it neither runs nor trains."""
    saved_as: list[str] = field(default_factory=list)
    """A hash of the name of each file that was saved, in their order."""
    persistent: list[str] = field(default_factory=list)
    """The buffers that are known to belong in a checkpoint."""
    reruns: int = 0
    """How many runs with rounding-sized noise the rows' floors were measured from. 0 means that there are none."""
    reason: str | None = None
    """Why a baseline was blessed."""
    form: str = "run"
    """The name of the format that the rows were read from. It names a baseline, and decides nothing."""
    holds: Holds = "run"
    description: str = "a run"
    """What messages call the source."""
    details: Any = field(default_factory=dict)
    """What only its reader's feature understands: a dataclass of that feature's or, once stored, its fields."""
    decimals: int | None = None
    """What the source rounded its values to, if it did."""
    micro_batches: int = 1
    """How many of a log's make a step."""
    notes: list[str] = field(default_factory=list)
    """What the reader passed over."""
    companions: dict[str, bool] = field(default_factory=dict)
    """The files beside a checkpoint's weights, and whether each was read. Their rows are named FILE:ENTRY."""
    with_nan: list[str] = field(default_factory=list)
    """A checkpoint's tensors that hold a NaN. The rows count NaNs and infinities together."""
    texts: dict[str, str] = field(default_factory=dict)
    """Those of a checkpoint's texts that are plainly no secret, by name. The rows have only their digests."""

    def __post_init__(self) -> None:
        """All that is stored, loaded or reported of a run passes through here, so this is where secrets stay behind."""
        object.__setattr__(self, "profile", secrets.with_commands(self.profile, secrets.without_secrets))
        if "command" in self.provenance:
            line = secrets.line_without_secrets(str(self.provenance["command"]))
            object.__setattr__(self, "provenance", self.provenance | {"command": line})
        if self.failure:
            object.__setattr__(self, "failure", secrets.without_output(self.failure))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Metadata":
        """Keys that a later release added are passed over."""
        return typed(cls, migrate.with_later_kinds(migrate.metadata(stored)))

    def as_foreign(self, holds: Holds, description: str, details: Any) -> "Metadata":
        """Another tool's file says nothing of its environment, so its form names its baseline."""
        own = replace(self, source=self.form, finished=True, environment={"key": self.form})
        return replace(own, holds=holds, description=description, details=details)

    @property
    def is_run(self) -> bool:
        """Whether the recorder made it from a live training."""
        return self.holds == "run"

    @property
    def was_launched(self) -> bool:
        """By `accuracy-kit run`, so that the profile says how to run it again."""
        return self.is_run and "seed" in self.profile

    @property
    def clip_grad(self) -> float | None:
        """The clipping threshold that was asked for, if the profile or the adapter says."""
        return self.profile.get("optimizer", {}).get("clip_grad", self.capabilities.get("clip_grad"))

    @property
    def clips(self) -> bool | None:
        """Whether gradients were clipped to a norm, if the record says."""
        return self.capabilities.get("clips") if self.clip_grad is None else self.clip_grad != 0


def typed(kind: type[_Fields], stored: Any) -> _Fields:
    """A dataclass from its stored fields, or itself."""
    if isinstance(stored, kind):
        return stored
    names = {item.name for item in fields(kind)}  # type: ignore[arg-type]
    known = stored if isinstance(stored, Mapping) else {}
    return kind(**{name: value for name, value in known.items() if name in names})


@dataclass(frozen=True)
class Record:
    """A run's rows in the order of execution. Features make subclasses for other tools' files."""

    rows: pa.Table
    metadata: Metadata
    path: Path
    is_named_by_user: bool = False
    has_steps: ClassVar[bool] = True
    """False for the state of one moment."""
    knows_its_steps: ClassVar[bool] = True
    """False if they are settled only against the other side."""

    def named(self, name: str | None) -> Self:
        """For the baseline of that name, in place of its profile's."""
        record = copy.copy(self)  # which leaves a large one unread
        if name is not None:
            vars(record).update(metadata=replace(self.metadata, name=name), is_named_by_user=True)
        return record

    def renamed(self, rows: pa.Table, names: Mapping[str, str]) -> Self:
        """With rows whose old names have become new ones."""
        return replace(self, rows=rows)

    def whole(self) -> "Record":
        """With all rows in memory, as one window."""
        return self

    @property
    def flags(self) -> str:
        """Those that a command needs to read the file like this, each after a space."""
        return ""

    def require_blessable(self) -> None:
        """Raise if the source has a flaw of its own that makes it no baseline."""

    @property
    def size(self) -> int:
        """How many rows it has. Unlike `rows`, this and what counts or scans never load a large record."""
        return len(self.rows)

    def scan(self, columns: Collection[str]) -> Iterator[pa.Table]:
        yield self.rows.select([name for name in SCHEMA.names if name in columns])

    def windows(self) -> Iterator["Record"]:
        """The record in parts that fit in memory, and that each hold whole steps."""
        yield self

    @cached_property
    def kind_codes(self) -> np.ndarray:
        return codes_of(self.rows["kind"])

    @cached_property
    def kind_counts(self) -> Counter[str]:
        counts = Counter[str]()
        for rows in self.scan(["kind"]):
            counts.update({entry["values"]: entry["counts"] for entry in rows["kind"].value_counts().to_pylist()})
        return counts

    @cached_property
    def kinds(self) -> set[str]:
        """Those that it has rows of."""
        return self.kind_counts.keys() & KINDS

    @cached_property
    def skipped_steps(self) -> pa.ChunkedArray:
        """Those that AMP's scaler skipped because the gradients overflowed, which is its normal work."""
        marks = self.rows.select(["step", "kind", "name"]).filter(pc.greater(self.rows["value"], 0))
        is_mark = pc.and_(pc.equal(marks["kind"], "optimizer"), pc.starts_with(marks["name"], AMP_SKIPPED))
        return marks.filter(is_mark)["step"]

    def is_of(self, *kinds: str) -> np.ndarray:
        return np.array([*(kind in kinds for kind in KINDS), False])[self.kind_codes]

    def of_kind(self, *kinds: str, columns: Collection[str] = SCHEMA.names) -> pa.Table:
        """With fewer columns it is quicker."""
        return self.rows.select([name for name in SCHEMA.names if name in columns]).filter(self.is_of(*kinds))


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A profile's settings by dotted key."""
    flat = {}
    for key, value in settings.items():
        flat.update(flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat
