"""The finding `fused`, between checkpoints."""

import pytest
import torch

from program import codes, judge

GENERATOR = torch.Generator().manual_seed(0)
Q, K, V = (torch.randn(rows, 24, generator=GENERATOR).bfloat16() for rows in (32, 16, 16))
PARTS = {"q": Q, "k": K, "v": V}


def by_group(*parts, groups):
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)


def findings(folder, ours, theirs):
    for name, state in (("a.pt", ours), ("b.pt", theirs)):
        torch.save(state | {"same": torch.ones(2)}, folder / name)
    document = judge(folder / "a.pt", folder / "b.pt")
    assert document["verdict"] == "diverged"
    return [finding["message"] for finding in document["findings"] if finding["code"] == "fused"]


@pytest.mark.parametrize(
    ("whole", "how"),
    [
        (torch.cat([Q, K, V]), "q, k, v, stacked by rows"),
        (torch.cat([V, Q]), "v, q, stacked by rows"),
        (torch.stack([V, K]), "v, k, stacked by rows"),
        (torch.cat([Q, K, V]).T.contiguous(), "q, k, v, stacked by columns, each transposed"),
        (torch.cat([K, V], 1), "k, v, stacked by columns"),
        (by_group(Q, K, V, groups=2), "q, k, v, interleaved in 2 heads or groups of 16 + 8 + 8 rows"),
        (by_group(K, V, groups=16), "k, v, interleaved in 16 heads or groups of 1 + 1 rows"),
        (torch.cat([Q.flip(0), K, V]), "q, k, v, joined with their rows in another order"),
    ],
)
def test_it_says_how_in_both_directions(tmp_path, whole, how):
    assert findings(tmp_path, {"joined": whole}, PARTS) == [f"joined is the reference's {how}"]
    assert findings(tmp_path, PARTS, {"joined": whole}) == [f"the reference's joined is {how}"]


def test_layers_and_biases_make_one_finding(tmp_path):
    def state(parts):
        layers = {f"{at}.{name}.weight": part.float() + at for at in range(3) for name, part in parts.items()}
        return layers | {name.replace("weight", "bias"): weight.sum(1) for name, weight in layers.items()}

    (message,) = findings(tmp_path, state({"qkv": by_group(Q, K, V, groups=4)}), state(PARTS))
    assert message.startswith("0.qkv.weight is the reference's 0.q.weight, 0.k.weight, 0.v.weight, interleaved in 4")
    assert message.endswith("(and 5 more)")


def test_one_other_bit_and_constants_are_not_fused(tmp_path):
    whole = torch.cat([Q, K, V])
    whole.view(torch.int16)[40, 5] += 1
    assert findings(tmp_path, {"joined": whole}, PARTS) == []
    assert findings(tmp_path, {"joined": torch.zeros(8, 2)}, {"a": torch.zeros(4, 2), "b": torch.zeros(4, 2)}) == []
    assert codes(judge(tmp_path / "a.pt", tmp_path / "a.pt")) == []
