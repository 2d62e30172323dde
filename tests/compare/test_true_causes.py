"""Two real runs: what is stated as the cause is the cause, and what only fits is offered as a possibility."""

import pytest
import torch
from torch import nn

from accuracy_kit import Recorder
from accuracy_kit.baselines import check
from accuracy_kit.readers.runs import open_record
from accuracy_kit.records import large, store
from accuracy_kit.reports.comparison import as_json
from accuracy_kit.verdicts import compare


class Adapted(nn.Module):
    """A frozen layer with a low-rank adapter that starts at zero, and a frozen head."""

    def __init__(self, alpha):
        super().__init__()
        self.base, self.head = nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 3).requires_grad_(False)
        self.down, self.up, self.alpha = nn.Linear(6, 2, bias=False), nn.Linear(2, 6, bias=False), alpha
        nn.init.zeros_(self.up.weight)

    def forward(self, x, mask=None):
        x = x.float()
        return self.head(self.base(x) + self.alpha * self.up(self.down(x).float()))


def clip_by_norm(parameters):
    nn.utils.clip_grad_norm_(parameters, 0.01)


def train(out, between=None, alpha=1, lr=0.1, weight=1, clip=None, call=lambda model, x: model(x), every=1, at=(2,)):
    """`between` is called with the model after the updates of the steps `at`."""
    torch.manual_seed(0)
    model, data = Adapted(alpha), torch.randn(6, 2, 4, 6)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, lr)
    with Recorder(model, optimizer, out=out, every=every):
        for step, window in enumerate(data, 1):
            for batch in window:
                (weight * call(model, batch).square().mean()).backward()
            if clip:
                clip(trained)
            optimizer.step()
            optimizer.zero_grad()
            if between and step in at:
                with torch.no_grad():
                    between(model)
    return open_record(out)


@pytest.fixture
def compared(tmp_path):
    def compared(change, **shared):
        return compare(train(tmp_path / "run", **shared | change), train(tmp_path / "reference", **shared))

    return compared


def told(result):
    return {finding.code: finding.message for finding in result.findings}


def test_a_factor_that_fits_the_accumulation_count_is_only_a_possibility(compared):
    message = told(compared({"alpha": 2}))["gradient-scaled"]
    assert "2 times the reference's (1 of the 2 are zero in both). A factor on a branch's output" in message
    assert "It may be chance that the factor fits the accumulation count, 2" in message


def test_a_scaled_loss_is_said_to_be_scaled(compared):
    assert told(compared({"weight": 3}))["gradient-scaled"].endswith("and so is the loss")


def test_one_gradient_that_changes_is_not_every_gradient_scaled(compared):
    def call(model, x):
        output = model(x)
        output.register_hook(lambda gradient: gradient * torch.tensor([9.0, 0, 0]))
        return output

    result = compared({"call": call})
    assert (result.differences[0].row["kind"], told(result)) == ("grad", {})


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda model, x: model(x, mask=torch.ones(4)) / 2, "only this run gives the model the input mask"),
        (lambda model, x: model(x.bfloat16()), "is bfloat16, and float32 in the reference"),
        (lambda model, x: model(x + 1), "different data at step 1"),
    ],
)
def test_an_input_is_other_data_only_if_it_is(compared, call, phrase):
    assert phrase in told(compared({"call": call}))["input-differs"]


def test_a_learning_rate_does_not_explain_what_came_before_the_update(compared):
    assert "it is not why grad up.weight differs" in told(compared({"alpha": 2, "lr": 0.2}))["lr-differs"]


@pytest.mark.parametrize(
    ("clip", "expected"), [(None, ["clipping-off"]), (lambda trained: nn.utils.clip_grad_value_(trained, 1e-3), [])]
)
def test_clipping_by_value_is_not_clipping_off(compared, clip, expected):
    assert list(told(compared({"clip": clip}, clip=clip_by_norm))) == expected


def replace_parameter(model):
    model.up.weight = nn.Parameter(torch.ones(6, 2))


def cast(model):
    model.down.double().register_forward_pre_hook(lambda module, args: args[0].double())


USED, FROZEN = "between the update of step 2 and the forward pass of step 3", "with no gradient"
CHANGES = {
    "re-initialised": (lambda model: model.down.reset_parameters(), "down.weight", f"changed {USED}"),
    "reloaded": (lambda model: model.up.load_state_dict({"weight": torch.zeros(6, 2)}), "up.weight", USED),
    "cast": (cast, "down.weight", f"went from float32 to float64 {USED}"),
    "an average swapped in": (lambda model: model.down.weight.lerp_(torch.ones(2, 6), 0.1), "down.weight", USED),
    "frozen, re-initialised": (lambda model: model.head.reset_parameters(), "head.weight", FROZEN),
    "frozen, cast and back": (lambda model: model.base.half().float(), "base.weight", FROZEN),
    "replaced": (replace_parameter, "up.weight", FROZEN),
}


@pytest.mark.parametrize(("between", "name", "phrase"), CHANGES.values(), ids=CHANGES)
def test_a_weight_that_changes_between_steps_is_named_itself(compared, between, name, phrase):
    result = compared({"between": between})
    first, message = result.differences[0].row, told(result)["weight-changed"]
    assert (first["step"], first["name"], first["kind"].endswith("weight")) == (3, name, True)
    assert (message.startswith(name), phrase in message, "did not in the reference" in message) == (True,) * 3
    assert told(compare(result.reference, result.run))["weight-changed"].startswith(f"in the reference, {name}")


def test_a_frozen_weight_is_named_between_the_steps_of_a_cadence(compared):
    result = compared({"between": lambda model: model.head.bias.zero_(), "at": (4,)}, every=3)
    assert (
        "head.bias changed with no gradient, between the update of step 3 and the end of step 6"
        in (told(result)["weight-changed"])
    )


def test_what_both_runs_change_alike_is_no_cause(compared):
    def between(model):
        model.down.weight.clamp_(-0.1, 0.1)
        model.head.weight.mul_(0.9)

    assert list(told(compared({"lr": 0.2}, between=between, at=range(7)))) == ["lr-differs"]


def test_a_weight_that_follows_the_data_is_no_cause(compared):
    def following(shift):
        def call(model, x):
            model.head.bias.data += (x + shift).mean()
            return model(x + shift)

        return call

    result = compared({"call": following(1)}, call=following(0))
    assert list(told(result)) == ["input-differs"]
    assert any("head.bias" in note and "or follow from the first difference" in note for note in result.notes)


def test_a_large_run_names_the_weight_too(compared, monkeypatch):
    monkeypatch.setattr(store, "_GROUP_ROWS", 20)
    whole = compared({"between": lambda model: model.head.bias.zero_(), "at": (4,)})
    monkeypatch.setattr(large, "ROWS", 0)
    streamed = check.Check()(whole.run.path, whole.reference.path)
    assert len(streamed.differences.run) < len(whole.differences.run)
    assert (list(told(streamed)), as_json(streamed)) == (["weight-changed"], as_json(whole))
