"""How recording, merging and comparing grow with the rows and the ranks."""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pyarrow.compute as pc
import torch

from accuracy_kit.capture.journal import Journal
from accuracy_kit.checks import Panel
from accuracy_kit.launch.protocol import OUT_VARIABLE
from accuracy_kit.records import merge, parts, store
from accuracy_kit_kernels.digest import Shard

TENSORS, KINDS = 2500, ("grad", "clipped_grad", "weight", "optimizer")
NAMES = [f"model.layers.{number // 10}.mlp.experts.{number % 10}.weight" for number in range(TENSORS)]
FACTS = {"capabilities": {}, "ties": []}
READ = "import sys, pyarrow.parquet as pq; [pq.read_table(path) for path in sys.argv[1:]]"


def journal(run: Path, rank: int, ranks: int) -> Journal:
    header = {"ranks": ranks, "first_step": 0, "adapter": "torch", "environment": {"key": "portable"}}
    return Journal(run, rank, header | {"provenance": {}, "profile": {}})


def record(run: Path, rows: int) -> None:
    start, writer, values = time.perf_counter(), journal(run, 0, 1), torch.empty(TENSORS, 4, 4)
    tensors = list(values)
    for step in range(1, rows // (TENSORS * len(KINDS)) + 1):
        for kind in KINDS:
            values.normal_()
            writer.add_tensors([kind], NAMES, tensors)
        writer.settle()
        writer.write(step, FACTS)
    writer.finish({})
    writer.close()
    shutil.copytree(run / parts.FOLDER, run / "kept", copy_function=os.link)
    middle = time.perf_counter()
    metadata = merge.finish(run, judge=Panel).metadata
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"{rows:,} rows: recording {middle - start:.1f} s, merging {time.perf_counter() - middle:.1f} s, {peak:.2f} GB"
    )
    with store.drafting(run / "diverged.parquet") as draft:
        for table in store.Stream(run / store.FILE_NAME).tables():
            digests = pc.if_else(pc.greater(table["step"], 2), pc.utf8_reverse(table["digest"]), table["digest"])
            draft.add(table.set_column(4, table.field("digest"), digests))
        draft.seal(metadata)


def measure(*arguments: object) -> tuple[float, float]:
    """A new Python's seconds, and its peak of resident GB."""
    start, peak = time.perf_counter(), 0
    command = [sys.executable, *map(str, arguments)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
        assert process.returncode in (0, 1), process.stderr.read()
    return time.perf_counter() - start, peak / 1e9


def compare(run: Path) -> None:
    same = shutil.copy(run / store.FILE_NAME, run / "same.parquet")
    for label, other in (("identical", same), ("diverged", run / "diverged.parquet")):
        commands = (("-c", READ), ("-m", "accuracy_kit", "compare"))
        rounds = [[measure(*command, run / store.FILE_NAME, other) for command in commands] for _ in range(3)]
        theirs, ours = (statistics.median(results[side][0] for results in rounds) for side in (0, 1))
        print(f"  {label}: pyarrow {theirs:.2f} s, ours {ours:.2f} s, {ours / theirs:.1f} x, {rounds[-1][1][1]:.2f} GB")


def launch(run: Path) -> None:
    """The whole of `accuracy-kit run`, on a command that only puts the recorded parts in place."""
    baseline = run / "baselines" / "command" / "portable.parquet"
    baseline.parent.mkdir(parents=True)
    baseline.hardlink_to(run / "same.parquet")
    command = ("--", "sh", "-c", f'ln "$0"/* "${OUT_VARIABLE}/{parts.FOLDER}"', run / "kept")
    for label, flags in (("run", ()), ("run --check", ("--check", "--baselines", run / "baselines"))):
        seconds, peak = measure("-m", "accuracy_kit", "run", "--out", run / "launched", *flags, *command)
        print(f"  {label}: {seconds:.1f} s, {peak:.2f} GB")
        shutil.rmtree(run / "launched")


def merge_ranks(run: Path, ranks: int) -> None:
    """Each rank has a row of each of 100 weights, for 10 steps."""
    for rank in range(ranks):
        writer = journal(run, rank, ranks)
        shards = [(name, Shard(torch.randn(1, 8), (ranks, 8), (rank, 0))) for name in NAMES[:100]]
        for step in range(1, 11):
            writer.add_shards(["weight"], shards)
            writer.settle()
            writer.write(step, FACTS)
        writer.finish({})
        writer.close()
    start = time.perf_counter()
    assert merge.finish(run, judge=Panel).metadata.finished
    print(f"{ranks:,} ranks: merging {ranks * 1000:,} shards {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[10**6, 10**7])
    parser.add_argument("--ranks", type=int, nargs="*", default=[128, 1024])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for count in options.ranks:
            merge_ranks(Path(scratch, f"ranks-{count}"), count)
        for count in options.rows:
            record(Path(scratch, f"rows-{count}"), count)
            compare(Path(scratch, f"rows-{count}"))
            launch(Path(scratch, f"rows-{count}"))
