"""The command that runs one of our modules in a new interpreter."""

import sys

from accuracy_kit import resources


def module_command(module: str) -> list[str]:
    # -P keeps the working folder from hiding installed modules, unless that is where we came from ourselves.
    flags = [] if str(resources.PACKAGE.parent) == sys.path[0] else ["-P"]
    return [sys.executable, *flags, "-m", module]
