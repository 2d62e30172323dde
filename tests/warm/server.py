"""`python server.py KIND SOCKET_FD` loads the slow imports once, and runs each requested program in a fork."""

import atexit
import contextlib
import fcntl
import gc
import importlib
import importlib.machinery
import io
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import types
from collections.abc import Mapping
from typing import Any, NoReturn

_FOR_THE_COMMAND_LINE = ("accuracy_kit.cli.app", "accuracy_kit.launch.reference", "pandas", "psutil")
_READ_WHILE_LOADING = (
    *("PYTHON", "LD_", "LC_", "LANG"),
    *("ATEN_", "MKL_", "ONEDNN_", "DNNL_", "OMP_", "OPENBLAS_", "NUMBA_", "NPY_", "ARROW_", "CUDA_"),
    *("TORCH_", "PYTORCH_", "TORCHDYNAMO_", "TORCHINDUCTOR_"),
)
# A fork applies the first two, and the third has chosen the server. torchrun sets the last, which NCCL reads later.
_MAY_DIFFER = ("PYTHONPATH", "PYTHONUNBUFFERED", "PYTHONHASHSEED", "TORCH_NCCL_ASYNC_ERROR_HANDLING")
_MOST_FILES = 200
_IDENTITY = "ACCURACY_KIT_PROCESS"

Request = dict[str, Any]


def _loading_variables(variables: Mapping[str, str]) -> dict[str, str]:
    names = [name for name in variables if name.startswith(_READ_WHILE_LOADING)]
    return {name: variables[name] for name in names if name not in _MAY_DIFFER}


def _python_path(variables: Mapping[str, str]) -> list[str]:
    entries = variables.get("PYTHONPATH", "").split(os.pathsep)
    return [os.path.abspath(entry) for entry in entries if entry]


_OWN_VARIABLES = _loading_variables(os.environ)
_INSTALLED = [entry for entry in sys.path if entry not in _python_path(os.environ)]


def serve(kind: str, listener: socket.socket) -> Request | None:
    """Return in each fork with its request, and in the server with None once the tests are over."""
    is_loaded = False
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        if not is_loaded:
            _load(kind)
            is_loaded = True
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return _attend(connection)
        connection.close()
        _reap()
    _reap()
    return None


def _load(kind: str) -> None:
    if kind == "torch":
        runpy.run_path(os.path.join(os.path.dirname(__file__), "preload.py"))
        return
    for name in _FOR_THE_COMMAND_LINE:
        importlib.import_module(name)
    gc.freeze()


def _reap() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _attend(connection: socket.socket) -> Request:
    """Fork the program, and return in it. This process stays to tell the stand-in how the program ended."""
    _, files, _, _ = socket.recv_fds(connection, 1, _MOST_FILES)
    with connection.makefile() as lines:
        request = json.loads(lines.readline() or "null")
    if request is None:
        os._exit(0)
    os.chdir(request["folder"])
    if not _can_serve(request):
        os._exit(0)
    program = os.fork()
    if program == 0:
        os.setpgid(0, 0)
        connection.close()
        _take_files(files, request["files"])
        return request
    with contextlib.suppress(OSError):
        os.setpgid(program, program)  # here too, as a signal may come before the fork has run
    for file in files:
        os.close(file)
    threading.Thread(target=_end_with_stand_in, args=(connection, program)).start()
    with contextlib.suppress(OSError):
        connection.sendall(b"%d\n" % program)
    status = os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])
    _kill(program)  # a launcher ends the stand-in's group, which these are not in
    with contextlib.suppress(OSError):
        connection.sendall(b"%d\n" % status)
    os._exit(0)


def _end_with_stand_in(connection: socket.socket, group: int) -> None:
    with contextlib.suppress(OSError):
        connection.recv(1)
    _kill(group)


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def _can_serve(request: Request) -> bool:
    if request["prefix"] != sys.prefix or _loading_variables(request["variables"]) != _OWN_VARIABLES:
        return False
    folders = [*_first_on_path(request), *_python_path(request["variables"])]
    return not any(map(_hides_a_loaded_module, folders))


def _hides_a_loaded_module(folder: str) -> bool:
    names = {name.partition(".")[0] for name in os.listdir(folder)} if os.path.isdir(folder) else set()
    for name in names.intersection(sys.modules) - {"sitecustomize"}:
        found = importlib.machinery.PathFinder.find_spec(name, [folder])
        if found and found.origin and found.origin != getattr(sys.modules[name], "__file__", None):
            return True
    return False


def _first_on_path(request: Request) -> list[str]:
    if request["safe_path"]:
        return []
    first = request["program"][0]
    return [os.getcwd() if first == "-m" else os.path.dirname(os.path.realpath(first))]


def _take_files(received: list[int], numbers: list[int]) -> None:
    # They move out of the way first, since one may have arrived under the number that another needs.
    moved = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in received]
    for file in received:
        os.close(file)
    for file, number in zip(moved, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)


def _run(request: Request) -> None:
    """Do what a new interpreter would: set up the process, run the start-up hooks, and run the program."""
    os.environ.clear()
    os.environ.update(request["variables"])
    if name := os.environ.get(_IDENTITY):  # this process takes the stand-in's place
        os.environ[_IDENTITY] = json.dumps([os.getpid(), *json.loads(name)[1:]])
    _open_streams(request["unbuffered"])
    _forget_the_server()
    program = request["program"]
    sys.executable = request["executable"]
    sys.argv = ["-m", *program[2:]] if program[0] == "-m" else program
    sys.path[:] = [*_python_path(os.environ), *_INSTALLED]
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    sys.orig_argv = []
    importlib.import_module("sitecustomize")
    sys.orig_argv = request["command"]
    sys.path[:0] = _first_on_path(request)
    if program[0] == "-m":
        runpy._run_module_as_main(program[1])
        return
    main.__file__ = os.path.join(os.getcwd(), program[0])
    with open(main.__file__, "rb") as file:
        code = compile(file.read(), main.__file__, "exec")
    exec(code, vars(main))


def _open_streams(unbuffered: bool) -> None:
    sys.stdin = sys.__stdin__ = os.fdopen(0, errors=sys.stdin.errors, closefd=False)
    for number, name in ((1, "stdout"), (2, "stderr")):
        stream = io.TextIOWrapper(
            os.fdopen(number, "wb", 0 if unbuffered else -1, closefd=False),
            errors=getattr(sys, name).errors,
            line_buffering=name == "stderr" or os.isatty(number),
            write_through=unbuffered,
        )
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _forget_the_server() -> None:
    sys.modules.pop("sitecustomize", None)
    sys.path_importer_cache.clear()
    tempfile.tempdir = None
    if process := sys.modules.get("multiprocessing.process"):
        process.ORIGINAL_DIR = os.getcwd()
    # Forks that shared a seed would make an unseeded script look repeatable. Python reseeds its own generator.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def run_and_exit(request: Request) -> NoReturn:
    """End as Python does, except that the modules are not taken apart, which takes longer than most programs."""
    status = 0
    try:
        _run(request)
    except SystemExit as stop:
        status = stop.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException as error:
        _report(error)
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    for item in gc.get_objects():  # these are the program's own, as the server's are frozen
        if issubclass(type(item), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                item.flush()
    os._exit(status)


def _report(error: BaseException) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error.with_traceback(frames), frames
    sys.last_exc = error
    sys.excepthook(type(error), error, frames)


if __name__ == "__main__" and (_request := serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))):
    run_and_exit(_request)
