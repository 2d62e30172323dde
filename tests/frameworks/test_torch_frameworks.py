"""Real FSDP1 and `torch.distributed.pipelining`, on CPU ranks."""

import pytest
import torch

from accuracy_kit.checks import findings_of, notes_on
from accuracy_kit.compare.unseen import unseen_in
from accuracy_kit.readers.registry import open_one
from program import codes, judge, status_of
from ranks import on_ranks
from torch_runs import MICRO_BATCHES, STEPS, alone, fsdp1, pipeline, train_all

pytestmark = pytest.mark.sweep

EXACT = {"accuracy_mode": True, "components": {"norm": "exact"}}
BF16, FP16 = torch.bfloat16, torch.float16
CORRECT = {
    "flat": (fsdp1, {}),
    "orig bf16": (fsdp1, {"orig": True, "precision": BF16, "extra": "no_sync"}),
    "scaler": (fsdp1, {"strategy": "SHARD_GRAD_OP", "precision": FP16, "tied": True}),
    "1f1b": (pipeline, {}),
    "zero bubble": (pipeline, {"schedule": "ZBVZeroBubble"}),
    "parts tied": (pipeline, {"schedule": "GPipe", "cut": "parts", "tied": True}),
}
SPECIAL = {
    "alone": (alone, {"micro_batches": MICRO_BATCHES}),
    "alone tied": (alone, {"tied": True}),
    "ddp": (alone, {"ddp": True}),
    "fsdp1 ulp": (fsdp1, {"fault": "ulp"}),
    "fsdp1 unclipped": (fsdp1, {"fault": "unclipped"}),
    "fsdp1 no clipping": (fsdp1, {"fault": "no clipping"}),
    "fsdp1 local norm": (fsdp1, {"fault": "torch's clipping"}),
    "fsdp1 scaled": (fsdp1, {"fault": "scaled", "precision": FP16}),
    "fsdp1 stale": (fsdp1, {"fault": "evaluated before the update", "strategy": "SHARD_GRAD_OP"}),
    "fsdp1 dropped": (fsdp1, {"fault": "zero_grad", "orig": True}),
    "fsdp1 exact": (fsdp1, {"profile": EXACT}),
    "fsdp1 float norm": (fsdp1, {"profile": {"accuracy_mode": True}}),
    "fsdp1 over tp": (fsdp1, {"extra": "over tp", "fault": "no clipping"}),
    "pipeline ulp": (pipeline, {"fault": "ulp"}),
    "pipeline unclipped": (pipeline, {"fault": "unclipped"}),
    "pipeline no clipping": (pipeline, {"fault": "no clipping"}),
    "pipeline local norm": (pipeline, {"fault": "norm of one stage"}),
    "pipeline untied": (pipeline, {"fault": "untied", "cut": "parts", "tied": True}),
    "pipeline dropped": (pipeline, {"fault": "dropped", "schedule": "InterleavedZeroBubble"}),
    "pipeline exact": (pipeline, {"profile": EXACT, "schedule": "Interleaved1F1B"}),
    "pipeline float norm": (pipeline, {"profile": {"accuracy_mode": True}}),
    "pipeline exact but local": (pipeline, {"profile": EXACT, "fault": "norm of one stage"}),
    "numbered": (pipeline, {"cut": "numbered", "extra": "own rates"}),
    "evaluated": (pipeline, {"extra": "evaluated"}),
}
STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD")
SWEEP = {
    2: {
        **{
            f"{strategy} {orig} {precision}": (fsdp1, {"strategy": strategy, "orig": orig, "precision": precision})
            for strategy in STRATEGIES
            for orig in (False, True)
            for precision in (None, BF16, FP16)
        },
        **{
            f"{extra} {orig}": (fsdp1, {"extra": extra, "orig": orig})
            for extra in ("accumulated", "no_sync", "checkpointed", "prefetch", "ignored", "adafactor")
            for orig in (False, True)
        },
        "frozen": (fsdp1, {"orig": True, "frozen": True, "precision": BF16}),
        "strided": (fsdp1, {"strided": True}),
        "strided orig": (fsdp1, {"strided": True, "orig": True}),
        "orig tied": (fsdp1, {"orig": True, "tied": True}),
        "1-norm": (fsdp1, {"norm_type": 1}),
        **{
            f"{schedule} {cut}": (pipeline, {"schedule": schedule, "cut": cut})
            for schedule in ("GPipe", "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", "DualPipeV")
            for cut in ("pruned", "parts")
        },
        "traced": (pipeline, {"cut": "traced"}),
    },
    4: {
        "full": (fsdp1, {"orig": True}),
        "hybrid": (fsdp1, {"strategy": "HYBRID_SHARD", "precision": BF16}),
        "hybrid zero2": (fsdp1, {"strategy": "_HYBRID_SHARD_ZERO2", "orig": True}),
        "stages of fsdp2": (pipeline, {"data": "fsdp2", "schedule": "Interleaved1F1B"}),
        "stages of ddp": (pipeline, {"data": "ddp"}),
    },
}
# With CORRECT, these have each strategy, precision and schedule at least once.
EACH_ONCE = {
    *("NO_SHARD True None", "accumulated False", "checkpointed True", "ignored False", "frozen", "traced"),
    *("Interleaved1F1B parts", "LoopedBFS pruned", "InterleavedZeroBubble parts", "DualPipeV pruned", *SWEEP[4]),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    return folder, on_ranks(2, train_all, folder, CORRECT, SPECIAL)


@pytest.fixture
def folder(trained):
    return trained[0]


def digests(run, kind, step):
    rows = open_one(run).of_kind(kind).to_pylist()
    return {(row["name"], row["rank"]): row["digest"] for row in rows if row["step"] == step}


def findings(run):
    return {finding.code: finding.message for finding in findings_of(open_one(run))}


def check_correct(folder, results, name, train, options, reference):
    run, record = folder / name, open_one(folder / name)
    assert record.metadata.adapter == train.__name__
    assert (findings(run), notes_on(record.metadata), unseen_in(record)) == ({}, [], [])
    assert (record.metadata.checked["updates"]["weights"] > 0, record.metadata.checked["updates"]["unjudged"]) == (
        True,
        [],
    )
    assert digests(run, "weight", 0) == digests(reference, "weight", 0)
    assert judge(folder / f"{name} again", run)["verdict"] == "identical"
    for recorded, _, unrecorded in (own[name] for own in results):
        assert recorded == unrecorded
    if train is fsdp1:
        assert digests(run, "weight", STEPS) == {(name, None): bits for name, bits in results[0][name][0][1].items()}
    trained = {name for name, _ in digests(run, "weight", 0) if "3.down" in name or not options.get("frozen")}
    for kind in ("compute_weight", "grad", "clipped_grad", *["cast_weight"] * bool(options.get("precision"))):
        assert digests(run, kind, STEPS).keys() == {(name, None) for name in trained}, kind
    assert {"input", "token_loss", "loss", "grad_norm", "clip_coef", "lr", "optimizer"} <= set(record.kinds)


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_training_has_the_model_s_rows_repeats_and_is_not_disturbed(trained, name, tmp_path):
    folder, results = trained
    train, options = CORRECT[name]
    check_correct(folder, results, name, train, options, folder / ("alone tied" if options.get("tied") else "alone"))
    assert status_of("bless", folder / name, "--name", "it", "--reason", "First", "--baselines", tmp_path) == 0


@pytest.mark.parametrize(("ranks", "once"), [(2, True), (4, True), pytest.param(2, False, marks=pytest.mark.long)])
def test_so_has_every_strategy_and_schedule(ranks, once, tmp_path, subtests):
    cases = {name: case for name, case in SWEEP[ranks].items() if (name in EACH_ONCE) == once}
    references = {"alone": (alone, {}), "alone tied": (alone, {"tied": True})}
    results = on_ranks(ranks, train_all, tmp_path, cases, references, timeout=900)
    for name, (train, options) in cases.items():
        with subtests.test(name):
            reference = tmp_path / ("alone tied" if options.get("tied") else "alone")
            check_correct(tmp_path, results, name, train, options, reference)


@pytest.mark.parametrize(("name", "reference"), [("fsdp1 exact", "ddp"), ("pipeline exact", "alone")])
def test_with_the_exact_norm_every_tensor_has_the_bits_of_the_uncut_model(folder, name, reference):
    assert open_one(folder / name).metadata.capabilities["reproducible_norm"]
    for kind in ("compute_weight", "grad", "grad_norm", "clip_coef", "clipped_grad", "weight", "optimizer"):
        assert digests(folder / name, kind, STEPS) == digests(folder / reference, kind, STEPS) != {}, kind


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("fsdp1 float norm", 'Set components.norm = "exact"'),
        ("pipeline float norm", "accuracy mode demands a reproducible norm"),
        ("pipeline exact but local", "the gradients of all stages have the 2-norm"),
    ],
)
def test_a_norm_that_is_not_the_reproducible_one_is_refused(trained, name, reason):
    assert all(reason in own[name] for own in trained[1])


