"""Time `run smoke` and `compare` against `python -c "import torch"`, and measure the run's memory."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

REPEATS = 5
KIT = [sys.executable, "-m", "accuracy_kit"]


def seconds(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def peak_memory(command: list[str]) -> tuple[int, int]:
    """Over all its processes: with shared pages counted once (PSS), and once for each process (RSS)."""
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    proportional = resident = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            usage = [member.memory_full_info() for member in (process, *process.children(recursive=True))]
            proportional = max(proportional, sum(member.pss for member in usage))
            resident = max(resident, sum(member.rss for member in usage))
        time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return proportional, resident


def main(folder: Path) -> None:
    def run(name: str) -> list[str]:
        return [*KIT, "run", "smoke", "--out", str(folder / name)]

    seconds(run("warm"))
    times: dict[str, list[float]] = {"import torch": [], "run smoke": [], "compare": []}
    for repeat in map(str, range(REPEATS)):
        times["import torch"].append(seconds([sys.executable, "-c", "import torch"]))
        times["run smoke"].append(seconds(run(repeat)))
        times["compare"].append(seconds([*KIT, "compare", str(folder / repeat), str(folder / "warm")]))
    medians = {name: statistics.median(taken) for name, taken in times.items()}
    for name, median in medians.items():
        print(f"{name:<14}{median:6.2f} s {median / medians['import torch']:6.2f} x")
    proportional, resident = peak_memory(run("memory"))
    print(f"run smoke peaks at {proportional / 1e9:.2f} GB (PSS), or {resident / 1e9:.2f} GB as a sum of RSS")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
