"""NumPy's files as checkpoints."""

import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from accuracy_kit import digest
from accuracy_kit.errors import AccuracyKitError
from accuracy_kit.readers.registry import open_one
from accuracy_kit.records import limits
from program import answer, judge, status_of

X = np.arange(6.0).reshape(2, 3)


def saved(path, save, *arrays, **named):
    with path.open("wb") as file:
        save(file, *arrays, **named)
    return path


def test_arrays_have_the_digests_of_their_tensors_under_any_file_name(tmp_path):
    arrays = {"c": X, "fortran": np.asfortranarray(X), "big": X.astype(">f8"), "none": X[:0], "one": np.array(2.0)}
    arrays |= {dtype: X.astype(dtype) for dtype in ("bool", "uint16", "int64", "float16", "complex64")}
    expected = {
        name: digest(torch.tensor(array.tolist(), dtype=getattr(torch, array.dtype.name)).reshape(array.shape))
        for name, array in arrays.items()
    }
    for save in (np.savez, np.savez_compressed):
        rows = open_one(saved(tmp_path / "data", save, **arrays)).rows.to_pylist()
        assert {row["name"]: row["digest"] for row in rows} == expected
    for name, array in arrays.items():
        assert open_one(saved(tmp_path / name, np.save, array)).rows["digest"].to_pylist() == [expected[name]]


def test_they_compare_with_each_other_with_a_checkpoint_and_with_a_baseline(tmp_path):
    save_file({"w": torch.from_numpy(X)}, tmp_path / "model.safetensors")
    good = [saved(tmp_path / "a.npy", np.save, X), saved(tmp_path / "a.npz", np.savez, w=X)]
    moved = np.where(X == 4, np.nextafter(4.0, 5), X)
    bad = [saved(tmp_path / "b.npy", np.save, moved), saved(tmp_path / "b.npz", np.savez, w=moved)]
    for reference in (*good, tmp_path / "model.safetensors"):
        assert [judge(file, reference)["verdict"] for file in good] == ["identical"] * 2
        for result in (judge(*sides) for file in bad for sides in ((file, reference), (reference, file))):
            assert (result["tensors"][0]["first_index"], result["tensors"][0]["max_ulps"]) == ([1, 1], 1)
    where = ("--name", "arrays", "--baselines", tmp_path / "baselines")
    for blessed in good:
        assert status_of("bless", blessed, "--reason", "A test", *where) == 0
        assert [status_of("compare", file, *where) for file in good + bad] == [0, 0, 1, 1]
    assert answer("show", good[1])["records"] == {"checkpoint": 1}


def test_a_lone_array_is_held_against_one_of_several_tensors_only_by_name(tmp_path):
    array, several = saved(tmp_path / "a", np.save, X), saved(tmp_path / "b", np.savez, v=X + 1, w=X)
    with pytest.raises(AccuracyKitError, match=r"one array without a name.*--rename"):
        judge(array, several)
    chosen = judge(array, several, rename=[("^tensor$", "w")])
    assert (chosen["verdict"], chosen["not_compared"]["reference"]) == ("identical", 1)
    assert judge(array, several, rename=[("^tensor$", "v")])["verdict"] == "diverged"


def test_text_and_further_arrays_in_one_file_count(tmp_path):
    def twice(file, second):
        np.save(file, X)
        np.save(file, second)

    labelled = [saved(tmp_path / f"{i}", np.savez, w=X, labels=["a", last]) for i, last in enumerate("bbc")]
    appended = [saved(tmp_path / f"{i}.npy", twice, X + last) for i, last in enumerate((0, 0, 1))]
    for first, same, other in (labelled, appended):
        assert [judge(file, first)["verdict"] for file in (same, other)] == ["identical", "diverged"]
    assert judge(saved(tmp_path / "once", np.save, X), appended[0])["verdict"] == "diverged"


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_objects_and_cut_files_are_refused(save, tmp_path):
    with pytest.raises(AccuracyKitError, match="Python objects"):
        open_one(saved(tmp_path / "objects", save, np.array([Payload(tmp_path / "ran")])))
    assert not (tmp_path / "ran").exists()
    content = saved(tmp_path / "whole", save, X).read_bytes()
    for size in (50, len(content) // 2, len(content) - 1):
        (tmp_path / "cut").write_bytes(content[:size])
        with pytest.raises(AccuracyKitError, match="cut short"):
            open_one(tmp_path / "cut")


def test_an_archive_that_would_fill_the_memory_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "large.npz", "w") as archive:
        archive.writestr("w.npy", b"")
        archive.getinfo("w.npy").file_size = limits.NPZ_BYTES + 1
    with pytest.raises(AccuracyKitError, match=r"the limit for an \.npz"):
        open_one(tmp_path / "large.npz")
