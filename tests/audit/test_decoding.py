"""The decoding experiment, on decoders whose faults are known."""

import pytest
import torch
import torch.distributed as dist

import decoders
from accuracy_kit.audit import decoding
from accuracy_kit.audit.tape.replay import UnableError
from accuracy_kit.audit.tracer import Tracer
from ranks import on_ranks


def outcome_of(model, *arguments, **named):
    tracer = Tracer()
    tracer.patch()
    try:
        with tracer:
            model(*arguments, **named)
    finally:
        tracer.end()
    assert tracer.failure is None
    with torch.no_grad():
        return decoding.outcome(tracer, {"": model})


def decoded(kind, dtype=torch.float32, length=14, device="cpu", **options):
    torch.manual_seed(0)
    model = getattr(decoders, kind)(**options).to(device, dtype)
    before = [dict(vars(part)) for part in model.modules()], list(model.state_dict())
    outcome = outcome_of(model, torch.randint(decoders.WORDS, (3, length), device=device))
    after = [{name: item for name, item in vars(part).items() if name != "held"} for part in model.modules()]
    assert (after, list(model.state_dict()), getattr(model, "held", None)) == (*before, None)
    return outcome


@pytest.mark.parametrize(
    ("kind", "options", "said"),
    [
        ("Returned", {"window": 5}, "Left out: left padding, for which it takes no mask"),
        ("Masked", {}, "in chunks, with left padding"),
        ("Masked", {"absolute": True}, "Left out: left padding, since it has absolute positions"),
        ("Placed", {"absolute": True, "dtype": torch.bfloat16}, "in chunks, with left padding"),
        ("Returned", {"routed": True}, "mlp, where routing depends on the other tokens"),
        ("OneAtATime", {}, "in chunks, which it refuses (AssertionError: one token at a time)"),
        ("LossMasked", {}, "Left out: left padding"),
        *(
            (kind, {}, "in chunks")
            for kind in ("Filled", "LastOnly", "Repeated", "OwnClass", "Kept", "Static", "Wrapper")
        ),
    ],
)
def test_a_correct_decoder_passes_in_any_convention(kind, options, said):
    outcome = decoded(kind, **options)
    assert (outcome.result, outcome.faults) == ("passed", [])
    assert said in outcome.reason
    assert outcome.sensitivity < 1e-4


@pytest.mark.parametrize(
    ("kind", "options", "case", "module"),
    [
        ("Returned", {"bug": "restart", "absolute": True}, "token by token", "places"),
        ("Kept", {"bug": "restart"}, "token by token", "layers.0"),
        ("Filled", {"bug": "one query"}, "token by token", "layers.0"),
        ("Returned", {"bug": "window", "window": 300, "length": 330}, "token by token", "layers.0"),
        ("Static", {"bug": "unrotated", "dtype": torch.bfloat16}, "token by token", "layers.0"),
        ("LastOnly", {"bug": "unrotated"}, "token by token", "layers.0"),
        ("Wrapper", {"bug": "unrotated", "routed": True}, "token by token", "inner.layers.0"),
        ("Masked", {"bug": "mask"}, "with left padding", "layers.0"),
        ("Masked", {"bug": "mask in prefill", "absolute": True}, "with left padding", "layers.0"),
        ("Placed", {"bug": "positions", "absolute": True}, "with left padding", "places"),
    ],
)
def test_a_fault_is_named_with_its_first_module(kind, options, case, module):
    (fault,) = decoded(kind, **options).faults
    assert (fault.code, fault.module) == ("decode-differs", module)
    assert fault.message.startswith(f"decoding {case} differs")


def test_a_cache_for_one_token_at_a_time_is_a_note():
    outcome = decoded("Returned", bug="chunk")
    assert (outcome.result, outcome.notes[0].startswith("decoding in chunks differs")) == ("passed", True)


@pytest.mark.parametrize(
    ("kind", "said"), [("Cacheless", "no `forward` takes both"), ("Unknown", "the argument `mems`")]
)
def test_no_known_cache_is_inapplicable(kind, said):
    outcome = decoded(kind)
    assert (outcome.result, said in outcome.reason) == ("inapplicable", True)


def test_a_cache_that_fails_is_no_pass():
    with pytest.raises(UnableError, match="sizes do not match"):
        decoded("Broken")


@pytest.mark.gpu
@pytest.mark.parametrize(("bug", "result"), [(None, "passed"), ("unrotated", "failed")])
def test_bf16_on_a_gpu(bug, result):
    assert decoded("Placed", torch.bfloat16, device="cuda", bug=bug).result == result


def sharded_results():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    results = []
    for kind, bug in (("Placed", None), ("OneAtATime", None), ("Returned", "unrotated")):
        torch.manual_seed(0)
        model = getattr(decoders, kind)(bug)
        for part in (*model.layers, model):
            fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        outcome = outcome_of(model, torch.randint(decoders.WORDS, (2, 8 + 3 * dist.get_rank())))
        results.append((outcome.result, [fault.module for fault in outcome.faults], outcome.sensitivity < 1e-3))
    return results


@pytest.mark.sweep
def test_sharded_ranks_with_unlike_batches_keep_in_step():
    expected = [("passed", [], True), ("passed", [], True), ("failed", ["layers.0"], True)]
    assert on_ranks(2, sharded_results, timeout=90) == [expected] * 2
