"""After a resume, what came back wrong is blamed, and not what follows from it."""

import copy
from contextlib import ExitStack

import pytest
import torch
from torch import nn

from accuracy_kit import Recorder
from accuracy_kit.readers.runs import open_record
from accuracy_kit.verify.resuming import after_the_stop, until_the_stop

pytestmark = pytest.mark.sweep

STOP, STEPS = 3, 6


class Training:
    """`data` is stored, augmented from the global generator, drawn from it altogether, or of uneven lengths."""

    def __init__(self, data="stored", dropout=0.1, scaled=False, averaged=False, every=1):
        torch.manual_seed(0)
        self.data, self.averaged, self.every = data, averaged, every
        self.model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(dropout), nn.Linear(16, 5))
        self.model.register_buffer("average", torch.zeros(16))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-2)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 4)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2, enabled=scaled)
        self.batches, self.position = torch.randn(STEPS, 10, 8), 0

    def fetch(self):
        batch = self.batches[self.position]
        self.position += 1
        if self.data == "uneven":
            return batch[: 3 + self.position]
        if self.data == "stored":
            return batch
        return torch.randn(10, 8) + (batch if self.data == "augmented" else 0)

    def record(self, out, first, last, after_first_fetch=None):
        """As under `accuracy-kit run`, the recording begins once the first batch is fetched."""
        with ExitStack() as stack:
            for step in range(first, last):
                batch = self.fetch()
                if step == first:
                    if after_first_fetch:
                        after_first_fetch()
                    stack.enter_context(Recorder(self.model, self.optimizer, out, first_step=first, every=self.every))
                self.scaler.scale(self.model(batch).square().mean()).backward()
                self.scaler.step(self.optimizer)
                self.scaler.update()
                self.optimizer.zero_grad()
                self.schedule.step()
                if self.averaged:
                    self.model.average.lerp_(self.model[0].bias.detach().clamp_(-0.1, 0.1), 0.5)
        return open_record(out)

    def state(self):
        parts = {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "schedule", "scaler")}
        return copy.deepcopy(parts) | {"position": self.position, "generator": torch.get_rng_state()}

    def load(self, state):
        for name in state.keys() - {"position", "generator"}:
            getattr(self, name).load_state_dict(state[name])
        self.position = state.get("position", 0)
        torch.set_rng_state(state.get("generator", torch.get_rng_state()))


def resume(folder, fault=None, **options):
    straight = Training(**options).record(folder / "straight", 0, STEPS)
    training = Training(**options)
    stopped, state = training.record(folder / "stopped", 0, STOP), training.state()
    assert until_the_stop(stopped, straight).passed
    late = state.pop("generator") if fault == "late generator" else None
    if fault == "growth":
        state["scaler"]["_growth_tracker"] = 0
    training = Training(**options)
    training.load({name: part for name, part in state.items() if name != fault})
    afterwards = None if late is None else lambda: torch.set_rng_state(late)
    return after_the_stop(training.record(folder / "resumed", STOP, STEPS, afterwards), stopped, straight)


@pytest.mark.parametrize(
    "options", [{}, {"data": "augmented"}, {"scaled": True}, {"scaled": True, "every": 2}, {"averaged": True}], ids=str
)
def test_a_right_resume_passes(options, tmp_path):
    result = resume(tmp_path, **options)
    assert (result.verdict, result.findings) == ("identical", [])


@pytest.mark.parametrize(
    ("fault", "options", "named"),
    [
        ("late generator", {"data": "augmented"}, "a random generator: rng torch differs at step 4"),
        ("late generator", {"data": "augmented", "dropout": 0}, "a random generator: rng torch differs at step 5"),
        ("generator", {"data": "drawn"}, "a random generator"),
        ("generator", {}, "a random generator"),
        ("position", {}, "the data position: input args.0 differs at step 4, and is the straight run's of step 1"),
        ("position", {"data": "uneven"}, "the data position: input"),
        ("position", {"data": "augmented"}, "the data position, or other state"),
        ("optimizer", {"averaged": True}, "the optimizer's state"),
        ("model", {}, "the weights"),
        ("schedule", {}, "the learning rate or its scheduler: lr group.0 is 0.01 in place of 0.001 at step 5"),
        ("scaler", {"scaled": True}, "the loss scale or its scaler: optimizer amp.scale is 4.0 in place of 8.0"),
        ("growth", {"scaled": True}, "the loss scale or its scaler: optimizer amp.scale is 8.0 in place of 16.0"),
    ],
    ids=str,
)
def test_only_what_was_lost_is_blamed(fault, options, named, tmp_path):
    result = resume(tmp_path, fault, **options)
    assert (result.passed, [finding.code for finding in result.findings]) == (False, ["not-restored"])
    assert f"the resume did not restore {named}" in result.findings[0].message
