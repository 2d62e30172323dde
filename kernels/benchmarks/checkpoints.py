"""`accuracy-kit compare` of two large checkpoints in the page cache, against `md5sum` of their files."""

import argparse
import contextlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

SAVERS = {
    "safetensors": save_file,
    "torch.save": torch.save,
    "DCP": lambda state, path: dcp.save(state, checkpoint_id=path),
}


def measure(command: list, status: int = 0) -> tuple[float, int]:
    """Seconds, and the peak of resident bytes that belong to no file."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.01)
    assert process.returncode == status
    return time.perf_counter() - start, peak


def main(gigabytes: float, folder: Path) -> None:
    """One tensor is a quarter of the whole, and the second file has one of its bits flipped."""
    count = int(gigabytes * 1e9) // 4
    state = {"embedding": torch.randn(count // 4), **{f"layer.{n}": torch.randn(count // 256) for n in range(192)}}
    for label, save in SAVERS.items():
        place = Path(tempfile.mkdtemp(dir=folder))
        for name in "ab":
            state["embedding"].view(torch.int32)[-1] ^= 1
            save(state, place / name)
        subprocess.run("sync", check=True)
        commands = (
            (["md5sum", *(file for file in place.rglob("*") if file.is_file())], 0),
            ([sys.executable, "-m", "accuracy_kit", "compare", place / "a", place / "b"], 1),
        )
        rounds = [[measure(*command) for command in commands] for _ in range(4)][1:]
        theirs, ours = (statistics.median(results[side][0] for results in rounds) for side in (0, 1))
        peak = max(results[1][1] for results in rounds) / 1e9
        print(f"{label}: md5sum {theirs:.1f} s, ours {ours:.1f} s, {theirs / ours:.1f} x; {peak:.2f} GB")
        shutil.rmtree(place)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4.0, help="of each checkpoint")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().gigabytes, Path(scratch))
