"""`tap` and `parity`, on real implementations that were written apart."""

import copy
import json
import runpy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import llama_ports
from accuracy_kit import AccuracyKitError, digest, tap
from accuracy_kit.parity import taps
from browser import rendered
from program import ROOT, answer, kit, status_of
from ranks import on_ranks


@pytest.fixture(scope="module")
def gpt2():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "ported_gpt2.py")))


def tapped(model, out, call):
    with tap(model, out=out):
        call(model)
    return out


@pytest.fixture(scope="module")
def original(gpt2, tmp_path_factory):
    return tapped(gpt2.original_gpt2(), tmp_path_factory.mktemp("gpt2") / "original", gpt2.one_pass)


def ported(gpt2, folder, slip=None, dtype=torch.float32):
    return tapped(gpt2.Port(gpt2.original_gpt2(), slip).to(dtype), folder / "port", gpt2.one_pass)


def names(document):
    return document["first"]["name"], document["first"]["reference_name"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_true_port_passes_from_either_side(gpt2, original, tmp_path, dtype):
    port = ported(gpt2, tmp_path, dtype=dtype)
    assert answer("parity", original, port)["verdict"] == "within_noise"
    document = answer("parity", port, original)
    pairs = {(pair["name"], pair["reference_name"]) for pair in document["pairs"]}
    assert (document["verdict"], document["first"]) == ("within_noise", None)
    assert document["matched"] > 4 * document["unmatched"]
    for at in range(3):
        assert {
            (f"stages.{at}.mixer.key", f"transformer.h.{at}.attn.c_attn"),
            (f"stages.{at}.mixer.value.weight", f"transformer.h.{at}.attn.c_attn.weight"),
            (f"stages.{at}.widener.down", f"transformer.h.{at}.mlp.c_proj"),
        } <= pairs


@pytest.mark.parametrize(
    ("slip", "ours", "theirs"),
    [
        ("epsilon", "first_norm", "ln_1"),
        ("activation", "widener", "mlp.act"),
        ("scale", "mixer", "attn"),
        ("order", "mixer", "attn"),
    ],
)
def test_a_slip_is_named_by_its_module(gpt2, original, tmp_path, slip, ours, theirs):
    port, expected = ported(gpt2, tmp_path, slip), (f"stages.1.{ours}", f"transformer.h.1.{theirs}")
    assert names(answer("parity", port, original, expect=1)) == expected
    assert names(answer("parity", original, port, expect=1)) == expected[::-1]


def test_a_slip_is_named_in_bfloat16_too(gpt2, original, tmp_path):
    document = answer("parity", ported(gpt2, tmp_path, "order", torch.bfloat16), original, expect=1)
    assert document["first"]["name"] == "stages.1.mixer"


@pytest.mark.parametrize("change", [torch.zeros_like, lambda it: it.flip(0), lambda it: it / 2])
@pytest.mark.parametrize("name", ["merge.weight", "value.weight", "query.bias"])
def test_one_wrong_gradient_is_named_although_nothing_follows_from_it(gpt2, original, tmp_path, name, change):
    port = gpt2.Port(gpt2.original_gpt2())
    port.stages[1].mixer.get_parameter(name).register_hook(change)
    port = tapped(port, tmp_path / "port", gpt2.one_pass)
    first = answer("parity", port, original, expect=1)["first"]
    assert (first["name"], first["kind"]) == (f"stages.1.mixer.{name}", "grad")
    assert answer("parity", original, port, expect=1)["first"]["reference_name"] == first["name"]


@pytest.mark.parametrize("change", [lambda x: x.flip(-1), lambda x: x * 1.001, lambda x: x * torch.nan])
def test_what_the_model_does_to_its_result_counts(gpt2, original, tmp_path, change):
    class Changed(gpt2.Port):
        def forward(self, tokens):
            return change(super().forward(tokens))

    port = tapped(Changed(gpt2.original_gpt2()).requires_grad_(False), tmp_path / "port", gpt2.one_pass)
    assert names(answer("parity", port, original, expect=1)) == ("Changed", "lm_head")


def test_other_weights_other_tokens_and_half_a_model_give_no_verdict(gpt2, original, tmp_path):
    other = gpt2.original_gpt2()
    other = type(other)(other.config).eval()
    assert (
        "too few pairs" in answer("parity", tapped(other, tmp_path / "a", gpt2.one_pass), original, expect=2)["reason"]
    )
    fed = tapped(gpt2.original_gpt2(), tmp_path / "b", lambda model: gpt2.one_pass(model, seed=2))
    assert "other tokens" in answer("parity", fed, original, expect=2)["reason"]
    half = gpt2.Port(gpt2.original_gpt2())
    tokens = torch.randint(256, (2, 33), generator=torch.Generator().manual_seed(1))[:, :-1]
    with tap(half, tmp_path / "c"):
        half.stages[0](half.words(tokens.T) + half.places(torch.arange(32))[:, None])
    assert "would go unseen" in answer("parity", tmp_path / "c", original, expect=2)["reason"]


def test_megatrons_llama_is_hugging_faces_and_each_slip_is_named(tmp_path):
    llama = llama_ports.tapped_llama(tmp_path / "llama")
    on_ranks(1, llama_ports.tap_megatron, tmp_path, llama, list(llama_ports.SLIPS))
    assert answer("parity", tmp_path / "None on 1", tmp_path / "llama")["matched"] > 35
    attention = "self_attention.core_attention", "self_attn"
    expected = dict.fromkeys(["rope", "scale", "order"], attention)
    expected |= {"epsilon": ("input_layernorm", "input_layernorm"), "activation": ("mlp", "mlp")}
    for slip, (ours, theirs) in expected.items():
        document = answer("parity", tmp_path / f"{slip} on 1", tmp_path / "llama", expect=1)
        assert names(document) == (f"decoder.layers.0.{ours}", f"model.layers.0.{theirs}"), slip


@pytest.mark.sweep
def test_every_rank_of_a_tensor_parallel_model_is_judged(tmp_path):
    llama = llama_ports.tapped_llama(tmp_path / "llama")
    on_ranks(2, llama_ports.tap_megatron, tmp_path, llama, [None, "rope"])
    pairs = answer("parity", tmp_path / "None on 2", tmp_path / "llama")["pairs"]
    for rank in (0, 1):
        judged = {pair["reference_name"] for pair in pairs if pair["rank"] == rank and pair["kind"] == "grad"}
        assert judged == set(llama)
    assert answer("parity", tmp_path / "llama", tmp_path / "None on 2")["passed"]
    document = answer("parity", tmp_path / "rope on 2", tmp_path / "llama", expect=1)
    assert names(document) == ("decoder.layers.0.self_attention.core_attention", "model.layers.0.self_attn")
    second = taps.read(tmp_path / "None on 2").later_ranks[1]
    name = "decoder.layers.1.self_attention.linear_qkv.weight"
    file = taps.tensor_path(second.path, [entry.name for entry in second.entries].index(name))
    np.save(file, np.load(file).T)
    first = answer("parity", tmp_path / "None on 2", tmp_path / "llama", expect=1)["first"]
    assert (first["name"], first["rank"]) == (name, 1)
    text = " ".join(kit("parity", "rope on 2", "llama", cwd=tmp_path, expect=1).stdout.split())
    assert "(what it gives to model.layers.0.self_attn.o_proj)" in text.partition("By layer")[0]


def chain():
    torch.manual_seed(0)
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(24, 24), nn.ReLU(inplace=True))))


