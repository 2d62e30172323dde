"""The checkpoint loader fills only the entries that a fresh optimizer already has, so a resumed run loses Adam's
moments.

Source: https://github.com/KempnerInstitute/KempnerForge/pull/115
Set: blind
Ranks: 1
"""

import io
import sys

import torch
import torch.nn.functional as F
from torch import nn

BUG = "--bug" in sys.argv
torch.manual_seed(0)
data = torch.Generator().manual_seed(1)


def fill(template, saved):
    """Load what the template asks for, as a sharded checkpoint's reader does."""
    if isinstance(template, dict):
        return {key: fill(value, saved[key]) for key, value in template.items()}
    return saved


def resume(model, file):
    saved = torch.load(file)
    model.load_state_dict(saved["model"])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    template = optimizer.state_dict()
    if not BUG:
        indices = template["param_groups"][0]["params"]
        template["state"] = {index: dict.fromkeys(("step", "exp_avg", "exp_avg_sq")) for index in indices}
    optimizer.load_state_dict(fill(template, saved["optimizer"]))
    return optimizer


model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 32))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for step in range(1, 7):
    ids = torch.randint(32, (4, 13), generator=data)
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 3:
        file = io.BytesIO()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
        file.seek(0)
        optimizer = resume(model, file)
