"""The kernel for average pooling's backward misplaces gradients when its input is padded and has the channels last.

Source: https://github.com/pytorch/pytorch/issues/188344
Set: known
Ranks: 1
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

BUG = "--bug" in sys.argv
torch.manual_seed(0)
data = torch.Generator().manual_seed(1)


def pooling_backward(upstream, x, kernel, stride, padding, *_):
    channels, (height, width) = x.shape[1], x.shape[2:]
    window = upstream.new_full((channels, 1, *kernel), 1 / (kernel[0] * kernel[1]))
    spread = F.conv_transpose2d(upstream, window, stride=stride, groups=channels)
    top, left = (0, 0) if BUG and x.is_contiguous(memory_format=torch.channels_last) else padding
    return spread[..., top : top + height, left : left + width].clone()


kernels = torch.library.Library("aten", "IMPL")  # stands in for a device's own kernel
kernels.impl("avg_pool2d_backward", pooling_backward, "CPU")

model = nn.Sequential(
    nn.Conv2d(3, 4, 3), nn.GELU(), nn.AvgPool2d((3, 3), (1, 1), (1, 1)), nn.Flatten(), nn.Linear(144, 4)
)
model.to(memory_format=torch.channels_last)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(6):
    images = torch.randn(8, 3, 8, 8, generator=data).contiguous(memory_format=torch.channels_last)
    loss = F.cross_entropy(model(images), torch.randint(4, (8,), generator=data))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
