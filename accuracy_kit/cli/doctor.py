"""accuracy-kit doctor"""

import json
import subprocess
from typing import Any

from accuracy_kit import __version__
from accuracy_kit.cli import output
from accuracy_kit.cli.options import PlainFormat, PlainFormatOption
from accuracy_kit.errors import CapabilityError
from accuracy_kit.launch.processes import module_command
from accuracy_kit.reports.layout import Section, as_text


def doctor(format: PlainFormatOption = PlainFormat.text) -> None:
    """Show the devices, kernel back ends, reproducible-norm support, fingerprint and this torch's limits.

    Example: accuracy-kit doctor
    """
    report = diagnose()
    host = report["devices"]["cpu"]
    sections: list[Section] = [
        ("Software", [f"Python {host['python']}, torch {host['torch']}"]),
        ("Collectives", [", ".join(report["collectives"]) or "none: this torch cannot run the profiles"]),
    ]
    if report["limits"]:
        sections.append(("Limits", report["limits"]))
    for name, device in report["devices"].items():
        norms = (
            f"reproducible norm ({provider}): {_norm_verdict(provider, failure)}"
            for provider, failure in device["norm_failures"].items()
        )
        hardware = device["cpu"] if name == "cpu" else device["device"]
        sections.append(
            (
                name,
                [
                    hardware,
                    f"kernels: {device['kernels']}",
                    *norms,
                    f"native fingerprint, on one thread: {device['key']}",
                ],
            )
        )
    if format == PlainFormat.json:
        output.result_json(report)
    else:
        output.result(as_text(f"accuracy-kit {__version__}", sections))
    if any(device["norm_failures"]["exact"] for device in report["devices"].values()):
        output.note("error: the built-in reproducible norm fails its probe here. Is flushing of subnormals turned on?")
        raise SystemExit(2)


def _norm_verdict(provider: str, failure: str | None) -> str:
    if failure and provider == "torch":
        return "no, which is normal: its last bits depend on how the gradients are split"
    return f"no, {failure}" if failure else "yes"


def diagnose() -> dict[str, Any]:
    result = subprocess.run(
        module_command("accuracy_kit.reference.diagnosis"), capture_output=True, text=True, check=False
    )
    if result.returncode:
        cause = (result.stderr.strip().splitlines() or [f"exit status {result.returncode}"])[-1]
        raise CapabilityError(
            f"the training's modules do not load: {cause}. Install accuracy-kit's dependencies again."
        )
    return json.loads(result.stdout.splitlines()[-1])
