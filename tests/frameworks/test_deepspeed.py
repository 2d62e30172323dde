"""Real DeepSpeed, on two CPU ranks."""

import io
import math
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import deepspeed_runs as runs
from accuracy_kit import digest
from accuracy_kit.checkpoints import pickles
from accuracy_kit.checks import findings_of, notes_on
from accuracy_kit.errors import RecordError
from accuracy_kit.readers.registry import open_one
from accuracy_kit.records.schema import AMP_SCALE
from deepspeed_runs import EXACT, NUDGED, STEPS, Case
from program import ROOT, free_port, judge, kit, sets, status_of
from ranks import on_ranks
from versions import needs

pytestmark = pytest.mark.sweep

ON_PATH = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
TWICE = {"gradient_accumulation_steps": 2}
SCALED = {"fp16": {"initial_scale_power": 8}}
RISING = {"fp16": {"initial_scale_power": 8, "loss_scale_window": 1}}
UNCLIPPED = {"gradient_clipping": 0}
WIDE_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}


def zero(**settings):
    return {"zero_optimization": settings, "zero_force_ds_cpu_optimizer": False}


ON_CPU = {"device": "cpu"}
OFFLOADED, ALL_OFFLOADED = zero(offload_optimizer=ON_CPU), zero(offload_optimizer=ON_CPU, offload_param=ON_CPU)
STAGES = [f"zero {stage}" for stage in range(4)]
CORRECT = {
    **{name: Case(stage) for stage, name in enumerate(STAGES)},
    "zero 0 bf16": Case(0, "bfloat16", TWICE, runs.tied_and_frozen),
    "zero 1 wide sums": Case(1, "bfloat16", TWICE | WIDE_SUMS, runs.two_groups),
    "zero 2 bf16": Case(2, "bfloat16", TWICE, runs.tied_and_frozen),
    "zero 3 bf16": Case(3, "bfloat16", TWICE | zero(sub_group_size=500), runs.tied_and_frozen),
    "zero 2 fp16": Case(2, "float16", SCALED),
    "zero 3 overflow": Case(3, "float16", SCALED, fault=runs.overflow_in_step_2),
    "zero 2 offloaded": Case(2, "bfloat16", TWICE | OFFLOADED, runs.momentum),
    "zero 3 offloaded": Case(3, "bfloat16", ALL_OFFLOADED),
}
SPECIAL = {
    **{f"ulp {stage}": Case(stage, fault=runs.one_ulp_on_rank_1) for stage in (1, 2, 3)},
    **{f"unclipped {stage}": Case(stage, fault=runs.clipping_off) for stage in range(4)},
    **{f"exact {stage}": Case(stage, profile=EXACT) for stage in range(4)},
    "exact bf16": Case(0, "bfloat16", profile=EXACT),
    "exact wide sums": Case(1, "bfloat16", WIDE_SUMS, profile=EXACT),
    "exact fp16": Case(2, "float16", SCALED | OFFLOADED, fault=runs.overflow_in_step_2, profile=EXACT),
    "never gathered": Case(2, fault=runs.never_gathered),
    "never refreshed": Case(3, "bfloat16", fault=runs.never_refreshed),
    "counted twice": Case(2, fault=runs.norm_summed_twice),
    "overwritten": Case(3, settings=TWICE, fault=runs.accumulation_overwrites),
    "overflow in bf16": Case(2, "bfloat16", fault=runs.overflow_in_step_2),
    "never scaled": Case(0, "float16", SCALED | UNCLIPPED),
    "rising scale": Case(2, "float16", RISING),
    "torch's clipping alone": Case(2, settings=UNCLIPPED, between=runs.clip_by_hand),
    "torch's clipping too": Case(2, between=runs.clip_by_hand),
    "torch's clipping without zero": Case(0, between=runs.clip_by_hand),
    "unknown": Case(3, build=runs.two_groups, fault=runs.another_optimizer_class),
    "unknown ulp": Case(3, build=runs.two_groups, fault=runs.unknown_with_one_ulp),
    # DeepSpeed's own gathering fails on this order of the parameters, so the usual order is the oracle.
    "round robin": Case(2, "bfloat16", UNCLIPPED | zero(round_robin_gradients=True), runs.two_groups),
    "in order": Case(2, "bfloat16", UNCLIPPED, runs.two_groups),
    "stray": Case(2, between=runs.step_another_optimizer),
    "average": Case(3, fault=runs.moving_average),
    "sparse": Case(2, build=runs.two_groups, options={"every": 2, "include": "blocks.1.*"}),
    "float norm": Case(2, profile={"accuracy_mode": True}),
    "float norm unused": Case(2, settings=UNCLIPPED, profile={"accuracy_mode": True}),
    "unknown in accuracy mode": Case(2, fault=runs.another_optimizer_class, profile=EXACT),
}
MORE = {
    "unused 0": Case(0, build=runs.with_an_unused_layer),
    "unused 2": Case(2, build=runs.with_an_unused_layer),
    "unused 3": Case(3, build=runs.with_an_unused_layer),
    "overlapped": Case(2, settings=zero(overlap_comm=True, contiguous_gradients=False, reduce_scatter=False)),
    "elastic": Case(1, settings=zero(elastic_checkpoint=True)),
    "all persistent": Case(3, "bfloat16", zero(stage3_param_persistence_threshold=10**5)),
    "fp16 1": Case(1, "float16", SCALED | TWICE, runs.two_groups),
    "overflow 1": Case(1, "float16", SCALED | OFFLOADED, fault=runs.overflow_in_step_2),
    "fp16 3": Case(3, "float16", SCALED | ALL_OFFLOADED | TWICE, runs.two_groups),
}
# These compile DeepSpeed's C++ first.
COMPILED = {
    "cpu adam 2": Case(2, "bfloat16", OFFLOADED, runs.cpu_adam),
    "cpu adam 3": Case(3, "bfloat16", ALL_OFFLOADED | TWICE, runs.cpu_adam),
    "fused adam 0": Case(0, "bfloat16", build=runs.fused_adam),
    "fused adam 2": Case(2, "bfloat16", build=runs.fused_adam),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    return folder, on_ranks(2, runs.train_all, folder, CORRECT, SPECIAL, STAGES)


@pytest.fixture
def folder(trained):
    return trained[0]


def column(record, kind, step, field="digest"):
    return {row["name"]: row[field] for row in record.of_kind(kind).to_pylist() if row["step"] == step}


def values(record, kind, rank=None):
    return [row["value"] for row in record.of_kind(kind).to_pylist() if row["rank"] == rank]


def saved_digests(path):
    return {row["name"]: row["digest"] for row in open_one(path).tensor_rows.to_pylist()}


def found_in(path):
    return {finding.code: finding.message for finding in findings_of(open_one(path))}


def check_correct(folder, ranks, name):
    """Hold a record and its checkpoint against the unrecorded training, as DeepSpeed's own collectives gather it."""
    record, (_, plain) = open_one(folder / name), ranks[0][name]
    kinds = "input rng compute_weight token_loss loss grad grad_norm clip_coef clipped_grad lr weight optimizer buffer"
    assert record.kinds >= set(kinds.split())
    assert (record.metadata.adapter, record.metadata.steps, record.metadata.unseen) == ("deepspeed", STEPS, [])
    # DeepSpeed may fill in zeros for a layer that is not used, which is rightly noted.
    notes = [note for note in notes_on(record.metadata) if not re.match(r"the gradient of spare\..* is all zero", note)]
    assert (findings_of(record), notes) == ([], [])
    assert (record.metadata.checked["updates"]["weights"] > 0, record.metadata.checked["updates"]["unjudged"]) == (
        True,
        [],
    )
    for rank, results in enumerate(ranks):
        recorded, unrecorded = results[name]
        for key in ("losses", "norms", "state", "collectives"):
            assert recorded[key] == unrecorded[key], key
        assert values(record, "loss", rank) == unrecorded["losses"]
    assert plain["collectives"] > 0
    if any(plain["norms"]):  # without ZeRO the engine does not keep its norm
        assert values(record, "grad_norm") == plain["norms"]

    rows = {(kind, key): bits for kind in ("weight", "optimizer") for key, bits in column(record, kind, STEPS).items()}
    held = column(record, "weight", STEPS) | column(record, "cast_weight", STEPS)
    rows |= {("compute", key): bits for key, bits in held.items()}
    assert {key: rows.get(key) for key in plain["state"]} == plain["state"]
    scale = column(record, "optimizer", STEPS, "value").get(AMP_SCALE, 1.0)
    gradients = {key: digest(gradient.float() / scale) for key, gradient in plain["gradients"].items()}
    assert len(gradients) >= 12
    norm = math.hypot(*(gradient.double().norm() / scale for gradient in plain["gradients"].values()))
    assert values(record, "grad_norm")[-1] == pytest.approx(norm, rel=0.01)
    assert gradients.items() <= column(record, "grad", STEPS).items()
    assert math.hypot(*column(record, "clipped_grad", STEPS, "norm").values()) == pytest.approx(0.1, rel=0.01)

    assert judge(folder / f"{name} saved", folder / name)["verdict"] == "identical"
    assert judge(folder / f"{name} saved", folder / f"{name} saved again")["verdict"] == "identical"
    saved = saved_digests(folder / f"{name} saved")
    for (kind, key), bits in plain["state"].items():
        assert kind != "optimizer" or saved[f"optimizer:{key}"] == bits


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_run_is_silent_unchanged_and_recorded_as_deepspeed_gathers_it(trained, name):
    check_correct(*trained, name)


@pytest.mark.parametrize("cases", [MORE, pytest.param(COMPILED, marks=pytest.mark.long)], ids=["more", "compiled"])
def test_so_are_these(cases, tmp_path):
    ranks = on_ranks(2, runs.train_all, tmp_path, cases, {}, timeout=900)
    for name in cases:
        check_correct(tmp_path, ranks, name)


@pytest.mark.parametrize("kind", ["grad", "weight", "cast_weight", "optimizer"])
def test_the_order_of_the_parameters_in_a_partition_changes_no_row(folder, kind):
    dealt, in_order = (column(open_one(folder / name), kind, STEPS) for name in ("round robin", "in order"))
    assert (dealt, len(dealt) >= 12) == (in_order, True)


@pytest.mark.parametrize("name", STAGES)
def test_every_stage_starts_with_the_rows_of_the_model_alone(folder, name):
    record, alone = open_one(folder / name), open_one(folder / "alone")
    columns = ["kind", "name", "digest", "dtype"]
    ours, theirs = (side.rows.to_pandas().query("step == 0 and kind != 'cast_weight'") for side in (record, alone))
    assert len(ours) > 15
    assert ours[columns].values.tolist() == theirs[columns].values.tolist()
    for kind in ("compute_weight", "input", "token_loss", "loss"):
        assert column(record, kind, 1) == column(alone, kind, 1) != {}
    for kind in ("grad", "clipped_grad", "weight", "optimizer"):
        assert column(record, kind, 1).keys() == column(alone, kind, 1).keys()


@pytest.mark.parametrize("name", STAGES)
def test_every_stage_can_be_blessed_and_repeats(folder, name, tmp_path):
    where = ("--name", "zero", "--baselines", tmp_path)
    assert status_of("bless", folder / name, "--reason", "The first", *where) == 0
    assert status_of("compare", folder / f"{name} again", "--strict", *where) == 0
    assert status_of("compare", folder / f"unclipped {name[-1]}", *where) == 1


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_one_ulp_on_rank_1_is_found_by_name(folder, stage):
    first = judge(folder / f"ulp {stage}", folder / f"zero {stage}")["first"]
    assert (first["step"], first["kind"], first["name"]) == (3, "compute_weight", NUDGED)
    assert f"({NUDGED})" in found_in(folder / f"ulp {stage}")["stale-weights"]


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("unclipped 0", "clipping-off", "took no norm of the gradients at step 1"),
        *((f"unclipped {stage}", "clipping-off", "above clip_grad = 0.1") for stage in (1, 2, 3)),
        ("torch's clipping alone", "clipping-off", "finds no gradient under ZeRO"),
        ("never gathered", "stale-weights", "step 2 ran on compute weights that are not the main weights"),
        ("never refreshed", "stale-weights", "step 2 ran on the old compute weights"),
        ("counted twice", "norm-miscounted", "counted 2 times"),
        ("overwritten", "gradient-lost", "the shares 0 : 1"),
        ("overflow in bf16", "non-finite", "grad head.weight"),
        ("never scaled", "loss-scale-wrong", "step 1's losses by 1, but divided their gradients by 256"),
    ],
)
def test_each_fault_is_named_with_no_baseline(folder, name, code, words):
    found = found_in(folder / name)
    assert words in found[code]
    # Nothing is gathered here, so the ranks really do hold different weights.
    assert found.keys() - {code} == ({"replicas-differ"} if name == "never gathered" else set())


