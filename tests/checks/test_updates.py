"""Updates against their formulas, on torch's optimizers and on ones that are written out in own_optimizers.py."""

import gc
from functools import partial

import pytest
import torch
from torch import nn, optim

import own_optimizers as own
from accuracy_kit import Recorder
from accuracy_kit.checks import findings_of, notes_on
from accuracy_kit.readers.runs import open_record
from own_optimizers import adam
from tiny_parts import BATCH, CLASSES, FEATURES, WIDTH, batches, classifier, loss_of, update

BF16 = torch.bfloat16
DECAYING = {"lr": 1e-2, "weight_decay": 0.1}


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Each recording searches the heap for copies of its model, which would take most of these tests' time."""
    gc.freeze()
    yield
    gc.unfreeze()


def trained(out, make, model=None, dtype=torch.float32, steps=3, schedule=None, device="cpu", step=update):
    torch.manual_seed(0)
    model = (model or classifier)().to(device, dtype)
    optimizer = make(list(model.parameters()))
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, schedule) if schedule else None
    with Recorder(model, optimizer, out):
        for features, classes in batches(steps):
            loss_of(model, (features.to(device, dtype), classes.to(device))).backward()
            step(optimizer)
            if scheduler:
                scheduler.step()
    return open_record(out)


def swept(*cases):
    return [pytest.param(case, marks=pytest.mark.sweep) for case in cases]


def told(record):
    return [(finding.code, finding.message) for finding in findings_of(record)], notes_on(record.metadata)


def transposed():
    model = classifier()
    model[0].weight = nn.Parameter(model[0].weight.detach().T.contiguous().T)
    return model


def with_hooks(weights):
    optimizer = optim.AdamW(weights, **DECAYING)
    optimizer.register_step_post_hook(lambda *_: [weight.data.clamp_(-0.2, 0.2) for weight in weights])
    return optimizer


def in_two_groups(kind):
    return lambda weights: kind([{"params": weights[::2]}, {"params": weights[1::2], "weight_decay": 0.0}])


TORCH = {
    "sgd": partial(optim.SGD, lr=0.1),
    "nesterov": partial(optim.SGD, momentum=0.9, nesterov=True, foreach=True, **DECAYING),
    "dampened": partial(optim.SGD, momentum=0.9, dampening=0.3, maximize=True, **DECAYING),
    "adam": partial(optim.Adam, amsgrad=True, betas=(0.5, 0.6), **DECAYING),
    "adamw": partial(optim.AdamW, foreach=True, maximize=True, **DECAYING),
    "fused": partial(optim.AdamW, fused=True, amsgrad=True, **DECAYING),
    "tensor rate": lambda weights: optim.AdamW(weights, torch.tensor(1e-2)),
}
RIGHT = {
    "hooks": with_hooks,
    "lookahead": own.Lookahead,
    "textbook sgd": own.SGD,
    "transformers 4": in_two_groups(adam("AdamW", "as in transformers 4", correct_bias=True)),
    "correction off": adam("AdamW", "uncorrected", correct_bias=False),
    "apex": adam("FusedAdam", "count in the group", adam_w_mode=True, bias_correction=True),
    "apex with a penalty": adam("FusedAdam", "count in the group", "coupled", adam_w_mode=False),
    "other keys": adam("AdamW", "count from one", keys=("a", "b")),
    "hidden count": adam("MyOptimizer", "hidden count", keys=("m", "v")),
    "narrow state": adam("AdamW", state_dtype=BF16),
}
WRONG = {
    "uncorrected": "bias is not corrected",
    "late correction": "as for another step than the 2 that is due",
    "count for each weight": "as for another step than the 1 that is due",
    "count stands": "does not advance",
    "swapped betas": "betas are swapped",
    "eps under the root": "under the root",
    "coupled": "added to the gradient",
    "decay twice": "applied twice",
    "default decay": "The weight decay is 0.1, where its group has 0",
    "first rate": "The learning rate is 0.01, where its group has 0.005",
    "square unwritten": "not written back",
}
OTHERS = {
    "RAdam": (optim.RAdam, 0),
    "NAdam": (optim.NAdam, 0),
    "Adamax": (optim.Adamax, 0),
    "RMSprop": (optim.RMSprop, 0),
    "Lion": (own.Lion, 0),
    "LARS": (partial(own.LARS, lr=0.1, momentum=0.9), 0),
    "Lamb": (adam("Lamb", "trust ratio"), 0),
    "AdaBelief": (adam("AdaBelief", "belief"), 0),
    "CAdamW": (adam("CAdamW", "cautious"), 0),
    "AdamW": (adam("AdamW", "cautious", caution=True), 1),
    "BertAdam": (adam("BertAdam", "uncorrected"), 1),
    "BoxedAdamW": (own.BoxedAdamW, 1),
}


