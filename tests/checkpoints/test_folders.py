"""Every tensor file of a folder counts, and what differs between equal saves does not."""

import argparse
import collections
import dataclasses
import enum
import io
import json
import pickle
from contextlib import nullcontext

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from accuracy_kit import Recorder, digest
from accuracy_kit.baselines.bless import bless
from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.readers.registry import open_one
from accuracy_kit.records import store
from accuracy_kit.records.schema import Metadata
from accuracy_kit.verdicts import compare
from program import judge, status_of, variant

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:.*torch.jit")


class Stage(enum.Enum):
    first = 1


class Settings(dict):
    pass


def looped(x):
    owner = argparse.Namespace(x=x)
    owner.child = argparse.Namespace(owner=owner)
    return owner


def torch_file(state, **options):
    return lambda path, x: torch.save(state(x), path, **options)


def safetensors_file(path, x):
    save_file({"w": x}, path)


FILES = {
    "second/adapter_model.safetensors": safetensors_file,
    "a/b/c/states.pt": torch_file(lambda x: {"w": x}),
    "pytorch_model.bin": torch_file(lambda x: {"w": x}),
    "head.pt": torch_file(lambda x: x),
    "head.npy": lambda path, x: np.save(path, x.numpy()),
    "head.npz": lambda path, x: np.savez_compressed(path, w=x.numpy()),
    "objects.npy": lambda path, x: np.save(path, np.array([{"w": x.tolist()}])),
    "namespace.pt": torch_file(lambda x: {"w": x, "args": argparse.Namespace(stage=Stage.first)}),
    "inside.pt": torch_file(looped),
    "number.pt": torch_file(lambda x: {"w": torch.ones(1), "args": argparse.Namespace(lr=x[1].item())}),
    "containers.pt": torch_file(lambda x: Settings(a=collections.defaultdict(list, b=collections.deque([x])))),
    "keys.pt": torch_file(lambda x: {Stage.first: torch.nn.Parameter(x.bfloat16())}),
    "arrays.pt": torch_file(lambda x: {"w": x.numpy()}),
    "protocol.pt": torch_file(lambda x: {"w": x}, pickle_protocol=4),
    "old.pt": torch_file(looped, _use_new_zipfile_serialization=False),
    "array.pkl": lambda path, x: path.write_bytes(pickle.dumps(x.numpy(), protocol=5)),
    "two.pkl": lambda path, x: path.write_bytes(pickle.dumps(1) + pickle.dumps(x.numpy())),
    "model.gguf": lambda path, x: path.write_bytes(b"GGUF" + x.numpy().tobytes()),
    "raw.bin": lambda path, x: path.write_bytes(x.repeat(4).numpy().tobytes()),
    "ema.dat": lambda path, x: x.numpy().tofile(path),
    "state/rank0": lambda path, x: x.double().numpy().tofile(path),
    "fsdp/.metadata": lambda path, x: dcp.save({"w": x}, checkpoint_id=path.parent, no_dist=True),
}


def folder_with(folder, files=(), value=2.0):
    folder.mkdir()
    save_file({"w": torch.ones(2)}, folder / "model.safetensors")
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        FILES[name](folder / name, torch.tensor([1.0, value]))
    return folder


@pytest.mark.parametrize("name", FILES)
def test_every_tensor_file_counts(name, tmp_path):
    good = folder_with(tmp_path / "good", [name])
    assert judge(folder_with(tmp_path / "same", [name]), good)["verdict"] == "identical"
    for other in (folder_with(tmp_path / "changed", [name], 3.0), folder_with(tmp_path / "without")):
        for result in (judge(other, good), judge(good, other)):
            assert (result["verdict"], result["first"]["name"].partition(":")[0]) == ("diverged", name)


TOKEN = "hf_" + "a1" * 17
TEMPLATES = {
    "notes": "Trained on {value}\n",
    "tokenizer.model": "\0\x7f{value}",
    "chat_template.jinja": "{{{{ bos }}}}{value}",
    "vocab.json": '{{"time": {value}, "password": 3, "save": 4}}',
    "tokenizer.json": '{{"model": {{"vocab": {{"api_key": {value}}}}}}}',
    "args.json": '{{"output_dir": "/{place}", "hub_token": "{token}{place}", "dt": 0.{value}}}',
    "all_results.json": '{{"train_runtime": {time}, "train_loss": 1.{value}}}',
    "hparams.yaml": "trainer:\n  log_dir: /{place}\napi_key: {token}{place}\nteacher:\n  run_name: t{value}\n",
    "metrics.csv": "step,step_time,loss\n1,{time},1.{value}\n",
    "logging.jsonl": '{{"loss": 1.{value}, "elapsed_time": "{time}s"}}\n',
    "README.md": "tags:\n- generated_from_trainer\n- name: {place}\n<!-- -->\n\n# {place}\nLoss: 1.{value}\n",
    "eval.log": "epoch 1: 0.{time}s, took: {time} ms, onset error: {value}.5 ms\n",
    "train.log": "2026-03-02 10:00:0{time} loss: 1.{value} step_time: {time}.5\nSaving model to /{place}\n",
}


