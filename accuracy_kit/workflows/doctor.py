"""Ask a fresh interpreter what the training would find on this machine."""

import json
import subprocess
from typing import Any

from accuracy_kit.errors import CapabilityError
from accuracy_kit.workflows.python import module_command


def diagnose() -> dict[str, Any]:
    result = subprocess.run(
        module_command("accuracy_kit.trainer.diagnosis"), capture_output=True, text=True, check=False
    )
    if result.returncode:
        cause = (result.stderr.strip().splitlines() or [f"exit status {result.returncode}"])[-1]
        raise CapabilityError(
            f"the training's modules do not load: {cause}. Install accuracy-kit's dependencies again."
        )
    return json.loads(result.stdout.splitlines()[-1])
