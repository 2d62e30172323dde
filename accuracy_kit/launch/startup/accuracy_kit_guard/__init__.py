"""Keep one Python process of a rerun away from the user's files and trackers.

Like the start-up hook that installs it, this imports nothing of accuracy_kit.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from . import backstop, calls, leftovers, libraries, trackers
from .layer import Layer
from .patching import AfterImport


def install(plan: dict[str, Any]) -> None:
    """`plan` comes from launch/guard.py."""
    try:
        _install(plan)
    except Exception as error:  # Python would report it, and then run the script unguarded
        print(f"accuracy-kit cannot guard your files in {sys.executable}: {error!r}", file=sys.stderr, flush=True)
        os._exit(2)


def _install(plan: dict[str, Any]) -> None:
    imports = AfterImport()
    layer = None if plan["is_mounted"] else Layer(plan["layer"], plan["kept"])
    if layer:
        calls.install(layer, imports, plan["private"])
        backstop.install(layer)
    libraries.install(layer, imports)
    trackers.install(imports, plan["private"])
    if plan["watched"]:
        leftovers.install(plan["watched"], plan["kept"], plan["report"])
    imports.start()