def with_document(folder, name, value):
    text = TEMPLATES[name].format(value=value, place=folder.name, time=len(folder.name), token=TOKEN)
    (folder_with(folder) / name).write_text(text)
    return folder


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_other_file_counts_but_for_its_places_and_times(name, tmp_path, capsys):
    good, changed = with_document(tmp_path / "a", name, 1), with_document(tmp_path / "b", name, 2)
    where = ("--name", "a", "--baselines", tmp_path / "baselines")
    assert status_of("bless", good, "--reason", "A test", *where) == 0
    same, without = with_document(tmp_path / "later", name, 1), folder_with(tmp_path / "without")
    for reference in ([good], where):
        statuses = [status_of("compare", folder, *reference) for folder in (same, without, changed)]
        assert statuses == [0, 1, 2 if name.endswith(".log") else 1]
    assert status_of("compare", changed, good, "--ignore", name) == 0
    stored = store.read(tmp_path / "baselines" / "a" / "checkpoint.parquet")
    assert TOKEN not in f"{stored.metadata} {stored.rows.to_pylist()} {capsys.readouterr()}"


def test_rows_under_a_doubt_are_counted_there_and_on_no_ground(tmp_path):
    first, second = (with_document(tmp_path / str(value), "train.log", value) for value in (1, 2))
    save_file({"w": torch.zeros(2)}, second / "model.safetensors")
    result = judge(second, first)
    (doubt,) = result["coverage"]["unjudged"]
    assert (doubt["what"], doubt["run"], doubt["reference"]) == ("train.log differs in more than its times", 1, 1)
    assert (result["verdict"], result["coverage"]["left_out"]) == ("diverged", [])


def test_event_files_pair_whenever_and_wherever_they_were_written(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    def saved(name, loss=1.0, weight=0.0):
        with SummaryWriter(folder_with(tmp_path / name) / "runs" / f"Mar02_10-00-0{len(name)}_{name}") as writer:
            writer.add_text("args", json.dumps({"output_dir": name, "seed": 1}))
            writer.add_scalar("train/loss", loss, 1)
            writer.add_scalar("train/train_runtime", len(name), 1)
            writer.add_histogram("weights", torch.tensor([weight, 1.0]), 1)
        return tmp_path / name

    good, others = saved("a"), [saved("again"), saved("loss", loss=2.0), saved("weight", weight=0.5)]
    for inner in ("", "runs"):
        statuses = [status_of("compare", other / inner, good / inner) for other in others]
        assert statuses == [0, 1 if inner else 2, 2]


def test_a_header_counts_where_the_other_format_has_one(tmp_path):
    for name, header in (("a", {"alpha": "8"}), ("b", {"alpha": "16"}), ("c", {"format": "pt"})):
        save_file({"w": torch.ones(2)}, tmp_path / name, header)
    torch.save({"w": torch.ones(2)}, tmp_path / "d")
    assert [status_of("compare", tmp_path / name, tmp_path / "a") for name in "bcd"] == [1, 1, 0]


@pytest.mark.parametrize("save", [pickle.dump, torch.save])
def test_a_pickle_that_is_kept_as_bytes_is_compared_by_what_it_holds(save, tmp_path):
    states = [{"scale": torch.full([3], scale), "margin": margin} for scale, margin in ((1, 0), (1, 0), (2, 0), (1, 1))]
    for name, state in zip("abcd", states, strict=True):
        save(state, stream := io.BytesIO())
        blob = torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)
        save_file({"w": torch.ones(2), "fc._extra_state": blob}, tmp_path / name)
    firsts = [judge(tmp_path / name, tmp_path / "a")["first"] for name in "bcd"]
    assert [first and first["name"].rpartition(".")[2] for first in firsts] == [None, "scale", "margin"]

    def as_bytes(rows):
        return [row | {"name": row["name"].removesuffix(".pickled.scale")} for row in rows if row["shape"]]

    old = variant(open_one(tmp_path / "a"), tmp_path / "old", as_bytes, made_in_format=2, unread=["any"])
    with pytest.raises(AccuracyKitError, match="only as a pickle's bytes"):
        judge(tmp_path / "b", old.path)


