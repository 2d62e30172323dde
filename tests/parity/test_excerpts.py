"""`parity` of a cached decode against a full pass, and of samples against the batch that holds them."""

import itertools
import json
import runpy
import shutil

import pytest
import torch
from torch import nn
from torch.nn import functional

from accuracy_kit import tap
from program import ROOT, answer

TOKENS = torch.randperm(120, generator=torch.Generator().manual_seed(0))[:48].view(4, 12) + 1
LENGTHS = torch.tensor([12, 7, 9, 4])
SIZES = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
SIZES |= {"bos_token_id": None, "eos_token_id": None}
FAMILIES = {
    "gpt2": {},
    "llama": {"intermediate_size": 48, "num_key_value_heads": 2},
    "qwen3": {"intermediate_size": 48, "num_key_value_heads": 4, "head_dim": 12},
    "mixtral": {"intermediate_size": 48, "num_key_value_heads": 2, "num_local_experts": 4},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "gemma2": {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 6},
}


def made(family, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES, **FAMILIES[family], initializer_range=0.1)
    return AutoModelForCausalLM.from_config(config, **options).eval().requires_grad_(False)


def padded(side):
    rows = [row[:length] for row, length in zip(TOKENS, LENGTHS, strict=True)]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def with_positions(batch):
    return batch | {"position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)}


@pytest.fixture
def tapped(tmp_path):
    numbers = itertools.count()

    def run(model, *arguments, call=None, **keywords):
        with tap(model, out := tmp_path / str(next(numbers))):
            run.returned = (call or model)(*arguments, **keywords)
        return out

    return run


def decoded(tapped, model, ids, count=1, **keywords):
    cache = model(ids[:, :-count]).past_key_values
    return tapped(model, ids[:, -count:], past_key_values=cache, **keywords)


def generated(tapped, model, batch, **options):
    out = tapped(model, call=model.generate, **batch, max_new_tokens=3, **options)
    return out, tapped.returned


def both_ways(one, other, *flags, expect=0):
    answer("parity", other, one, *flags, expect=expect)
    return answer("parity", one, other, *flags, expect=expect)


def sweeps(*values):
    return [pytest.param(*it, marks=pytest.mark.sweep) for it in values]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {}),
        *sweeps(
            *((family, {}) for family in list(FAMILIES)[1:]),
            ("gpt2", {"attn_implementation": "eager"}),
            ("llama", {"attn_implementation": "eager", "dtype": torch.bfloat16}),
        ),
    ],
    ids=str,
)
def test_healthy_decodes_and_samples_pass(tapped, family, options):
    model = made(family, **options)
    sample, batch = tapped(model, TOKENS[2:3, :9]), tapped(model, TOKENS)
    document = both_ways(decoded(tapped, model, TOKENS[2:3, :9]), sample)
    assert document["rows"] == [{"row": 0, "positions": [0, 0], "reference_row": 0, "reference_positions": [8, 8]}]
    assert any("layers.1" in it["name"] or "h.1" in it["name"] for it in document["pairs"])
    document = both_ways(decoded(tapped, model, TOKENS[[3, 1], :8], 4), batch)
    assert [it["reference_row"] for it in document["rows"]] == [3, 1]
    assert ("not_held", 0, 40) in [
        (it["ground"], it["run"], it["reference"]) for it in document["coverage"]["left_out"]
    ]
    both_ways(decoded(tapped, model, TOKENS), tapped(model, TOKENS[1:2]))
    for side in ("left", "right"):
        assert both_ways(sample, tapped(model, **with_positions(padded(side))))["rows"][0]["reference_row"] == 2
    generation, ids = generated(tapped, model, padded("left"))
    mask = functional.pad(padded("left")["attention_mask"], (0, 3), value=1)
    document = both_ways(generation, tapped(model, **with_positions({"input_ids": ids, "attention_mask": mask})))
    assert {it["call"] for it in document["pairs"]} == {0, 1, 2}
    both_ways(generation, tapped(model, ids[1:2, 5:]))


def test_a_static_cache_whose_mask_has_four_axes(tapped):
    model = made("llama")
    generation, ids = generated(tapped, model, padded("left"), cache_implementation="static")
    assert both_ways(generation, tapped(model, ids[1:2, 5:]))["rows"][0]["positions"] == [5, 13]


def test_gradients_of_the_same_tokens_are_not_passed_over(tapped):
    model = made("gpt2").requires_grad_(True)
    batch, turned, sample = (
        tapped(model, ids, call=lambda it: model(it, labels=it).loss.backward())
        for ids in (TOKENS, TOKENS.flip(0), TOKENS[:1])
    )
    assert "gradients" in str(both_ways(sample, batch)["coverage"]["left_out"])
    assert "grad:*" in both_ways(turned, batch, expect=2)["reason"]
    both_ways(turned, batch, "--ignore", "grad:*")


def test_positions_that_count_padding_are_wrong_only_where_they_are_absolute(tapped):
    gpt2, llama = made("gpt2"), made("llama")
    first = both_ways(tapped(gpt2, TOKENS[1:2, :7]), tapped(gpt2, **padded("left")), expect=1)["first"]
    assert first["name"] == "transformer.wpe"
    both_ways(tapped(llama, TOKENS[1:2, :7]), tapped(llama, **padded("left")))