@pytest.mark.parametrize("dtype", [torch.float32, *swept(BF16, torch.float64)], ids=str)
@pytest.mark.parametrize("name", TORCH)
def test_torch_s_optimizers_follow_the_formula(name, dtype, tmp_path):
    record = trained(tmp_path, TORCH[name], dtype=dtype, schedule=lambda step: 0.9**step)
    assert "update-wrong" not in dict(told(record)[0])
    seen = record.metadata.checked["updates"]
    assert (seen["weights"], seen["steps"], seen["unjudged"]) == (4, [1, 2, 3], [])
    assert dtype == BF16 or seen["sensitivity"] < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("make", [*TORCH.values(), partial(optim.AdamW, capturable=True, **DECAYING)])
def test_they_do_so_on_a_gpu(make, dtype, tmp_path):
    record = trained(tmp_path, make, dtype=dtype, device="cuda")
    assert ("update-wrong" in dict(told(record)[0]), record.metadata.checked["updates"]["weights"]) == (False, 4)


@pytest.mark.parametrize("name", RIGHT)
def test_other_conventions_are_judged_and_pass(name, tmp_path):
    record = trained(tmp_path, RIGHT[name], transposed, steps=8, schedule=lambda step: 0.9**step)
    assert told(record) == ([], [])
    assert [record.metadata.checked["updates"][key] for key in ("weights", "steps", "unjudged")] == [
        4,
        [1, 2, 3, 4, 8],
        [],
    ]


def test_a_hook_that_is_added_later_is_no_part_of_the_update(tmp_path):
    def step(optimizer):
        update(optimizer)
        weights = optimizer.param_groups[0]["params"]
        optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(weights, 0.01))

    record = trained(tmp_path, optim.AdamW, step=step)
    assert (findings_of(record), record.metadata.checked["updates"]["steps"]) == ([], [1, 2, 3])


def test_the_gradients_of_a_closure_count(tmp_path):
    model = classifier()
    optimizer = optim.AdamW(model.parameters())
    with Recorder(model, optimizer, tmp_path):
        for batch in batches(2):
            optimizer.step(lambda batch=batch: optimizer.zero_grad() or loss_of(model, batch).backward())
    record = open_record(tmp_path)
    assert (findings_of(record), record.metadata.checked["updates"]["steps"]) == ([], [1, 2])


@pytest.mark.parametrize("quirk", WRONG)
def test_a_wrong_formula_is_named(quirk, tmp_path):
    record = trained(tmp_path, in_two_groups(adam("TinyAdamW", quirk)), schedule=lambda step: 0.5**step)
    ((code, message),), notes = told(record)
    assert (code, notes) == ("update-wrong", [])
    assert WRONG[quirk] in message


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize(
    ("make", "model", "phrases"),
    [
        (adam("FusedAdamW", "whole blocks", block=16), lambda: nn.Linear(FEATURES, CLASSES), ["end of the tensor"]),
        (adam("AdamW", "contiguous copies"), transposed, ["update 0.weight as", "not contiguous"]),
        (lambda weights: optim.AdamW([*weights, weights[1]]), None, ["update 0.bias as", "more than once"]),
        (partial(own.DecayingAdamW, **DECAYING), None, ["applied twice"]),
        (adam("BlockwiseAdamW", "whole blocks"), None, ["update 3.bias as", "left as it was"]),
        (adam("AdamW", "belief"), None, ["its exp_avg_sq"]),
    ],
)
def test_a_wrong_implementation_is_named(make, model, phrases, tmp_path):
    ((code, message),), _ = told(trained(tmp_path, make, model))
    assert (code, [phrase for phrase in phrases if phrase not in message]) == ("update-wrong", [])


