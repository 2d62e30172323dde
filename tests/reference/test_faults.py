"""Real faults on real ranks, found from the numbers alone; and settings that must reach the optimizer."""

import numpy as np
import pytest

from accuracy_kit.checks import findings_of
from accuracy_kit.compare.scope import Scope
from accuracy_kit.launch.protocol import FAULTS
from accuracy_kit.profile import files
from accuracy_kit.records import store
from accuracy_kit.verdicts import compare
from program import variant
from training import job_of, train

pytestmark = pytest.mark.sweep

# profile, fault: the first difference, the finding, and whether one run alone shows it
CASES = {
    ("smoke", "stale-weights"): ((2, "compute_weight"), "stale-weights", True),
    ("hfsdp", "stale-weights"): ((2, "compute_weight"), "stale-weights", True),
    ("smoke", "combine-row-by-node"): ((1, "grad"), "router-gradient", False),
    ("smoke", "clip-disabled"): ((1, "clip_coef"), "clipping-off", True),
    ("smoke", "norm-counts-replicas"): ((1, "grad_norm"), "norm-miscounted", True),
    ("gtp", "norm-counts-replicas"): ((1, "grad_norm"), "norm-miscounted", True),
    ("gtp", "norm-drops-shards"): ((1, "grad_norm"), "norm-miscounted", True),
    ("gtp", "norm-skips-expert-gtp"): ((1, "grad_norm"), "norm-miscounted", True),
}
THRESHOLDS = [(threshold, mode) for threshold in (0, 0.25, 1) for mode in ("true", "false")]


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    def job(*arguments, **options):
        return job_of(tmp_path_factory.mktemp("run"), *arguments, **options)

    jobs = {(name, fault): job(name, "steps=2", inject=fault) for name, fault in CASES}
    for threshold, mode in THRESHOLDS:
        jobs[threshold, mode] = job("smoke", "steps=1", f"optimizer.clip_grad={threshold}", f"accuracy_mode={mode}")
    jobs["float norm"] = job("smoke", "steps=1", "components.norm=torch", "optimizer.clip_grad=0")
    jobs["exploding"] = job("smoke", "steps=3", "optimizer.lr=1e38")
    return train(jobs)


def test_every_fault_is_covered():
    assert {fault for _, fault in CASES} | {"unordered-refresh"} == set(FAULTS)


@pytest.mark.parametrize(("name", "fault"), CASES)
def test_a_fault_is_found_and_named(records, name, fault):
    place, code, alone = CASES[name, fault]
    run = variant(records[name, fault], injected=None)
    result = compare(run, store.read(files.BASELINES / name / "portable.parquet"), Scope(steps=2))
    first = result.differences[0].row
    assert ((first["step"], first["kind"]), result.findings[0].code) == (place, code)
    assert [finding.code for finding in findings_of(run)][:1] == ([code] if alone else [])


def test_ranks_that_disagree_on_the_norm_get_a_row_each(records):
    run = records["gtp", "norm-skips-expert-gtp"]
    assert run.of_kind("grad_norm")["rank"].to_pylist() == [0, 1, 2, 3] * 2
    assert "replicas-differ" in [finding.code for finding in findings_of(run)]


@pytest.mark.parametrize(("threshold", "mode"), THRESHOLDS)
def test_the_threshold_reaches_the_optimizer_unchanged(records, threshold, mode):
    record = records[threshold, mode]
    norm, coefficient = (np.float32(record.of_kind(kind)["value"][0].as_py()) for kind in ("grad_norm", "clip_coef"))
    assert norm > 1
    assert coefficient == (np.float32(threshold) / (norm + np.float32(1e-6)) if threshold else 1)
    received = np.linalg.norm(record.of_kind("clipped_grad")["norm"].to_numpy())
    assert received == pytest.approx(threshold or norm, rel=1e-5)
    assert findings_of(record) == []
    assert (record.metadata.checked["updates"]["optimizers"], record.metadata.checked["updates"]["unjudged"]) == (
        ["UnfusedAdamW"],
        [],
    )


def test_a_float_norm_is_allowed_when_nothing_clips(records):
    record = records["float norm"]
    assert record.metadata.capabilities == {"reproducible_norm": False}
    assert compare(record, records[0, "true"], Scope(only=["weight"])).passed


def test_a_run_that_blows_up_finishes_with_that_finding_alone(records):
    assert [finding.code for finding in findings_of(records["exploding"])] == ["non-finite"]
