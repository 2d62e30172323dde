"""`accuracy_kit.rollout`, and what older records make of the kind."""

import gc
import json
import weakref

import numpy as np
import pytest
import torch
from reinforcing import Loop, new_policy, train

import accuracy_kit
from accuracy_kit import Recorder
from accuracy_kit.errors import UsageError
from accuracy_kit.readers.registry import open_one
from accuracy_kit.records.schema import Metadata
from accuracy_kit.rollouts import handed
from program import judge, variant

TOKENS, LOGPROBS = [[5, 6, 7], [8, 9]], [[-1.0, -2.0, -3.0], [-4.0, -5.0]]
PADDED = torch.tensor([[5, 6, 7], [8, 9, 0]]), torch.tensor([[-1, -2, -3], [-4, -5, 0]], dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("tokens", "logprobs", "mask", "prompts"),
    [
        (TOKENS, LOGPROBS, None, [[2, 3], [4]]),
        ([[2, 3, 5, 6, 7], [4, 8, 9]], LOGPROBS, None, None),
        (*PADDED, PADDED[0] != 0, [np.array([2, 3]), torch.tensor([4])]),
        (
            [[2, 3, 5, 6, 7], [4, 8, 9, 0]],
            [[None, 0, -1, -2, -3], [0, -4, -5, 0]],
            [[0, 0, 1, 1, 1], [0, 1, 1, 0]],
            None,
        ),
    ],
)
def test_the_forms_that_engines_return_mean_the_same(tokens, logprobs, mask, prompts):
    session = handed.session_of(tokens, logprobs, mask, prompts)
    assert session["prompts"] == [[2, 3], [4]]
    assert [row["token"].tolist() for row in session["completions"]] == TOKENS
    assert [row["drawn"].tolist() for row in session["completions"]] == LOGPROBS


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((LOGPROBS, TOKENS), {}, "log-probability above 0"),
        ((TOKENS, LOGPROBS[:1]), {}, "tokens has 2 rows and logprobs has 1"),
        ((TOKENS, LOGPROBS[::-1]), {}, "row 1 has 2 tokens, 3 log-probabilities"),
        ((["a text", "another"], LOGPROBS), {}, "a row of numbers"),
        ((TOKENS, LOGPROBS), {"step": "3"}, "step = '3'"),
        ((TOKENS, LOGPROBS), {"dtype": "bf16"}, "dtype = 'bf16'"),
        ((TOKENS, LOGPROBS), {"weights": [1]}, "weights is a list"),
    ],
)
def test_a_mistake_is_named_in_a_recorded_process_and_costs_nothing_in_another(arguments, options, words, tmp_path):
    accuracy_kit.rollout(*arguments, **options)
    with pytest.raises(UsageError, match=words), Recorder(*new_policy(Loop()), tmp_path):
        accuracy_kit.rollout(*arguments, **options)


def test_rollouts_that_the_trainer_never_reads_are_unseen(tmp_path):
    policy, optimizer = new_policy(Loop())
    with Recorder(policy, optimizer, tmp_path):
        accuracy_kit.rollout(TOKENS, LOGPROBS, rewards=[1, 0])
        policy(torch.full((2, 4), 3)).sum().backward()
        optimizer.step()
    record = open_one(tmp_path)
    assert [gap["kind"] for gap in record.metadata.unseen] == ["rollout"]
    assert {row["name"]: row["values"] for row in record.of_kind("rollout").to_pylist()}["rewards"] == [1, 0]


def test_other_sampling_is_first_a_difference_in_the_rollouts_and_an_older_record_lacks_them(tmp_path):
    for name, loop in (("one", Loop(steps=1)), ("hot", Loop(steps=1, temperature=1.0))):
        policy, optimizer = new_policy(loop)
        with Recorder(policy, optimizer, tmp_path / name):
            train(policy, optimizer, loop)
    assert judge(tmp_path / "hot", tmp_path / "one")["first"]["kind"] == "rollout"

    record = open_one(tmp_path / "one")
    stored = json.loads(json.dumps(vars(record.metadata)))
    del stored["known_kinds"]
    assert (record.metadata.later_kinds, Metadata.from_json(stored).later_kinds) == ([], ["rollout"])
    without = lambda rows: [row for row in rows if row["kind"] != "rollout"]  # noqa: E731
    variant(record, tmp_path / "older", without, later_kinds=["rollout"])
    variant(record, tmp_path / "lacking", without)
    assert [judge(tmp_path / "one", tmp_path / name)["passed"] for name in ("older", "lacking")] == [True, False]


def test_a_model_that_was_evaluated_or_sampled_from_can_be_freed(tmp_path):
    with Recorder(*new_policy(Loop()), tmp_path), torch.no_grad():
        for draws in (False, True):
            other = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
            logits, reference = other(torch.ones(2, 3, dtype=torch.int64)), weakref.ref(other)
            if draws:
                logits[:, -1].softmax(-1).multinomial(1)
            del other
            gc.collect()
            assert reference() is None
