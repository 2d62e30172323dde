"""`python file_calls.py FOLDER SEED` makes random file calls in FOLDER, and prints what each of them gave."""

import errno
import glob
import io
import os
import random
import shutil
import sys
from pathlib import Path

NAMES = ("a", "b", "link")


def fill(folder, depth=2):
    (folder / "b").write_text(f"at depth {depth}")
    (folder / "link").symlink_to("a" if depth % 2 else "b")
    (folder / "a").mkdir()
    if depth:
        fill(folder / "a", depth - 1)


def write(path, mode):
    with open(path, mode) as file:
        return file.write(mode), file.name


def write_raw(path):
    with io.FileIO(path, "a") as file:
        return file.write(b"raw")


def by_descriptor(path, act):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return act(descriptor)
    finally:
        os.close(descriptor)


def inside(path):
    start = os.getcwd()
    os.chdir(path)
    try:
        Path("b").touch()
        return os.path.relpath(os.getcwd(), start), sorted(os.listdir())
    finally:
        os.chdir(start)


def set_facts(path):
    if os.path.isfile(path):
        by_descriptor(path, lambda descriptor: os.fchmod(descriptor, 0o640))
        os.utime(path, (5, 7))
        return os.stat(path).st_mode, os.stat(path).st_mtime
    return os.access(path, os.R_OK)


def listing():
    found = []
    for folder, folders, files in os.walk("."):
        for path in (Path(folder, name) for name in (*folders, *files)):
            found.append((str(path), os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_text()))
    return sorted(found)


CALLS = {
    **{mode: lambda path, _, mode=mode: write(path, mode) for mode in ("w", "a", "x", "r+")},
    "raw": lambda path, _: write_raw(path),
    "read": lambda path, _: Path(path).read_text(),
    "truncate": lambda path, _: os.truncate(path, 2),
    "facts": lambda path, _: set_facts(path),
    "mkdir": lambda path, _: os.mkdir(os.fsencode(path)),
    "makedirs": lambda path, _: os.makedirs(path, exist_ok=True),
    "remove": lambda path, _: Path(path).unlink(),
    "remove at": lambda path, _: by_descriptor(path, lambda descriptor: os.remove("b", dir_fd=descriptor)),
    "rmdir": lambda path, _: os.rmdir(path),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "rename": os.rename,
    "replace": os.replace,
    "copy": shutil.copy2,
    "symlink": lambda path, other: os.symlink(other, path),
    "link": lambda path, other: (os.link(path, other, follow_symlinks=False), os.remove(path)),
    "chdir": lambda path, _: inside(path),
    "scandir": lambda path, _: sorted((entry.path, entry.is_symlink()) for entry in os.scandir(path)),
    "glob": lambda path, _: sorted(glob.glob(f"{path}/../*/b") if os.path.isdir(path) else ()),
}


def main(folder, seed):
    generator = random.Random(seed)
    for case in sorted(Path(folder).iterdir()):
        os.chdir(case / "top")
        for _ in range(25):
            name = generator.choice(list(CALLS))
            paths = ["/".join(generator.choices(NAMES, (3, 2, 1), k=generator.randint(1, 3))) for _ in range(2)]
            try:
                result = CALLS[name](*paths)
            except OSError as error:
                # Where a rename is wrong in several ways, systems differ in which they name.
                result = "fails" if name in ("rename", "replace", "link") else errno.errorcode.get(error.errno)
            print(case.name, name, paths, result, listing())


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
