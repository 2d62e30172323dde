"""The variables that make each Python process of a command load the kit, wherever that is installed."""

import importlib.util
import json
import os
from pathlib import Path

from accuracy_kit.launch import protocol
from accuracy_kit.profile import files


def variables() -> dict[str, str]:
    specs = {name: importlib.util.find_spec(name) for name in ("accuracy_kit", "accuracy_kit_kernels", "wrapt")}
    homes = {name: str(Path(spec.origin).parent.parent) for name, spec in specs.items() if spec and spec.origin}
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(files.STARTUP), os.environ.get("PYTHONPATH")])),
        protocol.PACKAGES_VARIABLE: json.dumps(homes),
    }
