"""A checkpoint as a source: the state of one moment, whose tensors' data may still be at hand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pyarrow as pa
import pyarrow.compute as pc

from accuracy_kit.records.schema import PLAIN, SCHEMA, Record, typed

if TYPE_CHECKING:
    from accuracy_kit.checkpoints.differences import HeldTensor


@dataclass(frozen=True)
class Files:
    """What the format says about how the tensors were saved. A run that recorded a checkpoint has this too."""

    is_folder: bool = False
    """Whether it is a whole folder, so that a file which it lacks was not saved."""
    overridden_by: str | None = None
    """A file beside the shards that loaders take in their place."""
    has_other_pieces: bool = False
    """Whether the ranks' pieces that lie beside consolidated weights are not simply those weights, cut up."""
    has_annotations: bool = False
    """Whether the format of the weights has a header with free text, as safetensors does."""
    has_names: bool = True
    """False for a file that holds one array and no name for it."""
    is_rearranged: bool = False
    """Whether its entries were renamed, split or cleared as its framework means them."""
    has_model_names: bool = True
    """False if the weights are cut up or named otherwise than a run records them."""
    has_compute_weights: bool = False
    """Whether the weights are those that the model computes with, and not the optimizer's main weights."""
    other_state: Sequence[str] = ()
    """Globs for the tensors that lie among the weights and are not the model's."""


@dataclass(frozen=True)
class History:
    """What a checkpoint's log holds of one metric."""

    points: tuple[tuple[Any, Any], ...]
    """Each step with its value."""


@dataclass(frozen=True)
class Checkpoint(Record):
    has_steps: ClassVar[bool] = False
    held: "Mapping[str, HeldTensor]" = field(default_factory=dict)
    """The tensors whose data is at hand, by name. A baseline has none."""
    plain: Mapping[str, Any] = field(default_factory=dict)
    """The entries that are no tensors, by name. They may be secrets, and are never stored."""

    @classmethod
    def of(cls, record: Record) -> Self:
        """Itself, or the checkpoint that a run recorded, which may be empty."""
        return record if isinstance(record, cls) else cls(record.of_kind("checkpoint"), record.metadata, record.path)

    @property
    def files(self) -> Files:
        return typed(Files, self.metadata.details)

    @property
    def tensor_rows(self) -> pa.Table:
        return self.rows.filter(~pc.starts_with(pc.field("dtype"), PLAIN))

    @property
    def plain_rows(self) -> pa.Table:
        return self.rows.filter(pc.starts_with(pc.field("dtype"), PLAIN))

    def renamed(self, rows: pa.Table, names: Mapping[str, str]) -> Self:
        return replace(self, rows=rows, held={names.get(name, name): tensor for name, tensor in self.held.items()})

    def as_end_of(self, run: Record) -> Record:
        """Return the run with these tensors at its last step."""
        own = self.metadata
        details = {key: getattr(self.files, key) for key in ("is_rearranged", "is_folder", "has_other_pieces")}
        metadata = replace(
            run.metadata, companions=own.companions, notes=own.notes, with_nan=own.with_nan, details=details
        )
        return Record(pa.concat_tables([run.rows, at_step(self.tensor_rows, metadata.steps)]), metadata, run.path)


def at_step(rows: pa.Table, step: int) -> pa.Table:
    return rows.set_column(0, SCHEMA.field("step"), pa.repeat(pa.scalar(step, pa.int32()), len(rows)))