def batch(rows=16):
    return torch.randn(rows, 24, generator=torch.Generator().manual_seed(1))


def feed(model, rows=16):
    model(batch(rows)).square().sum().backward()


def test_a_tap_holds_the_true_values_of_the_first_pass_and_changes_no_bit(tmp_path):
    model, untapped = chain(), chain()
    inputs = torch.randn(16, 24)
    with tap(model, tmp_path / "tap"):
        for batch in (inputs, inputs + 1):
            model.forward(batch).sum().backward()
    untapped(inputs).sum().backward()
    made = taps.read(tmp_path / "tap")
    kept = {(entry.kind, entry.name): made.values(at) for at, entry in enumerate(made.entries)}
    assert np.array_equal(kept["output", "2"], untapped[:3](inputs).detach())
    assert np.array_equal(kept["grad", "0.weight"], untapped[0].weight.grad)
    assert len(kept) == len(made.entries) == 1 + 8 + 8
    untapped(inputs + 1).sum().backward()
    assert [digest(it.grad) for it in model.parameters()] == [digest(it.grad) for it in untapped.parameters()]
    assert not model[0].weight._backward_hooks


def test_a_relu_that_rounding_tips_is_no_bug_in_the_gradients(tmp_path):
    def with_ties_at(value, rows):
        def tie(_module, _inputs, output):
            output.data[3, :2] = value

        model = chain()
        model[4].register_forward_hook(tie)
        return tapped(model, tmp_path / f"{value} of {rows}", lambda it: feed(it, rows))

    assert "from a bug" in answer("parity", with_ties_at(1e-8, 8), with_ties_at(-1e-8, 8), expect=2)["reason"]
    sides = with_ties_at(1e-8, 512), with_ties_at(-1e-8, 512)
    errors = [pair["error"] for pair in answer("parity", *sides)["pairs"] if pair["kind"] == "grad"]
    assert max(errors) > 1e-4


