"""Check out and bisect the user's revisions, in a temporary repository that borrows their objects."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from accuracy_kit.errors import RevisionError, TrainingError
from accuracy_kit.launch.git import LOCATING_VARIABLES, git
from accuracy_kit.launch.processes import run_child

# Also within a word, as in --config=/path or sh -c "cd /path && ...".
_ABSOLUTE_PATH = re.compile(r"""(?<![\w./~])/[^\s"',:;&|)\]]+""")
_LARGEST_UNTRACKED = 1 << 26


class Tree(NamedTuple):
    """A checkout at `path` of one revision of the user's `repository`."""

    repository: Path
    path: Path

    def moved(self, path: Path) -> Path:
        """Return the same place in this checkout if that exists, and else the path as it is."""
        path = Path(os.path.abspath(path))
        # The repository may be reached through a link, and hold links that lead out of it.
        for folder in (path, *path.parents):
            if os.path.realpath(folder) == str(self.repository):
                moved = self.path / path.relative_to(folder)
                return moved if os.path.exists(moved) else path
        return path

    def moved_word(self, word: str, index: int, folder: Path) -> str:
        """Move the paths in one word of a command that runs in `folder`. An untracked program stays where it is."""
        if os.path.isabs(word) and os.path.exists(word):
            return str(self.moved(Path(word)))
        if index == 0 and os.sep in word and not os.path.exists(folder / word):
            return os.path.abspath(word)

        def moved(found: re.Match[str]) -> str:
            path = self.moved(Path(found[0]))
            if not path.is_relative_to(self.path):
                return found[0]
            return f"{path}/" if found[0].endswith("/") else str(path)

        return _ABSOLUTE_PATH.sub(moved, word)


class Repository:
    """Checks out and bisects the revisions of the repository at `root`, and never writes to that."""

    def __init__(self, root: Path, scratch: Path, build: str | None) -> None:
        self.root, self._scratch, self._build = root, scratch, build
        self._own = scratch / "repository"
        object_format = git(root, "rev-parse", "--show-object-format")
        git(scratch, "init", "--bare", f"--object-format={object_format}", self._own)
        objects = root / git(root, "rev-parse", "--git-path", "objects")
        (self._own / "objects" / "info" / "alternates").write_bytes(os.fsencode(objects) + b"\n")
        shallow = root / git(root, "rev-parse", "--git-path", "shallow")
        if shallow.exists():
            shutil.copy(shallow, self._own)
        git(self._own, "update-ref", "HEAD", self.resolve("HEAD"))

    def resolve(self, revision: str) -> str:
        try:
            return git(self.root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except RevisionError:
            raise RevisionError(f"{revision!r} is no commit of {self.root}. Check the name, or fetch it.") from None

    def subject(self, commit: str) -> str:
        return git(self._own, "log", "-1", "--no-show-signature", "--format=%s", commit)

    def last_change(self, file: Path) -> str | None:
        """Return the commit that gave a file its present content, if one did."""
        file = file.resolve()
        if not file.is_relative_to(self.root) or git(self.root, "status", "--porcelain", "--", file):
            return None
        return git(self.root, "rev-list", "-1", "HEAD", "--", file) or None

    def working_tree(self) -> str:
        """Commit the working tree as it is, with new files that git does not ignore. Return HEAD if it is the same."""
        head = self.resolve("HEAD")
        own_git = partial(git, self.root, variables={"GIT_DIR": str(self._own), "GIT_WORK_TREE": str(self.root)})
        own_git("read-tree", head)
        tracked = git(self.root, "ls-files", "-z", "--cached").split("\0")
        untracked = git(self.root, "ls-files", "-z", "--others", "--exclude-standard").split("\0")
        committed = own_git("ls-files", "-z").split("\0")  # some may have been deleted
        names = dict.fromkeys([*tracked, *filter(self._is_source, untracked), *committed])
        listing = "".join(f"{name}\0" for name in names if name and not (self.root / name).is_dir())
        own_git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=listing)
        tree = own_git("write-tree")
        if tree == git(self._own, "rev-parse", f"{head}^{{tree}}"):
            return head
        return git(self._own, "commit-tree", "--no-gpg-sign", "-p", head, "-m", "uncommitted changes", tree)

    def _is_source(self, name: str) -> bool:
        path, parts = self.root / name, Path(name).parts
        is_made = "runs" in parts[:-1] or "__pycache__" in parts or "site-packages" in parts
        return not is_made and path.is_file() and path.stat().st_size <= _LARGEST_UNTRACKED

    @contextmanager
    def checkout(self, commit: str) -> Iterator[Tree]:
        """Check out and build a commit, for the length of the block."""
        # The folder is always new: Python takes a file with the same size and second for the one that it compiled.
        path = Path(tempfile.mkdtemp(dir=self._scratch)) / self.root.name
        try:
            git(self._own, "worktree", "add", "--detach", path, commit)
            if self._build:
                variables = dict.fromkeys(LOCATING_VARIABLES) | {"ACCURACY_KIT_REPOSITORY": str(self.root)}
                status, output, _ = run_child(["sh", "-c", f"exec 2>&1\n{self._build}"], path, variables)
                if status:
                    raise TrainingError(f"the build command exited with status {status}", output=output.strip()[-500:])
            yield Tree(self.root, path)
        finally:
            shutil.rmtree(path.parent, ignore_errors=True)
            git(self._own, "worktree", "prune", check=False)

    def bisect(self, *arguments: str) -> str | None:
        """Tell git's bisection something. Return the commit to try next, or None at the end."""
        said = git(self._own, "bisect", *arguments, check=False)
        if re.search(r"^Bisecting:", said, re.MULTILINE):
            return git(self._own, "rev-parse", "BISECT_HEAD")
        if found := re.search(r"^The merge base (\w+) is", said, re.MULTILINE):
            raise RevisionError(
                f"--good is not an ancestor of the bad revision, and their merge base {found[1][:10]} already differs "
                "from it. Give that merge base, or an older commit, as --good."
            )
        if not re.search(r"is the first .?bad.? commit|only 'skip'ped commits left", said):
            raise RevisionError(f"git bisect failed: {said}")
        return None

    def suspects(self) -> list[str]:
        """Return the commits that may be the first bad one after a bisection, newest first."""
        return git(self._own, "rev-list", "refs/bisect/bad", "--not", "--glob=refs/bisect/good-*").split()


@contextmanager
def repository(build: str | None = None) -> Iterator[Repository]:
    """Open the repository around the working folder. `build` is a shell command to run in each checkout."""
    try:
        root = Path(git(Path.cwd(), "rev-parse", "--show-toplevel")).resolve()
    except RevisionError as error:
        raise RevisionError(f"{Path.cwd()} is in no git repository ({error}). Run this from within yours.") from None
    with tempfile.TemporaryDirectory(prefix="accuracy-kit-") as scratch:
        yield Repository(root, Path(scratch).resolve(), build)