def test_a_scale_that_is_never_applied_does_shrink_the_gradients(folder):
    record, right = open_one(folder / "never scaled"), open_one(folder / "zero 0")
    expected = column(right, "grad", 1, "norm")["head.weight"]
    assert column(record, "clipped_grad", 1, "norm")["head.weight"] == pytest.approx(expected / 256, rel=0.01)


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("rising scale", "step 2's losses by 256, but divided their gradients by 512"),
        ("torch's clipping too", "finds no gradient under ZeRO"),
        ("torch's clipping without zero", None),
        ("float norm unused", None),
        ("sparse", None),
    ],
)
def test_what_does_little_or_no_harm_is_no_fault(folder, name, note):
    record = open_one(folder / name)
    assert (record.metadata.steps, findings_of(record), record.metadata.unseen) == (STEPS, [], [])
    assert [note in text for text in notes_on(record.metadata)] == [True] * bool(note)


def test_a_skipped_step_counts_and_moves_nothing(folder):
    record = open_one(folder / "zero 3 overflow")
    assert record.skipped_steps.to_pylist() == [2]
    assert column(record, "weight", 1) == column(record, "weight", 2) != column(record, "weight", 3)


def test_the_cadence_and_the_patterns_hold(folder):
    record = open_one(folder / "sparse")
    rows = record.of_kind("grad", "clipped_grad").to_pylist()
    assert {(row["step"], row["name"][:9]) for row in rows} == {(2, "blocks.1.")}
    assert (len(rows), len(values(record, "grad_norm"))) == (12, STEPS)


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("unknown", "framework", "it uses the optimizer ForkedOptimizer"),
        ("stray", "framework", "a SGD stepped outside the DeepSpeed engine"),
        ("average", "copy", "keeps a copy of"),
    ],
)
def test_what_is_not_recorded_is_said_to_be_unseen(folder, name, kind, words):
    record = open_one(folder / name)
    assert (record.metadata.steps, findings_of(record)) == (STEPS, [])
    assert words in {gap["kind"]: gap["reason"] for gap in record.metadata.unseen}[kind]


