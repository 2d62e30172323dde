"""accuracy-kit doctor"""

import json
import subprocess

from accuracy_kit import __version__
from accuracy_kit.cli import output
from accuracy_kit.cli.options import PlainFormat, PlainFormatOption
from accuracy_kit.errors import CapabilityError
from accuracy_kit.launch.processes import module_command
from accuracy_kit.reports.layout import Section


def doctor(format: PlainFormatOption = PlainFormat.text) -> None:
    """Show the devices, kernel back ends, reproducible-norm support, fingerprint and this torch's limits.

    Example: accuracy-kit doctor
    """
    result = subprocess.run(module_command("accuracy_kit.reference.diagnosis"), capture_output=True, text=True)
    if result.returncode:
        cause = (result.stderr.strip().splitlines() or [f"exit status {result.returncode}"])[-1]
        raise CapabilityError(
            f"the training's modules do not load: {cause}. Install accuracy-kit's dependencies again."
        )
    report = json.loads(result.stdout.splitlines()[-1])
    host = report["devices"]["cpu"]
    sections: list[Section] = [
        ("Software", [f"Python {host['python']}, torch {host['torch']}"]),
        ("Collectives", [", ".join(report["collectives"]) or "none: this torch cannot run the profiles"]),
        ("Limits", report["limits"]),
    ]
    for name, device in report["devices"].items():
        lines = [device["cpu"] if name == "cpu" else device["device"], f"kernels: {device['kernels']}"]
        for provider, failure in device["norm_failures"].items():
            lines.append(f"reproducible norm ({provider}): {_norm_verdict(provider, failure)}")
        sections.append((name, [*lines, f"native fingerprint, on one thread: {device['key']}"]))
    output.report(f"accuracy-kit {__version__}", sections, format, facts=report)
    if any(device["norm_failures"]["exact"] for device in report["devices"].values()):
        output.note("error: the built-in reproducible norm fails its probe here. Is flushing of subnormals turned on?")
        raise SystemExit(2)


def _norm_verdict(provider: str, failure: str | None) -> str:
    if failure and provider == "torch":
        return "no, which is normal: its last bits depend on how the gradients are split"
    return f"no, {failure}" if failure else "yes"
