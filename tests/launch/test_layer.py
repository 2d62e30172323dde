"""In a rerun's layer, files behave as they do on disk, and the disk stays as it was."""

import http.server
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from unittest import mock

import pytest

import file_calls
import sweeps
from accuracy_kit.launch import fence, guard
from accuracy_kit.profile.files import STARTUP
from file_states import state_of
from program import kit

on_both = pytest.mark.parametrize("guard_kind", ["python", "mounts"], indirect=True)


def guarded(folder, *command, **variables):
    with mock.patch.dict(os.environ, variables), guard.layer() as layer:
        command, plan = layer.around([shutil.which(command[0]), *map(str, command[1:])], layer.folder / "tmp")
        env = os.environ | plan | {"PYTHONPATH": str(STARTUP)}
        result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=120)
    assert not layer.folder.exists()
    assert result.returncode == 0, result.stderr
    return result.stdout


@on_both
@pytest.mark.parametrize("seed", sweeps.cases([0], range(1, 9)))
def test_random_calls_give_what_they_give_on_disk(guard_kind, seed, tmp_path):
    for case in range(12):
        (tmp_path / str(case) / "top").mkdir(parents=True)
        file_calls.fill(tmp_path / str(case) / "top")
    before, command = state_of(tmp_path), [sys.executable, file_calls.__file__, str(tmp_path), str(seed)]
    in_the_layer = guarded(tmp_path, *command)
    assert state_of(tmp_path) == before
    assert in_the_layer.splitlines() == subprocess.check_output(command, text=True).splitlines()
    assert state_of(tmp_path) != before


@on_both
def test_caches_devices_and_sockets_work_and_shared_memory_is_guarded(guard_kind, tmp_path):
    code = """
import multiprocessing, os, pickle, socket, subprocess, sys, tempfile
open(os.devnull, "w").write("x")
open(os.environ["TRITON_HOME"] + "/.triton/cache/kernel", "w").write("compiled")
open(sys.argv[1], "w").write("changed")
socket.socket(socket.AF_UNIX).connect("socket")
with tempfile.TemporaryDirectory() as folder, multiprocessing.Manager() as manager:
    subprocess.run(["touch", folder + "/built"], check=True)
    assert list(manager.list(os.listdir(folder))) == ["built"]
os.mkdir("new")
subprocess.run([sys.executable, "-c", "open('child', 'w').write('read back')"], cwd="new", check=True)
print(pickle.loads(pickle.dumps(open))("new/child").read())
"""
    (cache := tmp_path / "home" / ".triton" / "cache").mkdir(parents=True)
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path / "socket"))
        listener.listen()
        printed = guarded(tmp_path, sys.executable, "-c", code, file.name, TRITON_HOME=str(tmp_path / "home"))
        assert (printed, file.read()) == ("read back\n", b"")
    assert (cache / "kernel").read_text() == "compiled"
    assert not (tmp_path / "new").exists()


def test_a_call_that_goes_past_the_redirection_is_refused(tmp_path, monkeypatch):
    code = """
import _io, os, posix
for call in (lambda: posix.unlink("mine"), lambda: _io.FileIO("mine", "w"), lambda: posix.rename("mine", "other")):
    try:
        call()
    except PermissionError as error:
        print(error.strerror)
"""
    (tmp_path / "mine").write_text("mine")
    before = state_of(tmp_path)
    monkeypatch.chdir(tmp_path)
    # A cache that would take in the working folder is none.
    printed = guarded(tmp_path, sys.executable, "-c", code, TRITON_CACHE_DIR=str(tmp_path))
    assert (printed.count("A rerun may not change your files"), state_of(tmp_path)) == (3, before)


@pytest.mark.parametrize("guard_kind", ["mounts"], indirect=True)
def test_mounts_cover_a_shell(guard_kind, tmp_path):
    file_calls.fill(tmp_path)
    before = state_of(tmp_path)
    printed = guarded(tmp_path, "sh", "-c", "mv a c && rm -r c/a && echo new | tee link >/dev/null && cat b && ls c")
    assert (printed.split(), state_of(tmp_path)) == (["new", "b", "link"], before)


def test_an_unknown_guard_is_refused(tmp_path):
    result = kit("verify", "--", "true", cwd=tmp_path, env={guard.CHOICE_VARIABLE: "off"}, expect=2)
    assert "ACCURACY_KIT_GUARD=off: there is no such guard" in result.stderr


def test_trackers_are_switched_off_and_nothing_is_pushed(tmp_path):
    code = """
import os, huggingface_hub as hub
repository = hub.create_repo("someone/model", exist_ok=True).repo_id
hub.upload_file(path_or_fileobj=b"x", path_in_repo="x", repo_id=repository)
hub.HfApi().upload_folder(folder_path=".", repo_id=repository, run_as_future=True).result()
print(repository, os.environ["WANDB_MODE"], os.environ["MLFLOW_TRACKING_URI"][:5], os.environ.get("MLFLOW_RUN_ID"))
"""
    heard = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append(self.path)
            self.send_error(400)

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        theirs = {"HF_ENDPOINT": address, "WANDB_MODE": "online", "MLFLOW_TRACKING_URI": address, "MLFLOW_RUN_ID": "1"}
        printed = guarded(tmp_path, sys.executable, "-c", code, **theirs)
        server.shutdown()
    assert (printed.split(), heard) == (["someone/model", "disabled", "file:", "None"], [])


@on_both
def test_a_folder_that_a_variable_calls_a_cache_is_guarded(guard_kind, tmp_path):
    (tmp_path / "work").mkdir(), (tmp_path / "scratch").mkdir()
    (saved := tmp_path / "scratch" / "model.pt").write_text("mine")
    caches = dict.fromkeys(["HF_DATASETS_CACHE", "TRITON_CACHE_DIR"], str(saved.parent))
    guarded(tmp_path / "work", sys.executable, "-c", f"open({str(saved)!r}, 'w')", **caches)
    assert saved.read_text() == "mine"


@on_both
def test_a_rerun_imports_what_it_wrote(guard_kind, tmp_path):
    (tmp_path / "old.py").write_text("print('stale')")
    code = """
import os, runpy
os.mkdir("package")
for name in ("old", "new", "package/inner"):
    open(f"{name}.py", "w").write(f"print('{name}')")
import old, new, package.inner
runpy.run_path("old.py")
"""
    assert guarded(tmp_path, sys.executable, "-Bc", code).split() == ["old", "new", "package/inner", "old"]


@pytest.mark.skipif(not fence.version() or not shutil.which("cc"), reason="needs Landlock and a compiler")
def test_native_code_cannot_change_a_file_and_can_still_compile(tmp_path):
    (tmp_path / "model.pt").write_text("mine")
    code = """
import os, sqlite3, subprocess, sys, tempfile
for line in ("rm model.pt", "echo > model.pt", "mv model.pt other", "mkdir new", "truncate -s 0 model.pt"):
    assert os.system(line), line
built = tempfile.mkdtemp() + "/program"
subprocess.run(["cc", "-xc", "-", "-o", built], input=b"int main() { return 0; }", check=True)
subprocess.run([built], check=True)
subprocess.run(["env", sys.executable, "-c", "import os; print(os.environ['TMPDIR'])"], check=True)
"""
    assert guarded(tmp_path, sys.executable, "-c", code, TMPDIR=str(tmp_path)).strip() == str(tmp_path)
    assert (tmp_path / "model.pt").read_text() == "mine"
