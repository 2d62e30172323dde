"""Give a rerun a scratch layer for all that it writes, and discard it afterwards.

The user's files are never changed and put back, so it does not matter when or how a rerun dies. The kernel keeps the
layer where it can (fence.py), and elsewhere each Python process does (startup/accuracy_kit_guard), while the
kernel refuses all other writes if it can.
"""

import fcntl
import functools
import getpass
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from accuracy_kit.errors import ProfileError
from accuracy_kit.launch import fence
from accuracy_kit.launch.protocol import LAYER_VARIABLE

CHOICE_VARIABLE = "ACCURACY_KIT_GUARD"
_PREFIX = "ak-rerun-"  # short, since the paths of sockets in it have a limit


@dataclass(frozen=True)
class Layer:
    folder: Path
    memory: Path | None
    """Takes the writes to shared memory, if the kernel keeps the layer."""
    kept: tuple[Path, ...] = ()
    """Folders of our own, which are written in place."""

    def around(
        self, command: Sequence[str], out: Path, watched: tuple[int, int] | None = None
    ) -> tuple[list[str], dict[str, str]]:
        """The command and the variables that run `command` in the layer, with `out` written in place."""
        private = self.folder / "tmp"
        caches, moved = _caches(private)
        facts = {
            "layer": str(self.folder),
            "memory": str(self.memory),
            "is_mounted": self.memory is not None,
            "kept": [os.path.realpath(folder) for folder in (*caches, *self.kept, private, out)],
            "private": str(private),
            "watched": watched,
            "report": str(self._report),
        }
        plan = json.dumps(facts)
        entering = [sys.executable, "-I", "-S", fence.__file__, plan] if self.memory or fence.version() else []
        return [*entering, *command], {LAYER_VARIABLE: plan, **({} if self.memory else moved)}

    def files_read(self) -> list[str]:
        """Those that were last changed within the `watched` times."""
        return os.fsdecode(self._report.read_bytes()).split("\0")[:-1] if self._report.exists() else []

    @property
    def _report(self) -> Path:
        return self.folder / "tmp" / "files-read"


def layer(*kept: Path) -> AbstractContextManager[Layer]:
    return _layer(_covers_every_program(), kept)


def limits() -> str | None:
    """What a user must know before a command is run again."""
    if _covers_every_program():
        return None
    fate = "is refused" if fence.version() else "is not guarded"
    return f"reruns discard what Python writes; what shell commands and other programs write {fate} here"


def _covers_every_program() -> bool:
    """If not, only what Python processes write is redirected."""
    if (choice := os.environ.get(CHOICE_VARIABLE, "")) not in ("", "python"):
        raise ProfileError(f"{CHOICE_VARIABLE}={choice}: there is no such guard. Set it to python, or unset it.")
    return not choice and _can_mount()


@functools.cache
def _can_mount() -> bool:
    if sys.platform != "linux" or not os.access(fence.SHARED_MEMORY, os.W_OK):
        return False
    with _layer(True, ()) as trial:
        old, new = trial.folder / "old", trial.folder / "new"
        (old / "inner").mkdir(parents=True)
        code = "import os, sys; os.rename(*sys.argv[1:]); os.rmdir(sys.argv[2] + '/inner')"
        command, _ = trial.around([sys.executable, "-I", "-S", "-c", code, str(old), str(new)], trial.folder / "tmp")
        return subprocess.run(command, capture_output=True).returncode == 0 and old.exists()


@contextmanager
def _layer(is_mounted: bool, kept: tuple[Path, ...]) -> Iterator[Layer]:
    with ExitStack() as stack:
        folder = stack.enter_context(_scratch(Path(tempfile.gettempdir()).resolve()))
        for name in ("files", "tmp"):
            (folder / name).mkdir()
        yield Layer(folder, stack.enter_context(_scratch(Path(fence.SHARED_MEMORY))) if is_mounted else None, kept)


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """A folder that is locked while it is in use. One that nobody has locked was left by a kill."""
    for other in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), _locked(other, fcntl.LOCK_NB):
            if other.lstat().st_uid == os.getuid() and (other / "claimed").exists():
                _discard(other)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    with _locked(folder, 0):
        try:
            (folder / "claimed").touch()
            yield folder
        finally:
            _discard(folder)


@contextmanager
def _locked(folder: Path, flags: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)


def _discard(folder: Path) -> None:
    for parent, names, _ in os.walk(folder):  # a script may have made its folders read-only
        for inner in (Path(parent, name) for name in names):
            with suppress(OSError):
                if not inner.is_symlink():
                    inner.chmod(0o700)
    for part in folder.glob("*/"):  # the claim goes last, in case we are killed meanwhile
        shutil.rmtree(part, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)


def _caches(private: Path) -> tuple[list[Path], dict[str, str]]:
    """The folders that compilers and downloaders fill in native code with what can be made again.

    A variable may name a folder that holds much more, such as a job's scratch space. That one is guarded like any
    other, and the variables that are returned keep native code out of it.
    """

    def named(variable: str, usual: Path) -> Path:
        return Path(os.path.expanduser(os.environ.get(variable) or usual)).resolve()

    home, temporary = Path(os.path.expanduser("~")), Path(tempfile.gettempdir())
    cache = named("XDG_CACHE_HOME", home / ".cache")
    hub = named("HF_HOME", cache / "huggingface")
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = f"uid_{os.getuid()}"
    of_compilers = {
        "TORCHINDUCTOR_CACHE_DIR": temporary / f"torchinductor_{user}",
        "TORCH_EXTENSIONS_DIR": cache / "torch_extensions",
        "TRITON_CACHE_DIR": named("TRITON_HOME", home) / ".triton" / "cache",
        "CUDA_CACHE_PATH": home / ".nv" / "ComputeCache",
        "NUMBA_CACHE_DIR": cache / "numba",
        "HF_XET_CACHE": hub / "xet",
    }
    folders, variables = [named("RAY_TMPDIR", temporary) / "ray"], {}
    of_downloads = {f"HF_{name.upper()}_CACHE": hub / name for name in ("hub", "datasets", "modules")}
    for variable, usual in (of_compilers | of_downloads).items():
        folder = named(variable, usual)
        if folder == usual.resolve() or folder.name.startswith("torchinductor_"):
            folders.append(folder)
        elif variable in of_compilers:
            variables[variable] = str(private)
        else:
            variables["HF_HUB_DISABLE_XET"] = "1"
    return [folder for folder in folders if not Path.cwd().resolve().is_relative_to(folder)], variables