@pytest.mark.parametrize("name", [*swept(*list(OTHERS)[:4]), *list(OTHERS)[4:]])
def test_another_algorithm_is_no_fault_and_the_record_says_that_it_was_not_judged(name, tmp_path):
    make, notes = OTHERS[name]
    record = trained(tmp_path, make)
    assert (findings_of(record), len(notes_on(record.metadata))) == ([], notes)
    assert (
        record.metadata.checked["updates"]["weights"],
        name in record.metadata.checked["updates"]["unjudged"][0],
    ) == (0, True)


@pytest.mark.parametrize(("key", "phrase"), [(None, "is gone again"), ("step", "a step count of 0")])
def test_state_that_does_not_last_gets_a_note(key, phrase, tmp_path):
    def step(optimizer):
        update(optimizer)
        for state in optimizer.state.values():
            state[key].zero_() if key else state.clear()

    found, (note,) = told(trained(tmp_path, optim.AdamW, step=step))
    assert (found, phrase in note) == ([], True)


def with_a_norm():
    model = nn.Sequential(
        nn.Linear(FEATURES, WIDTH), nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)
    )
    for layer in (model[0], *model[2:]):
        nn.init.normal_(layer.weight, std=0.02)
        nn.init.zeros_(layer.bias)
    return model


def warming_by_hand(optimizer):
    update(optimizer)
    optimizer.param_groups[0]["lr"] += 1e-4


SLOW = partial(optim.AdamW, lr=3e-4)
LOSSES = {
    "constant": (SLOW, {}, True),
    "own class": (partial(adam("AdamW"), lr=1e-3), {"steps": 4}, True),
    "warm-up to a low rate": (SLOW, {"schedule": lambda step: step / 100}, True),
    "warm-up to a high rate": (partial(optim.AdamW, lr=1e-2), {"schedule": lambda step: step / 100}, False),
    "warm-up to who knows": (SLOW, {"step": warming_by_hand}, False),
    "decayed": (partial(optim.AdamW, lr=1e-2), {"schedule": lambda step: 1e-3}, False),
    "fp32": (SLOW, {"dtype": torch.float32}, False),
    "stochastic": (partial(adam("AdamW", "stochastic"), lr=3e-4), {}, False),
    "kahan": (partial(adam("AdamW", "kahan"), lr=3e-4), {"steps": 16}, False),
}


@pytest.mark.parametrize("name", LOSSES)
def test_updates_that_are_rounded_away_for_good(name, tmp_path):
    make, options, is_lost = LOSSES[name]
    found, notes = told(trained(tmp_path, make, with_a_norm, **{"dtype": BF16} | options))
    expected = [("updates-lost", "1.weight is in bfloat16")] * is_lost
    assert ([(code, message.partition(",")[0]) for code, message in found], notes) == (expected, [])


class Adapted(nn.Module):
    """LoRA's first factor has no gradient while the second is zero."""

    def __init__(self, factor=1.0):
        super().__init__()
        self.base, self.first = nn.Linear(FEATURES, CLASSES), nn.Linear(FEATURES, 2, bias=False)
        self.second, self.factor = nn.Linear(2, CLASSES, bias=False), factor
        nn.init.zeros_(self.second.weight)

    def forward(self, features):
        return self.base(features) + self.factor * self.second(self.first(features))


class Routed(nn.Module):
    """The expert gets no token in the second step."""

    def __init__(self):
        super().__init__()
        self.base, self.expert, self.calls = nn.Linear(FEATURES, CLASSES), nn.Linear(FEATURES, CLASSES), 0

    def forward(self, features):
        self.calls += 1
        chosen = torch.arange(0 if self.calls == 2 else BATCH)
        return self.base(features).index_add(0, chosen, self.expert(features[chosen]))


def wiped_once(optimizer):
    if not optimizer.state:
        optimizer.zero_grad(set_to_none=False)
    update(optimizer)


@pytest.mark.parametrize(
    ("model", "options", "phrase"),
    [
        (Adapted, {}, None),
        (Adapted, {"schedule": lambda step: step / 10, "steps": 2}, None),
        (Routed, {"steps": 2}, None),
        (partial(Adapted, 0.0), {}, "weight (and 1 more) is all zero from step 1 on"),
        (classifier, {"step": wiped_once}, "every gradient is zero in step 1"),
    ],
)
def test_a_gradient_that_is_all_zero(model, options, phrase, tmp_path):
    notes = notes_on(trained(tmp_path, optim.AdamW, model, **options).metadata)
    assert [phrase in note for note in notes] == [True] * bool(phrase)
