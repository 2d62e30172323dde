"""A checkout of another revision, and how paths into the user's repository lead into it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

# Also within a word, as in --config=/path or sh -c "cd /path && ...".
_ABSOLUTE_PATH = re.compile(r"""(?<![\w./~])/[^\s"',:;&|)\]]+""")


class Tree(NamedTuple):
    repository: Path
    path: Path

    def moved(self, path: Path) -> Path:
        """The same place in this checkout, if it has that."""
        path = Path(os.path.abspath(path))
        # The repository may be reached through a link, and hold links that lead out of it.
        top = next(
            (folder for folder in (path, *path.parents) if os.path.realpath(folder) == str(self.repository)), None
        )
        moved = self.path / path.relative_to(top) if top else path
        return moved if os.path.exists(moved) else path

    def moved_word(self, word: str, index: int, folder: Path) -> str:
        """For a command that runs in `folder`. A program that is not tracked stays where it is."""
        if os.path.isabs(word) and os.path.exists(word):
            return str(self.moved(Path(word)))
        if index == 0 and os.sep in word and not os.path.exists(folder / word):
            return os.path.abspath(word)

        def moved(found: re.Match[str]) -> str:
            path = self.moved(Path(found[0]))
            return f"{path}{'/' * found[0].endswith('/')}" if path.is_relative_to(self.path) else found[0]

        return _ABSOLUTE_PATH.sub(moved, word)
