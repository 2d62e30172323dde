"""Run the real program, and make variants of its records."""

import contextlib
import dataclasses
import io
import json
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import pyarrow as pa

import warm
from accuracy_kit.cli.app import dispatch
from accuracy_kit.cli.options import tolerance_of
from accuracy_kit.compare.scope import Scope
from accuracy_kit.logs import Options, as_told
from accuracy_kit.readers.registry import open_one
from accuracy_kit.records import store
from accuracy_kit.records.schema import SCHEMA
from accuracy_kit.reports.comparison import as_json
from accuracy_kit.verdicts import compare

ROOT = Path(__file__).parent.parent
SMOKE_BASELINE = ROOT / "baselines" / "smoke" / "portable.parquet"
COMMAND = [sys.executable, "-m", "accuracy_kit"]


def kit(*arguments, cwd, expect=0, env=None, quoting=False, unexpected=False, stdin="", cold=False):
    """Run the program. Unless `cold` is set, it and the Pythons that it starts are forked from a warm server.

    `quoting` allows a traceback that is the user's script's own.
    """
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}) if cold else warm.environment(env),
        capture_output=True,
        text=True,
        input=stdin,
        timeout=300,
    )
    assert result.returncode == expect, result.stdout + result.stderr
    assert "Traceback" not in result.stderr or quoting
    assert ("error: unexpected" in result.stderr) == unexpected
    return result


def status_of(*arguments):
    """The program's exit status, without starting a process."""
    return dispatch(list(map(str, arguments)), [])


def answer(*arguments, expect=0):
    """What the program prints as JSON, without starting a process."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = status_of(*arguments, "--format", "json")
    assert status == expect, printed.getvalue()[:2000]
    assert '"unexpected' not in printed.getvalue()
    return json.loads(printed.getvalue())


def report(command, *arguments, **options):
    return json.loads(kit(command, "--format", "json", *arguments, **options).stdout)


def judge(run, reference, rtol=None, atol=None, log_every=None, micro_batches=None, **scope):
    """What `compare --format json` would print, without starting a process."""
    scope = Scope(tolerance=tolerance_of(rtol, atol), **scope)
    sides = as_told([open_one(run), open_one(reference)], Options(log_every=log_every, micro_batches=micro_batches))
    return as_json(compare(*sides, scope))


def sets(*assignments):
    return [word for assignment in assignments for word in ("--set", assignment)]


def free_port():
    """From below the range that the system hands out, where another test's ranks could take it before it is used."""
    for port in random.SystemRandom().sample(range(20_000, 32_000), 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no free port")


def codes(document):
    return [finding["code"] for finding in document["findings"]]


def variant(record, folder=None, change=None, **metadata):
    """A properly sealed copy. `change` edits the list of rows in place, or returns a new one."""
    table = record.rows
    if change:
        rows = table.to_pylist()
        changed = change(rows)
        table = pa.Table.from_pylist(rows if changed is None else changed, SCHEMA)
    copy = type(record)(
        table, dataclasses.replace(record.metadata, **metadata), Path(folder or "variant") / store.FILE_NAME
    )
    if folder:
        folder.mkdir(parents=True)
        store.write(copy)
    return copy


def find(rows, step, kind, name=None):
    return next(row for row in rows if (row["step"], row["kind"]) == (step, kind) and name in (None, row["name"]))
