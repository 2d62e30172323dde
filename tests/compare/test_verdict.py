import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accuracy_kit.compare.distance import ulps
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError
from accuracy_kit.verdicts import compare
from program import find, variant


def key(row):
    return row["step"], row["kind"], row["name"]


@settings(max_examples=20)
@given(st.data(), st.sampled_from(["digest", "dropped", "renamed"]), st.booleans())
def test_any_one_row_turns_it_red_and_is_named(baseline, data, damage, swap):
    index = data.draw(st.integers(0, len(baseline.rows) - 1))
    original = baseline.rows.slice(index, 1).to_pylist()[0]
    changes = {
        "digest": lambda rows: rows[index].update(digest="0" * 32),
        "dropped": lambda rows: rows[:index] + rows[index + 1 :],
        "renamed": lambda rows: rows[index].update(name="other"),
    }
    sides = (baseline, variant(baseline, change=changes[damage]))
    result = compare(*(sides[::-1] if swap else sides))
    assert (result.verdict, result.passed) == ("diverged", False)
    assert key(original) in [key(difference.row) for difference in result.differences]
    assert len(result.differences) == (2 if damage == "renamed" else 1)


def test_the_order_of_rows_and_their_statistics_do_not_count(baseline):
    def change(rows):
        find(rows, 2, "optimizer").update(norm=1.0, max_abs=1.0)
        return rows[::-1]

    assert compare(variant(baseline, change=change), baseline).passed


def test_first_means_the_order_of_execution(baseline):
    def change(rows):
        for place in [(5, "input"), (4, "weight"), (4, "grad", "embedding.weight"), (4, "grad", "norm.weight")]:
            find(rows, *place).update(digest="0")

    assert key(compare(variant(baseline, change=change), baseline).differences[0].row) == (4, "grad", "norm.weight")


def test_equal_loss_bytes_in_another_shape_differ(baseline):
    reshaped = variant(baseline, change=lambda rows: find(rows, 1, "token_loss").update(shape=[1, 31]))
    assert compare(reshaped, baseline).verdict == "diverged"


@pytest.mark.parametrize("swap", [False, True])
def test_a_doubled_row_gives_no_verdict(baseline, swap):
    sides = (baseline, variant(baseline, change=lambda rows: [*rows, rows[-1]]))
    with pytest.raises(IncomparableError, match="twice"):
        compare(*(sides[::-1] if swap else sides))


def test_a_shorter_run_is_compared_only_when_asked(baseline):
    def cut(rows):
        return [row | {"step": min(row["step"], 4)} for row in rows if row["step"] <= 4 or row["kind"] == "checkpoint"]

    short = variant(baseline, change=cut, steps=4)
    for sides, scope in [((short, baseline), Scope()), ((baseline, short), Scope()), ((short, short), Scope(steps=5))]:
        with pytest.raises(IncomparableError, match="is shorter"):
            compare(*sides, scope)
    result = compare(short, baseline, Scope(steps=4))
    assert (result.passed, result.steps, result.left_out["run"]) == (True, 4, len(baseline.of_kind("checkpoint")))


@pytest.mark.parametrize(
    ("scope", "message"),
    [
        (Scope(only=["los"]), "Did you mean loss"),
        (Scope(only=["loss", "activation"]), "neither record has activation"),
        (Scope(only=["checkpoint"], steps=3), "nothing to compare"),
        (Scope(from_step=11), "nothing to compare"),
        (Scope(require_same=["torhc"]), "Did you mean torch"),
    ],
)
def test_a_scope_that_holds_nothing_gives_no_verdict(baseline, scope, message):
    with pytest.raises(IncomparableError, match=message):
        compare(baseline, baseline, scope)


def test_the_same_commit_means_the_same_uncommitted_changes(baseline):
    edited = variant(baseline, provenance=baseline.metadata.provenance | {"uncommitted": "0" * 32})
    assert compare(edited, edited, Scope(require_same=["commit"])).passed
    with pytest.raises(IncomparableError, match="different uncommitted changes"):
        compare(edited, baseline, Scope(require_same=["commit"]))


def test_rows_of_single_ranks_need_the_same_rank_count(baseline):
    per_rank = variant(
        baseline, change=lambda rows: [row | {"rank": 0} if row["kind"] == "loss" else row for row in rows]
    )
    fewer = variant(per_rank, ranks=2)
    assert compare(per_rank, per_rank).passed
    with pytest.raises(IncomparableError, match="4 and 2 ranks"):
        compare(per_rank, fewer)
    assert compare(per_rank, fewer, Scope(only=["weight"])).passed


@pytest.mark.parametrize(
    ("accuracy", "clip", "proven", "refused"),
    [
        ((True, False), 1.0, False, True),
        ((False, True), 1.0, False, True),
        ((True, False), 1.0, None, True),
        ((True, False), None, False, True),
        ((True, True), 0.0, False, False),
        ((False, False), 1.0, False, False),
    ],
)
def test_accuracy_mode_demands_the_norm_even_when_all_rows_match(baseline, accuracy, clip, proven, refused):
    sound = variant(baseline, profile=baseline.metadata.profile | {"accuracy_mode": accuracy[0]})
    profile = {"accuracy_mode": accuracy[1], "optimizer": {} if clip is None else {"clip_grad": clip}}
    doubtful = variant(baseline, profile=profile, capabilities={} if proven is None else {"reproducible_norm": proven})
    for sides in [(sound, doubtful), (doubtful, sound)]:
        if refused:
            with pytest.raises(IncomparableError, match="reproducible norm"):
                compare(*sides)
        else:
            assert compare(*sides).passed


@pytest.mark.parametrize(
    ("a", "b", "distance"),
    [
        (1.0, 1 + 2**-23, 1),
        (1.0, 2.0, 2**23),
        (0.0, -0.0, 1),
        (-(2**-149), 2**-149, 3),
        (-2.0, -1.0, 2**23),
        (1.0, math.nan, None),
    ],
)
def test_ulps(a, b, distance):
    assert ulps(a, b) == distance


def test_the_initial_state_alone_gives_no_verdict(baseline):
    sparse = variant(
        baseline, change=lambda rows: [row for row in rows if row["kind"] != "weight" or row["step"] in (0, 10)]
    )
    with pytest.raises(IncomparableError, match="initial state"):
        compare(sparse, sparse, Scope(only=["weight"], steps=5))
