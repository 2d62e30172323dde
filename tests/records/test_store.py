import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from accuracy_kit import digest
from accuracy_kit.capture.journal import Journal
from accuracy_kit.checks import Panel
from accuracy_kit.errors import RecordError
from accuracy_kit.records import merge, store
from accuracy_kit.records.rows import Box, Join, Numbers, Piece
from accuracy_kit.records.schema import SCHEMAS
from accuracy_kit_kernels.digest import Shard
from program import ROOT, SMOKE_BASELINE, find, variant

EDITS = {
    "step": 9,
    "kind": "lr",
    "name": "x",
    "rank": 0,
    "digest": "0" * 32,
    "value": 0.0,
    "values": [1.0] * 31,
    "dtype": "int8",
    "shape": [30],
    "norm": None,
    "max_abs": 0.5,
    "non_finite": 1,
    "counted": 0,
    "replica": True,
    "sketch": [1.0] * 32,
    "pooled": 1,
    "floor": 1.0,
}


@pytest.fixture
def table():
    return pq.read_table(SMOKE_BASELINE)


def reread(table, tmp_path, **options):
    pq.write_table(table, tmp_path / "record.parquet", **options)
    return store.read(tmp_path / "record.parquet")


def test_the_seal_ignores_how_parquet_stores_the_rows(table, baseline, tmp_path):
    assert reread(table, tmp_path, row_group_size=97, compression="snappy").rows.equals(baseline.rows)


@pytest.mark.parametrize(("version", "column"), [(at, name) for at, it in SCHEMAS.items() for name in it.names])
def test_an_edit_in_any_column_breaks_the_seal(table, version, column, tmp_path):
    path = ROOT / "tests" / "trust" / "format_2" / "calibrated.parquet"
    if version == 2:
        table = pq.read_table(path)
    if version == 3:
        table = pq.read_table(variant(store.read(path), tmp_path / "again").path)
    rows = table.to_pylist()
    assert len(reread(pa.Table.from_pylist(rows, table.schema), tmp_path).rows) == len(rows)
    find(rows, 2, "token_loss" if version == 1 else "grad")[column] = EDITS[column]
    with pytest.raises(RecordError, match="seal"):
        reread(pa.Table.from_pylist(rows, table.schema), tmp_path)


def with_metadata(table, **changes):
    stored = table.schema.metadata
    return table.replace_schema_metadata(
        stored | {b"accuracy_kit": json.dumps(json.loads(stored[b"accuracy_kit"]) | changes)}
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda table: table.slice(0, len(table) - 1), "seal"),
        (lambda table: table.slice(0, 0), "seal"),
        (lambda table: with_metadata(table, injected="x"), "seal"),
        (lambda table: with_metadata(table, format_version=4), "format version 4"),
        (lambda table: table.replace_schema_metadata(None), "lacks accuracy-kit's metadata"),
        (lambda table: table.drop_columns("digest"), "columns"),
    ],
)
def test_damaged_records_are_refused(table, damage, message, tmp_path):
    with pytest.raises(RecordError, match=message):
        reread(damage(table), tmp_path)


@pytest.mark.parametrize("kept", [0, 3, 5000, -1])
def test_cut_files_are_refused(kept, tmp_path):
    (tmp_path / "cut.parquet").write_bytes(SMOKE_BASELINE.read_bytes()[:kept])
    with pytest.raises(RecordError, match="not a readable Parquet"):
        store.read(tmp_path / "cut.parquet")


def joined(*boxes):
    pieces = [Piece(Box("w", "float32", 2, [4, 4], *box), rank) for rank, box in enumerate(boxes)]
    return Join("weight", pieces).columns(1, Numbers(np.zeros((len(boxes), 8), np.int64), np.zeros((len(boxes), 3))))


def test_shards_that_tile_the_tensor_make_one_row():
    top, left, right = ([0, 0], [1, 4]), ([1, 0], [3, 1]), ([1, 1], [3, 3])
    assert joined(top, left, right, top)["rank"] == [None]


@pytest.mark.parametrize(
    "boxes",
    [
        [([0, 0], [3, 4])],
        [([0, 0], [3, 4]), ([2, 0], [2, 4])],
        [([0, 0], [2, 4]), ([1, 0], [2, 4])],
        [([0, 0], [2, 4]), ([0, 0], [4, 2])],
    ],
)
def test_gaps_and_overlaps_are_errors_even_among_zeros(boxes):
    with pytest.raises(RecordError, match="exactly once"):
        joined(*boxes)


def test_a_merge_follows_what_changes_between_steps(tmp_path):
    """It works out which pieces make a row only once, so each step here breaks the pattern of the one before."""
    whole, odd = torch.arange(8.0).view(4, 2), torch.ones(4, 2)
    halves = [Shard(whole[:2], (4, 2), (0, 0)), Shard(whole[2:], (4, 2), (2, 0))]
    plan = [
        ([whole, whole], [(None, whole)]),
        ([whole, odd], [(0, whole), (1, odd)]),
        ([odd, odd], [(None, odd)]),
        (halves, [(None, whole)]),
        ([whole, whole.double()], [(0, whole), (1, whole.double())]),
        ([whole[:1], whole[:1]], [(None, whole[:1])]),
    ]
    header = {"ranks": 2, "first_step": 0, "environment": {}, "provenance": {}, "profile": {}}
    for rank in range(2):
        journal = Journal(tmp_path, rank, header)
        for step, (held, _) in enumerate(plan, 1):
            journal.add_values("loss", "loss", torch.tensor(1.0 + rank * (step == 3)), counted=step)
            journal.add_shards(["weight"], [("w", held[rank] if held is halves else Shard.whole(held[rank]))])
            journal.settle()
            journal.write(step, {"capabilities": {}, "ties": []})
        journal.finish({})
        journal.close()
    record = merge.merge(tmp_path, judge=Panel)
    assert [
        (row["step"], row["rank"], row["digest"], row["norm"], row["max_abs"])
        for row in record.of_kind("weight").to_pylist()
    ] == [
        (step, rank, digest(tensor), pytest.approx(tensor.norm().item()), tensor.max().item())
        for step, (_, expected) in enumerate(plan, 1)
        for rank, tensor in expected
    ]
    assert record.of_kind("loss").select(["rank", "value", "counted"]).to_pydict() == {
        "rank": [None, None, 0, 1, None, None, None],
        "value": [1, 1, 1, 2, 1, 1, 1],
        "counted": [1, 2, 3, 3, 4, 5, 6],
    }
