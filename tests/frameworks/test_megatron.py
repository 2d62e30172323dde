"""Real Megatron-Core, on CPU ranks."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch

import megatron_runs as runs
import sweeps
from accuracy_kit import digest
from accuracy_kit.capture.adapters.megatron.placement import Cutter, Placement
from accuracy_kit.checks import findings_of
from accuracy_kit.readers.registry import open_one
from megatron_runs import STEPS
from program import judge
from ranks import on_ranks

MOE, SHARDED = "--experts 4", "--distributed-optimizer"
LATE_GATHER = f"{SHARDED} --overlap-param-gather"
LAYOUTS = {
    1: {"one": "", "one again": "", "one moe": MOE, "one sharded": SHARDED, "one fp32": "--dtype float32"},
    2: {
        "fsdp": "--fsdp",  # first, or earlier cases' weights, which stay alive, would be listed as copies
        "dp": "",
        "dp sharded": SHARDED,
        "dp late gather": LATE_GATHER,
        "tp": "--tp 2",
        "pp": "--pp 2",
        "vpp": "--pp 2 --virtual-pp 2",
        "ep": f"--ep 2 {MOE} {SHARDED}",
    },
    4: {"tp pp": f"--tp 2 --pp 2 {SHARDED}", "pp ep": f"--pp 2 --ep 2 {MOE} {SHARDED}"},
}
SPECIAL = {
    1: {
        "stale": ("", runs.never_refreshed),
        "unclipped": ("", runs.clipping_off),
        "float norm": ("", runs.float_norm),
        "float norm unused": ("--clip-grad 0", runs.float_norm),
        "freed": ("", runs.outputs_freed),
        "recomputed": ("", runs.recomputed),
        "own norm": ("", runs.norm_of_its_own),
        "false fork": ("", runs.fork_in_name_only),
        "unknown in accuracy mode": ("", runs.unknown_in_accuracy_mode),
    },
    2: {
        "stale late": (LATE_GATHER, runs.never_gathered),
        "counted twice": ("--tp 2", runs.replicas_in_norm),
        "drift": ("--tp 2", runs.layer_norm_drifts),
        "untied": ("--pp 2", runs.embeddings_not_reduced),
        "ulp": ("--tp 2", runs.one_ulp_on_rank_1),
        "unknown": ("--tp 2", runs.unknown_insides),
        "exact dp": ("", runs.exact_norm),
        "exact sharded": (SHARDED, runs.exact_norm),
        "exact fsdp": ("--fsdp", runs.exact_norm),
        "exact layer-wise": (runs.LAYER_WISE, runs.exact_norm),
        "wrapped": (SHARDED, runs.wrapped_moments),
        "fork": (SHARDED, runs.fork),
        "last layer": ("--pp 2", None, ("include", "*.layers.3.*")),
        "no such layer": ("--pp 2", None, ("include", "*.layers.4.*")),
    },
    4: {"exact mix": (f"--pp 2 --ep 2 {MOE} {SHARDED}", runs.exact_norm)},
}
NAMES = [name for layouts in LAYOUTS.values() for name in layouts]
ALONE = ["one", "one moe"]
"""Every other layout is held against one of these."""
# These put together, or take apart, what the others have.
SWEPT = ["one sharded", "dp", "pp", "tp pp", "pp ep", "exact mix"]
DEFAULT = [name for table in (LAYOUTS, SPECIAL) for cases in table.values() for name in cases if name not in SWEPT]


def split(names):
    return sweeps.cases([name for name in names if name in DEFAULT], [name for name in names if name in SWEPT])


@pytest.fixture(scope="module")
def trained(request, tmp_path_factory):
    folder, results = tmp_path_factory.mktemp("megatron"), {}
    names = [*ALONE, *sweeps.needed(request, DEFAULT, SWEPT)]
    for count in LAYOUTS:
        cases = [{name: case for name, case in table[count].items() if name in names} for table in (LAYOUTS, SPECIAL)]
        if any(cases):
            results[count] = on_ranks(count, runs.train_all, folder, *cases)
    return folder, results


@pytest.fixture
def folder(trained):
    return trained[0]


def digests(record, kind, step):
    rows = record.of_kind(kind).to_pylist()
    return {(row["name"], row["rank"]): row["digest"] for row in rows if row["step"] == step}


def saved_digests(path):
    rows = open_one(path).tensor_rows.to_pylist()
    return {(row["name"], None): row["digest"] for row in rows}


@pytest.mark.parametrize("name", split([name for name in NAMES if name != "one fp32"]))
def test_every_layout_starts_with_the_same_rows(folder, name):
    record = open_one(folder / name)
    is_moe = "moe" in name or "ep" in name
    alone = open_one(folder / ("one moe" if is_moe else "one"))
    rows = [side.rows.to_pandas().query("step == 0")[["kind", "name", "digest", "dtype"]] for side in (record, alone)]
    assert len(rows[0]) > 60
    assert rows[0].values.tolist() == rows[1].values.tolist()
    assert digests(record, "compute_weight", 1) == digests(alone, "cast_weight", 0)


@pytest.mark.parametrize("name", split([name for name in NAMES if name not in ("one fp32", "fsdp")]))
def test_the_last_weights_are_those_of_megatrons_own_checkpoint(folder, name):
    assert digests(open_one(folder / name), "cast_weight", STEPS) == saved_digests(folder / f"{name} saved")
    recorded, on_disk = digests(open_one(folder / name), "saved", STEPS), saved_digests(folder / f"{name} saved")
    assert {rank for _, rank in recorded} == {None}
    assert recorded[key := ("embedding.word_embeddings.weight", None)] == on_disk[key]


@pytest.mark.parametrize("name", split(NAMES))
def test_a_correct_run_has_every_kind_and_no_finding(folder, name):
    record = open_one(folder / name)
    kinds = "input rng compute_weight token_loss loss grad grad_norm clip_coef clipped_grad lr weight optimizer"
    assert record.kinds >= set(kinds.split())
    assert (record.metadata.adapter, record.metadata.unseen, findings_of(record)) == ("megatron", [], [])
    assert record.metadata.checked["updates"]["weights"] >= len(digests(record, "weight", STEPS))
    assert digests(record, "grad", STEPS).keys() == digests(record, "weight", STEPS).keys()
    assert {f"{name}.exp_avg_sq" for name, _ in digests(record, "weight", 1)} < {
        name for name, _ in digests(record, "optimizer", 1)
    }
    assert max(record.of_kind("clip_coef")["value"].to_pylist()) < 1


@pytest.mark.parametrize("name", split(NAMES))
def test_recording_changes_no_bit(trained, name):
    (count,) = (count for count, layouts in LAYOUTS.items() if name in layouts)
    for results in trained[1][count]:
        recorded, plain = results[name]
        assert recorded == plain


def test_the_losses_and_norms_are_those_that_megatron_returned(trained):
    folder, results = trained
    steps = results[1][0]["one"][1][:STEPS]
    record = open_one(folder / "one")
    assert record.of_kind("loss")["value"].to_pylist() == [loss for losses, _ in steps for loss in losses]
    assert record.of_kind("grad_norm")["value"].to_pylist() == [norm for _, norm in steps]
    per_token = torch.tensor(record.of_kind("token_loss")["values"].to_pylist())
    assert per_token.mean(1).tolist() == pytest.approx(record.of_kind("loss")["value"].to_pylist())
    ones = digest(torch.ones(32))
    assert digests(record, "weight", 0)["decoder.layers.3.self_attention.linear_qkv.layer_norm_weight", None] == ones


def test_what_changes_no_arithmetic_is_identical(folder):
    assert judge(folder / "one", folder / "one again")["passed"]
    assert judge(folder / "dp late gather", folder / "dp sharded")["passed"]


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("stale", "stale-weights", "step 2 ran on the old compute weights"),
        ("stale late", "stale-weights", "step 2 ran on compute weights that are not the main weights"),
        ("unclipped", "clipping-off", "above clip_grad = 0.5"),
        ("counted twice", "norm-miscounted", "grad_norm at step 1"),
        ("drift", "replicas-differ", "decoder.layers.0.self_attention.linear_qkv.layer_norm_weight"),
        ("untied", "tied-weights-differ", "embedding.word_embeddings.weight"),
    ],
)
def test_each_fault_is_named_with_no_baseline(folder, name, code, words):
    found = {finding.code: finding.message for finding in findings_of(open_one(folder / name))}
    assert words in found[code]
    # Megatron gathers nothing here, so its ranks really do hold different weights.
    assert found.keys() - {code} == ({"replicas-differ"} if name == "stale late" else set())


def test_one_ulp_on_rank_1_is_found_by_name(folder):
    first = judge(folder / "ulp", folder / "tp")["first"]
    assert (first["step"], first["kind"], first["name"]) == (0, "weight", "decoder.layers.1.mlp.linear_fc1.weight")


def test_unknown_insides_are_said_to_be_unseen(folder):
    record = open_one(folder / "unknown")
    assert (record.metadata.steps, findings_of(record)) == (STEPS, [])
    assert "does not know this release" in {gap["kind"]: gap["reason"] for gap in record.metadata.unseen}["framework"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("float norm", 'it is a float norm. Set components.norm = "exact"'),
        ("false fork", "it has get_reproducible_grad_norm_bins, but"),
        ("unknown in accuracy mode", "cannot see or replace"),
    ],
)
def test_accuracy_mode_refuses_a_norm_that_is_not_proven(folder, name, words):
    assert words in (folder / f"{name} refusal").read_text()


def test_accuracy_mode_needs_no_norm_where_nothing_is_clipped(folder):
    record = open_one(folder / "float norm unused")
    assert (record.metadata.steps, record.metadata.clips, findings_of(record)) == (STEPS, False, [])


@pytest.mark.parametrize(
    "name", split(["exact dp", "exact layer-wise", "exact sharded", "exact fsdp", "exact mix", "fork"])
)
def test_the_exact_norm_clips_to_the_same_threshold(folder, name):
    record = open_one(folder / name)
    assert (record.metadata.capabilities["reproducible_norm"], findings_of(record)) == (True, [])
    rows = record.rows.to_pandas().query("step == 1")
    before, after = (math.hypot(*rows[rows.kind == kind].norm) for kind in ("grad", "clipped_grad"))
    assert rows[rows.kind == "grad_norm"].value.item() == pytest.approx(before, rel=2e-7)
    assert before > after == pytest.approx(0.5, rel=1e-4)


def test_with_the_exact_norm_sharding_the_optimizer_changes_no_bit(folder):
    assert judge(folder / "exact sharded", folder / "exact dp")["passed"]
    assert judge(folder / "fork", folder / "exact dp")["passed"]


def test_recomputation_under_a_direct_call_of_the_engine_changes_no_row(folder):
    assert judge(folder / "recomputed", folder / "freed")["passed"]


def test_the_exact_norm_refuses_an_optimizer_that_joins_its_norms_in_another_way(folder):
    assert "takes its norm in a way of its own" in (folder / "own norm refusal").read_text()


def test_state_in_a_tensor_subclass_is_recorded_by_its_inner_tensors(folder):
    state, plain = (digests(open_one(folder / name), "optimizer", STEPS) for name in ("wrapped", "dp sharded"))
    name = "decoder.layers.0.mlp.linear_fc2.weight"
    assert state[f"{name}.wrapped/a", None] == plain[f"{name}.exp_avg", None]
    assert state[f"{name}.wrapped/b", None] == plain[f"{name}.exp_avg_sq", None]
    assert state.items() > plain.items()


def test_a_pattern_needs_a_match_on_one_stage_only(folder):
    assert {name.split(".")[2] for name, _ in digests(open_one(folder / "last layer"), "weight", STEPS)} == {"3"}
    assert "'*.layers.4.*' matches nothing on any rank" in open_one(folder / "no such layer").metadata.failure


@pytest.mark.parametrize(("rows", "tp", "peers"), [(5, 1, 4), (7, 2, 2), (3, 2, 4), (8, 2, 2)])
def test_gtp_padding_is_no_part_of_the_tensor(rows, tp, peers):
    """GTP itself needs Transformer Engine, so these are shards as it describes them: each TP part padded and cut."""
    whole, held = torch.randn(tp * rows, 3), -(-rows // peers)
    found = torch.full_like(whole, torch.nan)
    for part, peer in itertools.product(range(tp), range(peers)):
        padded = torch.cat([whole.chunk(tp)[part], torch.full((held * peers - rows, 3), 99.0)])
        layer = torch.nn.Linear(3, held, bias=False)
        weight = layer.weight
        weight.data = padded.chunk(peers)[peer]
        weight.pad_length, weight.group = held * peers - rows, SimpleNamespace(size=lambda: peers)
        entry = SimpleNamespace(key="w", data=weight, replica_id=0, prepend_axis_num=0, local_shape=(held, 3))
        entry.global_shape, entry.global_offset = (tp * peers * held, 3), ((part * peers + peer) * held, 0)
        layer.sharded_state_dict = lambda metadata, entry=entry: {"weight": entry}
        blocks = Placement([layer], lambda parameter: parameter).blocks[id(weight)]
        for _, (local, shape, (first, _)) in Cutter(blocks, 0, weight.numel())(weight):
            assert shape == whole.shape
            found[first : first + len(local)] = local
    assert torch.equal(found, whole)
