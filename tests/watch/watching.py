import json
import re
import sys
from pathlib import Path

from program import free_port, kit

JOBS = Path(__file__).with_name("jobs.py")


def job(*arguments, ranks=1, script=JOBS):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--master-port", free_port()]
    return list(map(str, [sys.executable, *launcher * (ranks > 1), script, *arguments]))


def incidents(folder):
    found = [json.loads(file.read_text()) for file in Path(folder).glob("incidents/*/incident.json")]
    return sorted(found, key=lambda incident: incident["step"])


def watch(folder, command, *flags, **options):
    """What it printed, and its incidents."""
    result = kit("watch", "--out", "watched", *flags, "--", *command, cwd=folder, **options)
    assert "the recorder failed" not in result.stderr, result.stderr
    return result, incidents(folder / "watched")


def endings(output):
    found = sorted(re.findall(r"rank \d+ ends with \w+", output))
    assert found, output
    return found


def line_with(words, script=JOBS):
    number = next(number for number, line in enumerate(script.read_text().splitlines(), 1) if words in line)
    return f"{script}:{number}"
