"""Give each Python process of a command a name that is its own, and the same in every run, however it was started.

A name is a rank where a launcher gave one. Otherwise it is the parent's name and the process's place among its
siblings. Helpers, such as a loader's workers, are counted apart: how many there are can depend on a cache.
"""

import contextlib
import json
import os
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from accuracy_kit import patching
from accuracy_kit.launch.protocol import CLUSTER_VARIABLE, NODE_VARIABLE, OUT_VARIABLE

VARIABLE = "ACCURACY_KIT_PROCESS"
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
_HELPERS = ("torch.utils.data", "multiprocessing.", "concurrent.", "ray.")
_RAY_WORKERS = ("/workers/default_worker.py", "/workers/setup_worker.py")
_SETTLING = 0.5
"""How many seconds an elder sibling may take to become a Python, as through a wrapper."""
_ACTORS_PATIENCE = 5.0


class _Identity(NamedTuple):
    """What a process leaves in the environment for its children."""

    process: int | None
    """None where the parent has chosen the name for the child that it is starting."""
    run: str
    rank: str | None
    name: str


_children = Counter[str]()


def name() -> str:
    own = _inherited()
    return own.name if own else "0"


def is_ray_worker() -> bool:
    return any(word.endswith(_RAY_WORKERS) for word in sys.orig_argv)


def take_on(on_change: Callable[[bool], None]) -> None:
    """Name this process, and later its forks. `on_change` hears of a new name, and whether a fork is the cause."""
    _adopt(_own_name())

    def in_fork() -> None:
        parent, number = _inherited(), _children["fork"]
        _children.clear()
        _adopt(parent.name if parent and parent.process is None else f"{name()}/fork{number}")
        on_change(True)

    def begin_task(original: Callable[..., None], worker: Any, task: Any, *args: Any, **kwargs: Any) -> None:
        if worker.actor_id.is_nil() or name() == "ray":
            _adopt(_name_of_task(task) if worker.actor_id.is_nil() else _name_left_for(worker.actor_id))
            on_change(False)
        original(worker, task, *args, **kwargs)

    import random  # noqa: F401 - its own reaction to a fork must come before ours

    os.register_at_fork(before=lambda: _children.update(["fork"]), after_in_child=in_fork)
    patching.wrap_on_import("multiprocessing.process:BaseProcess.start", _start_process)
    patching.wrap_on_import("ray.actor:ActorClass._remote", _start_actor)
    patching.wrap_on_import("ray.remote_function:RemoteFunction._remote", _start_task)
    patching.wrap_on_import("ray._private.worker:Worker.record_task_log_start", begin_task, is_optional=True)


