"""What --noise must see beside the gradients, and what it must admit in the data."""

import contextlib
import gc
import sys
import textwrap

import pytest
import torch
from torch import nn
from torch.nn import functional

from accuracy_kit import Recorder
from accuracy_kit.capture import pooling
from accuracy_kit.compare.scope import Scope
from accuracy_kit.errors import IncomparableError
from accuracy_kit.noise import no_dropout
from accuracy_kit.noise.calibrate import with_floor
from accuracy_kit.noise.watcher import rounding_noise
from accuracy_kit.readers.registry import open_one
from accuracy_kit.reports.comparison import sections_of
from accuracy_kit.verdicts import compare
from program import codes, kit, report


class Model(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.embedding, self.mix, self.head = nn.Embedding(32, 32), nn.Linear(4, 32, False), nn.Linear(32, 32, False)
        self.dropout = nn.Dropout(0.1 * ("dropout" in how))
        if "lost buffer" not in how:
            self.register_buffer("statistics", torch.ones(8))

    def forward(self, tokens, features, attention_mask):
        hidden = self.embedding(tokens) * attention_mask[..., None] + self.mix(features)[:, None]
        return self.head(self.dropout(hidden.tanh()))


def train(out, *how):
    torch.manual_seed(0)
    dtype, data = torch.bfloat16 if "bf16" in how else torch.float32, torch.Generator().manual_seed(1)
    model, encoder = Model(how).to(dtype), nn.Linear(4, 4).to(dtype).requires_grad_(False)
    optimizer, parts = torch.optim.AdamW(model.parameters()), 2 if "in parts" in how else 1
    with Recorder(model, optimizer, out):
        for step in (1, 2, 3):
            optimizer.param_groups[0]["lr"] = 2e-5 * (step / 7) * 7 if "rounded" in how else 2e-5 * step
            tokens, mask = torch.randint(32, (8, 12), generator=data), torch.arange(12) < torch.arange(2, 10)[:, None]
            with torch.no_grad():
                features = encoder(torch.randn(8, 4, generator=data).to(dtype))
            features = features / 3 * 3 if "rounded" in how else features
            targets = tokens.roll(1, 1).masked_fill(~mask, -100)
            tokens[7, 0] ^= "other token" in how
            for part in torch.arange(8).chunk(parts):
                kept = part, slice(int(mask[part].sum(1).max()) if "trimmed" in how else None)
                with torch.autocast("cpu", enabled="autocast" in how):
                    logits = model(tokens[kept], features[part], attention_mask=mask[kept]).float()
                total = functional.cross_entropy(logits.flatten(0, 1), targets[kept].flatten(), reduction="sum")
                (total / mask.sum()).backward()
            before = model.head.weight.detach().clone()
            optimizer.step()
            optimizer.zero_grad()
            if "reversed" in how:
                model.head.weight.data = 2 * before - model.head.weight.data
        if "scrambled" in how:
            model.register_forward_hook(lambda *call: torch.cat([call[2][:, :6], call[2][:, 6:].roll(1, 0)], 1))
        with torch.no_grad():
            for part in torch.arange(8).chunk(parts):
                model(tokens[part] ^ ("other evaluation" in how), features[part], attention_mask=mask[part])
        state = model.state_dict() | ({"statistics": torch.zeros(8)} if "zeroed" in how else {})
        state |= {
            "lr": 1.0 if "other rate" in how else 0.1,
            "scores": model.head.weight.detach().flatten().float().clone(),
        }
        state["scores"][1] = (torch.nan if "nan" in how else -torch.inf) if "masked" in how else 0
        torch.save(state | ({"head.weight": before} if "stale" in how else {}), out.with_suffix(".pt"))
    return open_one(out)


@pytest.fixture(scope="module")
def by_noise(tmp_path_factory):
    folder, references = tmp_path_factory.mktemp("rows"), {}
    gc.freeze()

    def rerun(how, number):
        with contextlib.nullcontext() if number is None else rounding_noise(number):
            return train(folder / f"{how} {number}", how)

    def compared(base, *how, noise=True):
        if base not in references:
            references[base] = with_floor(rerun(base, None), [rerun(base, number) for number in range(4)])
        return compare(
            train(folder / " ".join([base, *how, str(noise)]), base, *how), references[base], Scope(noise=noise)
        )

    yield compared
    gc.unfreeze()


@pytest.mark.parametrize("how", [["rounded"], ["trimmed"], ["in parts"], ["in parts", "trimmed", "rounded"]], ids=str)
def test_rounded_padded_and_divided_data_from_a_frozen_encoder_are_within_noise(by_noise, how):
    result = by_noise("fp32", *how)
    assert (result.verdict, result.passed, result.coverage.omitted) == ("within_noise", True, {})


@pytest.mark.parametrize("layout", [[], ["in parts", "trimmed"]], ids=str)
@pytest.mark.parametrize(
    ("base", "bug", "kind"),
    [
        ("fp32", "other token", "input"),
        ("fp32", "lost buffer", "buffer"),
        ("fp32", "other evaluation", "evaluation"),
        ("fp32", "scrambled", "evaluation"),
        ("fp32", "zeroed", "saved"),
        ("fp32", "other rate", "saved"),
        ("bf16", "reversed", "weight"),
        ("bf16", "stale", "saved"),
    ],
)
def test_a_bug_that_no_gradient_need_show_is_red(by_noise, base, bug, kind, layout):
    assert by_noise(base, bug, *layout).differences[0].row["kind"] == kind


@pytest.mark.parametrize(
    ("base", "how", "hint"), [("dropout", "trimmed", "--set dropout=false"), ("fp32", "autocast", "lower precision")]
)
def test_other_masks_and_another_precision_get_a_hint(by_noise, base, how, hint):
    assert hint in " ".join(dict(sections_of(by_noise(base, how)))["Doubt"])


def test_an_infinity_that_may_have_become_nan_is_no_pass(by_noise):
    with pytest.raises(IncomparableError, match="cannot tell from NaN"):
        by_noise("masked", "nan", "rounded")


def test_a_split_batch_whose_first_dimension_is_time_is_not_called_other_data(tmp_path):
    def trained(name, parts, context):
        torch.manual_seed(0)
        model = nn.Embedding(32, 32)
        with context, Recorder(model, optimizer := torch.optim.SGD(model.parameters(), 0.1), tmp_path / name):
            for tokens in torch.randint(32, (6, 4)).chunk(parts, 1):
                model(tokens).square().sum().backward()
            optimizer.step()
        return open_one(tmp_path / name)

    reruns = [trained(str(number), 1, rounding_noise(number)) for number in range(2)]
    reference = with_floor(trained("whole", 1, contextlib.nullcontext()), reruns)
    with pytest.raises(IncomparableError, match="divided along its second dimension"):
        compare(trained("split", 2, contextlib.nullcontext()), reference, Scope(noise=True))


def test_a_bitwise_result_does_not_call_a_split_batch_other_data(by_noise):
    split, other = (by_noise("fp32", "in parts", *how, noise=False) for how in ([], ["other token"]))
    assert (split.findings, "the same samples" in split.notes[-1]) == ([], True)
    assert [finding.code for finding in other.findings] == ["input-differs"]


def test_the_pooled_hash_knows_samples_and_not_their_order_or_padding():
    def hashed(tokens, mask=None):
        return int(pooling.hashes([torch.tensor(tokens)], [mask and torch.tensor(mask).bool()]))

    assert hashed([[1, 2], [3, 4]]) == hashed([[3, 4], [1, 2]]) != hashed([[3, 2], [1, 4]])
    assert hashed([[1, 2]]) == hashed([[9, 1, 2]], [[0, 1, 1]]) == hashed([[1, 2, -100]]) != hashed([[2, 1]])
    assert hashed([1, 5]) != hashed([3, 3])


def test_no_kind_of_dropout_draws_once_it_is_off():
    x = torch.randn(2, 3, 4, 8)
    with no_dropout.switched_off():
        layers = nn.TransformerEncoderLayer(8, 2, 8), nn.LSTM(8, 8, 2, dropout=0.5), nn.Dropout1d()
        state = torch.get_rng_state()
        for layer in layers:
            layer(x[0])
        functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        assert functional.dropout(x).equal(x)
        assert torch.get_rng_state().equal(state)
    assert not functional.dropout(x).equal(x)


TRAINER = """
    import os, torch, transformers
    torch.manual_seed(0)
    sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, attention_dropout=0.1))
    parts, data = int(os.environ.get("PARTS", 1)), []
    for index, tokens in enumerate(torch.randint(3, 64, (24, 16))):
        mask = (torch.arange(16) < 6 + index % 10).long()
        data.append(dict(input_ids=tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100)))

    def collate(rows):
        batch = transformers.default_data_collator(rows)
        longest = int(batch["attention_mask"].sum(1).max()) if parts > 1 and model.training else 16
        return {key: value[:, :longest].contiguous() for key, value in batch.items()}

    arguments = transformers.TrainingArguments(
        "out", max_steps=2, per_device_train_batch_size=8 // parts, gradient_accumulation_steps=parts, use_cpu=True,
        eval_strategy="steps", eval_steps=1, save_steps=1, report_to=[], disable_tqdm=True, learning_rate=1e-3,
    )
    transformers.Trainer(model, arguments, collate, data, data[:16]).train()
"""


@pytest.mark.sweep
def test_one_command_finds_a_trainer_with_dropout_evaluation_and_saves_within_noise_of_another_layout(tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(TRAINER))
    flags = "--vary", "PARTS=2", "--noise", "--set", "dropout=false", "--out", "runs"
    document = report("verify", *flags, "--", sys.executable, "train.py", cwd=tmp_path)
    assert (document["verdict"], codes(document)) == ("within_noise", [])
    assert {"evaluation", "saved", "exit_weight"} <= document["noise"]["sure_to_see"].keys()


@pytest.mark.sweep
def test_noise_needs_something_to_vary(tmp_path):
    assert "--vary and --against" in kit("verify", "smoke", "--noise", cwd=tmp_path, expect=2).stderr
