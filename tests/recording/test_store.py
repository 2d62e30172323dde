import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from accuracy_kit.errors import RecordError
from accuracy_kit.records import rows as joining
from accuracy_kit.records import store
from accuracy_kit.records.parts import Piece
from accuracy_kit.records.schema import SCHEMA
from program import SMOKE_BASELINE, find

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
}


@pytest.fixture
def table():
    return pq.read_table(SMOKE_BASELINE)


def reread(table, tmp_path, **options):
    pq.write_table(table, tmp_path / "record.parquet", **options)
    return store.read(tmp_path / "record.parquet")


def test_the_seal_ignores_how_parquet_stores_the_rows(table, baseline, tmp_path):
    assert reread(table, tmp_path, row_group_size=97, compression="snappy").rows.equals(baseline.rows)


@pytest.mark.parametrize("column", SCHEMA.names)
def test_an_edit_in_any_column_breaks_the_seal(table, column, tmp_path):
    rows = table.to_pylist()
    find(rows, 2, "token_loss")[column] = EDITS[column]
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
        (lambda table: with_metadata(table, format_version=2), "format version 2"),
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


def pieces(*boxes):
    return [(rank, Piece("weight", "w", 0, False, "float32", [4, 4], *box, [0, 0])) for rank, box in enumerate(boxes)]


def test_shards_that_tile_the_tensor_make_one_row():
    top, left, right = ([0, 0], [1, 4]), ([1, 0], [3, 1]), ([1, 1], [3, 3])
    assert [row["rank"] for row in joining.join(1, pieces(top, left, right, top))] == [None]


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
        joining.join(1, pieces(*boxes))
