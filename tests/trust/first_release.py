"""Trainings whose baselines the first release blessed into format_1/. Portable numerics make them hold anywhere."""

import torch
from torch import nn

from accuracy_kit import Recorder, portable


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


def loss_of(model, dtype=torch.float32):
    return nn.functional.cross_entropy(model(torch.randn(5, 4).to(dtype)).float(), torch.arange(5) % 3)


def plain(out, dtype=torch.float64, lr=0.1):
    """That release rounded what `record_loss` is given to FP32."""
    with portable():
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), lr)
        with Recorder(model, optimizer, out, allow_findings=["gradient-not-cleared"]) as recorder:
            for _ in range(3):
                loss = loss_of(model)
                loss.backward()
                recorder.record_loss(torch.tensor(loss.item() / 3, dtype=dtype), (torch.arange(3) + 2**24).to(dtype))
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()


def main_copies(out, lr=0.1):
    with portable():
        model = network().bfloat16()
        mains = [weight.detach().float().requires_grad_() for weight in model.parameters()]
        optimizer = torch.optim.AdamW(mains, lr)
        with Recorder(model, optimizer, out):
            for _ in range(3):
                loss_of(model, torch.bfloat16).backward()
                for weight, main in zip(model.parameters(), mains, strict=True):
                    main.grad, weight.grad = weight.grad.float(), None
                optimizer.step()
                for weight, main in zip(model.parameters(), mains, strict=True):
                    weight.data.copy_(main)


def loss_scaling(out, lr=0.1):
    with portable():
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), lr)
        scaler = torch.amp.GradScaler("cpu", init_scale=1000.0, growth_interval=2)
        with Recorder(model, optimizer, out):
            for _ in range(3):
                scaler.scale(loss_of(model)).backward()
                scaler.step(optimizer)
                scaler.update()
