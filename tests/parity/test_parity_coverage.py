"""`parity` passes nothing that it has not judged, and still passes true ports."""

import copy
import dataclasses
import shutil
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from accuracy_kit import AccuracyKitError, tap
from accuracy_kit.parity import views
from program import ROOT, answer, kit, status_of
from ranks import on_ranks
from small_ports import (
    VOCABULARY,
    WIDTH,
    Model,
    Port,
    as_rank,
    loss_of,
    stages,
    tapped,
    tapped_pipeline,
    tapped_replicas,
    tokens,
)

STORED = ROOT / "tests" / "trust" / "format_2" / "taps"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return tapped(Model(), tmp_path_factory.mktemp("small") / "reference")


@pytest.fixture(scope="module")
def forward(tmp_path_factory):
    return tapped(Model(), tmp_path_factory.mktemp("small") / "forward", backward=False)


def both_ways(one, other, *flags, expect=0):
    answer("parity", other, one, *flags, expect=expect)
    return answer("parity", one, other, *flags, expect=expect)


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


RESULTS = {
    "scrambled": (1, lambda model, x: (y := model.head(x)).transpose(0, 1).reshape(y.shape)),
    "viewed for transposed": (1, lambda model, x: model.head(x).view(8, 3, -1)),
    "another head": (1, lambda model, x: x @ model.table.weight[:32].T),
    "wrong in an object": (1, lambda model, x: Output(model.head(x).flip(1))),
    "all NaN": (2, lambda model, x: model.head(x).mean(1) * torch.nan),
    "no head": (2, lambda model, x: x),
    "the first position": (2, lambda model, x: model.head(x)[:, 0]),
    "half the vocabulary": (2, lambda model, x: model.head(x)[..., :20]),
    "a loss too": (2, lambda model, x: (y := model.head(x), y.sum())),
    "a number too": (2, lambda model, x: (model.head(x), 0.5)),
    "tokens": (2, lambda model, x: model.head(x).argmax(-1)),
    "nothing": (2, lambda model, x: setattr(model, "kept", model.head(x))),
    "in an object": (0, lambda model, x: Output(model.head(x))),
    "the last position": (0, lambda model, x: model.head(x)[:, -1]),
    "flat": (0, lambda model, x: model.head(x).flatten(0, 1)),
    "transposed": (0, lambda model, x: model.head(x).transpose(0, 1)),
    "padded": (0, lambda model, x: functional.pad(model.head(x), (0, 8), value=-torch.inf)),
}


@pytest.mark.parametrize("name", RESULTS)
def test_the_result_is_judged_whole(forward, tmp_path, name):
    status, finish = RESULTS[name]
    both_ways(tapped(Model(finish), tmp_path / "a", backward=False), forward, expect=status)


def test_results_are_held_against_those_of_their_place_and_integers_count(tmp_path):
    def pair(name, *finishes):
        return [tapped(Model(it), tmp_path / f"{name}{at}", backward=False) for at, it in enumerate(finishes)]

    both_ways(*pair("a", lambda model, x: (x.sin(), x.cos()), lambda model, x: (x.cos(), x.sin())), expect=1)
    both_ways(*pair("b", lambda model, x: x.argmax(-1), lambda model, x: x.argmax(-1) + 1), expect=1)


def test_with_as_many_samples_as_positions_a_layout_is_told_from_a_scramble(tmp_path):
    scrambled = Model(RESULTS["scrambled"][1])
    sides = [tapped(it, tmp_path / str(at), shape=(4, 4)) for at, it in enumerate((Model(), Port(), scrambled))]
    both_ways(sides[1], sides[0])
    assert both_ways(sides[2], sides[0], expect=1)["first"]["name"] == "Model"


def test_a_result_that_no_hook_sees_gives_no_verdict(forward, tmp_path):
    with tap(model := Model(RESULTS["scrambled"][1]), tmp_path / "a"):
        model.forward(tokens())
    assert "lacks what its model returns" in both_ways(tmp_path / "a", forward, expect=2)["reason"]
    both_ways(tmp_path / "a", forward, "--ignore", "Model")


def test_what_the_user_names_is_left_out_with_its_partner_and_counted(reference, forward, tmp_path):
    assert "has gradients" in both_ways(forward, reference, expect=2)["reason"]
    (asked,) = both_ways(forward, reference, "--ignore", "grad:*")["coverage"]["left_out"]
    assert (asked["ground"], asked["run"], asked["reference"]) == ("asked", 0, len(list(Model().parameters())))
    headless = tapped(Model(RESULTS["no head"][1]), tmp_path / "a", backward=False)
    both_ways(headless, forward, "--ignore", "head")
    port = Port()
    port.stages[0].out.matrix.register_hook(torch.neg)
    both_ways(tapped(port, tmp_path / "b"), reference, "--ignore", "stages.0.out.matrix")


