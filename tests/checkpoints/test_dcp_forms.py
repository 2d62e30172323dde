"""DCP's other forms, saved by torch on three ranks: as safetensors, and without collectives."""

import inspect
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

from accuracy_kit import digest
from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.readers.registry import open_one
from program import judge
from ranks import on_ranks

if "use_collectives" not in inspect.signature(dcp.save).parameters:
    pytest.skip("this torch cannot save in these forms", allow_module_level=True)

PLACEMENTS = {"rows": Shard(0), "columns": Shard(1), "short": Shard(0), "copied": Replicate()}
WITH_VALUES = ("safetensors", "by_rank", "by_rank_safetensors")
FORMS = (*WITH_VALUES, "sharded", "consolidated", "indexed")


def tensors(is_changed=False):
    whole = {
        "rows": torch.arange(21.0).view(7, 3),
        "columns": torch.arange(10.0).view(2, 5).bfloat16(),
        "short": torch.arange(2.0),  # of which the last rank has nothing
        "copied": torch.tensor([0.5, 1.5]).double(),
    }
    whole["rows"][6, 1] += is_changed
    return whole


def save(form, folder, whole, placements=PLACEMENTS, **values):
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    state = {name: distribute_tensor(tensor, mesh, [placements[name]]) for name, tensor in whole.items()}
    if form in WITH_VALUES:
        kind = SerializationFormat.SAFETENSORS if "safetensors" in form else SerializationFormat.TORCH_SAVE
        writer = dcp.FileSystemWriter(folder, serialization_format=kind, sync_files=False)
        dcp.save(state | {"step": 7} | values, storage_writer=writer, use_collectives="by_rank" not in form)
        return
    files = {name: 1 + index % 2 for index, name in enumerate(whole | values)}
    options = {"save_distributed": form != "indexed", "enable_consolidation": form == "consolidated"}
    writer = dcp.HuggingFaceStorageWriter(str(folder), files, **options)
    if form != "indexed":
        dcp.save(state | values, storage_writer=writer)
    elif dist.get_rank() == 0:
        dcp.save(whole, storage_writer=writer, no_dist=True)


def save_all(folder):
    rank = dist.get_rank()
    for form in FORMS:
        save(form, folder / form, tensors())
        save(form, folder / f"{form}_changed", tensors(is_changed=True))
    save("consolidated", folder / "regrouped", tensors(), PLACEMENTS | {"rows": Shard(1)})
    save("sharded", folder / "with_step", tensors(), step=7)
    for name, last in (("own", 5), ("own_again", 5), ("own_changed", 6)):
        number = last if rank == 2 else 0
        own = {"rng": torch.tensor([number]), "seen": number, "queue": torch.full([rank + 1], number)}
        save("by_rank", folder / name, tensors(), **own)


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    on_ranks(3, save_all, folder)
    return folder


@pytest.mark.parametrize("form", FORMS)
def test_the_tensors_are_put_together(form, saves):
    rows = {row["name"]: row for row in open_one(saves / form).rows.to_pylist() if ":" not in row["name"]}
    assert rows.pop("step")["value"] == 7 if form in WITH_VALUES else "step" not in rows
    assert {name: row["digest"] for name, row in rows.items()} == {name: digest(x) for name, x in tensors().items()}
    assert judge(saves / form, saves / "indexed", ignore=["step"])["verdict"] == "identical"
    changed = judge(saves / f"{form}_changed", saves / form)
    assert (changed["first"]["name"], changed["tensors"][0]["first_index"]) == ("rows", [6, 1])


def test_consolidated_weights_are_the_same_from_any_layout(saves):
    assert judge(saves / "regrouped", saves / "consolidated")["verdict"] == "identical"
    assert judge(saves / "regrouped", saves / "consolidated_changed")["verdict"] == "diverged"


def test_what_a_rank_saves_otherwise_than_the_first_counts(saves):
    assert judge(saves / "own_again", saves / "own")["verdict"] == "identical"
    result = judge(saves / "own_changed", saves / "own")
    assert {found["name"] for found in result["tensors"]} == {"rng@rank2", "queue@rank2"}
    assert result["values"] == [{"key": "seen@rank2", "reference": 5, "run": 6}]


def test_a_subfolder_has_the_same_names_in_each_form(saves, tmp_path):
    for form in ("safetensors", "by_rank", "by_rank_changed"):
        shutil.copytree(saves / form, tmp_path / form / "optimizer")
        save_file(tensors(), tmp_path / form / "model.safetensors")
    assert judge(tmp_path / "by_rank", tmp_path / "safetensors")["verdict"] == "identical"
    assert judge(tmp_path / "by_rank_changed", tmp_path / "by_rank")["first"]["name"] == "optimizer/.metadata:rows"


@pytest.mark.parametrize(
    ("form", "lost", "message"),
    [
        ("by_rank", "__0*", "has no __0.metadata"),
        ("by_rank", "__1*", "has no __1.metadata"),
        ("by_rank", "__2.metadata", "has no __2.metadata"),
        ("by_rank", "__2*", "do not cover"),
        ("by_rank", "__1_0.distcp", "lacks __1_0.distcp"),
        ("safetensors", "__2_0.distcp", "lacks __2_0.distcp"),
        ("sharded", "shard-00002-*", "do not cover"),
        ("sharded", "shard-0000[12]-*", "do not cover"),
        ("sharded", "*-model-00002-*", "1 of its 2 shards"),
    ],
)
def test_a_missing_file_is_an_error(form, lost, message, saves, tmp_path):
    copy = shutil.copytree(saves / form, tmp_path / "copy", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(AccuracyKitError, match=message):
        open_one(copy)


def test_the_last_rank_of_safetensors_is_missed_only_against_a_whole_one(saves, tmp_path):
    copy = shutil.copytree(saves / "sharded", tmp_path / "copy", ignore=shutil.ignore_patterns("shard-00003-*"))
    result = judge(copy, saves / "sharded")
    assert result["verdict"] == "diverged"
    assert "how many ranks" in result["notes"][0]
    assert "one rank's pieces" in open_one(min(copy.glob("shard-00002-*"))).metadata.notes[0]


@pytest.mark.parametrize("form", ["safetensors", "by_rank_safetensors", "sharded"])
def test_a_cut_file_is_an_error(form, saves, tmp_path):
    copy = shutil.copytree(saves / form, tmp_path / "copy")
    file = max(copy.glob("*.safetensors" if form == "sharded" else "*.distcp"))
    content = file.read_bytes()
    for size in (4, 20, len(content) - 1):
        file.write_bytes(content[:size])
        with pytest.raises(AccuracyKitError, match="cut"):
            open_one(copy)


def test_a_number_among_the_tensors_of_safetensors_is_named_as_the_cause(saves):
    with pytest.raises(AccuracyKitError, match="entries that are no tensors"):
        open_one(saves / "with_step")