def test_a_gelu_that_saturates_at_zero_excuses_no_gradient(tmp_path):
    class ByHand(nn.Module):
        def forward(self, x):
            return x * torch.sigmoid(2 * (2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))

    def model(activation, factor):
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(24, 256), activation, nn.Linear(256, 24))
        layers[0].weight.data *= 4
        layers[0].weight.register_hook(lambda gradient: gradient * factor)
        return layers

    reference = tapped(model(nn.GELU("tanh"), 1), tmp_path / "torch", feed)
    assert answer("parity", tapped(model(ByHand(), 1), tmp_path / "a", feed), reference)["verdict"] == "within_noise"
    first = answer("parity", tapped(model(ByHand(), 1.001), tmp_path / "b", feed), reference, expect=1)["first"]
    assert (first["name"], first["kind"]) == ("0.weight", "grad")


def test_a_layer_that_leaves_nothing_of_the_content_is_found_by_its_place(tmp_path):
    wrong = chain()
    wrong[4].weight.data = wrong[4].weight.data.T.contiguous()
    sides = [tapped(model, tmp_path / name, feed) for model, name in ((wrong, "a"), (chain(), "b"), (chain(), "c"))]
    assert names(answer("parity", *sides[:2], expect=1)) == ("4", "4")
    assert answer("parity", *sides[1:])["verdict"] == "identical"


def test_a_gradient_that_one_side_lacks_gives_no_verdict(tmp_path):
    frozen, cut = chain(), chain()
    frozen[2].weight.requires_grad_(False)
    cut[2].register_forward_pre_hook(lambda module, args: args[0].detach())
    reference = tapped(chain(), tmp_path / "reference", feed)
    for model, name in ((frozen, "2.weight"), (cut, "0.*")):
        port = tapped(model, tmp_path / name[0], feed)
        for sides in ((port, reference), (reference, port)):
            assert f"{port} has no gradient for" in answer("parity", *sides, expect=2)["reason"]
        assert answer("parity", port, reference, "--ignore", name)["passed"]


def test_what_belongs_to_the_model_itself_is_not_passed_over(tmp_path):
    class Scaled(nn.Module):
        def __init__(self, sign=1, width=24):
            super().__init__()
            self.scale, self.layers, self.width = nn.Parameter(torch.tensor(2.0)), chain(), width
            self.scale.register_hook(lambda gradient: gradient * sign)

        def forward(self, x):
            return self.layers(x * self.scale)[:, -self.width :]

    sides = [tapped(Scaled(sign), tmp_path / str(sign), feed) for sign in (1, -1)]
    assert names(answer("parity", *sides, expect=1)) == ("scale", "scale")
    narrow = tapped(Scaled(width=5), tmp_path / "narrow", lambda model: model(batch()))
    assert "returns has no whole partner" in answer("parity", narrow, sides[0], expect=2)["reason"]


def test_a_dropped_layer_is_named(gpt2, original, tmp_path, capsys):
    port = gpt2.Port(gpt2.original_gpt2())
    del port.stages[-1]
    assert status_of("parity", tapped(port, tmp_path / "port", gpt2.one_pass), original) == 1
    assert "transformer.h.2." in capsys.readouterr().out.partition("a layer may be missing")[2].partition("By layer")[0]


