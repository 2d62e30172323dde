"""`parity` names the cause that made two files of log-probabilities differ, and no other."""

import numpy as np
import pytest
import torch

from accuracy_kit.compare.log_probs import causes_of
from program import answer, codes


def logits_of(rows, length, flatness=1):
    """Some positions are nearly certain and others open, as in a language."""
    return torch.randn(rows, length, 128) * (1 + 4 * torch.rand(rows, length, 1)) / flatness


def drawn(logits):
    return torch.distributions.Categorical(logits=logits).sample()


def scored(logits, tokens):
    return logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def top_k(logits, k):
    return logits.masked_fill(logits < logits.topk(k).values[..., -1:], -torch.inf)


def top_p(logits, p):
    values, order = logits.softmax(-1).sort(descending=True)
    return logits.masked_fill((values.cumsum(-1) - values >= p).gather(-1, order.argsort()), -torch.inf)


def min_p(logits, p):
    return logits.masked_fill(logits < logits.amax(-1, keepdim=True) + np.log(p), -torch.inf)


def noisy(logits, size):
    return logits + size * torch.randn_like(logits)


def penalised(logits):
    occurs = torch.nn.functional.one_hot(drawn(logits), logits.shape[-1])
    return logits - 0.5 * (occurs.cumsum(1) - occurs)


SAMPLERS = {
    "colder": (lambda it: it / 0.7, "temperature"),
    "hotter": (lambda it: it / 1.3, "temperature"),
    "top-k": (lambda it: top_k(it, 5), "truncation"),
    "top-p": (lambda it: top_p(it, 0.7), "truncation"),
    "odd rows": (lambda it: noisy(it, it.std() / 2 * (torch.arange(len(it)) % 2)[:, None, None]), "positions"),
    "rounding": (lambda it: it.bfloat16().float(), None),
    **{f"noise of {size}": (lambda it, size=size: noisy(it, size * it.std()), None) for size in (0.01, 0.1, 0.5, 3)},
    "unrelated": (lambda it: it.roll(1, -1), None),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def parity(tmp_path):
    def run(ours, theirs, *flags, expect=1):
        for name, content in (("a.pt", ours), ("b.pt", theirs)):
            torch.save(content, tmp_path / name)
        documents = [
            answer("parity", *(tmp_path / it for it in order), *flags, expect=expect)
            for order in (("a.pt", "b.pt"), ("b.pt", "a.pt"))
        ]
        assert expect == 2 or codes(documents[0]) == codes(documents[1])
        return documents[0]

    return run


@pytest.mark.parametrize(
    ("rows", "length", "seeds"),
    [
        (4, 24, 4),
        pytest.param(4, 16, 40, marks=pytest.mark.sweep),
        pytest.param(64, 64, 1, marks=pytest.mark.sweep),
    ],
)
@pytest.mark.parametrize("flatness", [1, 20])
def test_each_cause_is_mostly_named_and_never_another(rows, length, seeds, flatness):
    for name, (sampler, code) in SAMPLERS.items():
        found = []
        for at in range(seeds):
            logits = logits_of(rows, length, flatness)
            tokens = drawn(used := sampler(logits))
            sides = [np.ma.array(scored(it, tokens).numpy()) for it in (used, logits)]
            found += [it.code for it in causes_of(*sides[:: 1 if at % 2 else -1], ("A", "B"), 2e-4)]
        assert set(found) <= {code}, name
        assert not code or len(found) >= 0.75 * seeds, name


def test_the_colder_side_is_named_with_its_temperature(parity):
    tokens = drawn((logits := logits_of(4, 24, 20)) / 0.5)
    message = parity(scored(logits, tokens), scored(logits / 0.5, tokens))["findings"][0]["message"]
    assert message.startswith("the reference looks as if its logits were divided by a temperature of about 0.5")


def test_rows_that_are_off_must_be_the_padded_ones(parity):
    tokens = drawn(logits := logits_of(4, 24))
    right, wrong = scored(logits, tokens), scored(noisy(logits, torch.tensor([0, 1, 1, 0])[:, None, None]), tokens)
    for pads, expected in (([0, 2, 1, 0], ["positions"]), ([3, 0, 1, 0], [])):
        mask = torch.arange(24) >= torch.tensor(pads)[:, None]
        assert codes(parity({"logps": wrong, "prompt_mask": mask[:, :6]}, right)) == expected
        assert codes(parity({"logps": wrong, "mask": mask}, {"logps": right, "mask": mask})) == expected
    assert codes(parity(wrong.where(torch.arange(24) > 8, right), right)) == []
    assert codes(parity(right + torch.tensor([0, 0.2, -0.2, 0])[:, None] * right, right)) != ["positions"]


@pytest.mark.parametrize(
    ("sampler", "expected", "words"),
    [
        (lambda it: top_k(it, 20), ["truncation"], "top-k with k = 20"),
        (lambda it: top_p(it / 0.7, 0.9), ["temperature", "truncation"], "top-p with p = 0.9."),
        (lambda it: min_p(it, 0.05), ["truncation"], "min-p with p = 0.05"),
        (lambda it: it.index_fill(-1, torch.tensor([3]), -1e9), ["truncation"], "as a ban"),
        (penalised, ["penalty"], "the run lowers"),
        (lambda it: penalised(it) / 1.5, ["temperature", "penalty"], "the other's by 1.5"),
        (lambda it: noisy(it, torch.tensor([0, 1, 1, 0])[:, None, None]), ["positions"], "rows 1, 2"),
        *((lambda it, size=size: noisy(it, size), [], "") for size in (0.01, 1, 30)),
    ],
)
def test_whole_distributions_show_what_was_done_to_them(parity, sampler, expected, words):
    logits = logits_of(4, 24)
    document = parity(sampler(logits).log_softmax(-1), logits.log_softmax(-1))
    assert codes(document) == expected
    assert words in str(document["findings"])


def test_a_cut_that_was_not_renormalised(parity):
    whole = logits_of(4, 24).log_softmax(-1)
    assert "k = 3" in str(parity(top_k(whole, 3), whole)["findings"])


def as_lists(rows):
    return {"ids": [ids for ids, _ in rows], "logps": [values for _, values in rows]}


def test_other_tokens_of_the_same_text(parity):
    rows = [(torch.cat([torch.randint(1, 99, (n,)), torch.tensor([99])]), -torch.rand(n + 1)) for n in (30, 20, 25)]
    document = parity(as_lists([(ids[:-1], values[:-1]) for ids, values in rows]), as_lists(rows))
    assert (codes(document), document["matched"], document["unmatched"]) == (["end-token"], 75, 3)
    forced = [(ids, values * (ids != 99) - 1e-6) for ids, values in rows]
    assert codes(parity(as_lists(forced), as_lists(rows))) == ["end-token"]

    merged = [
        (torch.cat([ids[:4], torch.tensor([200]), ids[6:]]), torch.cat([values[:5], values[6:]]))
        for ids, values in rows
    ]
    document = parity(as_lists(merged), as_lists(rows))
    assert (codes(document), document["matched"]) == (["retokenised"], 12)
    resampled = [(torch.cat([ids[:4], ids[4:].flip(0)]), values) for ids, values in rows]
    assert "differ in" in parity(as_lists(resampled), as_lists(rows), expect=2)["reason"]
