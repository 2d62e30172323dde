"""Record the workers of a Ray cluster that was running before the command."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import local_ray
from accuracy_kit.readers.runs import open_record
from launchers import until
from program import free_port, judge, kit

pytestmark = [pytest.mark.sweep, pytest.mark.cold]

DRIVER = [sys.executable, Path(__file__).with_name("ray_driver.py")]


@pytest.fixture(scope="module")
def cluster():
    """The variables that lead a driver to it."""
    with tempfile.TemporaryDirectory(prefix="ray-") as folder:  # short, since the paths of sockets have a limit
        port, variables = free_port(), local_ray.variables(Path(folder)) | {"RAY_TMPDIR": folder}
        flags = ["--node-ip-address=127.0.0.1", f"--port={port}", "--include-dashboard=false", "--disable-usage-stats"]
        sizes = ["--num-cpus=2", f"--object-store-memory={80 << 20}"]
        command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", *flags, *sizes]
        own = {"RAY_enable_worker_prestart": "0", "PYTHONPATH": "/of/the/cluster"}
        log = Path(folder, "head.log")
        with (
            log.open("w") as file,
            psutil.Popen(command, env=os.environ | variables | own, stdout=file, stderr=file) as head,
        ):
            try:
                until(lambda: head.poll() is not None or Path(folder, "ray", "ray_current_cluster").exists())
                assert head.poll() is None, log.read_text()
                yield variables | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
            finally:
                for process in [head, *(head.children(recursive=True) if head.poll() is None else ())]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


def run(cluster, folder, case, *flags, out="run", expect=0):
    arguments = ["run", "--out", out, *flags, "--", *DRIVER, case, "--token=swordfish"]
    return kit(*arguments, cwd=folder, env=cluster, expect=expect, quoting=True, cold=True).stderr


def test_nested_actors_make_one_record_and_keep_their_variables(cluster, tmp_path):
    run(cluster, tmp_path, "nested")
    metadata = open_record(tmp_path / "run").metadata
    assert (metadata.ranks, metadata.steps, metadata.finished) == (2, 4, True)
    nested, detached = json.loads((tmp_path / "facts.json").read_text())
    assert (nested["variables"]["OF_JOB"], nested["variables"]["OF_ACTOR"]) == ("1", "2")
    assert str(tmp_path / "library") in nested["variables"]["PYTHONPATH"].split(os.pathsep)
    assert "/of/the/cluster" in detached["variables"]["PYTHONPATH"].split(os.pathsep)
    assert "swordfish" not in json.dumps(nested)
    assert (nested["is_hooked"], detached["is_hooked"]) == (True, False)


def test_unseeded_tasks_repeat_and_stop_after_the_steps(cluster, tmp_path):
    for out in ("a", "b"):
        run(cluster, tmp_path, "tasks", "--steps", 3, out=out)
    compared, metadata = judge(tmp_path / "a", tmp_path / "b"), open_record(tmp_path / "a").metadata
    assert (compared["verdict"], metadata.ranks, metadata.steps, metadata.was_stopped) == ("identical", 2, 3, True)


@pytest.mark.long
def test_ray_train_is_recorded(cluster, tmp_path):
    run(cluster, tmp_path, "trainer", "--steps", 3)
    metadata = open_record(tmp_path / "run").metadata
    assert (metadata.ranks, metadata.steps, metadata.finished) == (2, 3, True)


@pytest.mark.parametrize("case", ["killed", "killed-between-calls"])
def test_a_killed_worker_is_named(case, cluster, tmp_path):
    assert "; rank 1 ended abruptly" in run(cluster, tmp_path, case, expect=2)
    assert not open_record(tmp_path / "run").metadata.finished


def test_a_rerun_is_refused_and_another_job_is_untouched(cluster, tmp_path):
    said = kit("verify", "--", *DRIVER, "nested", cwd=tmp_path, env=cluster, expect=2, cold=True).stderr
    assert "connects to a running Ray cluster" in said
    assert not list(tmp_path.glob("store-*"))
    subprocess.run([*DRIVER, "bystander"], cwd=tmp_path, env=os.environ | cluster, check=True, timeout=200)
    facts = json.loads((tmp_path / "facts.json").read_text())
    assert (facts["is_hooked"], [name for name in facts["variables"] if "ACCURACY_KIT_OUT" in name]) == (False, [])