def _inherited() -> _Identity | None:
    found = _Identity(*json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None
    return found if found and found.run == os.environ.get(OUT_VARIABLE) else None


def _adopt(new: str, is_for_child: bool = False) -> None:
    process = None if is_for_child else os.getpid()
    os.environ[VARIABLE] = json.dumps([process, os.environ.get(OUT_VARIABLE), _rank(os.environ), new])


def _rank(variables: Any) -> str | None:
    return next(filter(None, map(variables.get, _RANK_VARIABLES)), None)


def _own_name() -> str:
    parent, rank = _inherited(), _rank(os.environ)
    if parent and parent.process in (None, os.getpid()):
        return parent.name
    if is_ray_worker():
        return "ray"  # which of the idle workers gets which work is chance, so each piece of work has the name
    if parent and rank not in (None, parent.rank):
        return str(rank)
    if parent:
        kind = _kind_of(sys.orig_argv)
        return f"{parent.name}/{kind}{_elder_siblings(kind)}"
    node, elders = os.environ.get(NODE_VARIABLE, "0"), _elder_siblings(None)
    return (rank or "0") + f"@{node}" * (node != "0") + f"+{elders}" * bool(elders)


def _kind_of(command: list[str]) -> str:
    """The user's scripts are one kind, so that renaming one changes no seed."""
    for word, following in zip(command[1:], [*command[2:], ""], strict=False):
        if word in ("-c", "-m"):
            return following if word == "-m" else word
        if not word.startswith("-"):
            return os.path.basename(word) if "site-packages" in word else "script"
    return "script"


def _numbered(kind: str) -> str:
    _children[kind] += 1
    return f"{name()}/{kind}:{_children[kind]}"


def _kind_by_home(thing: object) -> str:
    home = str(getattr(thing, "__module__", ""))
    return f"{home}.{getattr(thing, '__name__', '')}" if home.startswith(_HELPERS) else "process"


def _start_process(original: Callable[..., None], process: Any) -> None:
    own = name()
    _adopt(_numbered(_kind_by_home(getattr(process, "_target", None))), is_for_child=True)
    try:
        original(process)
    finally:
        _adopt(own)


def _start_actor(original: Callable[..., Any], actor_class: Any, *args: Any, **kwargs: Any) -> Any:
    """An actor's own identity holds the time, so its maker leaves it a name."""
    handle = original(actor_class, *args, **kwargs)
    with contextlib.suppress(OSError, AttributeError):
        kind = _kind_by_home(actor_class.__ray_metadata__.modified_class)
        _register(handle._actor_id.hex()).symlink_to(_numbered(kind))
    return handle


def _start_task(original: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    """A task's holds the number of its job, which is another each time on a cluster that goes on running."""
    results = original(function, *args, **kwargs)
    with contextlib.suppress(OSError, AttributeError):
        if CLUSTER_VARIABLE in os.environ:
            first = results[0] if isinstance(results, list) else getattr(results, "_generator_ref", results)
            _register(first.task_id().hex()).symlink_to(_numbered(f"task-{_kind_by_home(function._function)}"))
    return results


def _name_of_task(task: Any) -> str:
    if CLUSTER_VARIABLE not in os.environ:
        return f"task{task.hex()}"
    _children.clear()
    return _name_left_for(task)


def _name_left_for(work: Any) -> str:
    deadline = time.monotonic() + _ACTORS_PATIENCE
    with contextlib.suppress(OSError):  # its host may not see the run's folder
        link = _register(work.hex())
        while not link.is_symlink() and time.monotonic() < deadline:
            time.sleep(0.01)
        return os.readlink(link)
    return "actor"


def _register(entry: str) -> Path:
    folder = Path(os.environ[OUT_VARIABLE], "parts", "processes")
    folder.mkdir(exist_ok=True)
    return folder / entry


class _Process(NamedTuple):
    started: int
    """In ticks since the host started."""
    number: int
    parent: int
    command: list[str]
    family: str
    is_python: bool


def _elder_siblings(kind: str | None) -> int:
    """Those that have come this far are in the run's folder, and the others are still alive."""
    try:
        own = _process(os.getpid())._replace(family=_family(os.environ))
        folder = _register(f"{zlib.crc32(f'{own.family} {kind}'.encode()):08x}")
        folder.mkdir(exist_ok=True)
        (folder / f"{own.started}-{own.number}").touch()
        elders = list(_elders(own))
        youngest = max((elder.started for elder in elders if not elder.is_python), default=0)
        if (age := time.clock_gettime(time.CLOCK_BOOTTIME) - youngest / os.sysconf("SC_CLK_TCK")) < _SETTLING:
            time.sleep(_SETTLING - max(age, 0))
            elders = list(_elders(own))
        found = {elder[:2] for elder in elders if elder.is_python and kind in (None, _kind_of(elder.command))}
        found |= {(int(started), int(number)) for started, number in (entry.split("-") for entry in os.listdir(folder))}
    except OSError:
        return 0
    return sum(other < own[:2] for other in found)


def _elders(own: _Process) -> Iterator[_Process]:
    """The earlier processes that were started with the same variables, less forks and this one's ancestors."""
    relatives = {}
    for number in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if (other := _process(number)).family == own.family and other[:2] < own[:2]:
                relatives[number] = other
    ancestor = own.parent
    while ancestor in relatives:
        ancestor = relatives.pop(ancestor).parent
    for other in relatives.values():
        parent = relatives.get(other.parent)
        if not (other.is_python and parent and parent.is_python):
            yield other


def _process(number: int) -> _Process:
    folder = Path("/proc", str(number))
    fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
    variables = dict(entry.partition("=")[::2] for entry in os.fsdecode((folder / "environ").read_bytes()).split("\0"))
    command = os.fsdecode((folder / "cmdline").read_bytes()).split("\0")
    is_python = os.readlink(folder / "exe") == os.readlink("/proc/self/exe")
    return _Process(int(fields[19]), number, int(fields[1]), command, _family(variables), is_python)


def _family(variables: Any) -> str:
    return json.dumps([*map(variables.get, (OUT_VARIABLE, NODE_VARIABLE, VARIABLE)), _rank(variables)])
