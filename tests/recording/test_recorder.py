import pandas as pd
import pytest
import torch
import torch.distributed as dist

import oracles
from accuracy_kit import AccuracyKitError, Recorder, digest
from accuracy_kit.compare.findings import findings_of
from accuracy_kit.records.sources import open_record
from program import kit
from ranks import on_ranks


def loop(out, fail_at=None, wrap=lambda model: model, data_seed=0):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(5, 7), torch.nn.BatchNorm1d(7), torch.nn.Dropout(), torch.nn.Linear(7, 3)
    )
    wrapped, optimizer = wrap(model), torch.optim.AdamW(model.parameters())
    torch.manual_seed(data_seed)
    with Recorder(model, optimizer, out=out) as recorder:
        for step in (1, 2, 3):
            if step == fail_at:
                raise KeyError
            losses = torch.nn.functional.cross_entropy(
                wrapped(torch.randn(4, 5)), torch.arange(4) % 3, reduction="none"
            )
            optimizer.zero_grad()
            losses.mean().backward()
            recorder.record_loss(losses.mean(), per_token=losses)
            optimizer.step()
    return model


def test_recording_changes_no_bit_and_holds_the_real_weights(tmp_path):
    plain, recorded = loop(None), loop(tmp_path / "a")
    assert [oracles.bits(weight) for weight in plain.parameters()] == [
        oracles.bits(weight) for weight in recorded.parameters()
    ]
    table = pd.read_parquet(tmp_path / "a" / "records.parquet").query("step == 3 and kind == 'weight'")
    assert dict(zip(table.name, table.digest, strict=True)) == {
        name: oracles.digest(weight) for name, weight in plain.named_parameters()
    }
    loop(tmp_path / "b")
    loop(tmp_path / "c", data_seed=1)
    kit("compare", "a", "b", cwd=tmp_path)
    kit("compare", "a", "c", cwd=tmp_path, expect=1)
    with pytest.raises(AccuracyKitError, match="already holds a run"):
        loop(tmp_path / "a")


def test_a_crash_leaves_the_finished_steps(tmp_path):
    with pytest.raises(KeyError):
        loop(tmp_path, fail_at=3)
    metadata = open_record(tmp_path).metadata
    assert (metadata.finished, metadata.steps) == (False, 2)


def _with_and_without_ddp(folder):
    loop(folder / "forgotten", data_seed=dist.get_rank())
    return digest(
        loop(folder / "ddp", wrap=torch.nn.parallel.DistributedDataParallel, data_seed=dist.get_rank())[0].weight
    )


def test_replicas_are_one_row_unless_they_differ(tmp_path):
    expected = on_ranks(3, _with_and_without_ddp, tmp_path)[0]
    record = open_record(tmp_path / "ddp")
    assert findings_of(record) == []
    assert record.of_kind("weight").to_pandas().query("step == 3 and name == '0.weight'").digest.tolist() == [expected]
    assert record.of_kind("loss")["rank"].to_pylist() == [0, 1, 2] * 3
    assert [finding.code for finding in findings_of(open_record(tmp_path / "forgotten"))] == ["replicas-differ"]