def test_unknown_insides_still_show_one_ulp(folder):
    first = judge(folder / "unknown ulp", folder / "unknown")["first"]
    assert (first["step"], first["kind"]) == (3, "grad")


@pytest.mark.parametrize(
    ("name", "words"),
    [("float norm", 'a float norm. Set components.norm = "exact"'), ("unknown in accuracy mode", "cannot see or")],
)
def test_accuracy_mode_refuses_a_norm_that_is_not_proven(folder, name, words):
    assert words in (folder / f"{name} refusal").read_text()


@pytest.mark.parametrize("name", [name for name in SPECIAL if name.startswith("exact")])
def test_the_exact_norm_clips_to_the_same_threshold(folder, name):
    record = open_one(folder / name)
    assert (record.metadata.capabilities["reproducible_norm"], findings_of(record)) == (True, [])
    for step in (1, STEPS):
        before, after = (math.hypot(*column(record, kind, step, "norm").values()) for kind in ("grad", "clipped_grad"))
        assert column(record, "grad_norm", step, "value") == {"grad_norm": pytest.approx(before, rel=2e-7)}
        assert before > after == pytest.approx(0.1, rel=1e-4)


def test_with_the_exact_norm_the_stage_changes_no_bit(folder):
    for stage in (2, 3):
        assert judge(folder / f"exact {stage}", folder / "exact 1")["verdict"] == "identical"


