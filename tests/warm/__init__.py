"""Start Python programs as forks of a server that has already loaded torch, which saves seconds for each.

A Python that is started with `environment()` runs startup/sitecustomize.py, and so does every Python that it starts in
turn. That hands the program to server.py, and then stands in for it. The program is still a process of its own, with
its arguments, folder, variables, open files, start-up hooks and exit status.

These always get a new interpreter: `python -c`, most interpreter flags and `-m` modules, a changed variable that is
read while loading (such as ATEN_CPU_CAPABILITY), and a module that hides a loaded one.

Mark a test `cold` if it depends on the order of imports, the process tree, orphans, resource limits, the teardown of
modules, or a new hash seed for each process. `pytest --cold` runs every test that way.
"""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

VARIABLE = "WARM_PYTHON_SOCKETS"
_HERE = Path(__file__).parent
# The command line must work without torch. The hash seed cannot change after the start, and `run` sets it to 0.
_SERVERS = [("cli", "random"), ("torch", "random"), ("torch", "0")]


def environment(changes: Mapping[str, str] | None = None) -> dict[str, str]:
    """The variables for a program that may start warm."""
    variables = {**os.environ, **(changes or {})}
    if VARIABLE in variables:
        # It comes last, so a test's own sitecustomize wins and gets a new interpreter.
        paths = [variables.get("PYTHONPATH"), str(_HERE / "startup")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return variables


@contextmanager
def serving() -> Iterator[None]:
    """Serve this process and those that it starts. A server loads nothing until it is first needed."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="warm-"))
        for kind, hash_seed in _SERVERS:
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(f"{folder}/{kind}-{hash_seed}")
                listener.listen()
                server = subprocess.Popen(
                    [sys.executable, "-P", "-u", _HERE / "server.py", kind, str(listener.fileno())],
                    env=os.environ | {"PYTHONHASHSEED": hash_seed},
                    stdin=subprocess.PIPE,  # the server ends when this closes
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                )
            stack.enter_context(server)
        os.environ[VARIABLE] = folder
        stack.callback(os.environ.pop, VARIABLE)
        yield
