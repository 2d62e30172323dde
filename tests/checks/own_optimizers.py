"""Optimizers as scripts and frameworks write them: right ones, wrong ones, and other algorithms."""

import torch


def stochastically(wide):
    noise = torch.randint(1 << 16, wide.shape, dtype=torch.int32, device=wide.device)
    return ((wide.contiguous().view(torch.int32) + noise) & -65536).view(torch.float32)


def adam(name, *quirks, keys=("exp_avg", "exp_avg_sq"), state_dtype=torch.float32, **settings):
    """A class of this name. Its quirks are built in, so that no attribute gives them away."""
    shared = {"count": 0}

    def __init__(self, weights, lr=1e-2, weight_decay=0.1):
        defaults = {"lr": lr, "betas": (0.9, 0.99), "eps": 1e-4, "weight_decay": weight_decay}
        torch.optim.Optimizer.__init__(self, weights, defaults | settings)
        shared["count"] = 0

    def count_for(group, state):
        if "count in the group" in quirks:
            return group["step"]
        if "count for each weight" in quirks:
            group["t"] = group.get("t", 0) + 1
            return group["t"]
        if "hidden count" in quirks:
            return shared["count"]
        if "count from one" in quirks:
            state["step"] = state.get("step", 1) + 1
            return state["step"] - 1
        count = state.get("step", 0) + 1
        state["step"] = 0 if "count stands" in quirks else count
        return max(count - 1, 1) if "late correction" in quirks else count

    def update(self, group, held):
        state = self.state[held]
        for key in keys:
            state.setdefault(key, torch.zeros_like(held, dtype=state_dtype))
        lr = (self.defaults if "first rate" in quirks else group)["lr"]
        decay = (self.defaults if "default decay" in quirks else group)["weight_decay"]
        beta1, beta2 = group["betas"][:: -1 if "swapped betas" in quirks else 1]
        count, eps = count_for(group, state), group["eps"]
        weight, gradient = held.float(), held.grad.float()
        if "coupled" in quirks:
            gradient, decay = gradient + decay * weight, 0
        mean = beta1 * state[keys[0]].float() + (1 - beta1) * gradient
        square = beta2 * state[keys[1]].float() + (1 - beta2) * (gradient - mean * ("belief" in quirks)) ** 2
        first, second = (1, 1) if "uncorrected" in quirks else (1 - beta1**count, 1 - beta2**count)
        move = mean / first / ((square / second).sqrt() + eps)
        if "as in transformers 4" in quirks:
            move = mean * second**0.5 / first / (square.sqrt() + eps)
        if "eps under the root" in quirks:
            move = mean / first / (square / second + eps).sqrt()
        if "cautious" in quirks:
            move = move * (move * gradient > 0)
        if "trust ratio" in quirks:
            move = move * weight.norm() / move.norm()
        if "as in transformers 4" in quirks:
            new = (weight - lr * move) * (1 - lr * decay)
        else:
            new = weight * (1 - lr * decay) ** (1 + ("decay twice" in quirks)) - lr * move
        if "kahan" in quirks:
            new = new + state.get("kahan_comp", 0)
            state["kahan_comp"] = (new - new.to(held.dtype)).to(held.dtype)
        if "stochastic" in quirks:
            new = stochastically(new)
        results = [(held, new), (state[keys[0]], mean), (state[keys[1]], square)]
        for target, value in results[:2] if "square unwritten" in quirks else results:
            if "whole blocks" in quirks:
                end = target.numel() // 16 * 16
                target.view(-1)[:end] = value.view(-1)[:end]
            else:
                (target.contiguous() if "contiguous copies" in quirks else target).copy_(value)

    @torch.no_grad()
    def step(self, closure=None):
        shared["count"] += 1
        for group in self.param_groups:
            if "count in the group" in quirks:
                group["step"] = group.get("step", 0) + 1
            for held in group["params"]:
                update(self, group, held)

    return type(name, (torch.optim.Optimizer,), {"__init__": __init__, "step": step})


class SGD(torch.optim.Optimizer):
    """Its velocity holds the rate, as in the textbooks."""

    def __init__(self, weights, lr=0.1):
        super().__init__(weights, {"lr": lr, "momentum": 0.9})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                velocity = self.state[weight].setdefault("v", torch.zeros_like(weight))
                weight.add_(velocity.mul_(group["momentum"]).sub_(group["lr"] * weight.grad))


class Lion(torch.optim.AdamW):
    """It borrows AdamW's constructor, and a key of its state."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                mean = self.state[weight].setdefault("exp_avg", torch.zeros_like(weight))
                weight.sub_(group["lr"] * mean.lerp(weight.grad, 0.1).sign())
                mean.lerp_(weight.grad, 0.01)


class LARS(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad.mul_(weight.norm() / weight.grad.norm())
        super().step()


class BoxedAdamW(torch.optim.AdamW):
    @torch.no_grad()
    def step(self):
        super().step()
        for weight in self.param_groups[0]["params"]:
            weight.clamp_(-0.2, 0.2)


class DecayingAdamW(torch.optim.AdamW):
    """It decays the weights, which its base does too."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.mul_(1 - group["lr"] * group["weight_decay"])
        super().step()


class Lookahead(torch.optim.Optimizer):
    def __init__(self, weights):
        self.base = torch.optim.AdamW(weights, 1e-2)
        super().__init__(self.base.param_groups, self.base.defaults)

    @torch.no_grad()
    def step(self):
        self.base.step()
        for weight in self.param_groups[0]["params"]:
            weight.copy_(self.state[weight].setdefault("slow", weight.clone()).lerp_(weight, 0.5))