# Checkpoints.


@pytest.fixture
def copied(folder, tmp_path):
    """The root of a copy of one stage's checkpoint."""
    return lambda name: shutil.copytree(folder / f"{name} saved", tmp_path / name)


def edit(root, pattern, change):
    """DeepSpeed's classes stay in the file, so the tensors' bytes are changed where they lie."""
    (file,) = root.glob(f"*/{pattern}")
    tensor = change(pickles.load_torch_save(io.BytesIO(file.read_bytes())))
    content, old = file.read_bytes(), tensor.detach().contiguous().view(torch.uint8).numpy().tobytes()
    assert content.count(old) == 1
    file.write_bytes(content.replace(old, bytes([old[0] ^ 1]) + old[1:]))


@pytest.mark.parametrize("name", STAGES[1:])
def test_a_checkpoint_reads_as_deepspeeds_own_converter_has_it(trained, name):
    folder, ranks = trained
    weights = {key: bits for key, bits in saved_digests(folder / f"{name} saved").items() if ":" not in key}
    assert weights == ranks[0][name][0]["converted"]


def test_a_checkpoint_has_the_same_names_in_every_stage(folder):
    names = [set(open_one(folder / f"zero {stage} bf16 saved").rows["name"].to_pylist()) for stage in (2, 3)]
    assert names[0] == names[1] >= {"head.weight", "blocks.0.up.weight", "engine:cursor", "optimizer:head.bias.step"}


