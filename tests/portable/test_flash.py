"""Attention under tensor-core numerics: its errors, and what a token's result must not depend on."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from accuracy_kit import portable
from accuracy_kit.errors import PortabilityError
from accuracy_kit_kernels.flash import blocks
from accuracy_kit_kernels.tensor_core import VARIABLE
from sweeps import cases

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BF16 = torch.bfloat16
# Heads, the keys' heads, queries, keys, width, the sort of mask, dropout and dtype.
SHAPES = {
    "causal": (4, 2, 150, 150, 64, "causal", 0.0, BF16),
    "packed": (2, 2, 139, 139, 24, "packed", 0.0, BF16),
    "crossing": (2, 1, 5, 200, 128, None, 0.0, torch.float16),
    "biased": (4, 2, 70, 90, 16, "bias", 0.0, BF16),
    "by head": (4, 2, 20, 70, 16, "by head", 0.0, BF16),
    "dropout": (4, 2, 130, 130, 64, "causal", 0.2, BF16),
    "wide": (1, 1, 20, 70, 160, "causal", 0.0, BF16),
}


def problem(name):
    heads, groups, queries, keys, width, sort, dropout, dtype = SHAPES[name]
    generator = torch.Generator().manual_seed(0)
    sizes = [(heads, queries), (groups, keys), (groups, keys), (heads, queries)]
    tensors = [
        torch.randn(2, length, count, width, generator=generator).to(dtype).transpose(1, 2) for count, length in sizes
    ]
    mask = None
    if sort == "packed":
        texts = torch.randint(40, (2, keys), generator=generator).eq(0).cumsum(1)
        mask = ((texts[:, None] == texts[..., None]).tril() & (torch.arange(keys) > 2))[:, None]
    if sort == "by head":
        mask = torch.rand(2, heads, queries, keys, generator=generator) < 0.7
    if sort == "bias":
        mask = torch.randn(heads, queries, keys, generator=generator).to(dtype)
        mask[mask < -1] = torch.finfo(dtype).min
    return tensors, mask, {"is_causal": sort == "causal", "dropout_p": dropout, "enable_gqa": True}


def results(tensors, mask, options, device="cpu", dtype=None):
    *inputs, pull = (item.to(device, dtype).detach().requires_grad_() for item in tensors)
    mask = mask if mask is None else mask.to(device, dtype if mask.is_floating_point() else None)
    torch.manual_seed(1)
    result = F.scaled_dot_product_attention(*inputs, mask, **options)
    return [item.detach().cpu() for item in (result, *torch.autograd.grad(result, inputs, pull))]


def errors(found, expected):
    return torch.tensor([(one - other).norm() / other.norm() for one, other in zip(found, expected, strict=True)])


@pytest.mark.parametrize("name", sorted(SHAPES.keys() - {"dropout"}))
def test_its_errors_are_within_twice_torchs_own(name):
    given = problem(name)
    expected = results(*given, dtype=torch.float64)
    with portable("tensor-core"):
        found = results(*given)
    (query, *shared, pull), mask, options = given
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # torch's other way computes in FP32
        native = results(
            [item.contiguous() for item in (query, *shared, pull)],
            mask if mask is None else mask.expand(2, -1, -1, -1),
            options,
        )
    ratios = (errors(found, expected) / errors(native, expected)).tolist()
    assert max(ratios) < 2


@pytest.mark.parametrize(("heads", "shares"), [((1, 1, 3), False), ((4, 2, 4), True), ((3, 1, 1), False)])
def test_heads_broadcast_and_a_learned_bias_gets_its_gradient_and_changes_no_bit(heads, shares):
    given = [*(torch.randn(2, count, 70, 16).bfloat16() for count in heads), torch.randn(70, 70).bfloat16()]

    def outcome(dtype):
        inputs = [item.to(dtype).detach().requires_grad_() for item in given]
        result = F.scaled_dot_product_attention(*inputs, enable_gqa=shares)
        return [result.detach(), *torch.autograd.grad(result, inputs, result.detach())]

    with portable("tensor-core"):
        found = outcome(BF16)
        assert torch.equal(found[0], F.scaled_dot_product_attention(*given, enable_gqa=shares))
    expected = outcome(torch.float64)
    assert found[0].shape == expected[0].shape
    assert errors(found, expected).max() < 2**-7


def test_dropout_keeps_its_share_and_the_gradients_follow_it():
    (query, key, value, pull), _, options = problem("dropout")
    with portable("tensor-core"):
        found = results([query, key, value, pull], None, options)
        one_hot = torch.eye(130, dtype=BF16).expand(2, 2, -1, -1)
        torch.manual_seed(1)
        kept = F.scaled_dot_product_attention(query * 0, key, one_hot, **options) != 0
    assert kept.sum() / torch.ones_like(kept).tril().sum() == pytest.approx(0.8, abs=0.01)
    inputs = [item.double().requires_grad_() for item in (query, key, value)]
    keys, values = (item.repeat_interleave(2, 1) for item in inputs[1:])
    scores = inputs[0] @ keys.mT / 8 + torch.full((130, 130), -math.inf).triu(1)
    result = (scores.softmax(-1) * kept / 0.8) @ values
    assert errors(found, [result.detach(), *torch.autograd.grad(result, inputs, pull.double())]).max() < 2**-7


def test_exp2_is_near_and_a_nan_is_never_lost():
    powers = torch.linspace(-125, 0, 100_001)
    assert (blocks.exp2(powers).double() / powers.double().exp2() - 1).abs().max() < 1.2e-4
    assert blocks.exp2(torch.tensor([0.0, -127, -math.inf])).tolist() == [1, 0, 0]
    tensors, mask, options = problem("causal")
    tensors[1][0, 0, 100, 0] = math.nan
    with portable("tensor-core"):
        is_nan = results(tensors, mask, options)[0].isnan().all(-1)
    assert is_nan[0, :2, 100:].all()
    assert is_nan.sum() == 2 * 50


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHAPES)
def test_the_gpu_and_its_emulation_give_the_cpus_bits(name, monkeypatch):
    given = problem(name)
    with portable("tensor-core"):
        expected, native = results(*given), results(*given, "cuda")
        monkeypatch.setenv(VARIABLE, "emulated")
        emulated = results(*given, "cuda")
    for found in (emulated, native):
        unequal = [
            int((one.view(torch.int16) != other.view(torch.int16)).sum())
            for one, other in zip(found, expected, strict=True)
        ]
        assert unequal == [0] * 4


def llama(device, window=None, attention="sdpa"):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MistralConfig(vocab_size=50, num_hidden_layers=2, sliding_window=window, **sizes)
    config.initializer_range, config._attn_implementation = 0.2, attention
    torch.manual_seed(0)
    return transformers.MistralForCausalLM(config).to(device, BF16).eval()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", cases([0], [1], [2, 3, 4, 5]))
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_a_tokens_logits_depend_on_its_own_context_alone(attention, seed, device):
    draw = random.Random(seed)
    length, before, after = draw.randint(70, 140), draw.randint(1, 70), draw.randint(1, 20)
    model, total = llama(device, 67 if seed % 2 else None, attention), length + before + after
    ids, own = torch.randint(50, (3, total)).to(device), slice(before, before + length)
    places, text = torch.arange(total, device=device), ids[1:2, own]
    native = model(text).logits[0]
    with portable("tensor-core"):
        alone = model(text).logits[0]
        found = {"batch": model(ids[:, own]).logits[1], "later tokens": model(ids[1:2, before:]).logits[0, :length]}
        mask = torch.stack([places >= 0, (places >= own.start) & (places < own.stop), places > 3]).long()
        found["padding"] = model(ids, mask, (mask.cumsum(1) - 1).clamp(min=0)).logits[1, own]
        positions = torch.cat([places[:count] for count in (before, length, after)])[None]
        found["packing"] = model(ids[1:2], position_ids=positions, use_cache=False).logits[0, own]
        cache, pieces = None, []
        for piece in text.tensor_split([draw.randint(1, 50), length - 4, length - 3, length - 2, length - 1], 1):
            output = model(piece, past_key_values=cache, use_cache=True)
            cache, pieces = output.past_key_values, [*pieces, output.logits[0]]
        found["chunks and a cache"] = torch.cat(pieces)
    assert [name for name, logits in found.items() if not torch.equal(logits, alone)] == []
    assert (alone.float() - native.float()).norm() < 0.05 * alone.float().norm()


@pytest.mark.parametrize("device", DEVICES)
def test_generate_samples_from_the_logits_that_a_trainer_computes(device):
    model, ids = llama(device), torch.randint(50, (3, 60)).to(device)
    mask = (torch.arange(60) >= torch.tensor([[0], [7], [33]])).long().to(device)
    with portable("tensor-core"):
        options = {"do_sample": True, "min_new_tokens": 8, "max_new_tokens": 8, "output_logits": True}
        sampled = model.generate(ids, attention_mask=mask, return_dict_in_generate=True, **options)
        mask = F.pad(mask, (0, 8), value=1)
        scored = model.train()(sampled.sequences, mask, (mask.cumsum(1) - 1).clamp(min=0)).logits[:, 59:-1]
    assert torch.equal(torch.stack(sampled.logits, 1), scored.float())


def test_a_process_has_one_numerics_at_a_time():
    with portable("tensor-core"), pytest.raises(PortabilityError, match="only one at a time"), portable():
        pass
    with pytest.raises(PortabilityError, match="'tensorcore'"):
        portable("tensorcore")
