"""Checkpoints in every format, and what is said of their differences."""

import argparse
import io
import json
import os
import pickle
import shutil
import tarfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from accuracy_kit import Recorder, digest
from accuracy_kit.baselines.bless import bless
from accuracy_kit.checkpoints import stored
from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.readers.registry import open_one
from program import codes, judge, kit, report
from ranks import on_ranks
from samples import generator, random_bits, strided

DTYPES = ["float64", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "bool", "uint8", "int32", "int64"]


def tensors():
    weight = torch.randn(7, 5, generator=generator(0))
    awkward = {"weight": weight, "tied": weight, "rows": weight[2:4], "strided": strided(weight)}
    awkward |= {"scalar": torch.tensor(3.0), "empty": torch.zeros(0, 4)}
    return awkward | {f"of.{name}": random_bits((4, 3), getattr(torch, name), 0) for name in DTYPES}


def save_distributed(folder):
    mesh = init_device_mesh("cpu", (3,))
    state = tensors()
    for name, dim in (("weight", 0), ("tied", 1), ("rows", 0), ("of.bfloat16", 1)):
        state[name] = distribute_tensor(state[name], mesh, [Shard(dim)], src_data_rank=None)
    dcp.save(state, checkpoint_id=folder)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    state = tensors()
    nested = {name: value for name, value in state.items() if "." not in name}
    torch.save(nested | {"of": {name: state[f"of.{name}"] for name in DTYPES}}, folder / "nested")
    dense = {name: value.clone(memory_format=torch.contiguous_format) for name, value in state.items()}
    save_file(dense, folder / "single")
    (folder / "sharded").mkdir()
    places = {name: f"model-{index % 2 + 1:05}-of-00002.safetensors" for index, name in enumerate(dense)}
    for shard in set(places.values()):
        save_file({name: dense[name] for name in dense if places[name] == shard}, folder / "sharded" / shard)
    (folder / "sharded" / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    on_ranks(3, save_distributed, folder / "dcp")
    return folder


@pytest.mark.parametrize("name", ["nested", "single", "sharded", "sharded/model.safetensors.index.json", "dcp"])
def test_every_format_gives_the_digests_of_the_live_tensors(saved, name, tmp_path, monkeypatch):
    rows = open_one(saved / name).rows.to_pylist()
    assert {row["name"]: row["digest"] for row in rows} == {key: digest(value) for key, value in tensors().items()}
    assert judge(saved / name, saved / "single")["verdict"] == "identical"
    monkeypatch.setattr(stored, "_SLAB", 4)
    state = tensors()
    state["tied"] = state["tied"].clone()
    state["tied"].view(torch.int32)[5, 3] ^= 4
    torch.save(state, tmp_path / "flipped")
    (found,) = judge(tmp_path / "flipped", saved / name)["tensors"]
    before, after = state["weight"][5, 3].item(), state["tied"][5, 3].item()
    assert found == {
        "name": "tied",
        "differing": 1,
        "total": 35,
        "first_index": [5, 3],
        "reference": before,
        "run": after,
        "max_ulps": 4,
        "max_absolute": abs(after - before),
        "max_relative": abs((after - before) / before),
        "beyond_tolerance": None,
        "finding": None,
    }


def against(folder, run, reference, **options):
    for name, state in (("run", run), ("reference", reference)):
        torch.save(state, folder / name)
    return judge(folder / "run", folder / "reference", **options)


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (lambda x: x.bfloat16(), ["cast"]),
        (lambda x: x.double(), ["cast"]),
        (lambda x: x.transpose(0, 1), ["transposed"]),
        (lambda x: x.permute(2, 0, 1), ["transposed"]),
        (lambda x: x.flatten(), ["reshaped"]),
        (lambda x: x.flip(1), ["permuted"]),
        (lambda x: x / 3, ["scaled"]),
        (lambda x: -x, ["scaled"]),
        (lambda x: x * 0, ["zeroed"]),
        (lambda x: x.tril(), ["zeroed"]),
        (lambda x: x + 0.01, []),
        (lambda x: (x + 0.1).bfloat16(), []),
        (lambda x: torch.cat([x[:5] * 2, x[5:]]), []),
        (lambda x: x[:5], []),
        (lambda x: torch.cat([-x[:2], x[2:]]), []),
    ],
)
def test_what_was_done_to_a_tensor_is_recognised(change, found, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_SLAB", 16)
    x = torch.randn(6, 6, 4, generator=generator(0))
    result = against(tmp_path, {"x": change(x)}, {"x": x})
    assert (result["verdict"], codes(result)) == ("diverged", found)


@pytest.mark.parametrize(
    ("before", "after", "dtype", "ulps"),
    [
        (0.0, -0.0, "float32", 1),
        (1.0, 1.25, "float8_e4m3fn", 2),
        (2**60, 2**60 + 1, "int64", 1),
        (1, 255, "uint8", 254),
    ],
)
def test_distances_are_exact(before, after, dtype, ulps, tmp_path):
    run, reference = (torch.tensor([value]).to(getattr(torch, dtype)) for value in (after, before))
    (found,) = against(tmp_path, run, reference)["tensors"]
    assert (found["max_ulps"], found["max_absolute"]) == (ulps, abs(after - before))


def test_renaming_is_a_divergence_unless_it_is_accepted(tmp_path):
    state = {"a.weight": torch.ones(2), "b.weight": torch.ones(2), "c": torch.arange(3.0)}
    wrapped = {f"module._orig_mod.{name}": value for name, value in state.items()}
    result = against(tmp_path, wrapped | {"module._orig_mod.c": torch.arange(3.0) + 1}, state)
    assert (result["verdict"], codes(result), result["compared"]["records"]) == ("diverged", ["renamed"], 3)
    assert result["tensors"][0]["differing"] == 3
    assert codes(against(tmp_path, {"d": state["c"]}, {"c": state["c"]})) == ["renamed"]
    assert against(tmp_path, wrapped | {"extra": torch.ones(1)}, state, atol=1)["verdict"] == "diverged"
    advice = kit("compare", "run", "reference", cwd=tmp_path, expect=1).stdout
    assert r"'^module\._orig_mod\.='" in advice
    result = report(
        "compare", "run", "reference", "--rename", r"^module\._orig_mod\.=", "--ignore", "ex*", cwd=tmp_path
    )
    assert (result["verdict"], result["ignored"]) == ("identical", 1)
    for options, cause in (({"ignore": ["*"]}, "nothing to compare"), ({"rename": [("[ab]", "x")]}, "turns both")):
        with pytest.raises(AccuracyKitError, match=cause):
            against(tmp_path, state, state, **options)


def test_a_tolerance_needs_the_values(tmp_path):
    x = torch.tensor([1.0, 100.0, -torch.inf])
    assert against(tmp_path, x, x, atol=0)["verdict"] == "within_tolerance"
    assert against(tmp_path, x.nan_to_num(), x, rtol=1)["verdict"] == "diverged"
    assert against(tmp_path, x * 1.001, x, atol=0.01)["tensors"][0]["beyond_tolerance"] == 1
    assert against(tmp_path, x * 1.001, x, rtol=0.002)["verdict"] == "within_tolerance"
    kit("bless", "reference", "--name", "model", "--reason", "The first", cwd=tmp_path)
    assert judge(tmp_path / "reference", tmp_path / "baselines/model/checkpoint.parquet")["verdict"] == "identical"
    assert report("compare", "run", "--name", "model", "--rtol", 1, cwd=tmp_path, expect=1)["verdict"] == "diverged"


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_optimizer_state_counts_whole_and_a_run_matches_what_it_saved(smoke, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model[1].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    with Recorder(model, optimizer, out=tmp_path / "live"):
        torch.save(model.state_dict(), tmp_path / "before")
        model(torch.eye(2)).square().sum().backward()
        optimizer.step()
    torch.save(model.state_dict(), tmp_path / "after")
    assert judge(tmp_path / "live", tmp_path / "after")["verdict"] == "identical"
    assert judge(tmp_path / "before", tmp_path / "live")["verdict"] == "diverged"
    assert judge(smoke.path.with_name("checkpoint"), smoke.path)["verdict"] == "identical"
    state = {"optimizer": optimizer.state_dict()}
    dcp.save(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
    optimizer.param_groups[0]["lr"] *= 2
    result = against(tmp_path, {"optimizer": optimizer.state_dict()}, state)
    assert (result["first"]["name"], result["differing"]["records"]) == ("optimizer.param_groups.0.lr", 1)
    shutil.copy(tmp_path / "after", tmp_path / "dcp" / "common")
    result = judge(tmp_path / "dcp", tmp_path / "reference")
    assert (result["verdict"], result["notes"]) == ("identical", ["only the run has files beside its weights: common"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("view", [torch.conj, torch._neg_view])
def test_a_lazy_view_is_read_with_its_values(view, tmp_path):
    x = torch.randn(3, 2, dtype=torch.complex64, generator=generator(0))
    states = {"plain": x, "view": view(x), "resolved": view(x).resolve_conj().resolve_neg()}
    for name, tensor in states.items():
        dcp.save({"x": tensor}, checkpoint_id=tmp_path / name, no_dist=True)
    torch.save({"x": view(x)}, tmp_path / "file")
    for saved in ("view", "file"):
        assert judge(tmp_path / saved, tmp_path / "resolved")["verdict"] == "identical"
        result = judge(tmp_path / saved, tmp_path / "plain")
        assert (result["verdict"], result["tensors"][0]["differing"]) == ("diverged", 6)


def test_a_run_finds_its_weights_under_a_prefix_or_gives_no_verdict(tmp_path):
    model = torch.nn.ModuleDict({"net": torch.nn.Linear(2, 2)})
    optimizer = torch.optim.AdamW(model.parameters())
    with Recorder(model, optimizer, out=tmp_path / "live"):
        model["net"](torch.eye(2)).sum().backward()
        optimizer.step()
    state = model.state_dict()
    moved = {name: value + 1 for name, value in state.items()}

    def verdicts(saved, **scope):
        torch.save(saved, tmp_path / "saved")
        sides = [tmp_path / "live", tmp_path / "saved"]
        results = [judge(*sides, **scope), judge(*reversed(sides), **scope)]
        return {(result["verdict"], result["compared"]["records"]) for result in results}

    assert verdicts({"model": state, "optimizer": optimizer.state_dict()}) == {("identical", 2)}
    assert verdicts({"state_dict": {"module": state}, "epoch": 1}) == {("identical", 2)}
    assert verdicts(model["net"].state_dict()) == {("identical", 2)}
    assert verdicts({"model": moved}) == {("diverged", 2)}
    assert verdicts({"model": {"net.weight": state["net.weight"]}}) == {("diverged", 1)}
    both = {"model": state, "ema": moved}
    assert verdicts(both, rename=[(r"^model\.", "")], ignore=["ema.*"]) == {("identical", 2)}
    for saved, cause in ((both, "several prefixes: ema., model."), ({"other": torch.ones(1)}, "no name is in both")):
        with pytest.raises(AccuracyKitError, match=f"{cause}.*--rename"):
            verdicts(saved)
    with pytest.raises(AccuracyKitError, match="no name is in both"):
        against(tmp_path, {"a": torch.ones(1)}, {"b": torch.zeros(2)})


def test_a_checkpoint_may_lack_only_the_buffers_that_its_model_builds_again(tmp_path):
    model = torch.nn.BatchNorm1d(2)
    model.register_buffer("table", torch.ones(2), persistent=False)
    model.register_buffer("constant", torch.ones(2))
    optimizer = torch.optim.SGD(model.parameters())
    with Recorder(model, optimizer, out=tmp_path / "live"):
        model(torch.eye(2)).square().sum().backward()
        optimizer.step()
    torch.save(state := model.state_dict(), tmp_path / "whole")
    assert judge(tmp_path / "whole", tmp_path / "live")["passed"]
    for lost in ("running_mean", "constant"):
        torch.save({name: item for name, item in state.items() if name != lost}, tmp_path / "lacking")
        assert judge(tmp_path / "lacking", tmp_path / "live")["first"]["name"] == lost


def trainer_folder(folder, moment=1.0):
    (folder / "old").mkdir(parents=True)
    save_file({"w": torch.ones(2)}, folder / "model.safetensors")
    for copy in ("pytorch_model.bin", "old/model.pt"):
        torch.save({"w": torch.zeros(2)}, folder / copy)
    torch.save({"state": {0: {"exp_avg": torch.tensor([1.0, moment])}}}, folder / "optimizer.pt")
    torch.save({"last_epoch": np.int32(3)}, folder / "scheduler.pt")
    torch.save(argparse.Namespace(output_dir=str(folder)), folder / "training_args.bin")
    (folder / "history.pkl").write_bytes(pickle.dumps([1.5]))
    return folder


def test_the_files_beside_the_weights_count(tmp_path):
    good, same, other = (trainer_folder(tmp_path / name, moment) for name, moment in (("a", 1), ("b", 1), ("c", 2)))
    result = judge(same, good)
    assert (result["verdict"], result["compared"]["records"]) == ("identical", 7)
    assert [note.partition(": ")[2] for note in result["notes"]] == ["training_args.bin:output_dir"]
    result = judge(other, good)
    assert (result["first"]["name"], result["tensors"][0]["first_index"]) == ("optimizer.pt:state.0.exp_avg", [1])
    result = judge(other, good / "model.safetensors")
    assert (result["verdict"], result["not_compared"]) == ("identical", {"run": 7, "reference": 0})

    assert judge(other, good / "model.safetensors", rename=[("^", "net.")])["verdict"] == "identical"

    for blessed in (good / "model.safetensors", good):
        baseline = bless([open_one(blessed, "state")], "The first", tmp_path / "baselines")[0].baseline.path
    assert judge(same, baseline)["verdict"] == "identical"
    assert judge(same / "model.safetensors", baseline)["differing"]["only_in_reference"] == 5
    (same / "scheduler.pt").unlink()
    assert judge(same, good)["first"]["name"] == "scheduler.pt:last_epoch"
    torch.save(argparse.Namespace(), same / "optimizer.pt")
    assert judge(same, good, ignore=["scheduler*"])["first"]["name"].startswith("optimizer.pt:")
    assert judge(same, good, ignore=["optimizer.pt:*", "scheduler*"])["verdict"] == "identical"


@pytest.mark.parametrize("name", ["optimizer.pt", "optimizer.bin"])
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_damaged_file_beside_the_weights_does_not_pass_as_absent(tmp_path, name, is_zip):
    save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    torch.save({"moment": torch.ones(100)}, tmp_path / name, _use_new_zipfile_serialization=is_zip)
    whole = (tmp_path / name).read_bytes()
    for content in (
        *(whole[:size] for size in (0, 1, 10, 30, 200, -40)),
        b"version https://git-lfs.github.com/spec/v1",
    ):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(AccuracyKitError, match=f"{name} is damaged, cut short"):
            open_one(tmp_path)


def test_the_only_copy_of_a_model_is_read_and_numpy_numbers_keep_their_values(tmp_path):
    save_file({"moment": torch.ones(2)}, tmp_path / "optimizer.safetensors")
    torch.save({"lr": np.cos(0.3), "best": np.float32(0.1), "on": np.True_}, tmp_path / "pytorch_model.bin")
    assert {row["name"]: row["value"] for row in open_one(tmp_path).rows.to_pylist()} == {
        "moment": None,
        "pytorch_model.bin:lr": np.cos(0.3),
        "pytorch_model.bin:best": float(np.float32(0.1)),
        "pytorch_model.bin:on": 1,
    }


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_reading_runs_no_code(tmp_path):
    state = {"x": torch.ones(1), "trap": Trap(tmp_path / "sprung")}
    dcp.save(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert open_one(tmp_path / "dcp").rows["dtype"].to_pylist() == ["float32", "python object"]
    (tmp_path / "dcp" / ".metadata").write_bytes(pickle.dumps(state["trap"]))
    torch.save(state, tmp_path / "file")
    torch.save({"args": argparse.Namespace()}, tmp_path / "megatron")
    assert open_one(tmp_path / "file").rows["name"].to_pylist() == ["x", "trap"]
    (tmp_path / "plain").write_bytes(pickle.dumps(state))
    assert open_one(tmp_path / "plain").rows["name"].to_pylist() == ["x", "trap"]
    for name, cause in (("dcp", "mkdir"), ("megatron", "argparse.Namespace")):
        with pytest.raises(AccuracyKitError, match=cause):
            open_one(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


def test_neither_torch_s_switches_nor_its_safe_globals_change_what_is_read(tmp_path, monkeypatch):
    torch.save({"x": torch.ones(1), "args": argparse.Namespace(lr=0.5)}, tmp_path / "file")
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with torch.serialization.safe_globals([argparse.Namespace]):
        rows = open_one(tmp_path / "file").rows.to_pylist()
    assert {row["name"]: row["value"] for row in rows} == {"x": None, "args.lr": 0.5, "args.__class__": None}


def test_a_class_that_is_only_named_counts(tmp_path):
    run, reference = ({"x": torch.ones(1), "container": kind} for kind in (set, bytearray))
    assert against(tmp_path, run, reference)["first"]["name"] == "container"


def test_a_tar_file_under_a_checkpoint_s_name_is_not_unpacked(tmp_path):
    with tarfile.open(tmp_path / "model.pt", "w") as archive:
        archive.addfile(tarfile.TarInfo("storages"), io.BytesIO())
    with pytest.raises(AccuracyKitError, match=r"no torch\.save file: it is a tar file"):
        open_one(tmp_path)


def cut(path):
    path.write_bytes(path.read_bytes()[:-40])


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (
            "sharded",
            lambda path: (path / "a.log").write_text(f"final_loss: rank=0 val=1 md5={'0' * 32}\n"),
            "holds both",
        ),
        ("nested", cut, "cut short"),
        ("single", cut, "cut safetensors"),
        ("dcp", lambda path: cut(path / "__1_0.distcp"), "cut short"),
        ("dcp", lambda path: (path / "__2_0.distcp").unlink(), "lacks __2_0.distcp"),
        ("dcp", lambda path: (path / ".metadata").unlink(), "has no .metadata"),
        ("sharded", lambda path: next(path.glob("*2-of*")).unlink(), "which is missing"),
        (
            "sharded",
            lambda path: [next(path.glob(glob)).unlink() for glob in ("*.json", "*2-of*")],
            "1 of its 2 shards",
        ),
        ("sharded", lambda path: next(path.glob("*.json")).write_text('{"weight_map": {"a": "../single"}}'), "outside"),
        ("nested", lambda path: torch.save({"a": {"b": torch.ones(1)}, "a.b": torch.ones(1)}, path), "a.b twice"),
        ("nested", lambda path: torch.save({"epoch": 3}, path), "holds no tensors"),
    ],
)
def test_a_damaged_checkpoint_gives_no_verdict(saved, name, damage, cause, tmp_path):
    shutil.copytree(saved, tmp_path / "copy")
    damage(tmp_path / "copy" / name)
    with pytest.raises(AccuracyKitError, match=cause):
        open_one(tmp_path / "copy" / name)