def test_an_index_that_lost_a_tensor_differs(tmp_path):
    def saved(name, listed):
        folder = sharded(tmp_path / name)
        shard = "model-00001-of-00001.safetensors"
        save_file({"w": torch.ones(2), "v": torch.ones(1)}, folder / shard)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(listed, shard)}))
        return folder

    assert judge(saved("b", "w"), saved("a", "wv"))["first"]["name"] == "index:v"


def test_linked_folders_count_and_a_broken_link_is_an_error(tmp_path):
    folder = folder_with(tmp_path / "a")
    (folder / "linked").symlink_to(folder_with(tmp_path / "b"))
    (folder / "up").symlink_to(tmp_path)
    folder_with(folder / ".git")
    assert open_one(folder).rows["name"].to_pylist() == ["linked/model.safetensors:w", "w"]
    (folder / "head.npy").symlink_to("gone")
    with pytest.raises(AccuracyKitError, match=r"head\.npy is not a file"):
        open_one(folder)


@pytest.mark.parametrize("protocol", [2, 5])
def test_pickled_arrays_have_the_digests_of_their_tensors(protocol, tmp_path):
    x = np.arange(24.0).reshape(2, 3, 4)
    arrays = {"c": x, "fortran": np.asfortranarray(x), "big": x.astype(">f8"), "mixed": x.transpose(1, 0, 2)}
    (tmp_path / "file").write_bytes(pickle.dumps(arrays, protocol))
    found = {row["name"]: row["digest"] for row in open_one(tmp_path / "file").rows.to_pylist()}
    assert found == {name: digest(torch.tensor(array.tolist(), dtype=torch.float64)) for name, array in arrays.items()}


def test_torchscript_is_never_loaded(tmp_path):
    folder = folder_with(tmp_path / "a")
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(folder / "script.pt")
    assert open_one(folder).metadata.notes == ["compared by their bytes: script.pt:bytes"]
    with pytest.raises(AccuracyKitError, match="TorchScript"):
        open_one(folder / "script.pt")


