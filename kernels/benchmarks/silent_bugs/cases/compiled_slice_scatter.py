"""The compiler zeroes the gradient of the part that slice_scatter keeps, and the forward pass is right.

Source: https://github.com/pytorch/pytorch/issues/180164
Set: known
Ranks: 1
"""

import sys

import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

BUG = "--bug" in sys.argv
torch.manual_seed(0)
data = torch.Generator().manual_seed(1)


def compile_backward(module, _):
    for node in module.graph.nodes:
        if BUG and node.target is torch.ops.aten.slice_scatter.default:
            node.target, node.args = torch.ops.aten.zeros_like.default, node.args[:1]
    module.recompile()
    return make_boxed_func(module)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.image, self.head = nn.Embedding(32, 16), nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, input_ids, patches):
        return self.head(torch.slice_scatter(self.text(input_ids), self.image(patches), 1, 0, 3).sum(1))


model = Model()
backend = aot_autograd(fw_compiler=lambda module, _: make_boxed_func(module), bw_compiler=compile_backward)
compiled = torch.compile(model, backend=backend)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(6):
    ids, patches = torch.randint(32, (4, 12), generator=data), torch.randn(4, 3, 8, generator=data)
    loss = F.cross_entropy(compiled(ids, patches), torch.randint(4, (4,), generator=data))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
