"""A checkpoint as a source: the state of one moment, whose tensors' data may still be at hand."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import pyarrow as pa

from accuracy_kit.records.schema import Record, typed
from accuracy_kit.records.tensor_data import Held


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
class Checkpoint(Record):
    has_steps: ClassVar[bool] = False
    held: Mapping[str, Held] = field(default_factory=dict)
    """The tensors whose data is at hand, by name."""
    plain: Mapping[str, Any] = field(default_factory=dict)
    """The entries that are no tensors, by name. They may be secrets, and are never stored."""

    def renamed(self, rows: pa.Table, names: Mapping[str, str]) -> Self:
        held = {names.get(name, name): tensor for name, tensor in self.held.items()}
        return dataclasses.replace(self, rows=rows, held=held)


def files_of(record: Record) -> Files:
    return typed(Files, record.metadata.details)


def held_by(record: Record) -> Mapping[str, Held]:
    return record.held if isinstance(record, Checkpoint) else {}


def plain_of(record: Record) -> Mapping[str, Any]:
    return record.plain if isinstance(record, Checkpoint) else {}
