"""A run is merged, summarised and checked a few steps at a time, with the result that the whole would give."""

import dataclasses
import json
import resource
import shutil
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import loops
from accuracy_kit import Recorder, digest
from accuracy_kit.baselines.check import Check
from accuracy_kit.capture.journal import Journal
from accuracy_kit.checks import Panel, findings_of, observations_in, review_of
from accuracy_kit.errors import MissingBaselineError, RecordError
from accuracy_kit.logs.formats.alignment_log import lines_of
from accuracy_kit.records import large, merge, parts, store
from accuracy_kit.reports import comparison, record
from accuracy_kit.verdicts import compare
from program import find, variant

HEADER = {"ranks": 1, "first_step": 0, "adapter": "torch", "environment": {"key": "x"}, "provenance": {}, "profile": {}}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(merge, "_BATCH_ROWS", 50)
    monkeypatch.setattr(store, "_GROUP_ROWS", 70)
    monkeypatch.setattr(large, "ROWS", 100)


def with_parts(run, steps=12, tokens=4):
    """Its checkpoint has the weights of step 2, and the tensor that seemed unseen is a weight of step 3."""
    journal, names = Journal(run, 0, HEADER), [f"w{number}" for number in range(10)]

    def weights(step):
        return [torch.tensor([step, number + 0.5]) for number in range(10)]

    for step in range(1, steps + 1):
        journal.add_values("token_loss", "tokens", torch.rand(tokens))
        journal.add_values("loss", "loss", torch.tensor(1 / step))
        journal.add_tensors(["grad", "clipped_grad", "weight"], names, weights(step))
        if step == 7:
            journal.add_values("grad_norm", "grad_norm", torch.tensor(torch.inf))
        if step == steps:
            journal.add_tensors(["checkpoint"], names, weights(2))
        journal.settle()
        journal.write(step, {"capabilities": {}, "ties": []})
    doubts = {"copy": digest(weights(3)[0]), "names": "0" * 32}
    unseen = [{"kind": kind, "reason": "a doubt", "unless_recorded": bits} for kind, bits in doubts.items()]
    journal.finish({"unseen": unseen})
    journal.close()
    return run


def test_the_streamed_file_is_what_pyarrow_writes_of_the_whole(tmp_path):
    whole = merge.merge(with_parts(tmp_path / "run"), judge=Panel)
    merge.finish(tmp_path / "run", judge=Panel)
    assert [path.name for path in (tmp_path / "run").iterdir()] == [store.FILE_NAME]
    written = store.read(whole.path)
    assert written.rows.equals(whole.rows)
    assert json.dumps(dataclasses.asdict(written.metadata)) == json.dumps(dataclasses.asdict(whole.metadata))
    assert [gap["kind"] for gap in written.metadata.unseen] == ["names"]
    assert observations_in(written.metadata)[-1]["message"].endswith("w0 (and 9 more) is in it as it was at step 2")

    labelled = whole.rows.replace_schema_metadata(pq.read_schema(whole.path).metadata)
    pq.write_table(labelled, tmp_path / "at once", row_group_size=70, **store._ENCODING)
    assert whole.path.read_bytes() == (tmp_path / "at once").read_bytes()


def test_reports_and_checks_leave_a_large_run_unread(tmp_path):
    run = merge.finish(with_parts(tmp_path / "run"), judge=Panel)
    whole, check = store.read(run.path), Check(tmp_path / "baselines")
    for report in (record.as_json, record.outcome):
        assert report(run, review_of(run)) == report(whole, review_of(whole))
    assert "non-finite" in [finding["code"] for finding in record.as_json(run, review_of(run))["findings"]]
    assert list(lines_of(run)) == list(lines_of(whole))
    with pytest.raises(MissingBaselineError):
        check(run)
    (tmp_path / "baselines" / "run").mkdir(parents=True)
    for verdict, change in (("identical", None), ("diverged", lambda rows: find(rows, 9, "grad").update(digest="0"))):
        baseline = dataclasses.replace(variant(whole, None, change), path=tmp_path / "baselines" / "run" / "x.parquet")
        store.write(baseline)
        assert check(run).verdict == verdict
        assert comparison.as_json(check(run)) == comparison.as_json(compare(whole, baseline))
    assert run.is_unread

    # A copy with other rows must be judged by those, and not by the file.
    assert check(dataclasses.replace(run, rows=baseline.rows)).verdict == "identical"
    assert run.rows.equals(whole.rows)


def test_the_memory_of_a_merge_does_not_grow_with_the_steps(tmp_path, monkeypatch):
    """Here the rows are few and wide, so their bytes must bound what is held."""
    monkeypatch.setattr(merge, "_BATCH_ROWS", 10**6)
    monkeypatch.setattr(store, "_GROUP_ROWS", 10**6)
    monkeypatch.setattr(large, "ROWS", 10**6)
    for module, name in ((merge, "_BATCH_VALUES"), (store, "_GROUP_BYTES"), (large, "_BYTES")):
        monkeypatch.setattr(module, name, 1 << 16)
    run, tokens, held, add = with_parts(tmp_path, 100, 1 << 14), 100 * 4 << 14, [], store.Draft.add
    monkeypatch.setattr(store.Draft, "add", lambda *given: (held.append(pa.total_allocated_bytes()), add(*given)))
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        merged = merge.finish(run, judge=Panel)
        in_python = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(in_python, max(held) - before, pa.total_allocated_bytes() - before) < tokens / 3
    assert merged.size == 100 * 32 + 11


def test_a_merge_that_fails_midway_leaves_the_parts_and_no_file(tmp_path):
    run = with_parts(tmp_path / "run")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        with pytest.raises(RecordError, match=r"Free some space\. The 12 finished steps stay readable"):
            merge.finish(run, judge=Panel)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    damaged = shutil.copytree(run, tmp_path / "damaged")
    part = parts.path_of(damaged, 0)
    part.write_text(part.read_text().replace('{"step": 11, "capabilities"', '{"step": 11, "x"'))
    with pytest.raises(RecordError, match="damaged"):
        merge.finish(damaged, judge=Panel)
    assert [path.name for folder in (run, damaged) for path in folder.iterdir()] == [parts.FOLDER] * 2
    assert merge.finish(run, judge=Panel).metadata.finished


def test_a_miscounted_norm_is_found_whatever_the_windows(tmp_path, monkeypatch):
    """The script clips to 1 by a norm that counts each of two ranks' gradients."""
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        model = loops.network()
        with Recorder(model, optimizer := torch.optim.SGD(model.parameters()), tmp_path):
            for _ in range(4):
                optimizer.zero_grad()
                model(loops.batch()[0]).sum().backward()
                norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm() * 2**0.5
                [weight.grad.div_(norm) for weight in model.parameters()]
                optimizer.step()
    record = store.read(tmp_path / store.FILE_NAME)
    at_once, steps = findings_of(record), record.rows["step"].to_numpy()
    windows = [dataclasses.replace(record, rows=record.rows.filter(steps == step)) for step in range(5)]
    monkeypatch.setattr(type(record), "windows", lambda _: windows)
    assert findings_of(record) == at_once
    assert [finding.code for finding in at_once] == ["norm-miscounted"]
