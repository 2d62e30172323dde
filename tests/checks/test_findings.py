"""Findings from edited numbers. tests/reference/test_faults.py gets them from real faults."""

import pytest

from accuracy_kit.checks import findings_of
from accuracy_kit.reports.comparison import describe
from accuracy_kit.verdicts import compare
from program import find, variant


def scale_gradients(rows):
    for row in rows:
        if row["kind"] in ("grad", "grad_norm"):
            columns = ("norm", "max_abs") if row["kind"] == "grad" else ("value",)
            row.update({"digest": row["digest"][::-1]} | {column: 4 * row[column] for column in columns})


def split_replicas(rows):
    row = find(rows, 3, "optimizer")
    row.update(rank=0, replica=True)
    rows.append(row | {"rank": 1, "digest": "0"})


@pytest.mark.parametrize(
    ("change", "code", "phrase"),
    [
        (lambda rows: find(rows, 3, "loss").update(non_finite=1), "non-finite", "at step 3"),
        (
            lambda rows: find(rows, 3, "compute_weight").update(digest="0"),
            "stale-weights",
            "not the main weights rounded",
        ),
        (lambda rows: find(rows, 3, "param_norm").update(counted=5), "norm-miscounted", "leaves shards out"),
        (lambda rows: find(rows, 3, "grad_norm").update(value=77.0), "norm-miscounted", "is 77, but"),
        (split_replicas, "replicas-differ", "ranks [0] against ranks [1]"),
    ],
)
def test_one_run_shows_it_and_fails_even_against_itself(baseline, change, code, phrase):
    run = variant(baseline, change=change)
    (finding,) = findings_of(run)
    assert (finding.code, finding.step) == (code, 3)
    assert phrase in finding.message
    assert (compare(run, run).verdict, compare(run, run).passed) == ("identical", False)
    accepted = variant(run, profile=run.metadata.profile | {"allow_findings": [code]})
    assert compare(accepted, accepted).passed


@pytest.mark.parametrize(
    ("change", "code", "phrase"),
    [
        (lambda rows: find(rows, 3, "input").update(digest="0"), "input-differs", "step 3"),
        (lambda rows: find(rows, 3, "lr").update(digest="0", value=0.5), "lr-differs", "0.5"),
        (scale_gradients, "gradient-scaled", "world size, 4"),
    ],
)
def test_two_runs_show_it(baseline, change, code, phrase):
    run = variant(baseline, change=change)
    assert findings_of(run) == []
    (finding,) = compare(run, baseline).findings
    assert finding.code == code
    assert phrase in finding.message


@pytest.mark.parametrize(("threshold", "expected"), [(0, ["clipping-off"]), (100, [])])
def test_a_norm_below_a_higher_threshold_is_not_clipping_off(baseline, threshold, expected):
    profile = baseline.metadata.profile | {"optimizer": {"clip_grad": threshold}}
    run = variant(
        baseline, change=lambda rows: find(rows, 3, "clip_coef").update(digest="0", value=1.0), profile=profile
    )
    assert [finding.code for finding in compare(run, baseline).findings] == expected


@pytest.mark.parametrize("is_reversed", [False, True])
def test_replicas_that_differ_show_their_values(baseline, is_reversed):
    def split(rows):
        row = find(rows, 3, "loss")
        row.update(rank=0, replica=True)
        rows += [row | {"rank": 1, "digest": "0", "value": 0.5}, row | {"rank": 2}]

    sides = [variant(baseline, change=split), baseline][:: -1 if is_reversed else 1]
    result = compare(*sides)
    sections, value = dict(describe(result)), find(baseline.rows.to_pylist(), 3, "loss")["value"]
    split_side, whole_side = ("the reference", "the run") if is_reversed else ("the run", "the reference")
    assert set(sections["First"][1:]) == {
        f"{whole_side}: {value:.9g}",
        f"{split_side}, ranks 0, 2: as in {whole_side}",
        f"{split_side}, rank 1: 0.5",
    }
    assert (len(result.differences), result.verdict, result.tally.paired) == (1, "diverged", len(baseline.rows) + 2)
    assert {result.first_loss["run"], result.first_loss["reference"]} == {0.5, value}
    assert "only in" not in sections["Compared"][0]


def test_replica_rows_never_pass_for_the_one_row(baseline):
    def split(rows):
        find(rows, 3, "loss").update(rank=0, replica=True)

    assert compare(baseline, variant(baseline, change=split)).verdict == "diverged"


def test_an_unexplained_difference_gets_no_cause(baseline):
    run = variant(baseline, change=lambda rows: find(rows, 3, "grad").update(digest="0"))
    assert compare(run, baseline).findings == []


def test_infinities_in_a_mask_are_no_fault(baseline):
    assert findings_of(variant(baseline, change=lambda rows: find(rows, 3, "input").update(non_finite=9))) == []
