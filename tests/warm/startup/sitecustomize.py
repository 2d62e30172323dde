"""Hand this Python's program to a warm server, pass signals on to it, and end as it ends."""

import contextlib
import json
import os
import signal
import socket
import sys

_MODULES = {
    "accuracy_kit": "cli",
    "accuracy_kit.reference": "torch",
    "accuracy_kit.reference.diagnosis": "torch",
    "torch.distributed.run": "torch",
}
_SCRIPTS = {"accuracy-kit": "cli", "pytest": None}
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def _kind_of_server(program: list[str]) -> str | None:
    if len(program) > 1 and program[0] == "-m":
        return _MODULES.get(program[1])
    if program and os.path.isfile(program[0]):
        return _SCRIPTS.get(os.path.basename(program[0]), "torch")
    return None


def _open_files() -> list[int]:
    # The listing holds its own descriptor too, which is closed by now.
    return [int(name) for name in os.listdir("/dev/fd") if os.path.exists(f"/dev/fd/{name}")]


def _hand_over(sockets: str) -> None:
    """Return only if the program has to run in this interpreter."""
    program, flags = sys.orig_argv[1:], []
    while program and program[0] in ("-u", "-P"):
        flags.append(program.pop(0))
    address = f"{sockets}/{_kind_of_server(program)}-{os.environ.get('PYTHONHASHSEED', 'random')}"
    if not os.path.exists(address):
        return
    files = _open_files()
    request = {
        "program": program,
        "executable": sys.executable,
        "prefix": sys.prefix,
        "command": sys.orig_argv,
        "unbuffered": "-u" in flags or bool(os.environ.get("PYTHONUNBUFFERED")),
        "safe_path": sys.flags.safe_path,
        "folder": os.getcwd(),
        "variables": dict(os.environ),
        "files": files,
    }
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile() as replies:
        try:
            connection.connect(address)
            socket.send_fds(connection, [b"\n"], files)
            connection.sendall(json.dumps(request).encode() + b"\n")
            group = replies.readline()
        except ConnectionError:  # the server could not load, and this interpreter will show why
            return
        if group:
            _pass_signals_to(int(group))
            _end_with(int(replies.readline() or -signal.SIGKILL))


def _pass_signals_to(group: int) -> None:
    def pass_on(number: int, _: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, number)

    for number in _PASSED_ON:
        signal.signal(number, pass_on)


def _end_with(status: int) -> None:
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


# A fork runs the start-up hooks again, and has no command at that point.
if sys.orig_argv and "WARM_PYTHON_SOCKETS" in os.environ:
    _hand_over(os.environ["WARM_PYTHON_SOCKETS"])
