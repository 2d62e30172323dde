"""Keep one Python process of a rerun away from the user's files and trackers.

Like the start-up hook that installs it, this imports nothing of accuracy_kit.
"""

from __future__ import annotations

import os
import sys
from typing import Any

# The kit's patcher loads as a module of this package, since this interpreter may not be able to import the kit.
__path__.append(os.path.normpath(os.path.join(os.path.dirname(__file__), "..", "..", "..")))

from . import backstop, calls, leftovers, libraries, trackers  # noqa: E402
from .layer import Layer  # noqa: E402


def install(plan: dict[str, Any]) -> None:
    """`plan` comes from launch/guard.py."""
    try:
        layer = None if plan["is_mounted"] else Layer(plan["layer"], plan["kept"])
        if layer:
            calls.install(layer, plan["private"])
            calls.redirect_imports(layer)
            backstop.install(layer)
        libraries.install(layer)
        trackers.install(plan["private"])
        if plan["watched"]:
            leftovers.install(plan["watched"], plan["kept"], plan["report"])
    except Exception as error:  # Python would report it, and then run the script unguarded
        print(f"accuracy-kit cannot guard your files in {sys.executable}: {error!r}", file=sys.stderr, flush=True)
        os._exit(2)