def sharded(folder, whole=None):
    folder.mkdir()
    save_file({"w": torch.ones(2)}, folder / "model-00001-of-00001.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"w": "model-00001-of-00001.safetensors"}}')
    if whole is not None:
        save_file({"w": torch.full([2], whole)}, folder / "model.safetensors")
    return folder


def test_the_file_that_from_pretrained_loads_is_not_hidden_by_an_index(tmp_path):
    stale = sharded(tmp_path / "stale", 2.0)
    assert judge(stale, sharded(tmp_path / "same", 2.0))["verdict"] == "identical"
    assert judge(stale, sharded(tmp_path / "other", 1.0))["first"]["name"] == "model.safetensors:w"
    single = folder_with(tmp_path / "single")
    assert judge(sharded(tmp_path / "shards"), single)["verdict"] == "identical"
    for other in (tmp_path / "shards", single, single / "model.safetensors"):
        for result in (judge(stale, other), judge(other, stale)):
            assert (result["first"]["name"], result["tensors"][0]["max_absolute"]) == ("w", 1.0)
            assert "holds two models" in result["notes"][0]
        for sides in ((tmp_path / "other", other), (other, tmp_path / "other")):
            with pytest.raises(AccuracyKitError, match="holds two models"):
                judge(*sides)


@pytest.mark.parametrize(
    ("change", "differing"),
    [
        ({"lora_alpha": 16}, "lora_alpha"),
        ({"drop_path": 0.2}, "drop_path"),
        ({"inner": {"act": "relu"}}, "inner.act"),
        ({"use_rslora": True}, "use_rslora"),
        ({"target_modules": ["q", "k"]}, "target_modules.0"),
        ({"revision": None}, "revision"),
        ({"modules_to_save": []}, "modules_to_save"),
        ({"base_model_name_or_path": "/b"}, "base_model_name_or_path"),
        ({"target_modules": ["v", "q"], "lora_alpha": 8.0}, None),
        ({"peft_version": "0.18.0", "_name_or_path": "/b", "_commit_hash": "b"}, None),
        ({"inner": {"act": "gelu", "transformers_version": "5.1.0"}}, None),
    ],
)
def test_settings_count_but_not_versions_and_origins(change, differing, tmp_path):
    settings = {"lora_alpha": 8, "drop_path": 0.1, "target_modules": ["q", "v"], "inner": {"act": "gelu"}}
    settings |= {"peft_version": "0.17.1", "base_model_name_or_path": "/a"}
    for name, content in (("a", settings), ("b", settings | change)):
        (folder_with(tmp_path / name) / "adapter_config.json").write_text(json.dumps(content))
    first = judge(tmp_path / "b", tmp_path / "a")["first"]
    assert (first and first["name"]) == (differing and f"adapter_config.json:{differing}")


def test_two_saves_of_a_trainer_are_identical_and_match_its_weights_alone(tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        folder = folder_with(tmp_path / name)
        (folder / "config.json").write_text(json.dumps({"_name_or_path": name, "n_layer": 1}))
        torch.save(argparse.Namespace(output_dir=name, stage=Stage.first), folder / "training_args.bin")
        torch.save({"numpy": np.random.RandomState(seed).get_state()}, folder / "rng_state.pth")
        torch.save({"step": torch.ones(1), "args": argparse.Namespace(save=name)}, folder / "optimizer.pt")
    assert judge(tmp_path / "b", tmp_path / "a")["verdict"] == "identical"
    assert judge(tmp_path / "c", tmp_path / "a")["first"]["name"] == "rng_state.pth:numpy.1"
    final = folder_with(tmp_path / "final")
    assert judge(tmp_path / "c", final / "model.safetensors")["verdict"] == "identical"
    assert judge(tmp_path / "c", final)["verdict"] == "diverged"


def as_first_release(record, folder, companions, notes=()):
    """That release stored no traits, and had no rows for the files that it did not read."""
    stored = dataclasses.asdict(record.metadata) | {"companions": companions, "notes": notes, "source": "baseline"}
    for key in ("holds", "description", "details", "made_in_format", "later_kinds", "unread"):
        del stored[key]
    rows = record.rows.filter(~pc.match_substring(pc.field("name"), ":"))
    return variant(dataclasses.replace(record, rows=rows, metadata=Metadata.from_json(stored)), folder).path


def test_a_baseline_of_the_first_release_is_checked_as_it_was_made(tmp_path):
    files = ["a/b/c/states.pt", "ema.dat", "head.npy", "namespace.pt", "pytorch_model.bin"]
    folder = folder_with(tmp_path / "a", files)
    baseline = as_first_release(open_one(folder), tmp_path / "old", {"namespace.pt": False})
    result = judge(folder, baseline)
    assert (result["verdict"], result["not_compared"]["run"]) == ("identical", len(open_one(folder).rows) - 1)
    assert f"{', '.join(files)}. Bless again" in result["notes"][0]
    save_file({"w": torch.zeros(2)}, folder / "model.safetensors")
    assert judge(folder, baseline)["verdict"] == "diverged"

    stale = sharded(tmp_path / "stale", 2.0)
    assert judge(stale, as_first_release(open_one(stale), tmp_path / "b", {}, ["not read"]))["verdict"] == "identical"
    with pytest.raises(AccuracyKitError, match="holds two models"):
        judge(stale, as_first_release(open_one(stale), tmp_path / "c", {}))


def test_so_is_a_run_that_recorded_its_checkpoint(tmp_path):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with Recorder(model, optimizer, out=tmp_path / "live"):
        model(torch.ones(1)).backward()
        optimizer.step()

    def ending_with(name, files):
        saved = open_one(folder_with(tmp_path / name, files))
        return variant(saved.as_end_of(open_one(tmp_path / "live")), tmp_path / f"run of {name}")

    run = ending_with("a", ["head.npy"])
    result = judge(run.path, as_first_release(run, tmp_path / "old", {}))
    left_out = {omission["what"]: omission["run"] for omission in result["coverage"]["left_out"]}
    assert (result["verdict"], left_out["what an earlier release did not read"]) == ("identical", 1)
    assert judge(run.path, ending_with("b", []).path)["verdict"] == "diverged"


@pytest.mark.parametrize(
    ("name", "value", "is_broken"),
    [("proj.weight", "nan", True), ("scale", "nan", True), ("proj.weight", "inf", True), ("mask", "-inf", False)],
)
def test_a_checkpoint_that_is_not_finite_fails_and_cannot_be_blessed(name, value, is_broken, tmp_path):
    for side in "ab":
        save_file({"fine": torch.ones(3), name: torch.full((4,), float(value)).bfloat16()}, tmp_path / side)
    first, second = (open_one(tmp_path / side, "model") for side in "ab")
    comparison = compare(first, second)
    assert [finding.code for finding in comparison.findings] == ["non-finite"] * is_broken
    assert comparison.passed is not is_broken
    with pytest.raises(AccuracyKitError, match=f"{name} has 4 NaN or infinite") if is_broken else nullcontext():
        bless([first], "a test", tmp_path / "baselines")