@pytest.mark.parametrize(
    ("name", "pattern", "path", "entry"),
    [
        ("zero 2", "*rank_1_*optim*", ["single_partition_of_fp32_groups", 0], "blocks.1.norm.bias"),
        ("zero 3", "*rank_1_*optim*", ["fp32_flat_groups", 0], "embedding.weight"),
        (
            "zero 3",
            "*rank_1_*optim*",
            ["optimizer_state_dict", "state", 0, "exp_avg"],
            "optimizer:embedding.weight.exp_avg",
        ),
        ("zero 3 bf16", "*rank_1_*model*", ["frozen_param_fragments", "blocks.0.up.bias"], "blocks.0.up.bias"),
        ("zero 3", "*rank_1_*model*", ["module", "positions"], "rank1:positions"),
        ("zero 2 bf16", "*model*", ["module", "head.bias"], "module:head.bias"),
        ("zero 0", "*model*", ["module", "head.bias"], "head.bias"),
    ],
)
def test_a_flipped_bit_in_a_checkpoint_is_found_by_name(folder, copied, name, pattern, path, entry):
    def tensor_in(saved):
        for key in ["optimizer_state_dict"] * ("optim" in pattern) + path:
            saved = saved[key]
        return saved

    root = copied(name)
    edit(root, pattern, tensor_in)
    result = judge(root, folder / f"{name} saved")
    assert (result["verdict"], result["first"]["name"]) == ("diverged", entry)
    assert judge(root, folder / name)["passed"] == entry.startswith(("optimizer:", "rank1:"))


