"""A report leads with the first difference that has an effect, also where that follows the training."""

import io

import pytest
import torch
from torch import nn

from accuracy_kit import Recorder
from accuracy_kit.baselines import check
from accuracy_kit.checks import review_of
from accuracy_kit.readers.runs import open_record
from accuracy_kit.records import large, store
from accuracy_kit.reports.comparison import as_json, sections_of
from accuracy_kit.reports.record import outcome
from accuracy_kit.verdicts import compare
from program import variant


class Model(nn.Module):
    def __init__(self, body, has_spare):
        super().__init__()
        self.body_name = body
        self.add_module(body, nn.Linear(6, 3))
        if has_spare:
            self.register_buffer("spare", torch.ones(3))

    def forward(self, x, count, mask=None):
        return self.get_submodule(self.body_name)(x.float()).square().sum() / count


def train(
    out,
    body="body",
    has_spare=False,
    count=lambda step: torch.tensor(87),
    inputs=lambda x: {"x": x},
    factor=lambda step: 1,
    parts=1,
    clip_from=None,
    between=lambda model, step: None,
    amsgrad=False,
):
    """Return the record, and each step's loss."""
    torch.manual_seed(0)
    model, data, losses = Model(body, has_spare), torch.randn(4, 8, 6), []
    optimizer = torch.optim.Adam(model.parameters(), 0.1, betas=(0.9, 0.1), amsgrad=amsgrad)
    with Recorder(model, optimizer, out=out):
        for step, batch in enumerate(data, 1):
            losses.append(0.0)
            for x in batch.chunk(parts):
                loss = model(**inputs(x), count=count(step)) * factor(step)
                loss.backward()
                losses[-1] += loss.item()
            if clip_from:
                nn.utils.clip_grad_norm_(model.parameters(), 1e-3 if step >= clip_from else 1e3)
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                between(model, step)
    return open_record(out), losses


class Result:
    def __init__(self, run, reference):
        comparison = compare(run, reference)
        self.json = as_json(comparison)
        self.lines = {label: " | ".join(lines) for label, lines in sections_of(comparison)}
        self.first = tuple(self.json["first"][key] for key in ("step", "kind", "name"))
        self.causes = {finding.code: finding.message for finding in comparison.findings}
        assert not comparison.passed


@pytest.fixture
def compared(tmp_path):
    def compared(change, **shared):
        return Result(train(tmp_path / "run", **shared | change)[0], train(tmp_path / "reference", **shared)[0])

    return compared


HARMLESS = {
    "a buffer": {"has_spare": True},
    "an input": {"inputs": lambda x: {"x": x, "mask": x > 0}},
    "a dtype": {"inputs": lambda x: {"x": x.double()}},
    "a count's dtype": {"count": lambda step: torch.tensor(87.0)},
    "a name": {"body": "trunk"},
}


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_a_difference_of_form_is_red_and_no_cause(compared, change):
    result = compared(change)
    assert (result.causes, "no effect" in result.lines["Note"], result.json["set_aside"]) == ({}, True, [])


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_it_does_not_hide_a_later_fault(compared, change):
    result = compared(change | {"factor": lambda step: 1 + (step >= 3)})
    assert (result.first, "input-differs" in result.causes) == ((3, "loss", "loss"), False)
    assert result.lines["Before"] == "steps 1 to 2 are identical but for what is set aside"
    assert result.json["set_aside"][0]["step"] <= 1


@pytest.mark.parametrize(("count", "shown"), [(79.0, "87 -> 79 (int64 -> float32)"), (-87, "87 -> -87")])
def test_a_small_input_shows_its_values(compared, count, shown):
    result = compared({"has_spare": True, "count": lambda step: torch.tensor(count)})
    assert result.lines["First"] == f"step 1, input, count | {shown}"
    assert result.causes == {"input-differs": f"the input count at step 1 is {count:g}, and 87 in the reference"}
    assert result.lines["Set aside"].startswith("step 0, buffer, spare: only in the run")


def test_an_old_record_still_has_a_small_input_s_magnitude(tmp_path):
    def without_values(rows):
        return [row | {"value": None} if row["kind"] == "input" else row for row in rows]

    old = variant(train(tmp_path / "old")[0], change=without_values)
    result = Result(train(tmp_path / "new", count=lambda step: torch.tensor(79))[0], old)
    assert result.json["first_values"] == {"reference": "±87", "run": "79"}
    assert Result(train(tmp_path / "sign", count=lambda step: torch.tensor(-87))[0], old).json["first_values"] is None


def test_a_buffer_that_nothing_has_cleared_is_a_possibility(compared):
    result = compared({"has_spare": True, "factor": lambda step: 2})
    assert (result.first, "spare may be the cause" in result.lines["Note"]) == ((1, "loss", "loss"), True)


