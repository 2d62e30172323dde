"""Claim a folder for a run, without ever overwriting anything."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from accuracy_kit.errors import RecordError
from accuracy_kit.records import parts


def claim(out: Path | None, name: str) -> Path:
    """`out` must be new or empty. The default is the first free runs/NAME-N."""
    if out is None:
        Path("runs").mkdir(exist_ok=True)
        for number in itertools.count(1):
            out = Path("runs", f"{name}-{number}")
            try:
                out.mkdir()
                break
            except FileExistsError:
                continue
    assert out is not None
    taken = RecordError(f"--out {out} already exists and is not an empty folder. Give a new one, or remove it.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise taken
    try:
        (out / parts.FOLDER).mkdir(parents=True)  # of two launches at once, only one gets past this
    except FileExistsError:
        raise taken from None
    (out / "logs").mkdir()
    return out


def claim_empty(out: Path | None, name: str) -> Path:
    """The same for a folder of runs."""
    folder = claim(out, name)
    for unneeded in list(folder.iterdir()):
        unneeded.rmdir()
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