@pytest.mark.parametrize(
    ("name", "reference", "weight"),
    [("fsdp1 ulp", "flat", "layers.1.down.weight"), ("pipeline ulp", "1f1b", "layers.2.down.weight")],
)
def test_one_ulp_on_rank_1_is_found_by_its_weight_s_name(folder, name, reference, weight):
    first = judge(folder / name, folder / reference)["first"]
    assert (first["step"], first["kind"], first["name"]) == (3, "compute_weight", weight)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("fsdp1 unclipped", "clipping-off"),
        ("fsdp1 local norm", "norm-miscounted"),
        ("fsdp1 scaled", "clipped-before-unscaling"),
        ("fsdp1 stale", "stale-weights"),
        ("fsdp1 dropped", "gradient-lost"),
        ("pipeline unclipped", "clipping-off"),
        ("pipeline local norm", "norm-miscounted"),
        ("pipeline untied", "tied-weights-differ"),
        ("pipeline dropped", "gradient-lost"),
    ],
)
def test_a_fault_is_named_from_one_run(folder, name, code):
    assert findings(folder / name).keys() - {"replicas-differ"} == {code}


@pytest.mark.parametrize(("name", "reference"), [("fsdp1 no clipping", "flat"), ("pipeline no clipping", "1f1b")])
def test_clipping_that_was_removed_is_named_against_a_baseline(folder, name, reference):
    assert codes(judge(folder / name, folder / reference)) == ["clipping-off"]


