"""A training that resumes itself, and writes in every way that it can, here and in the folder that it is given."""

import os
import shutil
import signal
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file

ACTIVATION = "none"
FOLDERS = (Path("saved"), Path(sys.argv[1]))
RANK = int(os.environ.get("RANK", 0))


def save_tensors(folder, weight):
    torch.save(weight, folder / "weight.pt")
    assert torch.load(folder / "weight.pt", mmap=True).equal(weight)
    save_file({"weight": weight}, folder / "weight.safetensors")
    assert load_file(folder / "weight.safetensors")["weight"].equal(weight)
    with safe_open(folder / "weight.safetensors", "np") as file:
        assert (file.get_tensor("weight") == weight.numpy()).all()
    torch.from_file(str(folder / "shared.bin"), shared=True, size=4).copy_(weight[0, :4])
    assert torch.from_file(str(folder / "shared.bin"), size=4).equal(weight[0, :4])
    torch.jit.save(torch.jit.script(torch.nn.Threshold(float(weight[0, 0]), 0.0)), folder / "script.pt")
    assert torch.jit.load(folder / "script.pt").threshold == float(weight[0, 0])


def save_arrays(folder, row):
    np.save(folder / "row.npy", row)
    np.savez(folder / "row.npz", row=row)
    row.tofile(folder / "row.bin")
    np.memmap(folder / "row.bin", row.dtype, "r+")[:] *= 2
    pd.DataFrame({"row": row}).to_parquet(folder / "frame.parquet")
    pq.write_table(pq.read_table(folder / "frame.parquet"), folder / "row.parquet")
    found = np.load(folder / "row.npy"), np.load(folder / "row.npz")["row"], np.fromfile(folder / "row.bin", "f") / 2
    assert all((array == row).all() for array in (*found, pq.read_table(folder / "row.parquet")["row"].to_numpy()))


def append(folder, step):
    with open(folder / "log.txt", "a") as log:
        print(step, file=log)
    assert (folder / "log.txt").read_text().split() == [str(number + 1) for number in range(step)]
    with closing(sqlite3.connect(folder / "log.db")) as database, database:
        database.execute("create table if not exists steps (step)")
        database.execute("insert into steps values (?)", [step])
        assert database.execute("select count(*) from steps").fetchone() == (step,)


def rotate(folder, step):
    (folder / "draft").rename(folder / f"step-{step}")
    (folder / "latest").unlink(missing_ok=True)
    (folder / "latest").symlink_to(f"step-{step}")
    shutil.rmtree(folder / "previous", ignore_errors=True)
    if step > 1:
        (folder / f"step-{step - 1}").rename(folder / "previous")
    assert [path.name for path in folder.glob("step-*")] == [f"step-{step}"]
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
        file.write(str(step))
    os.replace(file.name, folder / "step.txt")


def save(step):
    for folder in FOLDERS:
        dcp.save(model.state_dict(), checkpoint_id=folder / "draft")
        if RANK == 0:
            rotate(folder, step)
            append(folder, step)
            save_tensors(folder, model[0].weight.detach())
            save_arrays(folder, model[0].weight.detach()[0].numpy())
            torch.save(model.state_dict(), "model.pt")
        if dist.is_initialized():
            dist.barrier()
        loaded = {name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()}
        dcp.load(loaded, checkpoint_id=folder / "latest")
        assert all(tensor.equal(loaded[name]) for name, tensor in model.state_dict().items())


if "RANK" in os.environ:
    os.makedirs("meeting", exist_ok=True)
    dist.init_process_group("gloo", f"file://{os.getcwd()}/meeting/place", rank=RANK, world_size=2)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(ACTIVATION), torch.nn.Linear(16, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
inputs, labels, done = torch.randn(32, 8), torch.randint(4, (32,)), 0
if os.path.exists("model.pt"):
    model.load_state_dict(torch.load("model.pt"))
    done = int((FOLDERS[1] / "step.txt").read_text())
for step in range(done + 1, int(sys.argv[2]) + 1):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
    save(step)
    if victim := os.environ.get("KILL"):
        os.kill(int(victim), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
