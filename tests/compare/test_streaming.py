"""Large runs are compared a few steps at a time, with the result that the whole would give."""

import pyarrow.parquet as pq
import pytest

from accuracy_kit.baselines import check
from accuracy_kit.compare.scope import Scope, Tolerance
from accuracy_kit.errors import RecordError
from accuracy_kit.records import large, store
from accuracy_kit.reports.comparison import as_json, sections_of
from accuracy_kit.verdicts import compare
from program import find, variant


def drift(rows):
    for row in rows:
        if (row["step"], row["kind"]) >= (4, "weight") or (row["step"], row["kind"]) == (7, "loss"):
            row["digest"] = row["digest"][::-1]


def stale(rows):
    find(rows, 6, "compute_weight")["digest"] = find(rows, 5, "compute_weight")["digest"]


def stuck(rows):
    first = find(rows, 0, "weight")
    rows = [row for row in rows if row["kind"] not in ("cast_weight", "compute_weight")]
    return [row | {"digest": "0"} if (row["kind"], row["name"]) == ("weight", first["name"]) else row for row in rows]


def gaps(rows):
    find(rows, 9, "grad")["non_finite"] = 1
    return [row for row in rows if row["step"] != 3 and (row["step"], row["kind"]) != (10, "lr")]


SCOPES = [
    Scope(),
    Scope(steps=8, from_step=5),
    Scope(only=["loss"], tolerance=Tolerance(1e-3)),
    Scope(ignore=["layers.*"]),
]


@pytest.mark.parametrize("change", [lambda rows: None, drift, stale, stuck, gaps])
def test_it_gives_what_the_whole_gives(change, baseline, tmp_path, monkeypatch):
    sides = []
    for name, edit, group in (("run", change, 700), ("reference", None, 1500)):
        monkeypatch.setattr(store, "_GROUP_ROWS", group)
        sides.append(variant(baseline, tmp_path / name, edit))
    monkeypatch.setattr(large, "ROWS", 0)
    for scope in SCOPES:
        for run, reference in (sides, sides[::-1]):
            streamed = check.Check(scope=scope)(run.path, reference.path)
            whole = compare(run, reference, scope)
            assert streamed.run.is_unread
            assert (as_json(streamed), sections_of(streamed)) == (as_json(whole), sections_of(whole))


def test_an_edit_beyond_the_steps_asked_for_still_breaks_the_seal(baseline, tmp_path, monkeypatch):
    monkeypatch.setattr(large, "ROWS", 0)
    table = pq.read_table(baseline.path)
    pq.write_table(table.slice(0, len(table) - 1), tmp_path / "cut", row_group_size=500)
    with pytest.raises(RecordError, match="seal"):
        check.Check(scope=Scope(steps=1))(tmp_path / "cut", baseline.path)