@pytest.mark.parametrize(
    ("make", "name"), [(Model, "blocks.1.down.weight"), (Port, "stages.1.out.matrix"), (Model, "blocks.0.gate.weight")]
)
def test_the_weights_show_that_a_gradient_is_transposed(tmp_path, make, name):
    model = make()
    model.get_parameter(name).register_hook(lambda gradient: gradient.T.contiguous())
    wrong = tapped(model, tmp_path / "wrong")
    for other in (Model, Port):
        first = both_ways(wrong, tapped(other(), tmp_path / other.__name__), expect=1)["first"]
        assert (first["name"], first["kind"]) == (name, "grad")


def test_a_transposed_gradient_of_weights_that_are_all_zero(tmp_path):
    sides = Model(), Model(), Port()
    for weight in (sides[0].blocks[1].down.weight, sides[1].blocks[1].down.weight, sides[2].stages[1].out.matrix):
        weight.data.zero_()
    sides[1].blocks[1].down.weight.register_hook(lambda gradient: gradient.T.contiguous())
    true, wrong, port = (tapped(model, tmp_path / str(at)) for at, model in enumerate(sides))
    both_ways(wrong, true, expect=1)
    assert "cannot show how its gradient is arranged" in both_ways(port, true, expect=2)["reason"]


@pytest.mark.parametrize("shape", [(3, 8), (1, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_port_passes_with_every_gradient_judged(tmp_path, shape, dtype):
    sides = tapped(Port().to(dtype), tmp_path / "a", shape=shape), tapped(Model(), tmp_path / "b", shape=shape)
    document = both_ways(*sides)
    judged = {pair["reference_name"] for pair in document["pairs"] if pair["kind"] == "grad"}
    assert judged == {name for name, _ in Model().named_parameters()}
    assert document["smallest_error_seen"] >= max(pair["limit"] for pair in document["pairs"])


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        for layer, *parts in zip(
            (self.q, self.k, self.v), fused.in_proj_weight.chunk(3), fused.in_proj_bias.chunk(3), strict=True
        ):
            layer.load_state_dict(dict(zip(("weight", "bias"), parts, strict=True)))
        self.o.load_state_dict(fused.out_proj.state_dict())

    def forward(self, x, *_, **__):
        heads = (layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.o(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)), None


def test_weights_that_no_module_call_shows_are_judged_also_in_layers_that_start_equal(tmp_path):
    def encoder(by_hand):
        model, layer = Model(), nn.TransformerEncoderLayer(WIDTH, 2, 32, 0.0, "gelu", batch_first=True)
        layer.self_attn = Attention(layer.self_attn) if by_hand else layer.self_attn
        model.blocks = nn.Sequential(layer, copy.deepcopy(layer))
        return model

    fused, wrong = tapped(encoder(False), tmp_path / "fused"), encoder(True)
    both_ways(tapped(encoder(True), tmp_path / "true"), fused)
    wrong.blocks[1].self_attn.v.weight.register_hook(lambda gradient: gradient.T.contiguous())
    assert status_of("parity", tapped(wrong, tmp_path / "wrong"), fused)


def test_a_padded_vocabulary_passes(reference, tmp_path):
    model = Model(lambda model, x: model.head(x)[..., :VOCABULARY])
    for layer in (model.table, model.head):
        layer.weight = nn.Parameter(torch.cat([layer.weight, torch.randn(8, WIDTH)]))
    both_ways(tapped(model, tmp_path / "a"), reference)


def test_every_stage_of_a_pipeline_is_judged(reference, tmp_path):
    true = tapped_pipeline(*stages(Model()), tmp_path / "true")
    both_ways(true, reference)
    both_ways(true, tapped_pipeline(*stages(Model(), cut=2), tmp_path / "other cut"))
    model = Model()
    model.blocks[1].act = nn.GELU()
    wrong = tapped_pipeline(*stages(model), tmp_path / "wrong")
    for other, name in ((true, "0.act"), (reference, "0")):
        first = both_ways(wrong, other, expect=1)["first"]
        assert (first["name"], first["rank"]) == (name, 1)
    with pytest.raises(AccuracyKitError, match="already exists"):
        tapped_pipeline(*stages(Model()), true)
    shutil.rmtree(true / "rank-1")
    halves = true, shutil.copytree(true, tmp_path / "copy")
    assert "lacks rank 1 of 2" in both_ways(*halves, expect=2)["reason"]
    both_ways(*halves, "--ignore", "rank:1")


def test_the_stages_gradients_of_a_tied_weight_are_added(tmp_path):
    whole, cut = Model(), Model()
    whole.head.weight, cut.head.weight = whole.table.weight, nn.Parameter(cut.table.weight.clone())
    both_ways(tapped_pipeline(*stages(cut), tmp_path / "a"), tapped(whole, tmp_path / "b"))


def test_ranks_with_batches_of_their_own_are_held_against_their_like(reference, tmp_path):
    sides = tapped_replicas(tmp_path / "a"), tapped_replicas(tmp_path / "b")
    assert both_ways(*sides)["verdict"] == "identical"
    assert "other tokens" in both_ways(sides[0], reference, expect=2)["reason"]
    both_ways(sides[0], reference, "--ignore", "rank:1")


def test_one_ranks_gradient_does_not_stand_in_for_anothers(reference, tmp_path):
    for rank in (0, 1):
        model = Model()
        model.blocks[0].up.bias.requires_grad_(not rank)
        with as_rank(rank):
            tapped(model, tmp_path / "a")
    assert "only one has a gradient for blocks.0.up.bias" in both_ways(tmp_path / "a", reference, expect=2)["reason"]


def torchs_ways(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    torchs_pipeline(folder / "pipeline")
    mesh, sharded, split = init_device_mesh("cpu", (2,)), Model(), Model()
    for module in (*sharded.blocks, sharded):
        fully_shard(module, mesh=mesh)
    for block in split.blocks:
        parallelize_module(block, mesh, {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()})
    for name, model in {"fsdp": sharded, "tp": split, "ddp": nn.parallel.DistributedDataParallel(Model())}.items():
        tapped(model, folder / name)


def torchs_pipeline(out):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank = dist.get_rank()
    module = stages(Model())[rank]
    schedule = ScheduleGPipe(PipelineStage(module, rank, 2, torch.device("cpu")), 1, lambda y, _: loss_of(y))
    with tap(module, out):
        schedule.step(target=tokens()) if rank else schedule.step(tokens())


@pytest.mark.sweep
def test_torchs_own_ways_to_spread_a_model_pass_with_every_rank_judged(reference, tmp_path):
    on_ranks(2, torchs_ways, tmp_path)
    for name in ("pipeline", "fsdp", "ddp", "tp"):
        pairs = both_ways(tmp_path / name, reference)["pairs"]
        assert {pair["rank"] for pair in pairs if pair["kind"] == "grad"} == {0, 1}, name


@pytest.mark.sweep
def test_the_command_waits_for_every_rank(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, time, torch\n"
        "model = torch.nn.Linear(8, 8)\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "while os.environ['RANK'] == '1' and not os.path.exists('a/tap.json'):\n"
        "    time.sleep(0.5)\n"
        "model(torch.randn(8, 8)).sum().backward()\n"
        "optimizer.step()\n"
        "time.sleep(100)\n"
    )
    launch = f"for rank in 0 1; do WORLD_SIZE=2 RANK=$rank {sys.executable} train.py & done; wait"
    text = kit("tap", "--out", "a", "--", "sh", "-c", launch, cwd=tmp_path).stdout
    assert "4 gradients of a Linear, on 2 of 2 ranks" in text


def test_the_work_is_linear_in_the_modules_also_after_a_bug(tmp_path, monkeypatch):
    def work(blocks):
        wrong = Model(blocks=blocks)
        wrong.blocks[2].down.weight.data = 8 * wrong.blocks[2].down.weight.data.T
        sides = [tapped(it, tmp_path / f"{at} {blocks}", False) for at, it in enumerate((wrong, Model(blocks=blocks)))]
        distances.clear()
        assert answer("parity", *sides, expect=1)["first"]["name"] == "blocks.2.down"
        return sum(distances)

    distances, apart = [], views.apart
    monkeypatch.setattr(views, "apart", lambda *rows: distances.append(len(rows[0]) * len(rows[1])) or apart(*rows))
    assert work(100) < 2.5 * work(50)


def test_taps_of_the_last_release_open_whole(tmp_path):
    """They are of Model and Port with one block, and of the first of two replicas."""
    document = both_ways(STORED / "model", tapped(Model(blocks=1), tmp_path / "a"))
    assert (document["matched"], document["unmatched"]) == (len(list((STORED / "model" / "tensors").iterdir())), 0)
    assert "Make both taps again" in both_ways(STORED / "port", STORED / "model", expect=2)["reason"]
    both_ways(STORED / "port", STORED / "model", "--ignore", "*.down.weight", "--ignore", "*.out.matrix")
    assert "lacks rank 1 of 2" in both_ways(STORED / "first_rank", STORED / "model", expect=2)["reason"]
    wrong = Model(blocks=1)
    wrong.blocks[0].act = nn.GELU()
    assert both_ways(tapped(wrong, tmp_path / "b"), STORED / "model", expect=1)["first"]["name"] == "blocks.0.act"