@pytest.mark.parametrize(("family", "layer"), [("gpt2", "transformer.wpe"), ("llama", "model.layers.0.self_attn")])
def test_a_wrong_position_in_a_decode(tapped, family, layer):
    model = made(family)
    decode = decoded(tapped, model, TOKENS[:1], position_ids=torch.tensor([[10]]))
    assert both_ways(decode, tapped(model, TOKENS), expect=1)["first"]["name"] == layer


def test_a_cache_that_one_layer_spoils_late(tapped):
    def spoil(module, arguments, keywords):
        if (cache := keywords.get("cache", keywords.get("past_key_values"))).get_seq_length(1) == 13:
            cache.layers[1].values[:, :, -1] *= 1.01

    model = made("llama")
    healthy, _ = generated(tapped, model, {"input_ids": TOKENS[:2]})
    with model.model.layers[1].self_attn.register_forward_pre_hook(spoil, with_kwargs=True):
        generation, ids = generated(tapped, model, {"input_ids": TOKENS[:2]})
    for other in (tapped(model, ids), healthy):
        first = both_ways(generation, other, expect=1)["first"]
        assert (first["name"], first["call"]) == ("model.layers.1.self_attn", 2)
    assert both_ways(generation, healthy, "--ignore", "call:2")["verdict"] == "identical"


def test_a_layer_that_looks_at_other_rows(tapped):
    model = made("gpt2")
    model.transformer.h[1].ln_2.register_forward_pre_hook(
        lambda _, given: given[0] + 1e-3 * (given[0].mean(0) - given[0])
    )
    assert (
        both_ways(tapped(model, TOKENS[2:3]), tapped(model, TOKENS), expect=1)["first"]["name"]
        == "transformer.h.1.ln_2"
    )


def test_samples_that_are_no_tokens(tapped):
    torch.manual_seed(0)
    images = torch.randn(4, 3, 6, 6)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten(), nn.Linear(64, 8))
    assert both_ways(tapped(model, images[2:3]), tapped(model, images), expect=1)["first"]["name"] == "1"
    both_ways(tapped(model.eval(), images[2:3]), tapped(model, images))
    both_ways(tapped(model, images[2:3] + 1), tapped(model, images), expect=2)


def test_other_tokens_give_no_verdict(tapped):
    model = made("gpt2")
    batch, other = tapped(model, TOKENS), TOKENS[:1].clone()
    other[0, -1] = 127
    generation, ids = generated(tapped, model, {"input_ids": TOKENS[:1]})
    ids[0, -2] += 1
    for one, two in (
        *((tapped(model, it), batch) for it in (other, TOKENS[:1, 4:], TOKENS[:1, :6], torch.cat([TOKENS[:1], other]))),
        (decoded(tapped, model, other), batch),
        (decoded(tapped, model, torch.cat([TOKENS[1:2, :5], TOKENS[:1, 3:4]], 1)), batch),
        (generation, tapped(model, ids)),
        (generation, generated(tapped, model, {"input_ids": TOKENS[:1]}, do_sample=True)[0]),
    ):
        both_ways(one, two, expect=2)


def test_a_repeated_token_is_found_where_it_agrees(tapped):
    model, ids = made("gpt2"), TOKENS.clone()
    ids[:, 5] = ids[:, 11] = 7
    assert both_ways(decoded(tapped, model, ids[2:3, :6]), tapped(model, ids))["rows"][0]["reference_row"] == 2


def test_a_decode_against_a_port_with_other_names_and_axes(tapped):
    gpt2 = runpy.run_path(str(ROOT / "examples" / "ported_gpt2.py"))
    model = gpt2["original_gpt2"]()
    generation, ids = generated(tapped, model, {"input_ids": TOKENS[:2]}, pad_token_id=0)
    both_ways(tapped(gpt2["Port"](model), ids), generation)
    wrong = tapped(gpt2["Port"](model, "scale"), ids)
    assert both_ways(wrong, generation, expect=1)["first"]["name"] == "stages.1.mixer"


class Handwritten(nn.Module):
    """Its cache is its own, so nothing says how long it is."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.project, self.head = nn.Embedding(128, 16), nn.Linear(16, 48), nn.Linear(16, 128)

    def forward(self, tokens, goes_on=False, forgets=0):
        query, *new = self.project(self.table(tokens)).chunk(3, -1)
        self.cache = [torch.cat(both, 1)[:, forgets:] for both in zip(self.cache, new, strict=True)] if goes_on else new
        return self.head(functional.scaled_dot_product_attention(query, *self.cache, is_causal=not goes_on))[:, -1]


def test_a_handwritten_loop_that_returns_only_the_last_logits(tapped):
    def loop(forgets):
        model(TOKENS[:2, :10])
        for at in (10, 11):
            model(TOKENS[:2, at : at + 1], True, forgets)

    model = Handwritten()
    full, healthy = tapped(model, TOKENS), tapped(model, 0, call=loop)
    assert "head" in {it["name"] for it in both_ways(healthy, full)["pairs"]}
    assert both_ways(tapped(model, 1, call=loop), full, expect=1)["first"]["call"] == 1
    assert "cannot be cut" in both_ways(healthy, tapped(model, functional.pad(TOKENS, (0, 2))), expect=2)["reason"]

    listed = json.loads((full / "tap.json").read_text())
    listed["given"]["ids"][0].pop()
    (full / "tap.json").write_text(json.dumps(listed))
    assert "damaged" in answer("parity", full, healthy, expect=2)["reason"]
    shutil.rmtree(healthy / "call-2")
    assert "call-2" in answer("parity", healthy, full, expect=2)["reason"]