def test_a_scale_that_the_next_module_undoes_is_no_bug_unless_a_map_insists(tmp_path):
    moved = chain()
    for parameter in moved[2].parameters():
        parameter.data *= 4
    moved[3].register_forward_hook(lambda module, args, output: output / 4)
    with torch.no_grad():
        sides = [
            tapped(it, tmp_path / name, lambda it: it(torch.eye(24))) for it, name in ((moved, "a"), (chain(), "b"))
        ]
    assert "2" in answer("parity", *sides)["unmatched_names"]["run"]
    (tmp_path / "map.json").write_text(json.dumps({"2": "2"}))
    for given in (r"(\d)=\1", tmp_path / "map.json"):
        assert names(answer("parity", *sides, "--map", given, expect=1)) == ("2", "2")
    assert answer("parity", *sides, "--map", "2=2", "--ignore", "2", expect=2)["reason"].startswith(
        "--map 2=2 gives no"
    )


def test_a_bare_kernel_is_compared_with_the_gradient_of_its_input(tmp_path):
    class Kernel(nn.Module):
        def forward(self, x):
            return x * x.sigmoid().detach()

    def call(module):
        module(torch.linspace(-3, 3, 64).requires_grad_()).sum().backward()

    sides = tapped(Kernel(), tmp_path / "a", call), tapped(nn.SiLU(), tmp_path / "b", call)
    assert names(answer("parity", *sides, expect=1)) == ("input.0", "input.0")


def test_the_command_taps_a_training_and_stops_it(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "torch.nn.Softmax(0)(torch.ones(2))\n"
        "model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 8))\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "while True:\n"
        "    model.forward(torch.randn(8, 8)).square().sum().backward()\n"
        "    optimizer.step()\n"
    )
    text = kit("tap", "--out", "a", "--", sys.executable, "train.py", cwd=tmp_path).stdout
    assert "3 outputs, 1 input and 4 gradients of a Sequential" in text
    assert "model.eval()" in text
    failing = "import torch; torch.nn.Linear(2, 2)(torch.ones(2)); exit(3)"
    assert "status 3" in kit("tap", "--out", "b", "--", sys.executable, "-c", failing, cwd=tmp_path, expect=2).stderr
    assert "cut short" in answer("parity", tmp_path / "a", tmp_path / "b", expect=2)["reason"]
    assert "without a finished pass" in kit("tap", "--", sys.executable, "-c", "", cwd=tmp_path, expect=2).stderr


def test_bad_input_is_refused(tmp_path):
    sides = [tapped(chain(), tmp_path / name, feed) for name in "ab"]
    with pytest.raises(AccuracyKitError, match="already exists"):
        tapped(chain(), sides[0], feed)
    with pytest.raises(AccuracyKitError, match="Call the model"):
        tapped(chain(), tmp_path / "c", lambda model: feed(copy.deepcopy(model)))
    for arguments, reason in (
        ([sides[0], tmp_path], "is no tap"),
        ([sides[0], tmp_path / "c"], "does not exist"),
        ([sides[0], sides[1] / "tap.json"], "one is a folder"),
        ([*sides, "--map", "(=x"], "no valid pattern"),
        ([*sides, "--map", r"0=\g<x>"], "no valid pattern"),
        ([*sides, "--key", "x"], "means nothing"),
        ([*sides, "--ignore", "*"], "too few pairs"),
        ([*sides, "--ignore", "2", "--ignore", "2.wieght"], "2.wieght matches nothing in either tap. Did you mean 2.w"),
        ([sides[0], sides[1] / ".." / "a"], "with itself"),
    ):
        assert reason in answer("parity", *arguments, expect=2)["reason"]
    for file, reason in ((taps.tensor_path(sides[0], 3), "cut short"), (sides[0] / "tap.json", "damaged")):
        file.write_bytes(file.read_bytes()[:-9])
        assert reason in answer("parity", *sides, expect=2)["reason"]


def test_the_error_is_printed_by_layer_and_drawn(gpt2, original, tmp_path):
    port = ported(gpt2, tmp_path, "scale")
    text = kit("parity", port, original, "--html", "page.html", cwd=tmp_path, expect=1).stdout
    assert [line.split()[0] for line in text.splitlines() if line.endswith("<- first")] == ["stages.1"]
    page = rendered(tmp_path / "page.html")
    assert page.count("<circle") == answer("parity", port, original, expect=1)["matched"]
    assert page.count('fill="#cf2e2e"') == 1