def test_reading_runs_nothing_that_a_file_names(copied, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    root = copied("zero 0")
    (file,) = root.glob("*/*model*")
    torch.save(torch.load(file) | {"client": Marker()}, file)
    assert ("head.bias" in saved_digests(root), (tmp_path / "ran").exists()) == (True, False)


def test_a_root_without_latest_needs_a_single_tag(folder, copied):
    root = copied("zero 2")
    (root / "latest").unlink()
    for path in (root, root / "global_step3"):
        assert judge(path, folder / "zero 2 saved")["verdict"] == "identical"
    shutil.copytree(folder / "zero 3 saved" / "global_step3", root / "other")
    with pytest.raises(RecordError, match="2 tags and no file latest"):
        open_one(root)
    (root / "latest").write_text("other")
    assert "the weights are those of other, as latest says" in open_one(root).metadata.notes
    (root / "latest").write_text("../zero 2/other")
    with pytest.raises(RecordError, match="no saved tag"):
        open_one(root)


@pytest.mark.parametrize(
    ("name", "pattern", "damage", "words"),
    [
        ("zero 2", "*rank_1_*optim*", os.unlink, "1 optim_states.pt files, and was saved by 2 ranks"),
        ("zero 2", "*rank_0_*optim*", os.unlink, "lacks the file of rank 0"),
        ("zero 2", "*model*", os.unlink, "no model_states.pt"),
        ("zero 3", "*rank_1_*", os.unlink, "1 model_states.pt files"),
        ("zero 3", "*optim*", os.unlink, "0 optim_states.pt files"),
        ("zero 3", "*rank_1_*optim*", lambda file: os.truncate(file, 2000), "cut short"),
        ("zero 2", "*rank_1_*optim*", lambda file: torch.save({}, file), "damaged, or of a kind that is not known"),
        ("zero 0", "*model*", lambda file: shutil.copy(file, str(file).replace("_00_", "_01_")), "parallelism"),
    ],
)
def test_a_checkpoint_that_is_not_whole_is_refused(copied, name, pattern, damage, words):
    root = copied(name)
    for file in list(root.glob(f"*/{pattern}")):
        damage(file)
    with pytest.raises(RecordError, match=words):
        open_one(root)


def test_files_of_two_saves_are_refused(folder, copied):
    root = copied("zero 2 offloaded")
    shutil.copy(next((folder / "zero 2 bf16 saved").glob("*/*rank_1_*")), root / "global_step3")
    with pytest.raises(RecordError, match="damaged"):
        open_one(root)


def test_a_model_without_its_optimizer_files_is_read_with_a_note(folder, copied):
    root = copied("zero 2 bf16")
    for file in list(root.glob("*/*optim*")):
        file.unlink()
    result = judge(root, folder / "zero 2 bf16")
    assert (result["verdict"], "optim_states.pt are missing" in " ".join(result["notes"])) == ("identical", True)


# Whole commands.


def test_the_trainer_under_the_launcher_is_recorded_with_its_checkpoint(tmp_path):
    command = ["deepspeed", "--num_gpus", 2, "--master_port", free_port(), ROOT / "examples" / "deepspeed_trainer.py"]
    variables = ON_PATH | {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    settings = sets("checkpoint=output/checkpoint-3", "accuracy_mode=true", "components.norm=exact")
    kit("run", *settings, "--", *command, cwd=tmp_path, env=variables)
    run, saved = tmp_path / "runs" / "deepspeed_trainer-1", tmp_path / "output" / "checkpoint-3"
    record = open_one(run)
    assert (record.metadata.adapter, record.metadata.ranks, record.metadata.steps) == ("deepspeed", 2, 3)
    assert (findings_of(record), record.metadata.unseen, notes_on(record.metadata)) == ([], [], [])
    weights = column(record, "weight", 3)
    assert "transformer.h.0.attn.c_attn.weight" in weights.keys() == column(record, "grad", 3).keys()
    assert weights.items() < saved_digests(saved).items()
    logged = re.findall(r"'grad_norm': '([\d.]+)'", (run / "logs" / "command.log").read_text())
    assert {f"{norm:.4g}" for norm in values(record, "grad_norm")} == set(logged)


@pytest.mark.gpu
@needs("deepspeed")
@pytest.mark.parametrize("stage", [2, 3])
def test_on_a_gpu_it_repeats_with_no_finding(stage, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*launcher, ROOT / "examples" / "deepspeed_zero.py", "--stage", stage, "--dtype", "bfloat16"]
    kit("run", "--out", "first", "--", *command, cwd=tmp_path)
    kit("bless", "first", "--reason", "No finding", cwd=tmp_path)
    kit("run", "--check", "--strict", "--", *command, cwd=tmp_path)
    assert "blocks.0.up.weight" in open_one(tmp_path / "first").of_kind("grad")["name"].to_pylist()
