"""`parity` on the log-probabilities of a trainer and a rollout engine."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from program import answer, codes

GENERATOR = torch.Generator().manual_seed(0)
LOGITS = 3 * torch.randn(4, 64, 200, generator=GENERATOR, dtype=torch.float64)
TOKENS = torch.multinomial(LOGITS.softmax(-1).flatten(0, 1), 1, generator=GENERATOR).view(4, 64)


def scored(logits):
    return logits.log_softmax(-1).gather(-1, TOKENS[..., None])[..., 0].float()


TRUE = scored(LOGITS)


@pytest.fixture
def parity(tmp_path):
    def run(ours, theirs, *flags, expect=0):
        for name, content in (("a.pt", ours), ("b.pt", theirs)):
            torch.save(content, tmp_path / name)
        return answer("parity", tmp_path / "a.pt", tmp_path / "b.pt", *flags, expect=expect)

    return run


def test_every_format_reads_alike(tmp_path):
    rows = TRUE.tolist()
    np.save(tmp_path / "reference.npy", TRUE)
    np.savez(tmp_path / "a.npz", LogProbs=TRUE, advantages=-TRUE)
    save_file({"values": TRUE, "input_ids": TOKENS}, tmp_path / "a.safetensors")
    torch.save(list(TRUE), tmp_path / "a.pt")
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1), "utf-16")
    (tmp_path / "b.JSON").write_text(json.dumps({"step": 3, "token_logprobs": rows}), "utf-8-sig")
    (tmp_path / "a.jsonl").write_text("\r\n\r\n".join(json.dumps({"text": "x", "logprobs": row}) for row in rows))
    for file in tmp_path.glob("[ab].*"):
        document = answer("parity", file, tmp_path / "reference.npy")
        assert (document["verdict"], document["matched"]) == ("identical", 256), file


def test_the_figures_are_those_of_the_definitions(parity):
    ours = TRUE.clone()
    ours[2, 7] -= 1.5
    ours[0, 3] -= 0.25
    document = parity({"log_probs": ours, "tokens": TOKENS}, TRUE, expect=1)
    kl = sum(math.exp(gap) - 1 - gap for gap in (-1.5, -0.25)) / 256
    assert [document[key] for key in ("max_difference", "mean_difference", "kl")] == pytest.approx(
        [1.5, 1.75 / 256, kl]
    )
    assert [(it["place"], it["token"]) for it in document["worst"]] == [([2, 7], TOKENS[2, 7]), ([0, 3], TOKENS[0, 3])]
    assert codes(document) == []


def test_rounding_is_admitted_by_the_precision_that_it_was_made_in(parity):
    assert parity(scored(LOGITS.float()), TRUE)["verdict"] == "within_noise"
    coarse = scored(LOGITS.bfloat16().float())
    assert codes(parity(coarse, TRUE, expect=1)) == []
    assert parity(coarse, TRUE, "--precision", "bfloat16")["verdict"] == "within_noise"
    assert parity(coarse.bfloat16().float(), TRUE)["precision"] == "bfloat16"


@pytest.mark.parametrize("ours", [TRUE.roll(1, -1), TRUE.roll(-1, -1), TRUE[:, 1:], TRUE.roll(1, -1)[..., None]])
def test_a_shift_by_one_token(parity, ours):
    assert codes(parity(ours - 0.01 * torch.rand(ours.shape, generator=GENERATOR), TRUE, expect=1)) == ["shifted"]


def test_a_temperature_is_exact_in_whole_distributions_and_a_guess_in_chosen_tokens(parity):
    document = parity(LOGITS.log_softmax(-1), (LOGITS / 0.7).log_softmax(-1), expect=1)
    assert "the reference looks as if its logits were divided by a temperature of 0.7," in str(document["findings"])
    oracle = torch.nn.functional.kl_div(LOGITS.log_softmax(-1), (LOGITS / 0.7).softmax(-1), reduction="sum") / 256
    assert document["kl"] == pytest.approx(oracle)
    assert codes(parity(scored(LOGITS / 0.7), TRUE, "--precision", "bfloat16", expect=1)) == ["temperature"]


@pytest.mark.parametrize("size", [0.1, 0.5, 2, 10])
def test_other_weights_are_neither_a_shift_nor_a_temperature(parity, size):
    other = scored(LOGITS + size * torch.randn(LOGITS.shape, generator=torch.Generator().manual_seed(1)))
    assert codes(parity(other, TRUE, expect=1)) == codes(parity(TRUE, other, expect=1)) == []


def test_padding_is_left_out_and_counted_but_a_nan_is_not(parity):
    mask = torch.arange(64) < torch.tensor([64, 60, 50, 40])[:, None]
    ragged = [row[kept] for row, kept in zip(TRUE, mask, strict=True)]
    assert parity(ragged, {"logps": TRUE * mask, "loss_mask": mask})["verdict"] == "identical"
    assert parity(ragged, TRUE * mask)["coverage"]["left_out"][0]["reference"] == 42
    assert parity(ragged, TRUE, expect=2)["unmatched"] == 42
    assert parity(TRUE.where(mask, torch.nan), TRUE, expect=1)["max_difference"] == "inf"


def test_values_that_one_side_lacks_give_no_pass(parity, tmp_path):
    rows, hidden = TRUE.tolist(), torch.arange(64) != 9
    holes = [[None if at == 9 else value for at, value in enumerate(row)] for row in rows]
    np.save(tmp_path / "whole.npy", TRUE)
    for name, content in (("holes.json", holes), ("cut.json", [rows[0][:17], *rows[1:]])):
        (tmp_path / name).write_text(json.dumps({"logprobs": content}))
        for sides in ((name, "whole.npy"), ("whole.npy", name)):
            assert f"{name} lacks" in answer("parity", *(tmp_path / it for it in sides), expect=2)["reason"]
    masked = {"logps": TRUE, "mask": hidden.expand(4, -1)}
    assert "lacks 4 values that the other has, the first at [0, 9]" in parity(masked, TRUE, expect=2)["reason"]
    assert parity(masked, TRUE - 1, expect=1)["unmatched"] == 4
    assert parity(masked, masked | {"logps": TRUE * hidden})["verdict"] == "identical"


def test_a_quoted_nan_on_both_sides_is_no_padding_and_a_file_is_not_its_own_reference(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.json").write_text(json.dumps({"logprobs": [-1.5, "NaN", -2.5]}))
    assert answer("parity", tmp_path / "a.json", tmp_path / "b.json", expect=1)["max_difference"] == "inf"
    assert "with itself" in answer("parity", tmp_path / "a.json", tmp_path / "a.json", expect=2)["reason"]


def test_zeros_that_pad_both_sides_do_not_dilute_the_mean(parity):
    mask = (torch.arange(64) - 30).abs() < 8
    document = parity((TRUE - 0.2) * mask, TRUE * mask, "--precision", "bfloat16", expect=1)
    assert (document["matched"], document["unmatched"], codes(document)) == (60, 0, [])
    assert "too few pairs" in parity(TRUE * 0, TRUE * 0, expect=2)["reason"]


@pytest.mark.parametrize("hidden", [-100, torch.nan])
def test_a_hidden_label_is_no_other_token(parity, hidden):
    labels = TOKENS.where(TOKENS > 150, hidden)
    assert parity({"logps": TRUE - 1, "labels": labels}, {"logps": TRUE, "ids": TOKENS}, expect=1)["matched"] == 256


def test_a_key_takes_no_other_array_for_it(parity):
    assert "only rewards" in parity({"rewards": TRUE}, TRUE, "--key", "old", expect=2)["reason"]
    for other in (TRUE, {"logprobs": TRUE}):
        assert parity({"old": TRUE, "new": TRUE - 1}, other, "--key", "old")["verdict"] == "identical"


@pytest.mark.parametrize(
    ("ours", "reason"),
    [
        (TRUE[:2], "has the shape [2, 64]"),
        (TRUE[:, :-1], "has the shape [4, 63]"),
        (-TRUE, "at most 0"),
        (TOKENS, "no array of floating-point numbers"),
        ({"old_log_probs": TRUE, "ref_log_probs": TRUE}, "Choose one with --key"),
        ({"log_probs": TRUE, "tokens": TOKENS + 1}, "differ in 256 of their tokens"),
        ({"log_probs": TRUE, "mask": TOKENS < 0}, "too few pairs"),
        ({"log_probs": TRUE, "padding_mask": TOKENS > 150}, "Save it as `mask`"),
        ({"log_probs": TRUE, "attention_mask": (TOKENS > 150) * -1e9}, "Save it as `mask`"),
        ({"log_probs": None, "rewards": TRUE}, "take rewards with --key"),
    ],
)
def test_what_cannot_be_compared_gives_no_verdict(parity, ours, reason):
    assert reason in parity(ours, {"log_probs": TRUE, "tokens": TOKENS}, expect=2)["reason"]
