"""How recording, merging and comparing grow with the rows and the ranks."""

import argparse
import dataclasses
import resource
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
from accuracy_kit.records import merge, store
from accuracy_kit_kernels.digest import Shard

TENSORS, KINDS = 2500, ("grad", "clipped_grad", "weight", "optimizer")
NAMES = [f"model.layers.{number // 10}.mlp.experts.{number % 10}.weight" for number in range(TENSORS)]
FACTS = {"capabilities": {}, "ties": []}
READ = "import sys, pyarrow.parquet as pq; [pq.read_table(path) for path in sys.argv[1:]]"


def journal(run: Path, rank: int, ranks: int) -> Journal:
    return Journal(run, rank, {"ranks": ranks, "first_step": 0, "environment": {}, "provenance": {}, "profile": {}})


def record(run: Path, rows: int) -> None:
    start, writer, values = time.perf_counter(), journal(run, 0, 1), torch.empty(TENSORS, 4, 4)
    tensors = list(values)
    for step in range(1, rows // (TENSORS * len(KINDS)) + 1):
        for kind in KINDS:
            values.normal_()
            writer.add_tensors([kind], NAMES, tensors)
        writer.settle()
        writer.write(step, FACTS)
    writer.close(finished=True)
    middle = time.perf_counter()
    whole = merge.finish(run)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"{rows:,} rows: recording {middle - start:.1f} s, merging {time.perf_counter() - middle:.1f} s, {peak:.2f} GB"
    )
    digests = pc.if_else(pc.greater(whole.rows["step"], 2), pc.utf8_reverse(whole.rows["digest"]), whole.rows["digest"])
    changed = whole.rows.set_column(4, whole.rows.field("digest"), digests)
    store.write(dataclasses.replace(whole, rows=changed, path=run / "diverged.parquet"))


def measure(*arguments: object) -> tuple[float, float]:
    """A new Python's seconds, and its peak of resident GB."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
    assert process.returncode in (0, 1)
    return time.perf_counter() - start, peak / 1e9


def compare(run: Path) -> None:
    for label, other in (("identical", run / store.FILE_NAME), ("diverged", run / "diverged.parquet")):
        commands = (("-c", READ), ("-m", "accuracy_kit", "compare"))
        rounds = [[measure(*command, run / store.FILE_NAME, other) for command in commands] for _ in range(3)]
        theirs, ours = (statistics.median(results[side][0] for results in rounds) for side in (0, 1))
        print(f"  {label}: pyarrow {theirs:.2f} s, ours {ours:.2f} s, {ours / theirs:.1f} x, {rounds[-1][1][1]:.2f} GB")


def merge_ranks(run: Path, ranks: int) -> None:
    """Each rank has a row of each of 100 weights, for 10 steps."""
    for rank in range(ranks):
        writer = journal(run, rank, ranks)
        shards = [(name, Shard(torch.randn(1, 8), (ranks, 8), (rank, 0))) for name in NAMES[:100]]
        for step in range(1, 11):
            writer.add_shards(["weight"], shards)
            writer.settle()
            writer.write(step, FACTS)
        writer.close(finished=True)
    start = time.perf_counter()
    assert merge.finish(run).metadata.finished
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
