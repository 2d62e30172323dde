"""The less common kinds of Megatron's golden values: of inference, of FP16 training, and the oldest layout."""

import json

import pytest

from accuracy_kit.errors import AccuracyKitError
from program import judge, status_of

REQUEST = {
    "input_prompt": "The tide",
    "generated_text": " came in",
    "generated_tokens": [11, 7],
    "logprobs": [-2.5, -0.125, -1.75],
    "top_n_logprobs": [{" came": -0.125, ".": -3.0}],
    "routing_indices": [[[0, 3]], [[1, 2]]],
    "prompt_top_n_logprobs": None,
    "latency": 0.5,
    "tpot": [0.1, 0.2],
    "step_count": 2,
}


def written(path, document):
    path.write_text(json.dumps(document))
    return path


def generations(path, seconds=0.5, **changes):
    request = REQUEST | {"latency": seconds, "tpot": [seconds]}
    return written(path, {"0": request, "32": request | changes, "throughput": [seconds], "mem-max-allocated-bytes": 8})


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"generated_tokens": [11, 8]}, "generated_tokens"),
        ({"generated_tokens": [11]}, "generated_tokens"),
        ({"generated_text": " went out"}, "generated_text"),
        ({"input_prompt": "A tide"}, "input_prompt"),
        ({"logprobs": [-2.5, -0.125, -1.7500000000000002]}, "logprobs"),
        ({"top_n_logprobs": [{" came": -0.125, ".": -3.5}]}, "top_n_logprobs.0.."),
        ({"routing_indices": [[[0, 3]], [[1, 4]]]}, "routing_indices"),
        ({"unknown_field": 1}, "unknown_field"),
    ],
)
def test_what_inference_generated_counts_and_its_speed_does_not(change, name, tmp_path):
    reference, slower = generations(tmp_path / "a"), generations(tmp_path / "b", 9.0, step_count=3)
    changed = generations(tmp_path / "c", **change)
    assert judge(slower, reference)["verdict"] == "identical"
    assert judge(changed, reference)["first"]["name"] == f"32.{name}"
    where = ("--name", "theirs", "--baselines", tmp_path / "baselines")
    assert status_of("bless", reference, "--reason", "A test", *where) == 0
    assert [status_of("compare", file, *where) for file in (slower, changed)] == [0, 1]


def test_a_lone_request_text_alone_and_a_tolerance(tmp_path):
    near = written(tmp_path / "near", REQUEST | {"logprobs": [-2.5, -0.1255, -1.75]})
    lone = written(tmp_path / "lone", REQUEST)
    assert judge(near, lone)["tensors"][0]["first_index"] == [1]
    assert [judge(near, lone, atol=atol)["verdict"] for atol in (1e-3, 1e-4)] == ["within_tolerance", "diverged"]
    first, second = (written(tmp_path / text, {"0": {"id": "0", "generated_text": text}}) for text in "ab")
    assert judge(second, first)["values"] == [{"key": "0.generated_text", "reference": "a", "run": "b"}]


def fp16(path, skipped, marks=True):
    """Older files mark a step that has no value with "nan", and newer ones leave it out."""
    losses = {step: 9 - step / 8 for step in range(1, 11)}
    zeros = {step: "nan" if step in skipped else 100.0 + step for step in losses if marks or step not in skipped}
    metrics = {"lm loss": losses, "num-zeros": zeros}
    steps = {name: {"start_step": min(own), "end_step": max(own), "step_interval": 1} for name, own in metrics.items()}
    return written(path, {name: steps[name] | {"values": own} for name, own in metrics.items()})


@pytest.mark.parametrize("marks", [True, False])
def test_steps_that_loss_scaling_skipped_must_be_the_same(marks, tmp_path):
    reference = fp16(tmp_path / "a", [1, 2, 6], marks)
    assert judge(fp16(tmp_path / "b", [1, 2, 6], marks), reference)["passed"]
    assert status_of("bless", reference, "--reason", "A test", "--name", "fp16", "--baselines", tmp_path) == 0
    first = judge(fp16(tmp_path / "c", [1, 2, 4, 6], marks), reference)["first"]
    assert (first["step"], first["name"]) == (4, "num-zeros")


def test_a_count_that_stops_is_still_a_gap(tmp_path):
    with pytest.raises(AccuracyKitError, match="no num-zeros for steps 8 to 10"):
        judge(fp16(tmp_path / "a", [8, 9, 10]), fp16(tmp_path / "b", []))


def test_the_oldest_layout_has_a_mean_time_among_its_metrics(tmp_path):
    def oldest(name, last, seconds):
        loss = {"start_step": 0, "end_step": 15, "step_interval": 5, "values": [9.5, 9.25, last]}
        return written(tmp_path / name, {"lm loss": loss, "iteration_timing_avg": seconds})

    assert judge(oldest("b", 9.0, 0.2), oldest("a", 9.0, 0.1))["passed"]
    assert judge(oldest("c", 9.1, 0.1), tmp_path / "a")["first"]["step"] == 11


def test_a_file_of_timings_alone_says_so(tmp_path):
    file = written(tmp_path / "a", {"iteration-time": {"values": {"1": 0.5}}})
    with pytest.raises(AccuracyKitError, match=r"holds no value \(timing and memory are not numerics: iteration-time"):
        judge(file, file)
