"""Claim a folder for a run, without ever overwriting anything."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from accuracy_kit.errors import RecordError
from accuracy_kit.records import local_commands, parts


def claim(out: Path | None, name: str) -> Path:
    """`out` must be new or empty. The default is the first free runs/NAME-N."""
    if out is None:
        Path("runs").mkdir(exist_ok=True)
        for number in itertools.count(1):
            with suppress(FileExistsError):
                (out := Path("runs", f"{name}-{number}")).mkdir()
                break
    assert out is not None
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        with suppress(FileExistsError):
            fill(out)
            return out
    raise RecordError(f"--out {out} already exists and is not an empty folder. Give a new one, or remove it.")


def fill(out: Path) -> None:
    (out / parts.FOLDER).mkdir(parents=True)  # of two launches at once, only one gets past this
    (out / "logs").mkdir()
    local_commands.keep_out_of_git(out)


def empty(folder: Path) -> None:
    """Remove what `claim` and the launch have put into a folder, and nothing else."""
    for name in (parts.FOLDER, "logs"):
        shutil.rmtree(folder / name)
    for name in (local_commands.FILE_NAME, ".gitignore"):
        (folder / name).unlink(missing_ok=True)


def claim_empty(out: Path | None, name: str) -> Path:
    """The same for a folder of runs."""
    folder = claim(out, name)
    empty(folder)
    return folder


@contextmanager
def workspace(out: Path | None, name: str) -> Iterator[Path]:
    """A new folder for runs, which git does not see. It goes again if nothing was put into it."""
    folder = claim_empty(out, name)
    (folder / ".gitignore").write_text("*\n")
    try:
        yield folder
    finally:
        if out is None and len(list(folder.iterdir())) == 1:
            shutil.rmtree(folder)
