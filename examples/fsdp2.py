"""FSDP2 with an explicit Recorder and the reproducible norm. Either of these records it:

torchrun --nproc-per-node 3 fsdp2.py runs/fsdp2
accuracy-kit run --set accuracy_mode=true -- torchrun --nproc-per-node 3 fsdp2.py
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from accuracy_kit import Recorder, clip_grad_norm_

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
for module in (model[0], model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
torch.manual_seed(dist.get_rank())

with Recorder(model, optimizer, out=sys.argv[1] if sys.argv[1:] else None) as recorder:
    for _ in range(5):
        inputs = torch.randn(8, 16)
        losses = nn.functional.cross_entropy(model(inputs), inputs[:, :4].argmax(1), reduction="none")
        optimizer.zero_grad()
        losses.mean().backward()
        recorder.record_loss(losses.mean(), per_token=losses)
        clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
dist.barrier()
dist.destroy_process_group()
