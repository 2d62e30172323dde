"""Every layout gives the record of one rank."""

import random

import pytest

import sweeps
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError, ProfileError
from accuracy_kit.profile import files
from accuracy_kit.records import store
from accuracy_kit.verdicts import compare
from program import kit, sets
from training import job_of, profile_of, train

WHOLE, SAVED = "micro_batch=3", "ranks=4 tp=2 gtp=2 micro_batch=3"
ALL_AT_ONCE = "ranks=8 tp=2 gtp=2 ep=2 nodes=2 etp=2 sharding=hfsdp replicas=2 micro_batch=2"
# Between them, these have every way to cut and to shard.
MIXED = [
    WHOLE,
    SAVED,
    "ranks=3 sharding=zero1",
    "ranks=4 ep=4 nodes=2 sharding=zero2 micro_batch=3",
    "ranks=4 ep=2 etp=2 sharding=zero3 micro_batch=3",
    "ranks=4 sharding=hsdp replicas=2 micro_batch=3",
    "ranks=4 tp=4 etp=4 micro_batch=3",  # one TP peer gets no sequence
    "ranks=5 gtp=5 egtp=5 micro_batch=2",  # G peers that hold only padding, and empty micro-batches
]
APART = [
    "ranks=2",
    "ranks=3",
    "ranks=4",
    "ranks=4 tp=2 gtp=2",
    "ranks=4 gtp=2 ep=2 egtp=2",
    "ranks=4 ep=4 nodes=2",
    "ranks=4 ep=2 etp=2",
    *(f"ranks=4 sharding={sharding}" for sharding in ("zero1", "zero2", "zero3")),
    *(f"ranks=4 sharding={sharding} replicas=2" for sharding in ("hsdp", "hfsdp")),
]


def assignments(layout):
    return [f"{'data' if word.startswith('micro') else 'parallel'}.{word}" for word in layout.split()]


def drawn(count, seed):
    source = random.Random(seed)
    while count:
        ranks = source.choice([3, 4, 6])
        sizes = {key: source.choice([1, 1, 2, 3, 4]) for key in ("tp", "gtp", "ep", "etp", "egtp", "nodes", "replicas")}
        sharding = source.choice(["none", "zero1", "zero2", "zero3", "hsdp", "hfsdp"])
        settings = {"ranks": ranks, **sizes, "sharding": sharding, "micro_batch": source.choice([2, 3, 5, 12])}
        layout = " ".join(f"{key}={value}" for key, value in settings.items())
        try:
            profile_of("invariant", *assignments(layout))
        except ProfileError:
            continue
        if sum(size > 1 for size in sizes.values()) >= 2:
            count -= 1
            yield layout


LAYOUTS = MIXED, [*APART, ALL_AT_ONCE, *drawn(5, seed=0)]
# BF16's rounding hides most differences in the last bits of a sum.
IN_FP32 = [ALL_AT_ONCE], [*APART[1:7], APART[-1], WHOLE, *MIXED[-2:], *drawn(4, seed=1)]


@pytest.fixture(scope="module")
def records(request, tmp_path_factory):
    def job(layout, *more):
        return job_of(tmp_path_factory.mktemp("run"), "invariant", *assignments(layout), *more)

    jobs = {layout: job(layout, "steps=2") for layout in [WHOLE, *sweeps.needed(request, *LAYOUTS)]}
    for layout in ["ranks=1", *sweeps.needed(request, *IN_FP32)]:
        jobs[layout, "fp32"] = job(layout, "steps=2", "model.dtype=float32")
    if SAVED not in jobs:
        return train(jobs)
    saved = jobs[SAVED].out / "checkpoint"
    jobs["resumed"] = job("ranks=6 gtp=3 ep=2 sharding=hfsdp replicas=2 micro_batch=2", f"resume={saved}", "steps=4")
    jobs["native"] = job("ranks=1 micro_batch=12", "steps=1", "numerics=native", "model.dtype=float32")
    jobs["native, cut"] = job("ranks=3 micro_batch=4", "steps=1", "numerics=native", "model.dtype=float32")
    return train(jobs)


@pytest.fixture(scope="module")
def one_rank():
    return store.read(files.BASELINES / "invariant" / "portable.parquet")


@pytest.mark.parametrize("layout", sweeps.cases(LAYOUTS[0], long=LAYOUTS[1]))
def test_a_layout_matches_the_one_baseline(records, one_rank, layout):
    assert compare(records[layout], one_rank, Scope(steps=2)).passed
    assert compare(records[layout], records[WHOLE]).passed  # with the checkpoints


@pytest.mark.parametrize("layout", sweeps.cases(IN_FP32[0], long=IN_FP32[1]))
def test_layouts_agree_in_fp32(records, layout):
    assert compare(records[layout, "fp32"], records["ranks=1", "fp32"]).passed


def test_native_numerics_do_depend_on_the_layout(records):
    assert compare(records["native, cut"], records["native"]).verdict == "diverged"


def test_a_checkpoint_resumes_in_another_layout(records, one_rank):
    with pytest.raises(IncomparableError, match="--from-step 3"):
        compare(records["resumed"], one_rank, Scope(steps=4))
    result = compare(records["resumed"], one_rank, Scope(from_step=3, steps=4))
    assert (result.passed, result.steps) == (True, 2)


def test_a_checkpoint_of_another_model_is_refused(records, tmp_path):
    run = records[SAVED].path.parent
    assert (
        "the model needs"
        in kit("run", "invariant", *sets(f"resume={run}", "model.hidden=32"), cwd=tmp_path, expect=2).stderr
    )


@pytest.mark.gpu
def test_a_layout_on_a_gpu(tmp_path):
    layout = assignments("ranks=4 tp=2 gtp=2 ep=2 etp=2 sharding=zero3 micro_batch=3")
    assert "IDENTICAL" in kit("run", "invariant", "--check", "--device", "cuda", *sets(*layout), cwd=tmp_path).stdout
