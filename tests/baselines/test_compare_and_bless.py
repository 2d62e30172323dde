"""`compare`, `bless`, `show` and `doctor`, on variants of a real record."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from accuracy_kit.baselines.bless import bless
from accuracy_kit.records import digests, store
from accuracy_kit.verdicts import compare
from program import SMOKE_BASELINE, find, kit, report, variant


def nudge_token(rows):
    row = find(rows, 3, "token_loss", "sequence.7")
    values = np.array(row["values"], np.float32)
    values.view(np.int32)[5] += 3
    row.update(values=values.tolist(), digest=digests.of_bytes(values.tobytes()))


@pytest.fixture
def nudged(smoke, tmp_path):
    profile = smoke.metadata.profile | {"seed": 7}
    return variant(
        smoke,
        tmp_path / "nudged",
        nudge_token,
        profile=profile,
        environment=smoke.metadata.environment | {"torch": "9.9"},
    )


def test_every_format_names_the_token_and_what_else_differs(nudged, tmp_path):
    result = report("compare", "nudged", cwd=tmp_path, expect=1)
    assert result["first"] == {"step": 3, "kind": "token_loss", "name": "sequence.7", "rank": None}
    assert (result["verdict"], result["first_token"]["index"], result["first_token"]["ulps"]) == ("diverged", [5], 3)
    assert result["settings"] == [{"key": "seed", "reference": 0, "run": 7}]
    for form in ("text", "markdown"):
        printed = kit("compare", "nudged", "--format", form, cwd=tmp_path, expect=1).stdout.replace("\\", "")
        for phrase in (
            "DIVERGED",
            "step 3, token_loss, sequence.7",
            "token 5",
            "(3 ULP)",
            "seed: 0 -> 7",
            "-> 9.9",
            "bless nudged",
        ):
            assert phrase in printed


def test_a_narrowed_comparison_counts_what_it_left_out(nudged, tmp_path):
    result = report("compare", "nudged", "--only", "loss,grad_norm", "--steps", "4", cwd=tmp_path)
    assert result["compared"] == {"steps": 4, "records": 8}
    assert result["not_compared"]["run"] == len(nudged.rows) - 8
    assert (
        "torch must be known and the same"
        in kit("compare", "nudged", "--require-same", "torch", cwd=tmp_path, expect=2).stderr
    )


@pytest.mark.parametrize(
    ("change", "metadata", "message"),
    [
        (None, {"name": "other"}, "has no baseline"),
        (None, {"name": "../escape"}, "not a plain file name"),
        (None, {"finished": False, "failure": "power cut"}, "power cut"),
        (lambda rows: [row for row in rows if row["step"] < 10], {"steps": 9}, "is shorter"),
        (lambda rows: [], {}, "is empty"),
        (None, {"capabilities": {}}, "reproducible norm"),
    ],
)
def test_no_verdict(smoke, tmp_path, change, metadata, message):
    variant(smoke, tmp_path / "run", change, **metadata)
    result = report("compare", "run", cwd=tmp_path, expect=2)
    assert result["verdict"] == "incomparable"
    assert message in result["reason"]


def test_bless_shows_the_change_and_the_project_baseline_then_comes_first(smoke, nudged, tmp_path):
    bundled = SMOKE_BASELINE.read_bytes()
    assert "token 5" in kit("bless", "nudged", "--reason", "A new seed", cwd=tmp_path).stdout
    kit("compare", "nudged", cwd=tmp_path)
    kit("compare", smoke.path, cwd=tmp_path, expect=1)
    (tmp_path / "elsewhere").mkdir()
    kit("compare", smoke.path, "--baselines", "elsewhere", cwd=tmp_path)
    folder = tmp_path / "baselines" / "smoke"
    assert sorted(path.name for path in folder.iterdir()) == ["portable.parquet", "portable.txt"]
    text = (folder / "portable.txt").read_text()
    assert ("reason: A new seed" in text, "first change: step 3, token_loss, sequence.7\n" in text) == (True, True)
    assert not {"created", "command"} & set(store.read(folder / "portable.parquet").metadata.provenance)
    assert "UNCHANGED" in kit("bless", "nudged", "--reason", "Again", cwd=tmp_path).stdout
    assert (folder / "portable.txt").read_text() == text
    assert "first_change" not in kit("compare", smoke.path, cwd=tmp_path, expect=1).stdout
    assert "A new seed" in kit("show", "smoke", cwd=tmp_path).stdout
    assert SMOKE_BASELINE.read_bytes() == bundled


def test_the_text_tells_what_the_latest_blessing_changed(baseline, tmp_path):
    def blessed(label, reason, change=None, **metadata):
        (blessing,) = bless([variant(baseline, tmp_path / label, change, **metadata)], reason, tmp_path / "baselines")
        lines = blessing.baseline.path.with_suffix(".txt").read_text().splitlines()
        return blessing.written, [line for line in lines if line.startswith("first change")]

    def other_gradient(rows):
        find(rows, 2, "grad", "embedding.weight").update(digest="0" * 32)

    changed = ["first change: step 2, grad, embedding.weight"]
    assert blessed("same", "First") == (True, [])
    assert blessed("other", "Second", other_gradient) == (True, changed)
    assert blessed("again", "Second", other_gradient) == (False, changed)
    (tmp_path / "baselines" / "smoke" / "portable.txt").unlink()
    assert blessed("mended", "Second", other_gradient) == (True, changed)
    assert blessed("masked", "Third", other_gradient, masks=["bias"]) == (True, [])


def test_a_baseline_keeps_its_observations_and_masks_and_is_renewed_when_only_they_change(smoke, tmp_path):
    def with_a_mask(rows):
        find(rows, 0, "weight", "embedding.weight").update(non_finite=1)

    def blessed(label, **metadata):
        run = variant(smoke, tmp_path / label, with_a_mask, profile=profile, **metadata)
        (blessing,) = bless([run], "Why", tmp_path / "baselines")
        return blessing.written, compare(run, store.read(blessing.baseline.path)).passed

    profile = smoke.metadata.profile | {"allow_findings": ["gradient-lost"]}
    lost = [{"code": "gradient-lost", "message": "half of it is gone", "step": 2}]
    masks = ["embedding.weight"]
    assert blessed("faulty", masks=masks, observations=lost) == (True, True)
    text = (tmp_path / "baselines" / "smoke" / "portable.txt").read_text()
    assert "mask: embedding.weight\ngradient-lost: half of it is gone\n" in text
    assert blessed("again", masks=masks, observations=lost) == (False, True)
    assert blessed("mended", masks=masks) == (True, True)
    assert blessed("one more mask", masks=[*masks, "bias"]) == (True, True)


@pytest.mark.parametrize("download", ["artifact", "artifact.zip"])
def test_bless_takes_what_ci_uploaded(smoke, tmp_path, download):
    for name in ("first", "second"):
        variant(smoke, tmp_path / "artifact" / name, name=name)
    shutil.make_archive(tmp_path / "artifact", "zip", tmp_path / "artifact")
    kit("bless", download, "--reason", "From CI", cwd=tmp_path)
    assert sorted(path.name for path in (tmp_path / "baselines").iterdir()) == ["first", "second"]


@pytest.mark.parametrize(
    ("change", "metadata", "message"),
    [
        (None, {"finished": False}, "unfinished"),
        (None, {"injected": "clip-disabled"}, "injected"),
        (None, {"capabilities": {"reproducible_norm": False}}, "reproducible norm"),
        (None, {"capabilities": {}, "profile": {"accuracy_mode": False}}, "the accuracy mode of"),
        (None, {"first_step": 2}, "resumed"),
        (None, {"observations": [{"code": "gradient-lost", "message": "", "step": 1}]}, "gradient-lost"),
        (None, {"name": "good"}, "would both become"),
        (lambda rows: find(rows, 4, "grad").update(non_finite=1), {}, "non-finite"),
        (lambda rows: find(rows, 4, "compute_weight").update(digest="0"), {}, "stale-weights"),
    ],
)
def test_one_unsound_run_stops_the_whole_blessing(smoke, tmp_path, change, metadata, message):
    variant(smoke, tmp_path / "good", name="good")
    variant(smoke, tmp_path / "bad", change, **metadata)
    assert message in kit("bless", "good", "bad", "--reason", "Why", cwd=tmp_path, expect=2).stderr
    assert not (tmp_path / "baselines").exists()


@pytest.mark.parametrize("reason", [[], ["--reason", " "]])
def test_bless_needs_a_reason(smoke, tmp_path, reason):
    assert "--reason" in kit("bless", smoke.path, *reason, cwd=tmp_path, expect=2).stderr


def test_a_failed_write_keeps_the_old_baseline(smoke, nudged, tmp_path):
    kit("bless", smoke.path, "--reason", "First", cwd=tmp_path)
    before = {path: path.read_bytes() for path in (tmp_path / "baselines" / "smoke").iterdir()}
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)); import accuracy_kit.__main__"
    result = subprocess.run(
        [sys.executable, "-B", "-c", full_disk, "bless", "nudged", "--reason", "Second"],
        cwd=tmp_path,
        capture_output=True,
    )
    assert (result.returncode, b"File too large" in result.stderr) == (2, True)
    assert {path: path.read_bytes() for path in (tmp_path / "baselines" / "smoke").iterdir()} == before


def test_show(smoke, tmp_path):
    assert "smoke/portable.parquet" in kit("show", cwd=tmp_path).stdout
    assert "10 steps on 4 ranks" in kit("show", smoke.path.parent, cwd=tmp_path).stdout
    assert find(smoke.rows.to_pylist(), 2, "loss")["digest"] in kit("show", "smoke", "--step", "2", cwd=tmp_path).stdout
    assert "does not exist" in kit("show", "nothing", cwd=tmp_path, expect=2).stderr


def test_names_cannot_steer_the_terminal_or_markdown(smoke, tmp_path):
    variant(smoke, tmp_path / "run", lambda rows: rows[0].update(name="\x1b[2J<b>|"))
    assert "\\x1b[2J" in kit("compare", "run", cwd=tmp_path, expect=1).stdout
    assert "\\<b\\>\\|" in kit("compare", "run", "--format", "markdown", cwd=tmp_path, expect=1).stdout


def test_doctor(tmp_path):
    printed = kit("doctor", cwd=tmp_path).stdout
    for phrase in (
        "gloo",
        "kernels: numba",
        "reproducible norm (exact): yes",
        "reproducible norm (torch): no",
        "fingerprint",
    ):
        assert phrase in printed
