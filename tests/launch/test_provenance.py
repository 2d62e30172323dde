"""A run names its commit and its uncommitted changes as earlier releases did."""

import subprocess
import sys

from accuracy_kit.launch import provenance, search_paths
from accuracy_kit.records import digests


def state():
    described = provenance.describe()
    return described["commit"], described["dirty"], described["uncommitted"]


def test_the_digest_is_that_of_the_stripped_and_decoded_diff(project, monkeypatch):
    monkeypatch.chdir(project.root)
    assert state() == (project.first, False, None)
    with (project.root / "train.py").open("ab") as script:
        script.write(b"# Latin-1: \xe9 \r\n")
    diff = subprocess.check_output(["git", "diff", "--no-ext-diff", "--no-color", "--full-index", "HEAD"])
    assert state() == (project.first, True, digests.of_bytes(diff.decode(errors="replace").strip().encode()))


def test_it_follows_the_user_s_git_variables_and_needs_no_repository(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert state() == (None, None, None)
    monkeypatch.setenv("GIT_DIR", str(project.root / ".git"))
    monkeypatch.setenv("GIT_WORK_TREE", str(project.root))
    assert state() == (project.first, False, None)
    monkeypatch.setenv("PATH", "")
    assert state() == (None, None, None)


def test_search_paths_stay_with_the_user_and_out_of_the_record(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", "/home/someone/libraries")
    described = provenance.describe()
    key = described[provenance.SEARCH_PATHS]
    found = search_paths.recall(key)
    assert (found.interpreter, found.variables["PYTHONPATH"]) == (sys.executable, "/home/someone/libraries")
    assert "someone" not in str(described)
    (file,) = tmp_path.rglob(key)
    assert [search_paths.recall(other) for other in (str(file), f"../paths/{key}", None, "0" * 32)] == [None] * 4
    file.write_bytes(file.read_bytes()[:-3])
    assert search_paths.recall(key) is None
    assert search_paths.recall(provenance.describe()[provenance.SEARCH_PATHS]) == found