def test_clipping_is_the_cause_once_it_scales(compared):
    result = compared({"clip_from": None}, clip_from=3)
    assert (result.first, list(result.causes)) == ((3, "clip_coef", "clip_coef"), ["clipping-off"])


def test_an_optimizer_s_state_is_no_cause_of_a_forward_pass(compared):
    assert compared({"amsgrad": True, "factor": lambda step: step}).first == (2, "loss", "loss")


def test_changed_names_point_to_parity(compared):
    result = compared({"body": "trunk", "factor": lambda step: 2})
    assert (result.first, "trunk.weight is body.weight" in result.lines["Note"]) == ((1, "loss", "loss"), True)
    assert "accuracy-kit parity" in result.lines["Next"]


def test_a_prefix_gets_its_rule(tmp_path):
    def wrapped(rows):
        return [row | {"name": row["name"].replace("body.", "module.body.")} for row in rows]

    reference, _ = train(tmp_path)
    assert "--rename '^module\\.='" in Result(variant(reference, change=wrapped), reference).lines["Next"]


def test_the_loss_is_the_step_s(tmp_path):
    (run, ours), (reference, theirs) = train(tmp_path / "a", parts=4, factor=lambda step: 2), train(tmp_path / "b")
    result = Result(run, reference)
    assert result.json["step_loss"] == {"step": 1, "reference": theirs[0], "run": pytest.approx(ours[0], 1e-12)}
    assert result.lines["Loss"] == f"step 1: {theirs[0]:.9g} -> {ours[0]:.9g} (summed over 1 -> 4 micro-batches)"
    assert dict(outcome(run, review_of(run)))["Loss"] == [f"{ours[0]:.6g} -> {ours[-1]:.6g}"]
    assert "parity" not in result.lines["Next"]


def test_a_large_run_leads_with_the_same_row(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_GROUP_ROWS", 10)
    run, _ = train(tmp_path / "run", has_spare=True, between=lambda model, step: step == 2 and model.body.bias.zero_())
    reference, _ = train(tmp_path / "reference")
    monkeypatch.setattr(large, "ROWS", 0)
    streamed = check.Check()(run.path, reference.path)
    assert as_json(streamed) == as_json(compare(run, reference))
    assert [finding.code for finding in streamed.findings] == ["weight-changed"]


def saving(at, convert=lambda weight: weight, key="weight"):
    return lambda model, step: step == at and torch.save({key: convert(model.body.weight)}, io.BytesIO())


def evaluating(shift):
    return lambda model, step: step == 2 and model(torch.ones(2, 6) + shift, 1)


def spoiling(model, step):
    if step == 4:
        model.body.weight.zero_()


AFTER = {
    "another average": (saving(4, lambda w: w / 2), saving(4, lambda w: w / 3), "saved", "may be an average"),
    "not the weight": (
        saving(2, torch.neg),
        saving(2),
        "saved",
        "after step 2 differs, first in weight. Only in the r",
    ),
    "a cast": (saving(4, torch.Tensor.half), saving(4), "saved", "float16, and float32 in the reference"),
    "no save": (saving(9), saving(4), "saved", "only the reference saves weight after step 4"),
    "an evaluation": (evaluating(1), evaluating(0), "evaluation", "in an evaluation after step 2 differs"),
    "a spoiled layer": (spoiling, saving(9), "exit_weight", "body.weight changed between the last update, of step 4"),
}


@pytest.mark.parametrize(("ours", "theirs", "kind", "phrase"), AFTER.values(), ids=AFTER)
def test_what_follows_an_identical_training_is_told_as_that(compared, ours, theirs, kind, phrase):
    result = compared({"between": ours}, between=theirs)
    (message,) = result.causes.values()
    assert (result.first[1], message.startswith("training is identical, but"), phrase in message) == (kind, True, True)
    assert result.lines["Before"].startswith(f"steps 1 to {result.first[0]} are identical")


def test_a_training_that_parts_later_is_not_called_identical_and_keeps_its_cause(compared):
    result = compared(
        {"between": evaluating(1), "count": lambda step: torch.tensor(87 + step // 4)}, between=evaluating(0)
    )
    assert list(result.causes) == ["evaluation-differs", "input-differs"]
    assert result.causes["evaluation-differs"].endswith("The training itself parts at step 4")


def test_a_new_buffer_does_not_hide_a_lost_save(compared):
    result = compared({"has_spare": True, "between": saving(9)}, between=saving(4))
    assert result.causes["saved-differs"].startswith("training gives the same values, but only the reference saves")