def test_the_sharded_scaler_s_losses_are_unscaled_and_its_skipped_step_counts(folder):
    record = open_one(folder / "scaler")
    assert record.skipped_steps.to_pylist() == [1]
    assert all(1 < loss < 50 for loss in record.of_kind("loss")["value"].to_pylist()[2:])


@pytest.mark.parametrize("name", ["1f1b", "zero bubble"])
def test_a_pipeline_has_only_the_script_s_data_and_each_loss_once(folder, name):
    for kind in ("input", "token_loss", "loss"):
        ours, theirs = (digests(folder / run, kind, 1) for run in (name, "alone"))
        theirs = {name: bits for (name, rank), bits in theirs.items() if rank == 0}
        assert sorted(name for name, _ in ours) == sorted(theirs)
        # Alone, the loop divides each loss by the count of micro-batches.
        assert kind == "loss" or {name: bits for (name, _), bits in ours.items()} == theirs


def test_stages_that_number_their_layers_alike_are_told_apart(folder):
    weights = digests(folder / "numbered", "weight", 0)
    assert {("stage0.0.1.up.weight", None), ("stage1.0.1.up.weight", None), ("0.0.weight", None)} <= weights.keys()
    assert sorted(weights.values()) == sorted(digests(folder / "alone", "weight", 0).values())
    assert ("stage1.0.1.up.weight.exp_avg", None) in digests(folder / "numbered", "optimizer", 1)
    assert findings(folder / "numbered") == {}


def test_a_pipeline_s_evaluation_is_recorded_and_changes_no_other_row(folder):
    record = open_one(folder / "evaluated")
    assert (unseen_in(record), "evaluation" in record.kinds) == ([], True)
    assert judge(folder / "evaluated", folder / "1f1b", only=sorted(record.kinds - {"evaluation"}))["passed"]


def test_insides_that_the_adapter_does_not_know_are_unseen(folder):
    record = open_one(folder / "fsdp1 over tp")
    assert record.metadata.adapter == "torch by rank"
    assert "tensor parallelism" in dict(unseen_in(record))["framework"]
