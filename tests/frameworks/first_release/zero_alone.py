"""A training whose baselines the first release blessed beside this file. Portable numerics make them hold anywhere.

DeepSpeed steps torch's optimizer once for each group under ZeRO, and in BF16 without it once as it starts.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

os.environ |= {"DS_ACCELERATOR": "cpu", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
import deepspeed

deepspeed.ops.__compatible_ops__ = {}
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
stage, dtype = int(sys.argv[1]), getattr(torch, sys.argv[2])
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
groups = [{"params": list(model[layer].parameters())} for layer in (0, 2)]
settings = {
    "train_micro_batch_size_per_gpu": 5,
    "bf16": {"enabled": dtype == torch.bfloat16},
    "gradient_clipping": 0,
    "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "compute_grad_norm": not stage},
}
optimizer = torch.optim.AdamW(groups, float(os.environ.get("RATE", "0.1")))
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
for _ in range(5):
    engine.backward(nn.functional.cross_entropy(engine(torch.randn(5, 4).to(dtype)).float(), torch.arange(5) % 3))
    engine.step()
