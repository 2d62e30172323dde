"""Small training loops, each with and without a recorder."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import oracles
from accuracy_kit import Recorder


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.2), nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, 2))


def batch():
    return torch.randn(4, 5), torch.arange(4) % 2


def weights_of(*models):
    parameters = (parameter.detach() for model in models for parameter in model.parameters())
    return [oracles.digest(tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor) for tensor in parameters]


def plain(
    out, model=None, call=None, lr=0.1, clip=0.1, micro_batches=1, scale=1, data=0, meddle=None, trained=None, **options
):
    model = model or network()
    optimizer = torch.optim.AdamW(trained or model.parameters(), lr=lr, foreach=False)
    torch.manual_seed(data)
    with Recorder(model, optimizer, out=out, **options):
        for step in (1, 2, 3):
            model.zero_grad()
            for _ in range(micro_batches):
                inputs, labels = batch()
                (functional.cross_entropy((call or model)(inputs), labels) * scale).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            if meddle:
                meddle(step, model)
    return weights_of(model)


def checkpointed(out, reentrant=False):
    model = network()
    model.forward = lambda x: checkpoint(model[1:], model[0](x), use_reentrant=reentrant)
    return plain(out, model, activations=["2"])


def compiled(out, backend="aot_eager"):
    torch._dynamo.reset()
    return plain(out, torch.compile(network(), backend=backend, fullgraph=True))


def scaled(out, fused=False, device="cpu"):
    model = network().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**20, backoff_factor=2.0**-6)
    with Recorder(model, optimizer, out=out):
        for _ in range(4):
            optimizer.zero_grad()
            inputs, labels = (tensor.to(device) for tensor in batch())
            with torch.autocast(device, torch.float16):
                loss = functional.cross_entropy(model(inputs), labels)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    return weights_of(model)


def adversarial(out):
    models = {"critic": network(), "maker": nn.Linear(5, 5)}
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9) for model in models.values()]
    with Recorder(models, optimizers, out=out):
        for _ in range(3):
            for sign, optimizer in zip((1, -1), optimizers, strict=True):
                optimizer.zero_grad()
                (sign * models["critic"](models["maker"](batch()[0])).mean()).backward()
                optimizer.step()
    return weights_of(*models.values())


def with_closure(out):
    model = network().eval()
    optimizer, (inputs, labels) = torch.optim.LBFGS(model.parameters(), max_iter=3), batch()

    def closure():
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(inputs), labels, label_smoothing=0.1)
        loss.backward()
        return loss

    with Recorder(model, optimizer, out=out):
        for _ in range(3):
            optimizer.step(closure)
    return weights_of(model)
